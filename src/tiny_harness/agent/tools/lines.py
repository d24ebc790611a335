"""The bytes that an MCP server sends, as whole lines of text that a strict JSON parser accepts."""

import re
from collections.abc import AsyncIterable, AsyncIterator

MAX_MESSAGE_BYTES = 64 * 1024 * 1024

_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_HALF_A_PAIR = re.compile(rf"{_HIGH}(?!{_LOW})|{_LOW}(?<!{_HIGH}{_LOW})")


class LineTooLong(Exception):
    def __init__(self) -> None:
        super().__init__(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB")


async def whole_lines(chunks: AsyncIterable[bytes]) -> AsyncIterator[str]:
    """As many whole lines at a time as have arrived, with their line ends."""
    pending = bytearray()
    async for chunk in chunks:
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if len(pending) + (end or len(chunk)) > MAX_MESSAGE_BYTES:
            raise LineTooLong
        if end:
            yield (pending + chunk[:end]).decode(errors="replace")
            pending.clear()
        pending += chunk[end:]
    if pending:
        yield pending.decode(errors="replace")


def without_half_pairs(json_text: str) -> str:
    """JavaScript leaves half a surrogate pair when it cuts text in an emoji. The SDK refuses the message."""
    if not _SURROGATE.search(json_text):
        return json_text
    # Escaped backslashes are spelled another way first, so that every backslash begins an escape.
    return _HALF_A_PAIR.sub(r"\\ufffd", json_text.replace("\\\\", "\\u005c"))
