"""Reading a plugin's files without leaving its folder."""

import json
from pathlib import Path

from pydantic import JsonValue, ValidationError

from tiny_harness.config.syntax import explain_line

MAX_FILE_BYTES = 1024 * 1024


def inside(root: Path, path: str | Path) -> Path:
    """The path with its links followed. Raises ValueError if that is not under `root`."""
    try:
        resolved = (root / path).resolve()
    except RuntimeError as error:  # A loop of links, before Python 3.13.
        raise ValueError(str(error)) from None
    if not resolved.is_relative_to(root.resolve()):
        raise ValueError(f"{path} leads outside the folder {root.name}")
    return resolved


def read_text(root: Path, path: str | Path) -> str:
    file = inside(root, path)
    if not file.is_file():
        raise ValueError(f"there is no file {path}")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None


def read_json(root: Path, path: str) -> JsonValue:
    text = read_text(root, path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {_explain_syntax(error)}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _explain_syntax(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not before and not after:
        return "the file is empty"
    if after.startswith(("//", "/*", "#")):
        cause = "it cannot have comments"
    elif before.endswith(",") and after.startswith(("}", "]")):
        cause = "a comma stands before a closing bracket"
    else:
        cause = error.msg
    line = explain_line(error.doc, error.lineno, error.colno)
    return f"{cause} (at line {error.lineno}, column {error.colno}). {line}"


def explain(error: Exception) -> str:
    """One line, without the input that pydantic would quote."""
    if not isinstance(error, ValidationError):
        return " ".join(str(error).split())
    return "; ".join(
        f"{'.'.join(map(str, each['loc']))}: {each['msg']}".removeprefix(": ") for each in error.errors()
    )
