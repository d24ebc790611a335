"""Lifting the files out of a large request, before anything parses it.

Each parser on a request's way would hold up the event loop for every megabyte of base64. So a file is
decoded once, here, and a short random token takes its place in the JSON.
"""

import base64
import re
import secrets

import anyio
from pydantic import JsonValue
from pydantic_core import from_json

from tiny_harness.web.limits import Refusal

Buffer = bytes | bytearray

SMALL_REQUEST = 1024 * 1024
"""Up to this size, a request is parsed as it is."""

_SMALLEST_FILE = 8 * 1024
_DECODED_AT_ONCE = 256 * 1024
_A2A_KEYS = ("raw", "bytes", "fileWithBytes", "file_with_bytes")
# What each protocol calls a file's bytes. Some put the start of a data URL before them.
_START = re.compile(
    rb'"(?:raw|bytes|(?P<twice>fileWithBytes|file_with_bytes)|url|file_data|data|value)"'
    rb'\s*+:\s*+"(?:data:[^",]{0,200},)?'
)


class Uploads:
    def __init__(self, max_other_bytes: float) -> None:
        """`max_other_bytes` bounds all of the request that is not a file."""
        self._max_other_bytes = max_other_bytes
        self._files: dict[bytes, bytes] = {}

    def is_large(self, body: Buffer) -> bool:
        return len(body) > min(SMALL_REQUEST, self._max_other_bytes)

    async def lift(self, body: Buffer) -> bytes:
        """The body without its files."""
        rest, done = bytearray(), 0
        while match := _START.search(body, done, done + self._room(body, rest)):
            start, end = match.end(), max(match.end(), body.find(b'"', match.end()))
            data = await _decoded(body, start, end) if end - start >= _SMALLEST_FILE else None
            if data is not None:
                stand_in = base64.b64encode(token := secrets.token_bytes(24))
                if match["twice"]:
                    # A2A 0.3 over HTTP+JSON, where the SDK encodes a file twice.
                    data, stand_in = await _decoded(data, 0, len(data)) or data, base64.b64encode(stand_in)
                self._files[token] = data
                rest += body[done:start] + stand_in
            elif end - done <= self._room(body, rest):
                rest += body[done:end]
            else:
                break
            done = end
        if len(body) - done > self._room(body, rest):
            raise self._refusal()
        return bytes(rest + body[done:])

    def take(self, decoded: bytes) -> bytes:
        """The bytes of a file, given what the parsed request has in their place."""
        return self._files.pop(decoded, decoded)

    def require_all_taken(self) -> None:
        """What looked like a file may have stood anywhere, and must not reach the task as a token."""
        if self._files:
            raise Refusal(413, "A large request may have long base64 text only in its files. Send it as one.")

    def _room(self, body: Buffer, rest: bytearray) -> int:
        return int(min(len(body), self._max_other_bytes - len(rest)))

    def _refusal(self) -> Refusal:
        return Refusal(
            413,
            f"Apart from its files, the request is over the limit of {self._max_other_bytes} bytes. "
            "Send less, and send each file as valid base64.",
        )


async def mend_files(body: JsonValue) -> bool:
    """Rewrite the base64 of an A2A message's files in the one form that the SDK reads right.

    From any other it would drop what it does not know, and go on with wrong bytes. False if there is no file.
    """
    match body:
        case {"params": {"message": dict(message)}} | {"message": dict(message)}:
            parts = message.get("parts", message.get("content"))
        case _:
            return False
    has_files = False
    for part in parts if isinstance(parts, list) else ():
        holder = part.get("file", part) if isinstance(part, dict) else None
        for key in _A2A_KEYS:
            if isinstance(holder, dict) and isinstance(text := holder.get(key), str):
                holder[key], has_files = await _mended(text, twice=key in _A2A_KEYS[2:]), True
    return has_files


async def _mended(text: str, *, twice: bool) -> str:
    bare = "".join((text.partition(",")[2] if text.startswith("data:") else text).split()).encode()
    if (data := await _decoded(bare, 0, len(bare))) is None:
        raise ValueError("a file's bytes are not valid base64.")
    if twice:
        data = base64.b64encode(await _decoded(data, 0, len(data)) or data)
    return base64.b64encode(data).decode()


async def _decoded(body: Buffer, start: int, end: int) -> bytes | None:
    """In either alphabet, padded or not, and with the escapes and line breaks that some encoders add."""
    pieces: list[bytes] = []
    try:
        if body.find(b"\\", start, end) >= 0:
            body = from_json(b'"%b"' % body[start:end]).encode().translate(None, b"\r\n")
            start, end = 0, len(body)
        for at in range(start, end, _DECODED_AT_ONCE):
            await anyio.sleep(0.002 if pieces else 0)  # Threads get their turn only while the loop waits.
            text = body[at : min(at + _DECODED_AT_ONCE, end)]
            pieces.append(base64.b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True))
    except ValueError:
        return None
    return b"".join(pieces)
