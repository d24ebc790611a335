"""A task's steps: show the model the conversation, stream its text, and store its reply."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import anyio

from tiny_harness.agent import compaction
from tiny_harness.agent.attempt import Attempt
from tiny_harness.agent.builtins import ask_peer, builtin_tools
from tiny_harness.agent.context import Context, tokens
from tiny_harness.agent.models.failures import Rejected
from tiny_harness.agent.models.lineup import Candidate, OverBudget
from tiny_harness.agent.models.protocol import ContextTooLong, ModelError, ModelRequest
from tiny_harness.agent.screens.answers import screened_reply
from tiny_harness.agent.screens.screen import Refused, Screening
from tiny_harness.agent.tools.results import UNTRUSTED_NOTICE
from tiny_harness.runner.model_call import call_model, limits_cost
from tiny_harness.runner.prompt_files import with_files
from tiny_harness.store.conversations import TaskTurn
from tiny_harness.store.store import Edit
from tiny_harness.task import progress
from tiny_harness.task.budget import as_dollars
from tiny_harness.task.failures import DAILY_LIMIT_REACHED, MODEL_FAILED
from tiny_harness.task.model_calls import ModelCall
from tiny_harness.task.states import Overtaken, State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Message, Reply, Source, Summary, Usage, UserMessage
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.redaction import redact

log = get_logger(__name__)

_STOP_GRACE_SECONDS = 5
"""Shorter than a tool's: a model call can safely be made again."""
_MAX_COMPACTIONS = 3
_MOST_CHARACTERS_PER_TOKEN = 8
"""Twice the usual, so that only a stream that is surely past the task's max_tokens is cut."""


