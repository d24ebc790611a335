"""How large a JSON text is, found without parsing it."""

import re
from itertools import accumulate

VALUE_BYTES = 64
"""What a value weighs beside its text. It takes about that much memory, and is slow to convert."""

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_OTHER_BYTES = bytes(set(range(256)) - set(b"[]{},"))


def punctuation(text: bytes) -> bytes:
    """The brackets and commas that stand outside strings.

    Their number is that of the values, with each list and object counted twice, as those cost the most.
    """
    return _STRING.sub(b"", text).translate(None, _OTHER_BYTES)


def depth(marks: bytes) -> int:
    """How deeply a text with this `punctuation` nests."""
    return max(accumulate(1 if mark in b"[{" else -1 for mark in marks.replace(b",", b"")), default=0)


def weigh(text: bytes) -> int:
    return len(text) + VALUE_BYTES * len(punctuation(text))
