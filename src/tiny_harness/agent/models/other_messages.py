"""Our turns as pydantic-ai's messages, and its replies as ours."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, JsonValue, TypeAdapter
from pydantic_ai import messages as ai

from tiny_harness.agent.models.history import ModelTurn, PromptTurn
from tiny_harness.agent.models.json_fields import list_at, text_at
from tiny_harness.agent.models.output import Output
from tiny_harness.task.files import Attachment
from tiny_harness.task.transcript import Reply, ToolCall, Usage

_Part = ai.TextPart | ai.ThinkingPart | ai.ToolCallPart
_PARTS = TypeAdapter(list[Annotated[_Part, Field(discriminator="part_kind")]])


def write(turns: Sequence[PromptTurn]) -> list[ai.ModelMessage]:
    written: list[ai.ModelMessage] = []
    for turn in turns:
        if isinstance(turn, ModelTurn):
            provider = text_at(turn.kept, "provider") or None
            written.append(ai.ModelResponse([*_said(turn)], provider_name=provider))
        if parts := [*_heard(turn)]:
            # Results and a message that follows them are one turn, as some APIs insist that roles alternate.
            before = written.pop() if written and isinstance(written[-1], ai.ModelRequest) else None
            earlier = before.parts if isinstance(before, ai.ModelRequest) else ()
            written.append(ai.ModelRequest([*earlier, *parts]))
    return written


def _said(turn: ModelTurn) -> Iterator[_Part]:
    """The parts as they came, if we have them: thinking must keep its place among the others."""
    parts = _PARTS.validate_python(list_at(turn.kept, "parts"))
    if not parts or sum(isinstance(part, ai.ToolCallPart) for part in parts) != len(turn.calls):
        parts = [*([ai.TextPart(turn.text)] if turn.text else []), *(ai.ToolCallPart("") for _ in turn.calls)]
    calls = iter(turn.calls)
    for part in parts:
        if isinstance(part, ai.ToolCallPart):
            call = next(calls)
            yield replace(part, tool_name=call.name, args=call.parsed, tool_call_id=call.id)
        else:
            yield part


def _heard(turn: PromptTurn) -> Iterator[ai.ModelRequestPart]:
    if not isinstance(turn, ModelTurn):
        yield ai.UserPromptPart(_content(turn.text, turn.files))
        return
    for call in turn.calls:
        outcome = "failed" if call.failed else "success"
        yield ai.ToolReturnPart(call.name, _content(call.result, call.files), call.id, outcome=outcome)


def _content(text: str, files: Sequence[Attachment]) -> str | list[str | ai.BinaryContent]:
    binary = [ai.BinaryContent(f.data or b"", media_type=f.media_type, identifier=f.short_id) for f in files]
    return [text, *binary] if binary else text


def take(event: ai.ModelResponseStreamEvent, output: Output) -> None:
    """Stream the event's text, and count the rest against the limits of a reply."""
    match event:
        case ai.PartStartEvent(part=ai.TextPart(content=text)):
            output.say(text)
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
            output.say(text)
        case ai.PartStartEvent(part=ai.ThinkingPart(content=text)):
            output.count(text)
        case ai.PartDeltaEvent(delta=ai.ThinkingPartDelta(content_delta=thought)):
            output.count(thought or "")
        case ai.PartStartEvent(part=ai.ToolCallPart() as call):
            output.count(call.tool_name + str(call.args or ""))
        case ai.PartDeltaEvent(delta=ai.ToolCallPartDelta() as delta):
            output.count(str(delta.args_delta or ""))
        case _:
            pass


def read(response: ai.ModelResponse, text: str, stop: Literal["done", "cut_off", "refused"]) -> Reply:
    calls = tuple(ToolCall(c.tool_name, _arguments(c), c.tool_call_id) for c in response.tool_calls)
    used = response.usage
    usage = Usage(used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens)
    parts = [
        replace(part, args=None) if isinstance(part, ai.ToolCallPart) else part
        for part in response.parts
        if isinstance(part, _Part)
    ]
    if not any(isinstance(part, ai.ThinkingPart) or part.provider_details for part in parts):
        return Reply(text, calls, usage, stop)
    kept: list[JsonValue] = _PARTS.dump_python(parts, mode="json", exclude_none=True)
    return Reply(text, calls, usage, stop, {"provider": response.provider_name, "parts": kept})


def _arguments(call: ai.ToolCallPart) -> str:
    """Text stays as the model wrote it, even if it is not valid JSON."""
    return call.args if isinstance(call.args, str) else call.args_as_json_str()
