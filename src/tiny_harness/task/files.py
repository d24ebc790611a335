"""A file, and what a task remembers of one. Its bytes are stored apart from the task."""

import hashlib
import json
import mimetypes
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Self

from pydantic import Field
from pydantic.dataclasses import dataclass
from pydantic_core import CoreSchema, core_schema

MAX_FILES = 100
"""Of one result, and of a task's artifacts."""
MAX_BYTES = 64 * 1024 * 1024
"""Of the files of one result."""
MAX_URL = 8000
FILE_KEYWORD = "x-file"
"""Marks the places in a tool's schema where a string names a file."""
UNKNOWN_TYPE = "application/octet-stream"

_NAME_BYTES = 200
_SHORT_ID = 8
_MEDIA_TYPE = re.compile(r"[a-z0-9][\w!#$&^.+-]{0,126}/[a-z0-9][\w!#$&^.+-]{0,126}", re.ASCII)
_TEXT_TYPE = re.compile(r"text/|application/([\w.-]+[+-])?(jsonl?|xml|yaml|toml)$")
_OFFICE = "application/vnd.openxmlformats-officedocument"
# Python's own table, so that the machine's makes no difference.
_TYPES = mimetypes.MimeTypes().types_map[True] | {
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".odt": "application/vnd.oasis.opendocument.text",
    ".ods": "application/vnd.oasis.opendocument.spreadsheet",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
    ".toml": "application/toml",
    ".jsonl": "application/jsonl",
    ".log": "text/plain",
    ".md": "text/markdown",
    ".jfif": "image/jpeg",
    ".webp": "image/webp",
    ".m4a": "audio/mp4",
    ".ogg": "audio/ogg",
}


written_files: ContextVar[list["File"] | None] = ContextVar("written_files", default=None)
"""Collects the files of a value that is written as JSON. Pydantic's own context is for the user's code."""


class File:
    """A tool returns one, or takes one as a parameter, which the model fills in with a file's name.

    The name is made safe to join to a folder. Without a media type, the name's ending decides.
    """

    # Not a dataclass, which pydantic would write out with its bytes.
    __slots__ = ("data", "media_type", "name")

    def __init__(self, name: str, data: bytes, media_type: str = "") -> None:
        self.name, self.media_type = _described(name, media_type)
        try:
            self.data = data if type(data) is bytes else bytes(memoryview(data))
        except TypeError:
            raise TypeError("A File's data must be bytes. For text, pass text.encode().") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(self._fields)

    def __repr__(self) -> str:
        return f"File({self.name!r}, <{len(self.data):,} bytes>, {self.media_type!r})"

    @property
    def _fields(self) -> tuple[str, str, bytes]:
        return self.name, self.media_type, self.data

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        """In JSON it is a name. Reading looks that up in the context."""

        def read(value: object, info: core_schema.ValidationInfo[Mapping[str, File] | None]) -> File:
            found = (info.context or {}).get(value) if isinstance(value, str) else value
            if not isinstance(found, File):
                raise ValueError("must be the name of a file")
            return found

        serializer = core_schema.plain_serializer_function_ser_schema(written, when_used="json")
        return core_schema.with_info_plain_validator_function(read, serialization=serializer)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> dict[str, object]:
        return dict(FILE_SCHEMA)


def written(file: File) -> str:
    if (files := written_files.get()) is not None:
        files.append(file)
    return file.name


FILE_SCHEMA: Mapping[str, str | bool] = {
    "type": "string",
    "description": "A file's name, or its id if two have that name.",
    FILE_KEYWORD: True,
}


@dataclass(frozen=True)
class Attachment:
    """A file of a message or of a result, or a link to one."""

    id: str
    """A digest, so the same file has the same id."""
    name: str
    media_type: str
    size: int = 0
    url: str | None = None
    """Of a link. It is passed on, and never fetched."""
    is_private: bool = False
    """It is for the model, and no caller gets it."""
    data: bytes | None = Field(default=None, exclude=True, repr=False)
    """Only on its way to the store, or to a model that can read it."""

    @classmethod
    def of(cls, file: File, *, is_private: bool = False) -> Self:
        """It blocks while it reads the bytes."""
        digest = _digest(file.name, file.media_type, file.data)
        return cls(digest, file.name, file.media_type, len(file.data), None, is_private, file.data)

    @classmethod
    def link(cls, url: str, name: str, media_type: str) -> Self:
        name, media_type = _described(name or re.split("[?#]", url)[0], media_type)
        return cls(_digest(name, media_type, url.encode()), name, media_type, url=url)

    @property
    def short_id(self) -> str:
        return self.id[:_SHORT_ID]

    @property
    def is_text(self) -> bool:
        return bool(_TEXT_TYPE.match(self.media_type))

    @property
    def label(self) -> str:
        """How a model is told of it."""
        name = json.dumps(self.name, ensure_ascii=False)
        if self.url:
            return f"[Link {name} ({self.media_type}, id {self.short_id}): {json.dumps(self.url)}]"
        return f"[File {name} ({self.media_type}, {self.size:,} bytes, id {self.short_id})]"


def is_among_types(media_type: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(media_type, pattern) for pattern in patterns)


def _described(name: str, media_type: str) -> tuple[str, str]:
    last = re.split(r"[/\\]", unicodedata.normalize("NFC", name[-4096:]))[-1].replace(":", "_")
    shown = "".join(c if c.isprintable() else " " if c.isspace() else "" for c in last).strip(". ")
    # The end is kept, as that says what kind of file it is.
    name = shown.encode()[-_NAME_BYTES:].decode(errors="ignore").lstrip(". ")
    media_type = media_type.partition(";")[0].strip().lower()
    if media_type == UNKNOWN_TYPE or not _MEDIA_TYPE.fullmatch(media_type):
        media_type = _TYPES.get("." + name.lower().rpartition(".")[2], UNKNOWN_TYPE)
    media_type = "image/jpeg" if media_type == "image/jpg" else media_type
    return name or "file" + next((end for end, each in _TYPES.items() if each == media_type), ""), media_type


def _digest(name: str, media_type: str, content: bytes) -> str:
    digest = hashlib.sha256(f"{name}/{media_type}\n".encode())
    digest.update(content)
    return digest.hexdigest()[:32]
