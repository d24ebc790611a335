"""Lenient readers for the JSON that servers really send: a missing or mistyped field reads as empty."""

from pydantic import JsonValue
from pydantic_core import from_json

from tiny_harness.task.transcript import JsonObject


def text_at(value: JsonValue, key: str) -> str:
    return found if isinstance(value, dict) and isinstance(found := value.get(key), str) else ""


def number_at(value: JsonValue, key: str) -> int:
    return found if isinstance(value, dict) and isinstance(found := value.get(key), int) else 0


def object_at(value: JsonValue, key: str) -> JsonObject:
    return found if isinstance(value, dict) and isinstance(found := value.get(key), dict) else {}


def list_at(value: JsonValue, key: str) -> list[JsonValue]:
    return found if isinstance(value, dict) and isinstance(found := value.get(key), list) else []


def objects_at(value: JsonValue, key: str) -> list[JsonObject]:
    return [item for item in list_at(value, key) if isinstance(item, dict)]


def object_in(text: str) -> JsonObject | None:
    """The object that the text spells, or None if it is anything else."""
    try:
        parsed: JsonValue = from_json(mended(text), allow_inf_nan=False)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def mended(text: str) -> str:
    """Joins the halves of surrogate pairs and replaces lone ones. JSON can hold them; UTF-8 cannot."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
