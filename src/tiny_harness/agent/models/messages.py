"""Anthropic's Messages API."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence

from pydantic import JsonValue

from tiny_harness.agent.models.dialect import Prompt, without_empty
from tiny_harness.agent.models.endings import ending, later_reason
from tiny_harness.agent.models.files import PDF, encoded
from tiny_harness.agent.models.history import ModelTurn, PromptTurn, UserTurn
from tiny_harness.agent.models.json_fields import number_at, object_at, objects_at, text_at
from tiny_harness.agent.models.output import Output
from tiny_harness.agent.models.quirks import WITHOUT_REASONING, Quirk
from tiny_harness.agent.models.structured import closed
from tiny_harness.task.files import Attachment
from tiny_harness.task.transcript import JsonObject, Reply, ToolCall, Usage

NAME: str = "messages"
PATH: str = "/v1/messages"
BINDS_PREFIX: bool = True
QUIRKS: Quirk = Quirk.PLAIN_PARAMETER_NAMES
VERSION = "2026-10-21"

_DEFAULT_MAX_TOKENS = 16_000
_CACHE_UP_TO_HERE: JsonObject = {"cache_control": {"type": "ephemeral"}}
_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_NEAREST_EFFORT = {"none": "low", "minimal": "low"}
_COUNTS = (*_INPUT_COUNTS, "output_tokens")
_THINKING = ("thinking", "redacted_thinking")


def write(prompt: Prompt) -> dict[str, object]:
    tools = [
        {"name": t.name, "description": t.description, "input_schema": t.parameters} for t in prompt.tools
    ]
    cannot_think = prompt.quirks & (Quirk.NO_ADAPTIVE_THINKING | WITHOUT_REASONING)
    thinks = prompt.effort not in (None, "none") and not cannot_think
    schema = prompt.output_schema and closed(prompt.output_schema)
    return without_empty(
        {
            "model": prompt.model,
            "max_tokens": prompt.max_output_tokens or _DEFAULT_MAX_TOKENS,
            "tools": tools,
            "system": prompt.instructions and [_text(prompt.instructions) | _CACHE_UP_TO_HERE],
            "messages": _messages(prompt.turns),
            "output_config": without_empty(
                {
                    "effort": prompt.effort and _NEAREST_EFFORT.get(prompt.effort, prompt.effort),
                    "format": schema and {"type": "json_schema", "schema": schema},
                }
            ),
            "thinking": {"type": "adaptive"} if thinks else None,
            "stream": True,
        }
    )


def _messages(turns: Sequence[PromptTurn]) -> list[object]:
    messages: list[tuple[str, list[JsonObject]]] = []
    for turn in turns:
        for role, block in _blocks(turn):
            if not messages or messages[-1][0] != role:
                messages.append((role, []))
            messages[-1][1].append(block)
    _, latest = messages[-1]
    latest[-1] = latest[-1] | _CACHE_UP_TO_HERE
    return [{"role": role, "content": blocks} for role, blocks in messages]


def _blocks(turn: PromptTurn) -> Iterator[tuple[str, JsonObject]]:
    if isinstance(turn, UserTurn):
        yield from (("user", block) for block in (_text(turn.text), *map(_file, turn.files)))
        return
    calls = iter(turn.calls)
    for block in _content(turn):
        if block.get("type") == "tool_use":
            call = next(calls)
            yield "assistant", {**block, "id": call.id, "name": call.name, "input": call.parsed}
        else:
            yield "assistant", block
    for call in turn.calls:
        content: JsonValue = [_text(call.result), *map(_file, call.files)] if call.files else call.result
        result: JsonObject = {"tool_use_id": call.id, "content": content, "is_error": call.failed}
        yield "user", {"type": "tool_result", **result}


def _content(turn: ModelTurn) -> list[JsonObject]:
    """The turn's blocks as they came, if we have them: thinking must keep its place among the others."""
    kept = objects_at(turn.kept, "content")
    if kept and sum(block.get("type") == "tool_use" for block in kept) == len(turn.calls):
        return kept
    call: JsonObject = {"type": "tool_use"}
    return ([_text(turn.text)] if turn.text else []) + [call] * len(turn.calls)


def _text(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _file(file: Attachment) -> JsonObject:
    source: JsonObject = {"type": "base64", "media_type": file.media_type, "data": encoded(file)}
    return {"type": "document" if file.media_type == PDF else "image", "source": source}


async def read(events: AsyncIterator[JsonObject], output: Output) -> Reply:
    blocks: dict[int, JsonObject] = {}
    growth: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    usage: JsonObject = {}
    reason, counted = "", False
    fields = {
        "text": output.say,
        "thinking": output.count,
        "partial_json": output.count,
        "signature": output.keep,
    }
    async for event in events:
        index, delta = number_at(event, "index"), object_at(event, "delta")
        match text_at(event, "type"):
            case "content_block_delta":
                for field, take in fields.items():
                    if piece := text_at(delta, field):
                        take(piece)
                        growth[index, field].append(piece)
            case "message_start":
                usage = object_at(object_at(event, "message"), "usage")
            case "content_block_start":
                output.keep(event)
                blocks[index] = object_at(event, "content_block")
                output.say(text_at(blocks[index], "text"))
            case "message_delta":
                reason = later_reason(reason, text_at(delta, "stop_reason"))
                counts = object_at(event, "usage")
                usage |= {name: count for name in _COUNTS if (count := number_at(counts, name))}
                counted = counted or bool(number_at(counts, "output_tokens"))
            case "message_stop":
                # A proxy also sends this when its upstream broke off, but then it has no count to send.
                is_full = number_at(usage, "output_tokens") >= (output.max_tokens or _DEFAULT_MAX_TOKENS)
                reason = reason or ("" if not counted else "max_tokens" if is_full else "end_turn")
                break
            case _:
                pass
    for (index, field), pieces in growth.items():
        block = blocks.setdefault(index, {"type": field})
        block[field] = text_at(block, field) + "".join(pieces)
    return _reply(list(blocks.values()), usage, reason, output)


def _reply(blocks: list[JsonObject], usage: JsonObject, reason: str, output: Output) -> Reply:
    calls: list[ToolCall] = []
    kept: list[JsonObject] = []
    for block in blocks:
        if block.get("type") == "tool_use":
            arguments = text_at(block, "partial_json") or json.dumps(object_at(block, "input"))
            calls.append(ToolCall(text_at(block, "name"), arguments, text_at(block, "id")))
            kept.append({"type": "tool_use"})
        elif block.get("type") in _THINKING or text_at(block, "text").strip():  # blank text is refused
            kept.append(block)
    stop = ending(reason, has_calls=bool(calls))
    replay = any(block.get("type") in _THINKING for block in kept) and kept[-1].get("type") not in _THINKING
    return Reply(
        text=output.finish(),
        calls=tuple(calls),
        usage=Usage(
            sum(number_at(usage, name) for name in _INPUT_COUNTS),
            number_at(usage, "output_tokens"),
            number_at(usage, "cache_read_input_tokens"),
            number_at(usage, "cache_creation_input_tokens"),
        ),
        stop=stop,
        opaque={"content": [*kept]} if replay else None,
    )
