"""Explains a syntax error in a file that a person wrote, or pasted from a web page or a chat."""

import re
import unicodedata

from tiny_harness.config.document import MCP_POINTER
from tiny_harness.config.secret_names import may_hold_a_secret

_WIDTH = 100
# Spaces, invisible marks, curly quotes and dashes, which look like plain characters or like nothing.
_LOOKALIKES = ("Zs", "Zl", "Zp", "Cf", "Cc", "Pi", "Pf", "Pd")


def explain_error(text: str, error: str) -> str:
    """What to add to tomllib's `error` about `text`."""
    if text.lstrip().startswith("{"):
        return f"It looks like JSON. Write the settings as TOML. {MCP_POINTER if 'mcp' in text else ''}"
    if place := re.search(r"line (\d+), column (\d+)\)$", error):
        number, column = int(place[1]), int(place[2])
    else:
        number, column = text.count("\n") + 1, len(text.rpartition("\n")[2]) + 1
    escapes = error.startswith(("Unescaped", "Invalid hex", "Escaped character"))
    hint = "Write a path that has backslashes in 'single quotes'. " if escapes else ""
    return hint + explain_line(text, number, column)


def explain_line(text: str, number: int, column: int) -> str:
    """Sentences that name what is odd at that place, and show the line. Both numbers count from 1."""
    line = "".join(text.split("\n")[number - 1 : number])
    if not line.strip(" \t"):
        return ""
    cause = _cause(line, column)
    if may_hold_a_secret(line):
        return f"{cause} The line is not shown, because it may hold a secret.".lstrip()
    start = max(0, min(column, len(line)) - _WIDTH + 20)
    part = line[start : start + _WIDTH].replace("\t", " ")
    return f"{cause} The line is: {visible(part).strip()}".lstrip()


def visible(text: str) -> str:
    """`text` with the number of each character that would show as nothing, or steer a terminal."""
    return "".join(char if char.isprintable() else f"<U+{ord(char):04X}>" for char in text)


def _cause(line: str, column: int) -> str:
    if re.match(r"\s*(```|~~~)", line):
        return "That is a Markdown fence. Remove it, and the one at the other end."
    at_the_place = line[column - 1 : column]
    suspects = [] if at_the_place.isascii() else [at_the_place]
    # A string that ends in a curly quote is reported at the end of its line.
    suspects += [
        char
        for char in at_the_place or line[::-1]
        if unicodedata.category(char) in _LOOKALIKES and char not in " \t-"
    ]
    if not suspects:
        return ""
    name = unicodedata.name(suspects[0], "a control character").lower()
    return f"It has the character U+{ord(suspects[0]):04X} ({name}). Type a plain one, or remove it."
