"""OpenAI's Responses API, stateless: the provider stores nothing, so reasoning travels back encrypted."""

from collections.abc import AsyncIterator, Iterator, Sequence

from pydantic import JsonValue

from tiny_harness.agent.models.dialect import Prompt, without_empty
from tiny_harness.agent.models.endings import ending
from tiny_harness.agent.models.failures import failure
from tiny_harness.agent.models.files import PDF, data_url
from tiny_harness.agent.models.history import ModelTurn, PromptTurn, UserTurn
from tiny_harness.agent.models.json_fields import number_at, object_at, objects_at, text_at
from tiny_harness.agent.models.output import Output
from tiny_harness.agent.models.quirks import WITHOUT_REASONING, Quirk
from tiny_harness.agent.models.structured import for_openai
from tiny_harness.task.files import Attachment
from tiny_harness.task.transcript import JsonObject, Reply, ToolCall, Usage

NAME: str = "responses"
PATH: str = "/responses"
BINDS_PREFIX: bool = False
QUIRKS: Quirk = Quirk(0)


def write(prompt: Prompt) -> dict[str, object]:
    tools = [
        # Strict mode, the default here, would make every optional parameter required.
        {"type": "function", **vars(tool), "strict": False}
        for tool in prompt.tools
    ]
    schema = prompt.output_schema
    return without_empty(
        {
            "model": prompt.model,
            "instructions": prompt.instructions,
            "tools": tools,
            "input": [item for turn in prompt.turns for item in _items(turn)],
            "reasoning": prompt.effort and {"effort": prompt.effort},
            "max_output_tokens": prompt.max_output_tokens,
            "include": None if prompt.quirks & WITHOUT_REASONING else ["reasoning.encrypted_content"],
            "text": schema and {"format": {"type": "json_schema", **for_openai(schema)}},
            "store": False,
            "stream": True,
        }
    )


def _items(turn: PromptTurn) -> Iterator[JsonObject]:
    if isinstance(turn, UserTurn):
        yield {"role": "user", "content": _content(*turn)}
        return
    calls = iter(turn.calls)
    for item in _output(turn):
        if item["type"] == "function_call":
            call = next(calls)
            yield {**item, "call_id": call.id, "name": call.name, "arguments": call.arguments}
        else:
            yield item
    for call in turn.calls:
        yield {
            "type": "function_call_output",
            "call_id": call.id,
            "output": _content(call.result, call.files),
        }


def _content(text: str, files: Sequence[Attachment]) -> JsonValue:
    parts: list[JsonValue] = [
        {"type": "input_file", "filename": file.name, "file_data": data_url(file)}
        if file.media_type == PDF
        else {"type": "input_image", "image_url": data_url(file), "detail": "auto"}
        for file in files
    ]
    return [{"type": "input_text", "text": text}, *parts] if parts else text


def _output(turn: ModelTurn) -> list[JsonObject]:
    """The turn's items as they came, if we have them: a reasoning item needs the item that followed it."""
    kept = objects_at(turn.kept, "output")
    if kept and sum(item["type"] == "function_call" for item in kept) == len(turn.calls):
        return kept
    said: list[JsonObject] = [{"type": "message", "role": "assistant", "content": turn.text}]
    call: JsonObject = {"type": "function_call"}
    return (said if turn.text else []) + [call] * len(turn.calls)


async def read(events: AsyncIterator[JsonObject], output: Output) -> Reply:
    items: list[JsonObject] = []
    response: JsonObject = {}
    status, speaking = "", 0
    async for event in events:
        match kind := text_at(event, "type"):
            case "response.output_text.delta" | "response.refusal.delta" if text := text_at(event, "delta"):
                item = number_at(event, "output_index")
                output.say(f"\n\n{text}" if output.has_text and item != speaking else text)
                speaking = item
            case "response.output_item.done":
                output.keep(event)
                items.append(object_at(event, "item"))
            case "response.completed" | "response.incomplete" | "response.failed":
                response = object_at(event, "response")
                if error := response.get("error"):
                    raise failure(error)
                status = kind.removeprefix("response.")
                if status == "completed":
                    status = text_at(response, "status") or status
                if status != "failed":  # Azure gives the cause of a failure in the next event.
                    break
            case _:  # Reasoning and arguments are kept from the finished item, which may never come.
                output.count(text_at(event, "delta"))
    return _reply(response, status, items or objects_at(response, "output"), output)


def _reply(response: JsonObject, status: str, items: list[JsonObject], output: Output) -> Reply:
    items = [item for item in items if item.get("type") in ("reasoning", "message", "function_call")]
    parts = [part for item in items if item["type"] == "message" for part in objects_at(item, "content")]
    calls = tuple(
        ToolCall(text_at(item, "name"), text_at(item, "arguments").strip() or "{}", text_at(item, "call_id"))
        for item in items
        if item["type"] == "function_call"
    )
    reason = text_at(object_at(response, "incomplete_details"), "reason")
    cut = status == "incomplete" or (status == "completed" and any(map(_is_incomplete, items)))
    stop = ending(reason or ("length" if cut else status), has_calls=bool(calls))
    if not output.was_given_text:
        output.say("".join(text_at(part, "text") or text_at(part, "refusal") for part in parts))
    usage = object_at(response, "usage")
    cache = object_at(usage, "input_tokens_details")
    return Reply(
        text=output.finish(),
        calls=calls,
        usage=Usage(
            number_at(usage, "input_tokens"),
            number_at(usage, "output_tokens"),
            number_at(cache, "cached_tokens"),
            number_at(cache, "cache_write_tokens"),
        ),
        stop="refused" if any(part.get("type") == "refusal" for part in parts) else stop,
        opaque={"output": [*items]} if stop == "done" and _worth_replaying(items) else None,
    )


def _is_incomplete(item: JsonObject) -> bool:
    return item["type"] != "reasoning" and item.get("status") == "incomplete"


def _worth_replaying(items: list[JsonObject]) -> bool:
    reasoning = [item for item in items if item["type"] == "reasoning"]
    if not reasoning:
        return any(item.get("phase") for item in items)
    # With nothing but an id, a reasoning item refers to a stored response, and there is none.
    self_contained = all(item.get("encrypted_content") or item.get("content") for item in reasoning)
    return self_contained and items[-1]["type"] != "reasoning"
