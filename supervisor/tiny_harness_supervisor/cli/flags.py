"""Flags that several commands take, and the overrides that they make."""

import getpass
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

from cyclopts import Parameter

from tiny_harness.config.addresses import split_bind
from tiny_harness.errors import ConfigError

if TYPE_CHECKING:
    from tiny_harness.operations import fleet
    from tiny_harness.web.identity import Resolver

Files = Annotated[Path, Parameter(name="FILE", help="Agent files. A folder stands for its TOML files.")]
StateDir = Annotated[
    Path | None, Parameter(help="The state folder. By default $STATE_DIRECTORY, else .tiny-harness here.")
]
Bind = Annotated[str | None, Parameter(help="The HOST:PORT to listen at. Port 0 picks a free one.")]
BaseUrl = Annotated[str | None, Parameter(help="The URL at which callers reach this service.")]
Model = Annotated[str | None, Parameter(help="openai:NAME or anthropic:NAME, in place of the files' models.")]
ModelUrl = Annotated[str | None, Parameter(help="The base URL of the server that has --model.")]
Participant = Annotated[
    str | None,
    Parameter(
        help="module:function or file.py:function, which says who made a request, in place of the header."
    ),
]
Operator = Annotated[str | None, Parameter(help="Who you are, for the record. By default your login name.")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print JSON.")]
TaskId = Annotated[str, Parameter(name="ID", help="The task's id.")]
LogFormat = Annotated[
    Literal["json", "text"] | None, Parameter(help="By default text on a terminal, else json.")
]


def overrides(
    state_dir: Path | None = None,
    bind: str | None = None,
    model: str | None = None,
    model_url: str | None = None,
) -> dict[str, object]:
    """Each flag is checked here, so that its mistake is told once and not as a mistake in every file."""
    tables: dict[str, object] = {"state_dir": state_dir} if state_dir else {}
    if bind is not None:
        try:
            split_bind(bind)
        except ValueError as error:
            raise ConfigError(f"--bind {error}") from None
        tables["server"] = {"bind": bind}
    if model is not None:
        provider, _, name = model.partition(":")
        if provider not in ("openai", "anthropic") or not name:
            raise ConfigError(f'--model must be openai:NAME or anthropic:NAME, not "{model}".')
        url = checked_url("--model-url", model_url)
        tables[provider] = {"model": name, "base_url": url} if url else {"model": name}
    elif model_url is not None:
        raise ConfigError("--model-url needs --model, such as --model openai:NAME.")
    return tables


def checked_url(flag: str, url: str | None) -> str | None:
    from pydantic import TypeAdapter, ValidationError

    from tiny_harness.config import values

    try:
        return None if url is None else TypeAdapter[str](values.BaseUrl).validate_python(url)
    except ValidationError as error:
        raise ConfigError(f"{flag} {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None


def checked_id(flag: str, value: str) -> str:
    from tiny_harness.config.values import MAX_ID_LENGTH, is_valid_id

    if not (value and is_valid_id(value)):
        raise ConfigError(f"{flag} must be 1 to {MAX_ID_LENGTH} printable characters.")
    return value


def operator(participant: str | None) -> "fleet.Operator":
    from tiny_harness.operations import fleet
    from tiny_harness.task import people

    try:
        name = getpass.getuser() if participant is None else participant
    except (KeyError, OSError):  # A container may run under a user id that has no name.
        name = f"uid:{os.getuid()}"
    return fleet.Operator(people.Participant(checked_id("--participant", name)), "command")


def seconds(flag: str, duration: str | None) -> float | None:
    from pydantic import TypeAdapter, ValidationError

    from tiny_harness.config.values import Seconds

    try:
        return None if duration is None else TypeAdapter[float](Seconds).validate_python(duration)
    except ValidationError:
        raise ConfigError(f"{flag} must be a duration such as 30m, 12h or 7d, and at most 3650d.") from None


def resolver(name: str) -> "Resolver":
    from tiny_harness.config.imports import import_function

    sys.path.append(os.getcwd())  # As with `python -m`, a module here can be named; last, to shadow nothing.
    try:
        return cast("Resolver", import_function(name, takes="a request"))
    except ConfigError as error:
        raise ConfigError(f"--participant: {error}") from None
