"""Settings as plain tables, before validation: finding values, and laying one table over another."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeGuard

from pydantic import BaseModel

from tiny_harness.config.secret_names import API_KEY, GATEWAY_SECRET_NAME, SECRET_NAME

Table = Mapping[str, object]
Location = tuple[str | int, ...]

MODEL_SECTIONS = ("openai", "anthropic", "model")
MCP_POINTER = "Each MCP server is a table [mcp.NAME], with a command and its args, or a url."
# For each table, groups of keys that exclude each other. A group is chosen by giving its first key.
_ALTERNATIVES: dict[Location, list[tuple[str, ...]]] = {
    (): [(name,) for name in MODEL_SECTIONS],
    ("agent",): [("instructions",), ("instructions_file",)],
    ("model",): [("factory",), ("name",)],
    ("mcp", "NAME"): [
        ("command", "args", "cwd", "env", "env_from"),
        ("url", "headers", "token_env", "token_from"),
    ],
    ("store",): [("sqlite_path",), ("url_env",)],
}


def is_table(value: object) -> TypeGuard[Table]:
    return isinstance(value, Mapping)


def is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, list | tuple)


def value_at(value: object, location: Location) -> object:
    """None if there is none."""
    for part in location:
        if isinstance(part, int):
            value = value[part] if is_list(value) and part < len(value) else None
        else:
            value = value.get(part) if is_table(value) else None
    return value


def leaves(value: object, location: Location = ()) -> Iterator[tuple[Location, object]]:
    """All but the tables and lists, down to the depth that settings have."""
    if not (is_table(value) or is_list(value)):
        yield location, value
    elif len(location) < 8:
        for part, item in value.items() if is_table(value) else enumerate(value):
            yield from leaves(item, (*location, part))


def with_dotted_keys(table: Table) -> Table:
    """TOML reads `orders.refund = ...` as a table inside this one."""
    inner = {
        f"{key}.{name}": value
        for key, each in table.items()
        if is_table(each)
        for name, value in each.items()
    }
    return {key: value for key, value in table.items() if not is_table(value)} | inner


def pasted_secrets(document: Table) -> Iterator[Location]:
    """The places that hold an API key, or a header, variable or parameter that is named like a secret."""
    for location, value in leaves(document):
        if not (isinstance(value, str) and value):
            continue
        table, name = location[-2:-1], str(location[-1])
        is_for_gateway = location[0] in (*MODEL_SECTIONS, "fallback") and GATEWAY_SECRET_NAME.search(name)
        named_like_one = table in (("headers",), ("env",), ("query",)) and (
            SECRET_NAME.search(name) or is_for_gateway
        )
        if named_like_one or (table, name) == (("query",), "key") or API_KEY.search(value):
            yield location


def override(document: Table, overrides: Table) -> Table:
    """Tables merge deeply, peers merge by id, None unsets a key, and a choice displaces its alternatives."""
    if is_list(peers := document.get("agents")) and is_list(changes := overrides.get("agents")):
        overrides = {**overrides, "agents": _merge_peers(peers, changes)}
    return _merge(document, overrides)


def _displaced(base: Table, changes: Table, location: Location) -> set[str]:
    if location == ("card", "security") and changes.get("type") not in (None, base.get("type")):
        return set(base)
    groups = _ALTERNATIVES.get(("mcp", "NAME") if location[:-1] == ("mcp",) else location, [])
    chosen = [group for group in groups if changes.get(group[0]) is not None]
    return {key for group in groups if chosen and group not in chosen for key in group}


def _plain(value: object) -> object:
    return value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value


def _merge(base: object, changes: Table, location: Location = ()) -> Table:
    if location == ("card", "security") and isinstance(base, str):
        base = {"type": base}
    earlier: Table = base if is_table(base) else {}
    if location in (("tools", "verify"), ("tools", "deferred")):  # A tool's name has two spellings.
        earlier, changes = with_dotted_keys(earlier), with_dotted_keys(changes)
    displaced = _displaced(earlier, changes, location)
    merged = {key: value for key, value in earlier.items() if key not in displaced}
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif is_table(table := _plain(value)):
            merged[key] = _merge(merged.get(key), table, (*location, key))
        else:
            merged[key] = value
    return merged


def _merge_peers(peers: Sequence[object], changes: Sequence[object]) -> list[object]:
    merged = list(peers)
    ids = [peer.get("id") if is_table(peer) else None for peer in peers]
    for change in map(_plain, changes):
        if is_table(change) and change.get("id") in ids:
            index = ids.index(change.get("id"))
            merged[index] = _merge(merged[index], change, ("agents", index))
        else:
            merged.append(change)
    return merged
