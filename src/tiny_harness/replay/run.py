"""One run of a case. The steps are the agent's real ones, and each call gets its recorded result."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from uuid import uuid4

import anyio
import anyio.to_thread

from tiny_harness.agent.agent import Agent
from tiny_harness.agent.attempt import Attempt
from tiny_harness.agent.builtins import (
    ASK_PARTICIPANT,
    ASK_PEER_PARAMETERS,
    SLEEP,
    UPDATE_PLAN,
    has_plain_result,
)
from tiny_harness.agent.tools.arguments import NO_SUCH_TOOL, check_arguments, read_arguments
from tiny_harness.agent.tools.binding import with_user
from tiny_harness.agent.tools.results import REUSED, as_untrusted
from tiny_harness.agent.tools.tool import ToolDenied, ToolError
from tiny_harness.calls.advance import advance
from tiny_harness.calls.context import CallContext
from tiny_harness.calls.repeats import Fingerprint
from tiny_harness.cases.case import Case, CaseCall, CaseFile, Step
from tiny_harness.cases.script import Made, Script
from tiny_harness.errors import ConfigError
from tiny_harness.runner.step import Steps
from tiny_harness.task import progress
from tiny_harness.task.budget import Budget, Lineage
from tiny_harness.task.calls import Call
from tiny_harness.task.files import Attachment, File
from tiny_harness.task.states import Overtaken
from tiny_harness.task.task import Conversation, Task
from tiny_harness.task.transcript import JsonObject, Outcome, Reply, ToolCall, ToolResult, Usage, UserMessage
from tiny_harness.task.waiting import TIME_NOW


@dataclass(frozen=True)
class Run:
    differences: Sequence[str]
    usage: Usage


async def play(agent: Agent, case: Case, folder: Path) -> Run:
    """`folder` is where the case's files are named from."""
    return await _Player(agent, case, folder).run()


