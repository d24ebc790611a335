"""Marks the kinds of value that depend on the file that has them, and finds them in a document."""

from collections.abc import Callable
from enum import Enum, auto
from types import UnionType
from typing import Annotated, Union, get_args, get_origin

from pydantic import BaseModel

from tiny_harness.config.document import Location, Table, is_list, is_table


class Mark(Enum):
    """Stands in a value's `Annotated`. The last one counts."""

    PATH = auto()
    PATH_OR_MODULE = auto()
    MODEL = auto()
    URL = auto()
    PUBLIC_URL = auto()
    ADDRESS = auto()
    NAMESPACE = auto()


Change = Callable[[str, Mark, Location], str | None]
"""Gives the new text, or None to unset the key."""


def rewrite(document: Table, model: type[BaseModel], change: Change, location: Location = ()) -> Table:
    """A copy with each marked text changed. What the model would refuse is left for it to refuse."""
    fields, rewritten = model.model_fields, dict[str, object]()
    for key, value in document.items():
        kind = fields[key].rebuild_annotation() if key in fields else None
        rewritten[key] = _rewrite(value, kind, change, (*location, key))
    return rewritten


def _rewrite(value: object, kind: object, change: Change, location: Location) -> object:
    outer, inner = get_origin(kind), get_args(kind)
    if outer is Annotated and (marks := [each for each in inner if isinstance(each, Mark)]):
        if is_table(value):  # TOML reads the key `orders.refund` as a table.
            return {key: _text(item, marks[-1], change, (*location, key)) for key, item in value.items()}
        return _text(value, marks[-1], change, location)
    if outer in (Annotated, Union, UnionType):
        return _rewrite(value, inner[0], change, location)
    if outer is tuple and is_list(value):
        items = (_rewrite(item, inner[0], change, (*location, index)) for index, item in enumerate(value))
        return [item for item in items if item is not None]
    if outer is dict and is_table(value):
        keys = {key: _rewrite(key, inner[0], change, (*location, key)) for key in value}
        kept = {key: new for key, new in keys.items() if new is not None}
        return {new: _rewrite(value[key], inner[1], change, (*location, key)) for key, new in kept.items()}
    if isinstance(kind, type) and issubclass(kind, BaseModel) and is_table(value):
        return rewrite(value, kind, change, location)
    return value


def _text(value: object, mark: Mark, change: Change, location: Location) -> object:
    return change(value, mark, location) if isinstance(value, str) else value
