"""The kinds of value that settings have.

A validator's message follows the key's name. It never repeats a value that could be a pasted secret.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    HttpUrl,
    PlainValidator,
    Strict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
)

from tiny_harness.config.addresses import split_bind
from tiny_harness.config.marks import Mark
from tiny_harness.config.origin import Origin

MAX_ID_LENGTH = 256
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d) ?"
_LONGEST = 3650 * 86400
_AGENT_ID = r"[a-z0-9][a-z0-9-]{0,62}"


def _seconds(value: object) -> float:
    seconds = None
    match value:
        case bool():
            pass
        case int() | float():
            seconds = value
        case timedelta():
            seconds = value.total_seconds()
        case str() if re.fullmatch(f"(?:{_DURATION_PART})+", value):
            seconds = sum(float(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(_DURATION_PART, value))
        case str() if value.startswith("P"):
            with suppress(ValidationError):
                seconds = TypeAdapter(timedelta).validate_python(value).total_seconds()
        case _:
            pass
    if seconds is None:
        raise ValueError('must be a number of seconds, or a duration such as "30s", "5m", "2h" or "30d".')
    if not 0.001 <= seconds <= _LONGEST:
        raise ValueError('must be between "1ms" and "3650d".')
    return float(seconds)


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or value == "" or re.search(r"[\x00-\x1f\x7f-\x9f]", str(value)):
        raise ValueError("must be a path, in quotes. Write one that has backslashes in 'single quotes'.")
    return Origin.of(info).resolve(value)


def _folder(path: Path) -> Path:
    if not os.path.isdir(path):
        raise ValueError(f"names {path}, which is not a folder. Paths start at the settings file's folder.")
    return path


def _object_name(value: str, info: ValidationInfo) -> str:
    place, _, name = value.rpartition(":")
    if name.isidentifier() and place.endswith(".py"):
        path = Origin.of(info).resolve(place)
        if not os.path.isfile(path):
            raise ValueError(f"names {path}, which is not a file. Paths start at the settings file's folder.")
        return f"{path}:{name}"
    if name.isidentifier() and all(part.isidentifier() for part in place.split(".")):
        return value
    raise ValueError('must look like "file.py:name" or "package.module:name".')


def _object_or_schema(value: str, info: ValidationInfo) -> str:
    if value.lower().endswith(".json"):
        return str(Origin.of(info).resolve(value))
    if ":" not in value:
        raise ValueError('must name a type, as "file.py:Name", or a JSON Schema file that ends in .json.')
    return _object_name(value, info)


def _plugin(value: object, info: ValidationInfo) -> Path | str:
    path = _path(value, info)
    if isinstance(value, str) and re.search(r":|\.py$", value) and not os.path.isdir(path):
        return _object_name(value, info)
    return _folder(path)


def _url(value: str) -> str:
    try:
        url = HttpUrl(value)
    except ValidationError:
        url = None
    # HttpUrl repairs text that HTTP clients would refuse, so the text itself is checked too.
    if url is None or not re.fullmatch(r"https?://[^/\s\\][^\s\\]*", value) or not value.isprintable():
        raise ValueError('must be an http or https URL, such as "https://example.com/path".')
    if url.username or url.password:
        raise ValueError("has a user name or password in it. Secrets never stand in a file: remove it.")
    return value


def _base_url(value: str) -> str:
    if "?" in value or "#" in value:
        raise ValueError("must not have a query or a fragment, because paths are added to it.")
    return value.rstrip("/")


def _origin(value: str) -> str:
    if value != "*" and urlsplit(value := _base_url(_url(value))).path:
        raise ValueError('must be an origin with no path, such as "https://app.example.com", or "*".')
    return value


def _bind(value: str) -> str:
    split_bind(value)
    return value


def is_valid_id(text: str) -> bool:
    return len(text) <= MAX_ID_LENGTH and text.isprintable()


def _participant_id(value: str) -> str:
    if not (value and is_valid_id(value)):
        raise ValueError(f"must be 1 to {MAX_ID_LENGTH} printable characters.")
    return value


def _person(value: str) -> str:
    name = value.removeprefix("role:")
    if not (name and name == name.strip() and name.isprintable()):
        raise ValueError('must be a participant\'s id, "role:NAME" or "*", with no space around the name.')
    if name == value and re.match(r"roles? *:", value, re.IGNORECASE):
        raise ValueError('would be taken for a participant\'s id. Write a role as "role:NAME".')
    if "${" in value:
        raise ValueError("would be taken for an id or a role, as it is written.")
    if "*" in value and value != "*":
        raise ValueError('is not a glob. List each id and role, or write "*" alone for everyone.')
    return value


def _matching(pattern: str, otherwise: str) -> Callable[[str], str]:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(otherwise)
        return value

    return check


_agent_id = _matching(
    _AGENT_ID, 'must be 1 to 63 lower-case letters, digits and hyphens, such as "front-desk".'
)
_name = _matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}", 'must be letters, digits, ".", "_" and "-".')
_server_name = _matching(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", 'must be 1 to 63 letters, digits, "_" and "-".')
_header_name = _matching(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", "is not a valid header name.")
_header_value = _matching(r"[ -~]*", "must be one line of ASCII text.")
_source = _matching(
    r"user\.id|user\.claims\..+|idempotency_key|callback_url",
    'must be "user.id", "user.claims.NAME", "idempotency_key" or "callback_url".',
)
_media_types = _matching(
    r"\*/\*|[a-z0-9][\w.+-]*/[\w.+*-]+", 'must be a media type, such as "image/*" or "application/pdf".'
)
# Twenty letters and digits in a row are a key, not a word of a variable's name.
_variable = _matching(
    r"(?!\w*[A-Za-z0-9]{20})[A-Za-z_][A-Za-z0-9_]{0,127}",
    'must be the name of an environment variable, such as "SERVICE_TOKEN", not the secret itself.',
)

Flag = Annotated[bool, Strict()]
Count = Annotated[int, Strict(), Field(ge=1, le=2**31 - 1)]
Dollars = Annotated[float, Strict(), Field(gt=0, le=1e9)]
Text = Annotated[str, Field(min_length=1)]
Seconds = Annotated[
    float,
    BeforeValidator(_seconds),
    WithJsonSchema(
        {
            "type": ["number", "string"],
            "minimum": 0.001,
            "maximum": _LONGEST,
            "pattern": f"^(?:P.+|(?:{_DURATION_PART})+)$",
        }
    ),
]
FilePath = Annotated[
    Path, BeforeValidator(_path), WithJsonSchema({"type": "string", "minLength": 1}), Mark.PATH
]
Folder = Annotated[FilePath, AfterValidator(_folder)]
ObjectName = Annotated[str, AfterValidator(_object_name), Mark.PATH_OR_MODULE]
PluginName = Annotated[
    Path | str,
    PlainValidator(_plugin),
    WithJsonSchema({"type": "string", "minLength": 1}),
    Mark.PATH_OR_MODULE,
]
Url = Annotated[str, AfterValidator(_url), Mark.URL]
BaseUrl = Annotated[Url, AfterValidator(_base_url)]
WebOrigin = Annotated[str, AfterValidator(_origin), Mark.PUBLIC_URL]
ModelName = Annotated[Text, Mark.MODEL]
HostAndPort = Annotated[str, AfterValidator(_bind)]
AgentId = Annotated[str, AfterValidator(_agent_id), Field(json_schema_extra={"pattern": f"^{_AGENT_ID}$"})]
Name = Annotated[str, AfterValidator(_name)]
ServerName = Annotated[str, AfterValidator(_server_name)]
Variable = Annotated[str, AfterValidator(_variable)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
Headers = dict[HeaderName, Annotated[str, AfterValidator(_header_value)]]
People = tuple[Annotated[str, AfterValidator(_person)], ...]
ParticipantId = Annotated[str, AfterValidator(_participant_id)]
MediaTypes = Annotated[str, AfterValidator(lambda text: text.lower()), AfterValidator(_media_types)]
ObjectOrSchema = Annotated[str, AfterValidator(_object_or_schema), Mark.PATH_OR_MODULE]
BoundSource = Annotated[str, AfterValidator(_source)]
