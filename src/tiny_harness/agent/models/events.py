"""Reads a provider's answer as server-sent events of bounded size. An error in any form is raised.

httpx2's own reader would drop the errors that some servers send outside an event.
"""

import codecs
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import anyio
import httpx2
from pydantic import JsonValue
from pydantic_core import from_json

from tiny_harness import pace
from tiny_harness.agent.models.failures import failure
from tiny_harness.agent.models.json_fields import object_in
from tiny_harness.agent.models.output import MAX_EVENT_BYTES, Output, TooMuch
from tiny_harness.agent.models.protocol import ModelError
from tiny_harness.task.transcript import JsonObject

DONE: JsonObject = {"type": "[DONE]"}
"""Stands for the last event of a Chat Completions stream, which is not JSON."""

_MAX_ERROR_BYTES = 2**18
_AT_HAND_SECONDS = 0.001


async def read_events(response: httpx2.Response, output: Output) -> AsyncGenerator[JsonObject]:
    async with aclosing(response.aiter_bytes()) as chunks:
        if not response.is_success:
            body = bytearray()
            while len(body) < _MAX_ERROR_BYTES and (chunk := await anext(chunks, b"")):
                body += chunk
            raise failure(body.decode(errors="replace"), response.status_code)
        parser, asked_at = _Parser(), time.monotonic()
        async for chunk in chunks:
            had_to_wait = time.monotonic() - asked_at > _AT_HAND_SECONDS
            for line in parser.lines(chunk):
                if event := parser.take(line):
                    yield event
            # A read of the socket costs more than many tokens do, so under load we let them gather.
            if had_to_wait and output.is_under_way and (pause := pace.read_seconds()):
                await anyio.sleep(pause)
            asked_at = time.monotonic()
        for line in parser.lines(b"\n\n"):
            if event := parser.take(line):
                yield event
        parser.check_strays()


class _Parser:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._data = bytearray()
        self._name = b""
        self._strays = bytearray()
        """Lines that belong to no event."""
        self._had_data = False

    def lines(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk completes. Unlike text, bytes do not split at U+2028."""
        if len(self._partial) + len(self._data) + len(self._strays) > MAX_EVENT_BYTES:
            raise TooMuch
        if b"\n" not in chunk and b"\r" not in chunk:
            self._partial += chunk
            return []
        lines = b"".join((self._partial, chunk)).splitlines(keepends=True)
        self._partial = bytearray(b"" if lines[-1].endswith(b"\n") else lines.pop())
        return lines

    def take(self, line: bytes) -> JsonObject | None:
        """The event that this line completes, if any."""
        field, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        if field == b"data":
            self._data += value
        elif line.isspace():
            return self._event()
        elif field == b"event":
            self._name = value.strip()
        elif field == b"error":  # llama.cpp
            raise failure(value.decode(errors="replace"))
        elif field not in (b"", b"id", b"retry"):
            self._strays += line
        return None

    def check_strays(self) -> None:
        """Proxies answer 200 before they know better, and then pass on an error body as it is."""
        text = self._strays.decode(errors="replace")
        if _is_error(body := object_in(text) or {}):
            raise failure(body)
        if text and not self._had_data:
            raise ModelError(
                "The model provider's answer is no event stream. Check base_url.", retryable=True
            )

    def _event(self) -> JsonObject | None:
        name, data = self._name, bytes(self._data).strip()
        self._name, self._data = b"", bytearray()
        if not data:
            return None
        self._had_data = True
        if name == b"error":
            raise failure(data.decode(errors="replace"))
        if data == b"[DONE]":
            return DONE
        if not isinstance(event := _decoded(data), dict):
            return None
        if _is_error(event):
            raise failure(event)
        return event


def _decoded(data: bytes) -> JsonValue:
    """This runs for every token. The faster parser refuses half a character, which the other one keeps."""
    try:
        return from_json(data)
    except ValueError:
        try:
            return json.loads(data.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise ModelError("The model provider sent an event that is not JSON.", retryable=True) from None


def _is_error(event: JsonObject) -> bool:
    return bool(event.get("error")) or "error" in (event.get("type"), event.get("object"))