class _Player:
    def __init__(self, agent: Agent, case: Case, folder: Path) -> None:
        self._agent, self._case, self._folder = agent, case, folder
        self._id = str(uuid4())
        self._script = Script(case.steps, self._is_same)
        self._refusals: list[str] = []

    async def run(self) -> Run:
        store = self._agent.store
        task = await store.create(await self._new_task(), self._id, None)
        with store.watches.on(task) as watch:
            attempt, goes_on = Attempt(self._agent, task, watch), True
            steps = Steps(attempt)
            while goes_on and not attempt.task.state.terminal:
                if attempt.task.is_overdue:
                    await attempt.change(Task.enforce_deadline)
                elif attempt.task.is_stepping:
                    if said := self._script.interruptions():
                        await attempt.change(
                            partial(_deliver, messages=[await self._message(s) for s in said])
                        )
                    await anyio.sleep(attempt.task.seconds_to_work() or 0)
                    await steps.take()
                else:
                    goes_on = await self._answer_calls(attempt)
            if goes_on:
                self._script.finish(self._case.answer, attempt.task.state, attempt.task.status.text)
            # A slip that the model corrects is no difference, but it may explain one.
            differences = self._script.differences
            return Run(differences and [*self._refusals, *differences], attempt.task.usage)

    async def _new_task(self) -> Task:
        settings, user = self._agent.settings, self._case.user
        has_time = any((step.user or "").startswith(f"[{TIME_NOW}") for step in self._case.steps)
        task = Task(
            id=self._id,
            agent=settings.agent.id,
            reporter=user.id if user else "",
            user=user,
            context_id=self._id,
            conversation=Conversation(key=self._id),
            budget=Budget.granted(settings.budget, Lineage()),
            told_time_at=0 if SLEEP.name in settings.tools.builtin and not has_time else None,
        )
        for step in self._case.earlier:
            entries = await self._as_transcript(step, task.transcript_length)
            task.record(*entries)
            task.attach([file for each in entries if not isinstance(each, Reply) for file in each.files])
        _deliver(task, [await self._message(step) for step in self._script.messages()])
        progress.claim(task, self._agent.store.owners.own_id)
        return task

    async def _as_transcript(self, step: Step, position: int) -> list[UserMessage | Reply | ToolResult]:
        if step.agent is None and not step.calls:
            return [await self._message(step)]
        calls = [
            ToolCall(
                call.tool, json.dumps(call.arguments or {}, ensure_ascii=False), f"call_{position}_{index}"
            )
            for index, call in enumerate(step.calls)
        ]
        results = [
            ToolResult(
                made.id, made.name, self._text(call), call.outcome, files=await self._stored(call.files)
            )
            for made, call in zip(calls, step.calls, strict=True)
        ]
        return [Reply(step.agent or "", tuple(calls)), *results]

    async def _answer_calls(self, attempt: Attempt) -> bool:
        """False if the case has no result for one."""
        made: dict[int, Made] = {}
        for call in attempt.task.open_calls:
            try:
                if compared := await self._make_or_read(attempt, call):
                    made[call.number] = compared
            except ToolError as error:  # The model may correct it, as it would in earnest.
                self._refusals.append(f"Today's agent refuses its call of {call.tool:.100}: {error}")
                await _finish(attempt, call.number, "error", self._untrusted(str(error)))
        if not made:
            return True
        if (turn := self._script.take([*made.values()])) is None:
            return False
        messages = [await self._message(step) for step in turn.messages]
        await attempt.change(partial(_deliver, messages=messages))
        for number, call in zip(made, turn.results, strict=True):
            await _finish(attempt, number, call.outcome, self._text(call), await self._stored(call.files))
        return True

    async def _make_or_read(self, attempt: Attempt, call: Call) -> Made | None:
        """A plan and a skill have no effect, and a skill is part of the instructions. So those are made."""
        name, tool = call.tool_call.name, self._agent.toolbox.find(call.tool_call.name)
        if name == UPDATE_PLAN.name:
            await advance(attempt, call.number)
            return None
        arguments = read_arguments(call.arguments)
        if not (tool and tool.trusted):
            self._check(name, arguments)
            return Made(name, arguments)
        check_arguments(arguments, tool.parameters)
        use = CallContext(attempt, call.number).use(name, arguments, call.key)
        await _finish(attempt, call.number, "ok", (await tool.call(use)).text)
        return None

    def _check(self, name: str, arguments: JsonObject) -> None:
        """Raises ToolError unless today's agent has that tool, and the tool takes those arguments."""
        if tool := self._agent.toolbox.find(name):
            with suppress(ToolDenied):  # That is about the user, and the case has it as the result.
                with_user(tool, arguments, self._case.user)
        elif name in self._agent.peers:
            check_arguments(arguments, ASK_PEER_PARAMETERS)
        elif name == ASK_PARTICIPANT.name:
            check_arguments(arguments, ASK_PARTICIPANT.parameters)
        elif name != SLEEP.name or name not in self._agent.settings.tools.builtin:
            raise ToolError(f"{NO_SUCH_TOOL} {name:.100}.")

    def _is_same(self, name: str, one: JsonObject, other: JsonObject) -> bool:
        """What `[tools.bind]` fills in is not the model's to get right."""
        tool = self._agent.toolbox.find(name)

        def plain(arguments: JsonObject) -> str:
            own = {key: value for key, value in arguments.items() if not (tool and key in tool.bound)}
            return Fingerprint.of(name, own, tool.parameters if tool else {}).plain

        return plain(one) == plain(other)

    def _text(self, call: CaseCall) -> str:
        result = call.result
        if result is not None and not has_plain_result(call.tool, call.outcome):
            result = self._untrusted(result)
        note = call.note.removesuffix(REUSED.strip())  # It is the one note that follows a result.
        return "\n".join(filter(None, [note.strip(), result])) + (REUSED if note != call.note else "")

    def _untrusted(self, text: str) -> str:
        # It was cut when it was recorded, and the notice of that must not be cut in turn.
        return as_untrusted(text, len(text.encode(errors="replace")))

    async def _message(self, step: Step) -> UserMessage:
        return UserMessage(step.user or "", files=await self._stored(step.files))

    async def _stored(self, files: Sequence[CaseFile]) -> tuple[Attachment, ...]:
        if not files:
            return ()
        loaded = await anyio.to_thread.run_sync(lambda: [_load(self._folder, file) for file in files])
        return await self._agent.store.files.put(self._id, loaded)


def _deliver(task: Task, messages: Sequence[UserMessage]) -> None:
    task.inbox += messages
    task.attach([file for message in messages for file in message.files])


async def _finish(
    attempt: Attempt, number: int, outcome: Outcome, text: str, files: Sequence[Attachment] = ()
) -> None:
    with suppress(Overtaken):  # The task has run out of budget or time.
        await attempt.change(lambda task: progress.finish_call(task, number, outcome, text, files))


def _load(folder: Path, file: CaseFile) -> Attachment:
    if file.path is None:
        return Attachment.link(file.url or "", file.name, file.media_type)
    path = folder / file.path
    try:
        return Attachment.of(File(file.name or path.name, path.read_bytes(), file.media_type))
    except OSError as error:
        raise ConfigError(f"A case needs the file {path}, which cannot be read: {error.strerror}.") from None
