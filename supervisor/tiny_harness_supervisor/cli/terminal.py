"""Keeps other people's text from steering the terminal."""

import json
import re

# C0 and C1 controls but tab and line feed, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Python counts these fillers, joiners and variation selectors as printable, but they show nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def printable(text: str) -> str:
    """`text` without control characters. An escape sequence loses its ESC and shows as plain text."""
    return _UNSAFE.sub("", text)


def spelled_out(text: str) -> str:
    """`text` on one line, with each invisible character as its JSON escape."""
    return "".join(json.dumps(char)[1:-1] if _is_invisible(char) else char for char in text)


def _is_invisible(char: str) -> bool:
    return not char.isprintable() or bool(_BLANK.match(char))
