"""An MCP tool's result as a model reads it: text with each of its facts once, and files.

It is read from the raw JSON. The SDK refuses a whole result for one part that it does not know, and by then
the tool has had its effect.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from urllib.parse import unquote

from pydantic import JsonValue
from pydantic_core import from_json, to_json

from tiny_harness.agent.tools.returned import Returned
from tiny_harness.task.files import File
from tiny_harness.task.transcript import JsonObject

_ENVELOPE = ("content", "isError", "resultType", "_meta")
_WRAPPERS = ("result", "results", "content", "text", "value", "data", "output")
"""Keys that say nothing of their value."""
_TEXT_TYPE = re.compile(r"text/|application/([\w.-]+[+-])?(json|xml|yaml)\b")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{16,}={0,2}")
_BINARY = "[binary data]"
_REPEATED = "[the text above]"
_SHORTEST_REPEAT = 100
_BLOCKS_KEY = "tiny-harness/binary-blocks"


def as_text_result(result: JsonObject) -> JsonObject:
    """The result with one text block in place of its content. One that is not final is left to the SDK."""
    if result.get("resultType", "complete") != "complete" or ("task" in result and "content" not in result):
        return result
    if "content" not in result and isinstance(wrapped := result.get("toolResult"), dict):
        result = result | wrapped if "content" in wrapped else result  # As drafts of the protocol had it.
    return {
        "resultType": "complete",
        "isError": result.get("isError") or False,
        "content": [{"type": "text", "text": _text_of(result)}],
        "_meta": {_BLOCKS_KEY: [block for block in _blocks_of(result) if _binary_in(block)]},
    }


def returned(text: str, meta: Mapping[str, JsonValue]) -> Returned:
    """From the parts of a result that `as_text_result` has made."""
    shared: list[File] = []
    private: list[File] = []
    for block in found if isinstance(found := meta.get(_BLOCKS_KEY), list) else ():
        if binary := _binary_in(block):
            name, data, media_type = binary
            try:
                file = File(name, base64.b64decode(data), media_type)
            except ValueError:
                text += "\n[One of the files is not valid base64, and is left out.]"
            else:
                (shared if _is_for_user(block) else private).append(file)
    return Returned(text, shared, private)


def _is_for_user(block: JsonValue) -> bool:
    """A server's screenshots are not for customers, unless it says so."""
    match block:
        case {"annotations": {"audience": list(audience)}}:
            return "user" in audience
        case _:
            return False


def _binary_in(block: JsonValue) -> tuple[str, str, str] | None:
    """Its name, base64 and media type."""
    match block:
        case {"type": "image" | "audio", "data": str(data), "mimeType": str(kind)}:
            return "", data, kind
        case {"resource": {"blob": str(data), "uri": str(uri)} as resource}:
            kind = str(resource.get("mimeType", ""))
            return None if _TEXT_TYPE.match(kind) and not _is_for_user(block) else (unquote(uri), data, kind)
        case _:
            return None


def _blocks_of(result: JsonObject) -> list[JsonValue]:
    content = result.get("content")
    return content if isinstance(content, list) else [] if content is None else [content]


def _text_of(result: JsonObject) -> str:
    content, data = result.get("content"), result.get("structuredContent")
    if content is None and data is None:
        data = {key: value for key, value in result.items() if key not in _ENVELOPE} or None
    blocks = _blocks_of(result)
    binaries = set(_binaries([blocks, data]))
    texts = [_block_text(block, binaries) for block in blocks]
    if data is not None and not _is_among(data, _values_in(blocks, texts)):
        long_texts = {text for text in texts if len(text) >= _SHORTEST_REPEAT}
        texts.append(_as_json(data, dict.fromkeys(long_texts, _REPEATED) | dict.fromkeys(binaries, _BINARY)))
    text = "\n".join(texts)
    # A copy may also stand inside a text, as in a data URL or the JSON of the structured content.
    return _BASE64.sub(lambda run: _BINARY if run[0] in binaries else run[0], text) if binaries else text


def _block_text(block: JsonValue, binaries: set[str]) -> str:
    match block:
        case str(text) | {"type": "text", "text": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"resource": {"blob": str(blob), "mimeType": str(kind)}} if _TEXT_TYPE.match(kind):
            with suppress(ValueError):
                return base64.b64decode(blob).decode(errors="replace")
            return _notice("resource")
        case {"type": "resource_link", "uri": str(uri)}:
            return f"[{block.get('name', uri)}]({uri})"
        case {"type": "image" | "audio" | "resource" as kind}:
            return f"[The tool also returned {kind} content.]" if _binary_in(block) else _notice(kind)
        case _:
            return _as_json(block, dict.fromkeys(binaries, _BINARY))


def _notice(kind: str) -> str:
    return f"[The tool also returned {kind} content, which cannot be shown as text.]"


def _binaries(value: JsonValue) -> Iterator[str]:
    """The base64 of every image, sound and file in the value."""
    match value:
        case {"data": str(data), "type": "image" | "audio"} | {"blob": str(data), "uri": _} if data:
            yield data
        case {"data": str(data), "mimeType": str(kind)} if _BASE64.match(data) and not _TEXT_TYPE.match(kind):
            yield data
        case dict():
            yield from _binaries(list(value.values()))
        case list():
            for item in value:
                yield from _binaries(item)
        case _:
            pass


def _values_in(blocks: list[JsonValue], texts: list[str]) -> set[str]:
    """What the content already says: each block, each text, and the value of each text that is JSON."""
    values = {_canonical(value) for value in (*blocks, *texts)}
    for text in texts:
        with suppress(ValueError):
            values.add(_canonical(from_json(text)))
    return values


def _is_among(data: JsonValue, said: set[str]) -> bool:
    """SDKs wrap a value as `{"result": value}`, and give each item of a list a block of its own."""
    if _canonical(data) in said:
        return True
    if isinstance(data, dict) and len(data) == 1 and next(iter(data)) in _WRAPPERS:
        return _is_among(next(iter(data.values())), said)
    return isinstance(data, list) and bool(data) and all(_canonical(item) in said for item in data)


def _canonical(value: JsonValue) -> str:
    return json.dumps(value, sort_keys=True)


def _as_json(value: JsonValue, replacements: dict[str, str]) -> str:
    def replaced(value: JsonValue) -> JsonValue:
        match value:
            case str():
                return replacements.get(value, value)
            case dict():
                return {key: replaced(item) for key, item in value.items()}
            case list():
                return [replaced(item) for item in value]
            case _:
                return value

    return to_json(replaced(value) if replacements else value).decode()
