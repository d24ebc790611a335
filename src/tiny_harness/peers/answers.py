"""Another agent's HTTP answers, bounded and mended before the SDK parses them."""

import json
import math
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime
from typing import cast

import httpx
from a2a.client.transports.http_helpers import parse_sse_stream
from pydantic import JsonValue

from tiny_harness.peers import adk
from tiny_harness.peers.errors import Unreadable
from tiny_harness.task.details import TIMELINE_KEY
from tiny_harness.task.numbers import quote_large_numbers
from tiny_harness.task.timeline import trimmed
from tiny_harness.task.transcript import JsonObject

MAX_CARD_BYTES = 256 * 1024
MAX_RESPONSE_BYTES = 16 * 1024 * 1024
MAX_VALUES = 100_000
"""The SDK converts each JSON value in Python, and every agent of the process waits meanwhile."""

AS_IT_IS = "tiny_harness.download"
"""The extension of a request whose answer is a file."""

_ENVELOPES = ("result", "task", "tasks", "statusUpdate", "status_update")


async def take_answer(response: httpx.Response, *, bounded: bool) -> None:
    """An httpx response hook. It also stops the redirects that must not be followed."""
    if response.headers.get("content-encoding", "identity") != "identity":
        raise Unreadable("the answer is compressed, which we did not ask for")
    if AS_IT_IS in response.request.extensions:
        return
    limit = MAX_CARD_BYTES if response.url.path.endswith(".json") else MAX_RESPONSE_BYTES
    body = _Capped(cast(httpx.AsyncByteStream, response.stream), limit if bounded else math.inf)
    is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
    response.stream = _Mended(body, is_stream=is_stream, bounded=bounded)
    if response.has_redirect_location and not _may_follow(response):
        await response.aread()
        response.raise_for_status()


def _may_follow(redirect: httpx.Response) -> bool:
    """Another origin must not get our headers, and httpx would turn a POST into a GET after a 302."""
    old, new = redirect.url, redirect.url.join(redirect.headers["location"])
    keeps_request = redirect.request.method == "GET" or redirect.status_code in (307, 308)
    return keeps_request and (old.scheme, old.netloc) == (new.scheme, new.netloc)


class _Capped(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, limit: float) -> None:
        self._stream, self._limit = stream, limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > self._limit:
                raise Unreadable(f"the answer is over {self._limit:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class _Mended(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, *, is_stream: bool, bounded: bool) -> None:
        self._stream, self._is_stream, self._bounded = stream, is_stream, bounded

    async def __aiter__(self) -> AsyncIterator[bytes]:
        original = httpx.Response(200, stream=self._stream)
        if not self._is_stream:
            yield self._mend(await original.aread())
            return
        async for name, data in parse_sse_stream(original):
            lines = self._mend(data.encode()).replace(b"\n", b"\ndata: ")
            yield b"event: %b\ndata: %b\n\n" % (name.encode(), lines)

    async def aclose(self) -> None:
        await self._stream.aclose()

    def _mend(self, text: bytes) -> bytes:
        try:
            answer: JsonValue = json.loads(text)
        except (ValueError, RecursionError):
            return text  # The SDK reports it.
        asks_approval = False
        for task in _tasks_in(answer):
            if isinstance(status := task.get("status"), dict):
                if "timestamp" in status:
                    status["timestamp"] = _in_utc(status["timestamp"])
                asks_approval |= _asks_approval(status)
            if self._bounded and isinstance(data := task.get("metadata"), dict) and TIMELINE_KEY in data:
                data[TIMELINE_KEY] = trimmed(data[TIMELINE_KEY])
        if self._bounded and len(text) > MAX_VALUES:
            _limit_values(answer)
        if not asks_approval:  # A string would hide from its check that the peer may have rounded a number.
            answer = quote_large_numbers(answer)
        # Half a surrogate pair is replaced, as protobuf would refuse the whole answer for it.
        return json.dumps(answer, ensure_ascii=False).encode(errors="replace")


def _tasks_in(answer: JsonValue) -> Iterator[JsonObject]:
    """The tasks and status updates, in either binding and version. Data parts are never entered."""
    if isinstance(answer, list):
        yield from (task for task in answer if isinstance(task, dict))
    elif isinstance(answer, dict):
        yield answer
        for key in _ENVELOPES:
            yield from _tasks_in(answer.get(key))


def _asks_approval(status: JsonObject) -> bool:
    if "required" not in str(status.get("state")).lower():
        return False
    text = json.dumps(status)
    return '"approval"' in text or adk.CONFIRM in text


def _in_utc(timestamp: JsonValue) -> str | None:
    """A time with no zone is read as UTC. One that cannot be read is left out, as nothing depends on it."""
    try:
        moment = datetime.fromisoformat(str(timestamp))
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat().replace("+00:00", "Z")
    except (ValueError, OverflowError):
        return None


def _limit_values(answer: JsonValue) -> None:
    count, unseen = 0, [answer]
    while unseen:
        if isinstance(value := unseen.pop(), dict | list):
            if (count := count + len(value)) > MAX_VALUES:
                raise Unreadable(f"the answer holds over {MAX_VALUES:,} JSON values")
            unseen.extend(value.values() if isinstance(value, dict) else value)
