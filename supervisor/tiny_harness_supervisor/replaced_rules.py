"""A file's approval rules replace its base's. That is easy to overlook, and these rules guard money."""

import math
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from pydantic import ValidationError

from tiny_harness.config import Settings
from tiny_harness.config.agent import ToolSettings
from tiny_harness.config.approvals import ApprovalRule
from tiny_harness.config.document import is_list, value_at
from tiny_harness.task.people import EVERYONE

_LOST = "is lost. Repeat the rule if it should hold."


def rule_warnings(settings: Settings) -> Iterator[str]:
    lists = ("approve", "[tools] approve", _lost_globs), ("approval", "[[tools.approval]]", _changed_rules)
    for key, name, changes in lists:
        layers = [(each.label, value_at(each.document, ("tools", key))) for each in settings.layers.layers]
        for label, replaced in [(label, items) for label, items in layers if is_list(items)][:-1]:
            for tool, fate in dict.fromkeys(changes(replaced, settings.tools)):
                yield (
                    f"{name} in {settings.label_of('tools', key)} replaces that of {label}, "
                    f'whose rule for "{tool}" {fate}'
                )


def _lost_globs(replaced: Sequence[object], tools: ToolSettings) -> Iterator[tuple[str, str]]:
    always_asked = [*tools.approve, *(rule.tool for rule in tools.approval if rule.when is None)]
    for tool in map(str, replaced):
        if not any(fnmatchcase(tool, glob) for glob in always_asked):
            yield tool, _LOST


def _changed_rules(replaced: Sequence[object], tools: ToolSettings) -> Iterator[tuple[str, str]]:
    rules = [*tools.approval]
    for written in replaced:
        try:
            old = ApprovalRule.model_validate(written)
        except ValidationError:  # A list that is replaced has not been checked.
            yield str(value_at(written, ("tool",))), _LOST
            continue
        short = [ApprovalRule(tool=old.tool)] if old.tool in tools.approve else []
        if fate := _fate(old, [*rules, *short]):
            yield old.tool, fate
        # Its repetition takes no call that a later rule of the base would have had.
        rules = [rule for rule in rules if not (rule.tool == old.tool and _same_when(rule, old))]


def _fate(old: ApprovalRule, rules: Sequence[ApprovalRule]) -> str | None:
    """None if `rules` still stop each call that `old` did, and allow no more."""
    for rule in rules:
        if _may_overlap(old.tool, rule.tool):
            if old.by is not None and rule.by is None:
                return _LOST
            if allowed := [*_newly_allowed(old, rule)]:
                return f"is weakened: {'; '.join(allowed)}. Make sure that this is meant."
        if fnmatchcase(old.tool, rule.tool) and (rule.when is None or _same_when(rule, old)):
            return None
    return _LOST


def _may_overlap(one: str, other: str) -> bool:
    """Whether a tool could match both globs, by its own name or with its server's."""
    if "*" in one and "*" in other:  # As `pay*` and `*_out` do.
        (start, *_, end), (other_start, *_, other_end) = one.split("*"), other.split("*")
        starts_agree = start.startswith(other_start) or other_start.startswith(start)
        return starts_agree and (end.endswith(other_end) or other_end.endswith(end))
    return any(fnmatchcase(a, b) or a.endswith(f".{b}") for a, b in ((one, other), (other, one)))


def _newly_allowed(old: ApprovalRule, new: ApprovalRule) -> Iterator[str]:
    if old.by is None:  # Staff in the user's place are stricter, unless they are everyone.
        added = [each for each in new.by or () if each == EVERYONE]
    else:
        added = [each for each in new.by or () if not {each, EVERYONE} & set(old.by)]
    yield from (f'"{each}" may now decide' for each in added)
    for name in new.editable:
        if name not in old.editable:
            yield f"{name} may now be edited"
        elif name in old.only_lower and name not in new.only_lower:
            yield f"{name} may now be raised"
    if (new.expires or math.inf) > (old.expires or math.inf):
        yield "a request now stays open longer"


def _same_when(one: ApprovalRule, other: ApprovalRule) -> bool:
    (file, _, name), (other_file, _, other_name) = (
        (rule.when or "").rpartition(":") for rule in (one, other)
    )
    return name == other_name and os.path.realpath(file) == os.path.realpath(other_file)
