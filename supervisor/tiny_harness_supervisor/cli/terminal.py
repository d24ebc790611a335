"""Keeps other people's text from steering the terminal."""

import json
import re

# C0 and C1 controls but tab and line feed, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` without control characters. An escape sequence loses its ESC and shows as plain text."""
    return _UNSAFE.sub("", text)


def print_json(value: object) -> None:
    from pydantic_core import to_jsonable_python

    # It escapes all but ASCII, so no control character gets through.
    print(json.dumps(to_jsonable_python(value), indent=2))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())
