"""Which changes an approver may make to the arguments of a call."""

import json
import re
from decimal import Decimal

from pydantic import JsonValue

from tiny_harness.task.requests import MAX_NESTING, nests_too_deep
from tiny_harness.task.transcript import JsonObject

_DIGITS = re.compile(r"[0-9]+(\.[0-9]+)?")


class BadEdit(Exception):
    pass


def after_edit(shown: JsonObject, wanted: JsonObject, editable: tuple[str, ...]) -> JsonObject | None:
    """The arguments after the edit, or None if it changes nothing."""
    if nests_too_deep(wanted):
        raise BadEdit(f"The arguments nest over {MAX_NESTING} levels deep.")
    kept = {name: value for name, value in shown.items() if name in wanted and same_json(value, wanted[name])}
    changed = (shown.keys() | wanted.keys()) - kept.keys()
    if forbidden := sorted(changed.difference(editable)):
        allowed = (
            f"Only these may change: {', '.join(editable)}." if editable else "This rule allows no edits."
        )
        raise BadEdit(f"The edit changes or leaves out {', '.join(forbidden):.200}. {allowed}")
    return wanted | kept if changed else None


def require_lower(shown: JsonObject, edited: JsonObject, names: tuple[str, ...]) -> None:
    for name in names:
        if _is_kept_or_lowered(shown, edited, name):
            continue
        if _amount(shown.get(name)) is None:
            has = f"has {json.dumps(shown[name]):.100} for it" if name in shown else "leaves it out"
            raise BadEdit(
                f"{name} may only be lowered, and the call {has}, which is no number to lower. "
                "Leave it as it is, or deny the call."
            )
        is_quoted = isinstance(edited.get(name), str) and not isinstance(shown[name], str)
        form = ", without quotes" if is_quoted else ""
        raise BadEdit(f"{name} may only be lowered, to a number from 0 to {shown[name]!s:.100}{form}.")


def raised(shown: JsonObject, edited: JsonObject) -> tuple[str, ...]:
    """The arguments that are or were numbers, and have changed other than by being lowered."""
    changed = (name for name in shown | edited if not _is_kept_or_lowered(shown, edited, name))
    return tuple(name for name in changed if {_amount(shown.get(name)), _amount(edited.get(name))} != {None})


def _is_kept_or_lowered(before: JsonObject, after: JsonObject, name: str) -> bool:
    # To a tool, null and an argument that is left out may be different amounts.
    if name not in before or name not in after:
        return name not in before and name not in after
    if same_json(old := before[name], new := after[name]):
        return True
    if isinstance(new, str) and not isinstance(old, str):
        return False
    limit, amount = _amount(old), _amount(new)
    return limit is not None and amount is not None and amount <= limit


def _amount(value: JsonValue) -> Decimal | None:
    """A number from 0 up. For a `Decimal`, a model often writes it as text."""
    if isinstance(value, str):
        return Decimal(value) if _DIGITS.fullmatch(value) else None
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return Decimal(value if isinstance(value, int) else repr(value))
    return None


def same_json(one: JsonValue, other: JsonValue) -> bool:
    """As JSON has it, where 900.0 is 900, and true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_json(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_json, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)
