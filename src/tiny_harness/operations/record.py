"""Turning a stored task and its sub-tasks into cases."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import anyio.to_thread

from tiny_harness.agent.builtins import (
    ASK_PARTICIPANT,
    SKILL_TOOLS,
    SLEEP,
    UPDATE_PLAN,
    has_plain_result,
    peer_tool_name,
)
from tiny_harness.agent.context import Context
from tiny_harness.agent.tools.arguments import CORRECT_THEM, NO_SUCH_TOOL, read_arguments
from tiny_harness.agent.tools.results import split_untrusted
from tiny_harness.agent.tools.tool import ToolError
from tiny_harness.cases.case import Answer, Case, CaseCall, CaseFile, Step
from tiny_harness.cases.facts import facts_in, words_of
from tiny_harness.cases.files import FILES_SUFFIX
from tiny_harness.config import Settings
from tiny_harness.errors import HarnessError
from tiny_harness.operations.chains import child_of
from tiny_harness.operations.fleet import Fleet, Found
from tiny_harness.store.conversations import TaskTurn
from tiny_harness.store.files import UnknownFile
from tiny_harness.task.calls import OUTCOME_UNKNOWN
from tiny_harness.task.failures import is_outside_failure
from tiny_harness.task.files import Attachment
from tiny_harness.task.notes import is_correction
from tiny_harness.task.progress import CUT_OFF
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Entry, Reply, ToolCall, ToolResult, UserMessage

_SLIPS = (CORRECT_THEM, NO_SUCH_TOOL)
_MADE_AGAIN = (UPDATE_PLAN.name, *SKILL_TOOLS)


@dataclass(frozen=True)
class Recorded:
    name: str
    case: Case
    settings: Settings
    files: dict[str, bytes]
    """By their paths in the case."""


@dataclass
class Recording:
    cases: list[Recorded] = field(default_factory=list[Recorded])
    notes: list[str] = field(default_factory=list[str])
    """What was left out, and what a person has to look at."""


async def record(fleet: Fleet, task_id: str) -> Recording:
    found, recording = await fleet.locate(task_id), Recording()
    await _add(fleet, found, recording)
    if not recording.cases:
        raise HarnessError(recording.notes[0])
    return recording


async def _add(fleet: Fleet, found: Found, recording: Recording) -> None:
    (member, task), notes = found, recording.notes
    subject = f"The task {task.id} at {member.id}"
    if task.state not in (State.COMPLETED, State.FAILED):
        notes.append(f"{subject} is {task.state}. Only a completed or failed one is recorded.")
        return
    if not (entries := await member.store.conversations.entries(task.id, 0)):
        notes.append(f"{subject} never reached the model, so it is not recorded.")
        return
    recording.cases.append(recorded := await _recorded(found, [*entries.values()]))
    answer = recorded.case.answer
    if task.state != answer.state:
        notes.append(f"{recorded.name} was cut short, and its case expects an answer. Add what is missing.")
    elif not answer.facts and answer.data is None:
        notes.append(f"{recorded.name} has no facts, so any answer passes. Add some.")
    for call in task.calls.values():
        if child := await child_of(fleet, task, call):
            await _add(fleet, child, recording)
        elif sub_task := call.sub_task:
            notes.append(
                f"The task {sub_task.task_id} at {sub_task.peer} is not here, so it is not recorded."
            )


async def _recorded(found: Found, entries: Sequence[Entry]) -> Recorded:
    member, task = found
    name, store = f"{task.agent}-{task.id[:8]}", member.store
    turns = await store.conversations.turns_before(task)
    earlier = Context([*turns, TaskTurn(task.id, task.state, {})], task.conversation.left_out).messages
    peers = {peer_tool_name(peer.id) for peer in member.settings.agents}
    peers |= {call.tool_call.name for call in task.calls.values() if call.entry.kind == "delegation"}
    wanted = {file.id for each in (*earlier, *entries) for file in getattr(each, "files", ())}
    paths: dict[str, str] = {}
    files: dict[str, bytes] = {}
    for stored in await store.files.of_conversation(task, task.call_count) if wanted else ():
        if stored.file.id in wanted and not stored.file.url:
            with suppress(UnknownFile):
                path = f"{name}{FILES_SUFFIX}/{stored.file.short_id}/{_portable(stored.file.name)}"
                files[path], paths[stored.file.id] = await store.files.read(stored), path

    def build() -> Case:
        writer = _Writer(peers, paths)
        before, steps = writer.steps(earlier, is_earlier=True), writer.steps(entries, is_earlier=False)
        answer = _answer(task, writer.told)
        return Case(agent=task.agent, user=task.user, earlier=before, steps=steps, answer=answer)

    return Recorded(name, await anyio.to_thread.run_sync(build), member.settings, files)


def _answer(task: Task, told: Sequence[str]) -> Answer:
    text = task.status.text
    if task.state is State.COMPLETED:
        return (
            Answer(data=json.loads(text))
            if task.status.is_data
            else Answer(facts=facts_in(text, told), recorded=text)
        )
    if is_outside_failure(text):  # A replay would not meet it.
        return Answer()
    cause = re.split(r"[0-9$(:.]", text)[0].strip()
    return Answer(state="FAILED", facts=[cause] if cause else [], recorded=text)


class _Writer:
    def __init__(self, peers: set[str], paths: dict[str, str]) -> None:
        self._peers, self._paths = peers, paths
        self.told: list[str] = []
        """All that the model has been told so far."""

    def steps(self, entries: Sequence[Entry], *, is_earlier: bool) -> list[Step]:
        """Of the task itself, what a replay does again by itself is left out."""
        steps: list[Step] = []
        for position, entry in enumerate(entries):
            if isinstance(entry, UserMessage) and (is_earlier or _is_input(entry)):
                self.told.append(entry.text)
                steps.append(Step(user=entry.text, files=self._files(entry.files)))
            elif isinstance(entry, Reply):
                known, results = [*self.told], entries[position + 1 : position + 1 + len(entry.calls)]
                calls = [
                    self._call(call, result, None if is_earlier else known)
                    for call, result in zip(entry.calls, results, strict=False)
                    if isinstance(result, ToolResult)
                    and (is_earlier or (call.name not in _MADE_AGAIN and result.text != CUT_OFF))
                ]
                is_interrupted = not entry.calls and any(map(_is_input, entries[position + 1 : position + 2]))
                if calls or is_earlier or is_interrupted:
                    steps.append(
                        Step(agent=entry.text if is_earlier or is_interrupted else None, calls=calls)
                    )
        return steps

    def _call(self, call: ToolCall, result: ToolResult, known: list[str] | None) -> CaseCall:
        """`known` is None for a call that is only shown to the model."""
        note, text = (
            ("", result.text) if has_plain_result(call.name, result.outcome) else split_untrusted(result.text)
        )
        self.told.append(text or note)
        made = CaseCall(
            tool=call.name,
            outcome=result.outcome,
            note=note.replace(OUTCOME_UNKNOWN, "").strip() if known is not None else note,
            result=text,
            files=self._files(result.files),
            optional=known is not None and result.outcome == "error" and (text or note).startswith(_SLIPS),
        )
        try:
            arguments = read_arguments(call.arguments)
        except ToolError:
            arguments = {}
        if known is None or call.name not in (*self._peers, ASK_PARTICIPANT.name, SLEEP.name):
            return made.model_copy(update={"arguments": arguments})
        # A model words these anew each time, and a sleep may end at a time of day.
        words = "\n".join(words_of(arguments))
        facts = [] if call.name == SLEEP.name else facts_in(words, known)
        return made.model_copy(update={"facts": facts, "recorded": words})

    def _files(self, files: Iterable[Attachment]) -> list[CaseFile]:
        return [
            CaseFile(url=file.url, name=file.name, media_type=file.media_type)
            if file.url
            else CaseFile(path=self._paths[file.id], name=file.name, media_type=file.media_type)
            for file in files
            if file.url or file.id in self._paths
        ]


def _is_input(entry: Entry) -> bool:
    """Whether a replay must be given it. That includes the time, so a case means the same on any day."""
    return isinstance(entry, UserMessage) and not is_correction(entry)


def _portable(name: str) -> str:
    """Windows could not check the others out."""
    return re.sub(r'[<>"|?*]', "_", name)
