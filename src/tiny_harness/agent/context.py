"""What the model is shown of a conversation."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile

from tiny_harness.agent.models.files import MAX_TEXT_BYTES, files_of, is_readable
from tiny_harness.agent.models.protocol import ModelRequest
from tiny_harness.store.conversations import TaskTurn
from tiny_harness.task.states import State
from tiny_harness.task.transcript import Entry, Message, Reply, Summary, ToolResult, UserMessage

BYTES_PER_TOKEN = 3.5
_FILE_TOKENS = 1600
"""A guess for an image or a PDF, until the provider has counted it."""


class Context:
    """A runner keeps it from step to step and adds what is new, so a step costs only what it changes."""

    def __init__(self, turns: Sequence[TaskTurn], left_out: Collection[str] = ()) -> None:
        *self._earlier, self._own = turns
        self._left_out = left_out
        self.messages = [*self._earlier_messages(covering=False), *_messages(self._own.entries)]
        self._length = max(self._own.entries, default=-1) + 1
        self._estimate = sum(map(tokens, self.messages))
        self._counted: float | None = None
        """What the provider last counted, and an estimate of what came after."""
        for turn in turns:
            for entry in turn.entries.values():
                self._count(entry)

    def catch_up(self, entries: Mapping[int, Entry], length: int) -> bool:
        """Add the task's newest entries. False if that is not enough, and the store has to be read."""
        new = [entries.get(position) for position in range(self._length, length)]
        messages = [entry for entry in new if entry and not isinstance(entry, Summary)]
        if len(messages) < len(new) or not all(turn.hidden or turn.state.terminal for turn in self._earlier):
            return False
        self._own.entries.update(enumerate(messages, self._length))
        self._length = length
        for message in messages:
            self.messages.append(message)
            self._estimate += tokens(message)
            self._count(message)
        return True

    def prompt_tokens(self, request: ModelRequest) -> float:
        """An estimate from the size of the text, raised to what the provider last counted."""
        return max(self._estimate + _preamble_tokens(request), self._counted or 0)

    def suspects(self) -> list[str]:
        """The tasks that failed since the model last answered. One may hold what it cannot get past."""
        since = takewhile(lambda turn: turn.state is not State.COMPLETED, reversed(self._earlier))
        return [
            turn.task_id
            for turn in since
            if turn.state is State.FAILED and turn.entries and not self._is_left_out(turn)
        ]

    def to_cover(self) -> tuple[list[Message], dict[str, int]]:
        """What a summary may stand for, and where each earlier task goes on that it must leave out.

        An unfinished task will still get results. A summary of it would deny them for ever.
        """
        open_turns = [turn for turn in self._earlier if turn.hidden or not turn.state.terminal]
        left_out = {turn.task_id: _settled_length(turn) for turn in open_turns}
        return [*self._earlier_messages(covering=True), *_messages(self._own.entries)], left_out

    def _earlier_messages(self, *, covering: bool) -> Iterator[Message]:
        """Each earlier task is closed off, so that the model does not take it up again."""
        for turn in self._earlier:
            end = _settled_length(turn) if covering and not turn.state.terminal else None
            entries = {at: entry for at, entry in turn.entries.items() if end is None or at < end}
            if not entries:
                continue
            if turn.goal:
                yield UserMessage(f"[How an earlier request went on. It began:]\n{turn.goal}")
            if self._is_left_out(turn):
                yield from _effects(entries)
                continue
            yield from _messages(entries)
            if not turn.state.terminal:
                yield Reply("[That request is handled as another task.]")
            elif turn.state is not State.COMPLETED:
                yield Reply(f"[That request ended {turn.state}.]")

    def _is_left_out(self, turn: TaskTurn) -> bool:
        """What made the model refuse once would make it refuse every later message."""
        last = next(reversed(turn.entries.values()))
        return turn.task_id in self._left_out or (isinstance(last, Reply) and last.stop == "refused")

    def _count(self, entry: Entry) -> None:
        if isinstance(entry, Summary):
            self._counted = None
        elif isinstance(entry, Reply) and entry.usage.total:
            self._counted = entry.usage.total
        elif self._counted is not None:
            self._counted += tokens(entry)


def estimate(request: ModelRequest) -> float:
    return _preamble_tokens(request) + sum(map(tokens, request.messages))


def _preamble_tokens(request: ModelRequest) -> float:
    tools = "".join(f"{tool.description}{json.dumps(tool.parameters)}" for tool in request.tools)
    return len(request.instructions + tools) / BYTES_PER_TOKEN


def tokens(message: Message) -> float:
    of_files = sum(
        min(file.size, MAX_TEXT_BYTES) / BYTES_PER_TOKEN if file.is_text else _FILE_TOKENS
        for file in filter(is_readable, files_of(message))
    )
    return len(render(message).encode()) / BYTES_PER_TOKEN + of_files


def render(message: Message) -> str:
    labels = "".join(f"\n{file.label}" for file in files_of(message))
    match message:
        case UserMessage():
            return f"User: {message.text}{labels}"
        case Reply():
            return "\n".join(
                [f"Assistant: {message.text}", *(f"Calls {c.name}({c.arguments})" for c in message.calls)]
            )
        case ToolResult():
            return f"Result of {message.name} ({message.outcome}): {message.text}{labels}"


def _messages(entries: Mapping[int, Entry]) -> list[Message]:
    messages: list[Message] = []
    for position, entry in entries.items():
        if isinstance(entry, Summary):
            messages += [UserMessage(f"[Summary of the conversation so far]\n{entry.text}"), *entry.kept]
        elif isinstance(entry, Reply):
            messages.append(entry)
            for place, call in enumerate(entry.calls, position + 1):
                result = entries.get(place)
                missing = ToolResult(call.id, call.name, "No result yet.", "error")
                messages.append(result if isinstance(result, ToolResult) else missing)
        elif isinstance(entry, UserMessage):
            messages.append(entry)
    return messages


def _settled_length(turn: TaskTurn) -> int:
    """Where the turn's step with open calls begins, or else its end."""
    for position, entry in turn.entries.items():
        calls = entry.calls if isinstance(entry, Reply) else ()
        if any(position + 1 + index not in turn.entries for index in range(len(calls))):
            return position
    return max(turn.entries, default=turn.start - 1) + 1


def _effects(entries: Mapping[int, Entry]) -> Iterator[Message]:
    """All that stays of a turn that is left out."""
    summary = _messages(dict(takewhile(lambda item: isinstance(item[1], Summary), entries.items())))[:1]
    yield from summary
    messages = _messages(entries)
    calls = [call for message in messages if isinstance(message, Reply) for call in message.calls]
    results = [message for message in messages if isinstance(message, ToolResult)]
    made = [
        f"{call.name}({call.arguments}): {result.outcome}"
        for call, result in zip(calls, results, strict=True)
    ]
    if made:
        yield UserMessage("[A request that you did not answer is left out.]")
        yield Reply("\n".join(["[Before that, these calls were made:]", *made]))
