"""Plain Python functions as tools."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated

import anyio
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from tiny_harness.agent.tools.arguments import invalid_arguments
from tiny_harness.agent.tools.lost_answers import is_lost_answer
from tiny_harness.agent.tools.returned import Returned, from_python
from tiny_harness.agent.tools.tool import OutcomeUnknown, Tool, ToolError, ToolUse
from tiny_harness.concurrency import Threads
from tiny_harness.errors import ConfigError
from tiny_harness.task.files import FILE_KEYWORD

Function = Callable[..., object]

_POLL_SECONDS = 0.1
_in_threads: list[str] = []
"""The key of each call that a thread is making. A thread outlives a time-out, and even its agent's reload."""


def function_tool(function: Function, threads: Threads, source: str | None = None) -> Tool:
    """A tool with the function's name and docstring, and a schema made from its signature."""
    try:
        name = function.__name__
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        use_names = [each.name for each in parameters if each.annotation in (ToolUse, ToolUse | None)]
        model = _arguments_model([each for each in parameters if each.name not in use_names])
        schema = model.model_json_schema(schema_generator=_WithoutFieldTitles)
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ConfigError(
            f"{getattr(function, '__name__', function)} cannot be a tool: {cause}. "
            "Use a named function whose parameters are named and have types that JSON can express."
        ) from error
    del schema["title"]
    blocking = not inspect.iscoroutinefunction(function)

    async def call(use: ToolUse) -> Returned:
        try:
            values = model.model_validate_json(to_json(use.arguments), context=use.files or None)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            raise invalid_arguments(problems) from None
        arguments = {field.alias or key: getattr(values, key) for key, field in model.model_fields.items()}
        filled = partial(function, **arguments, **dict.fromkeys(use_names, use))
        try:
            result = await threads.run(partial(_noted, use.idempotency_key, filled) if blocking else filled)
        except ToolError as error:
            if is_lost_answer(error):  # A time-out in kinder words is still a time-out.
                raise OutcomeUnknown(str(error)) from error
            raise
        return from_python(result)

    return Tool(
        name,
        inspect.getdoc(function) or "",
        schema,
        call,
        source,
        blocking=blocking,
        takes_files=f'"{FILE_KEYWORD}":true'.encode() in to_json(schema),
        stopped=_stopped,
    )


def _noted(key: str, function: Callable[[], object]) -> object:
    _in_threads.append(key)
    try:
        return function()
    finally:
        _in_threads.remove(key)


async def _stopped(use: ToolUse) -> None:
    while use.idempotency_key in _in_threads:  # noqa: ASYNC110 (The thread may be another event loop's.)
        await anyio.sleep(_POLL_SECONDS)


def _arguments_model(parameters: list[inspect.Parameter]) -> type[BaseModel]:
    fields: dict[str, tuple[object, object]] = {}
    for index, each in enumerate(parameters):
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError(f"{each.name} is {each.kind.description}")
        annotation = object if each.annotation is each.empty else each.annotation
        # Aliases let a parameter have a name that pydantic keeps for itself, such as `json` or `schema`.
        aliased = Annotated[annotation, Field(alias=each.name)]
        fields[f"field_{index}"] = (aliased, ... if each.default is each.empty else each.default)
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)  # pyright: ignore[reportCallIssue, reportArgumentType, reportUnknownVariableType]


class _WithoutFieldTitles(GenerateJsonSchema):
    """Titles only repeat the names, at the cost of tokens in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False
