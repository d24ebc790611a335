"""What a tool has returned, as text and files."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BufferedIOBase

from pydantic_core import to_json

from tiny_harness.task.files import File, written, written_files

_BYTES = (bytes, bytearray, memoryview, BufferedIOBase)


@dataclass(frozen=True)
class Returned:
    text: str
    files: Sequence[File] = ()
    private_files: Sequence[File] = ()
    """For the model only."""


class RawBytes(Exception):
    """The function has had its effect, but its result cannot be shown."""


def from_python(result: object) -> Returned:
    """A file may stand anywhere in the result. Its name takes its place."""
    if isinstance(result, str):
        return Returned(result)
    files: list[File] = []
    before = written_files.set(files)
    try:
        text = written(result) if isinstance(result, File) else to_json(result, fallback=_as_text).decode()
    except ValueError as error:
        if "utf-8 sequence" in str(error) or RawBytes.__name__ in str(error):
            raise RawBytes from None
        # The tool has had its effect. An error here would invite the model to call it again.
        text = repr(result)
    finally:
        written_files.reset(before)
    return Returned(text, files)


def _as_text(value: object) -> str:
    if isinstance(value, _BYTES):
        raise RawBytes
    return written(value) if isinstance(value, File) else str(value)
