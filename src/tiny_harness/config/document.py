"""Settings as plain tables, before validation: reading a file, and laying overrides over it."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeGuard

from pydantic import BaseModel

from tiny_harness.config.origin import read_text
from tiny_harness.config.secret_names import API_KEY, GATEWAY_SECRET_NAME, SECRET_NAME
from tiny_harness.config.syntax import explain_line

Table = Mapping[str, object]
Location = tuple[str | int, ...]

MODEL_SECTIONS = ("openai", "anthropic", "model")
MCP_POINTER = "Each MCP server is a table [mcp.NAME], with a command and its args, or a url."


def is_table(value: object) -> TypeGuard[Table]:
    return isinstance(value, Mapping)


def is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, list | tuple)


def read_document(path: Path) -> Table:
    """Raises ValueError, worded to follow the file's name."""
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"is not valid TOML: {error}. {_explain(text, str(error))}".rstrip()) from None
    except RecursionError:
        raise ValueError("is nested too deeply to be a settings file.") from None


def _explain(text: str, error: str) -> str:
    if text.lstrip().startswith("{"):
        return f"It looks like JSON. Write the settings as TOML. {MCP_POINTER if 'mcp' in text else ''}"
    if place := re.search(r"line (\d+), column (\d+)\)$", error):
        number, column = int(place[1]), int(place[2])
    else:
        number, column = text.count("\n") + 1, len(text.rpartition("\n")[2]) + 1
    escapes = error.startswith(("Unescaped", "Invalid hex", "Escaped character"))
    hint = "Write a path that has backslashes in 'single quotes'. " if escapes else ""
    return hint + explain_line(text, number, column)


def pasted_secrets(value: object, location: Location = ()) -> Iterator[Location]:
    """The places that hold an API key, or a header, variable or parameter that is named like a secret."""
    if is_table(value) and len(location) < 8:
        for key, item in value.items():
            yield from pasted_secrets(item, (*location, key))
    elif is_list(value) and len(location) < 8:
        for index, item in enumerate(value):
            yield from pasted_secrets(item, (*location, index))
    elif isinstance(value, str) and value:
        table, name = location[-2:-1], str(location[-1])
        is_for_gateway = location[0] in (*MODEL_SECTIONS, "fallback") and GATEWAY_SECRET_NAME.search(name)
        named_like_one = table in (("headers",), ("env",), ("query",)) and (
            SECRET_NAME.search(name) or is_for_gateway
        )
        if named_like_one or (table, name) == (("query",), "key") or API_KEY.search(value):
            yield location


def override(document: Table, overrides: Table) -> Table:
    """Tables merge deeply, peers merge by id, None unsets a key, and a model displaces the other kinds."""
    if any(overrides.get(name) is not None for name in MODEL_SECTIONS):
        overrides = {**dict.fromkeys(MODEL_SECTIONS), **overrides}
    if is_list(peers := document.get("agents")) and is_list(changes := overrides.get("agents")):
        overrides = {**overrides, "agents": _merge_peers(peers, changes)}
    return _merge(document, overrides)


def _plain(value: object) -> object:
    return value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value


def _merge(base: object, changes: Table) -> Table:
    merged = dict(base) if is_table(base) else {}
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge(merged.get(key), table) if is_table(table := _plain(value)) else value
    return merged


def _merge_peers(peers: Sequence[object], changes: Sequence[object]) -> list[object]:
    merged = list(peers)
    ids = [peer.get("id") if is_table(peer) else None for peer in peers]
    for change in map(_plain, changes):
        if is_table(change) and change.get("id") in ids:
            index = ids.index(change.get("id"))
            merged[index] = _merge(merged[index], change)
        else:
            merged.append(change)
    return merged
