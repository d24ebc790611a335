"""What a tool has returned, as text and files."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import to_json

from tiny_harness.task.files import File

_BYTES = (bytes, bytearray, memoryview)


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

    def take(value: object) -> str:
        if isinstance(value, File):
            files.append(value)
            return value.name
        return str(value)

    if isinstance(result, _BYTES):
        raise RawBytes
    try:
        text = (
            take(result)
            if isinstance(result, File)
            else to_json(result, fallback=take, context=take).decode()
        )
    except ValueError as error:
        if "utf-8 sequence" in str(error):  # Bytes inside it that are not text.
            raise RawBytes from None
        # The tool has had its effect. An error here would invite the model to call it again.
        text = repr(result)
    return Returned(text, files)
