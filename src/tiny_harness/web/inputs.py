"""Reading a request's query or body as a model, with a refusal that names the wrong field."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import Request

from tiny_harness.web.limits import Refusal

T = TypeVar("T", bound=BaseModel)


class Input(BaseModel):
    """A misspelled filter must not pass for none."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


def from_query(kind: type[T], request: Request) -> T:
    if twice := [name for name in request.query_params if len(request.query_params.getlist(name)) > 1]:
        raise Refusal(400, f"The query has {twice[0]:.100} more than once. Give one value for it.")
    try:
        return kind.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise _refusal(error, "query", kind) from None


async def from_body(kind: type[T], request: Request) -> T:
    try:
        return kind.model_validate_json(await request.body() or b"{}")
    except ValidationError as error:
        raise _refusal(error, "body", kind) from None


def _refusal(error: ValidationError, part: str, kind: type[BaseModel]) -> Refusal:
    first = error.errors()[0]
    place = f"'s {first['loc'][0]!s:.100}" if first["loc"] else ""
    cause = first["msg"].removeprefix("Value error, ").rstrip(".")
    return Refusal(400, f"The {part}{place} is wrong: {cause}. It takes {', '.join(kind.model_fields)}.")