class Steps:
    """Each method that does a step's work returns the edit that stores it."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._agent, task = attempt, attempt.agent, attempt.task
        self._paid_for: list[ModelCall] = []
        """The model calls of the step that is being taken. They count even if it fails or is canceled."""
        self._context = None if task.is_follow_up else Context([TaskTurn(task.id, task.state, {})])

    async def take(self) -> None:
        before, edit, self._paid_for = self._attempt.task, None, []
        grace = min(_STOP_GRACE_SECONDS, self._agent.settings.server.stop_timeout)
        async with self._attempt.while_wanted(stop_grace=grace):
            try:
                edit = await (self._think(before) if before.transcript_length else self._run_command(before))
            except ModelError as error:
                edit = await self._failed(before, error)
            except Refused as refusal:  # Nothing of the step is kept, so none of its calls is made.
                edit = partial(Task.end, state=State.FAILED, text=refusal.reason, is_refusal=True)

        def once(task: Task) -> None:
            # A commit that the store never confirmed is tried again, and may have happened.
            if is_unpaid := self._paid_for and self._paid_for[-1].as_json not in task.paid_for:
                task.spend(self._paid_for)
            if edit and task.is_stepping and _step_position(task) == _step_position(before):
                edit(task)
            elif not is_unpaid:
                raise Overtaken

        await (self._attempt.change(once) if edit or self._paid_for else self._attempt.reload())

    async def _think(self, task: Task) -> Edit | None:
        if (left := await self._attempt.dollars_left_today()) is not None and left <= 0:
            limit = as_dollars(self._agent.settings.budget.daily_cost_per_user or 0)
            reason = f"{DAILY_LIMIT_REACHED} daily_cost_per_user ({limit}). It starts again at midnight UTC."
            return lambda task: task.end(State.FAILED, reason)
        context = await self._read_context(task)
        request = await self._request(task, [*context.messages])
        return await self._agent.models.answer(
            lambda model: self._think_with(task, model, context, request),
            request.model,
            needs_price=limits_cost(self._agent, task),
        )

    async def _think_with(
        self, task: Task, model: Candidate, context: Context, request: ModelRequest
    ) -> Edit | None:
        size = context.prompt_tokens(request)
        room = model.table.context_window_tokens * self._agent.settings.context.compaction_fraction
        can_shrink = len(request.messages) > 1
        if size > room and can_shrink and not task.compactions:
            return await self._compact(task, model, context, min(size, room))
        try:
            return await self._stream(task, model, request)
        except ModelError as error:
            if not (can_shrink and task.compactions < _MAX_COMPACTIONS and self._may_be_size(task, error)):
                raise
            return self._without_suspects(task) or await self._compact(task, model, context, min(size, room))

    def _may_be_size(self, task: Task, error: ModelError) -> bool:
        """Some servers report an overflow as they would an outage, so that is what the last try assumes."""
        passing = isinstance(error, Rejected) and error.retryable and not self._agent.models.fallbacks
        return isinstance(error, ContextTooLong) or (passing and self._retry_delay(task, error) is None)

    def _without_suspects(self, task: Task) -> Edit | None:
        """Try a first step again without the conversation's failed tasks, which may be what it fails on."""
        if task.steps or task.suspects or not (self._context and (suspects := self._context.suspects())):
            return None
        log.warning("the model gave no answer, and is asked again without %d failed tasks", len(suspects))
        self._context = None
        return lambda task: progress.retry_without(task, suspects)

    async def _read_context(self, task: Task) -> Context:
        attempt, conversations = self._attempt, self._agent.store.conversations
        written, attempt.new_entries = attempt.new_entries, {}
        may_be_settled = task.has_doubts and task.steps
        if may_be_settled or not (self._context and self._context.catch_up(written, task.transcript_length)):
            turns = await attempt.insist(lambda: conversations.turns(task))
            self._context = Context(turns, {*task.conversation.left_out, *task.suspects})
        return self._context

    async def _request(self, task: Task, messages: Sequence[Message]) -> ModelRequest:
        agent, chosen = self._agent, task.conversation
        if stale := [peer for peer in agent.peers.values() if peer.card_is_due]:
            async with anyio.create_task_group() as group:  # Peers that are down are waited for together.
                for peer in stale:
                    group.start_soon(peer.refresh_card)
        has_files = bool(agent.settings.agent.accepts or chosen.has_files)
        peers = [ask_peer(name, peer.description, has_files=has_files) for name, peer in agent.peers.items()]
        notice = UNTRUSTED_NOTICE if peers or agent.toolbox.specs or has_files else ""
        shape = agent.answer_type and agent.answer_type.instructions
        model, effort = agent.commands.in_force(chosen)
        return ModelRequest(
            instructions="\n\n".join(
                filter(None, [agent.settings.instructions, agent.toolbox.instructions, notice, shape])
            ),
            messages=messages,
            tools=[*agent.toolbox.specs, *peers, *builtin_tools(agent.settings)],
            emit=_discard,
            model=model,
            effort=effort,
            output_schema=agent.answer_type and agent.answer_type.schema,
        )

    async def _stream(self, task: Task, model: Candidate, request: ModelRequest) -> Edit | None:
        """None if the attempt was overtaken midway."""
        left, reply, has_spoken = task.budget.tokens_left(task.usage.total), None, False
        room = math.inf if left is None else left * _MOST_CHARACTERS_PER_TOKEN

        def emit(text: str) -> None:
            nonlocal room, has_spoken
            if (room := room - len(text)) < 0:
                raise OverBudget(f"Its answer ran past the task's max_tokens ({task.budget.max_tokens}).")
            if not (self._agent.answer_type or self._agent.on_answer):  # Those must check all of it first.
                has_spoken = True
                stream.write(text)

        # Some servers report a broken photo as they would an outage, so the last try goes without files.
        is_last_try = task.failures and self._agent.retry_delay(task.failures + 1) is None
        if task.conversation.has_files and not is_last_try:
            request = replace(request, messages=await with_files(self._attempt, request.messages))
        try:
            async with self._agent.store.text.stream(task) as stream:
                reply = await self._call_model(task, model, request, emit)
        except ModelError:
            if self._agent.models.fallbacks and has_spoken:  # The next model may be slow to speak.
                await self._attempt.change(progress.take_text_back)
            raise
        return reply and await self._accept(task, request, reply, "".join(stream.stored))

    async def _accept(self, task: Task, request: ModelRequest, reply: Reply, streamed: str) -> Edit:
        """Screen the reply and check its shape. `streamed` is the part of its text that is stored already."""
        answer_type, typed = self._agent.answer_type, None
        if screen := self._agent.on_answer:
            built_in = builtin_tools(self._agent.settings)
            screening, is_data = Screening(screen, task.user), bool(answer_type and not reply.calls)
            reply = await screened_reply(screening, reply, request.tools, built_in, is_data=is_data)
        is_no_answer = reply.stop == "refused" or not (reply.calls or reply.text.strip())
        if is_no_answer and (again := self._without_suspects(task)):
            return again
        if answer_type and not reply.calls and not (typed := await answer_type.read(reply.text)):
            return lambda task: task.end(
                State.FAILED, "The answer could not be validated. See the agent's log."
            )
        return lambda task: progress.take_reply(task, reply, streamed, typed)

    async def _call_model(
        self, task: Task, model: Candidate, request: ModelRequest, write: Callable[[str], None]
    ) -> Reply:
        started_at = time.time()
        purpose = "summary" if request.instructions == compaction.SUMMARY_INSTRUCTIONS else "reply"

        def pay(source: Source, usage: Usage) -> None:
            self._paid_for.append(ModelCall(task.steps + 1, purpose, source, usage, started_at, time.time()))

        return await call_model(self._agent, task, model, request, write, pay)

    async def _compact(self, task: Task, model: Candidate, context: Context, room: float) -> Edit:
        """Summarise the older messages. Each try in a row assumes half the room of the one before."""
        room /= 2**task.compactions
        messages, left_out = context.to_cover()
        older, kept = compaction.split(messages, room / 4)
        text = await self._summarise(task, model, older, room / 2)
        return lambda task: progress.take_summary(task, Summary(text, tuple(kept), left_out))

    async def _summarise(
        self, task: Task, model: Candidate, messages: Sequence[Message], page_tokens: float
    ) -> str:
        summary, chosen = "", task.conversation.model
        for page in compaction.pages(messages, page_tokens):
            text = f"Summary so far:\n{summary}\n\nThe transcript goes on:\n{page}" if summary else page
            asked = ModelRequest(compaction.SUMMARY_INSTRUCTIONS, [UserMessage(text)], [], _discard, chosen)
            try:
                reply = await self._call_model(task, model, asked, _discard)
            except ModelError as error:  # The window may be far smaller than the settings say.
                size = min(page_tokens, tokens(asked.messages[0]))
                unexplained = isinstance(error, Rejected) and not error.retryable
                if size <= compaction.SMALLEST_PAGE_TOKENS or not (
                    unexplained or self._may_be_size(task, error)
                ):
                    raise
                return await self._summarise(task, model, messages, size / 2)
            if reply.stop == "refused" or not reply.text.strip():
                raise ModelError("The model gave no summary of the conversation.", retryable=True)
            summary = reply.text
        return summary

    async def _run_command(self, task: Task) -> Edit:
        commands, chosen = self._agent.commands, task.conversation.model_copy()
        try:
            output = await commands.run(task, chosen)
        except Exception:
            log.exception("a command raised")
            return lambda task: task.end(State.FAILED, "The command failed. See the agent's log.")
        if screen := self._agent.on_answer:
            output = await Screening(screen, task.user).text(output)
        return lambda task: progress.take_command_output(task, output, chosen, commands.descriptions)

    async def _failed(self, task: Task, error: ModelError) -> Edit:
        cause, failures = redact(str(error)), task.failures + 1
        if (seconds := self._retry_delay(task, error)) is None:
            if again := self._without_suspects(task):
                return again
            if screen := self._agent.on_answer:  # A provider may quote what it was sent.
                cause = await Screening(screen, task.user).or_withheld(cause)
            tries = f" after {failures} attempts" if failures > 1 else ""
            return lambda task: task.end(State.FAILED, f"{MODEL_FAILED}{tries}: {cause}")
        log.warning("the model call failed and is tried again in %.1f s: %s", seconds, cause)
        return lambda task: progress.retry_step(task, seconds)

    def _retry_delay(self, task: Task, error: ModelError) -> float | None:
        return self._agent.retry_delay(task.failures + 1, error.retry_after) if error.retryable else None


def _step_position(task: Task) -> tuple[int, ...]:
    """This changes whenever a step is stored, whatever came of it."""
    return task.steps, task.failures, task.transcript_length, len(task.suspects)


def _discard(text: str) -> None:
    pass
