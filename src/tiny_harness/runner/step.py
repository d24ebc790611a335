"""A task's steps: show the model the conversation, stream its text, and store its reply."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import anyio

from tiny_harness.agent import compaction
from tiny_harness.agent.attempt import Attempt
from tiny_harness.agent.builtins import ASK_PEER_PARAMETERS, builtin_tools
from tiny_harness.agent.context import Context, tokens
from tiny_harness.agent.models.failures import Rejected
from tiny_harness.agent.models.protocol import ContextTooLong, ModelError, ModelRequest, ToolSpec
from tiny_harness.agent.span_content import as_json
from tiny_harness.agent.tools.results import UNTRUSTED_NOTICE
from tiny_harness.config.agent import ModelSettings
from tiny_harness.store.conversations import TaskTurn
from tiny_harness.store.store import Edit
from tiny_harness.task import progress
from tiny_harness.task.states import Overtaken, State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Message, Reply, Summary, Usage, UserMessage
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.redaction import redact

log = get_logger(__name__)

_STOP_GRACE_SECONDS = 5
"""Shorter than a tool's: a model call can safely be made again."""
_MAX_COMPACTIONS = 3
_NO_USAGE = Usage()
_MOST_CHARACTERS_PER_TOKEN = 8
"""Twice the usual, so that only a stream that is surely past the task's max_tokens is cut."""


class Steps:
    """Each method that does a step's work returns the edit that stores it."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._agent, task = attempt, attempt.agent, attempt.task
        settings = self._agent.settings
        self._limits = settings.provider or settings.model or ModelSettings.model_construct()
        self._context = None if task.is_follow_up else Context([TaskTurn(task.id, task.state, {})])

    async def take(self) -> None:
        before, edit = self._attempt.task, None
        grace = min(_STOP_GRACE_SECONDS, self._agent.settings.server.stop_timeout)
        async with self._attempt.while_wanted(stop_grace=grace):
            try:
                edit = await (self._think(before) if before.transcript_length else self._run_command(before))
            except ModelError as error:
                edit = self._failed(before, error)

        def once(task: Task) -> None:
            # A commit that the store never confirmed is tried again, and may have happened.
            if not (edit and task.is_stepping and _place(task) == _place(before)):
                raise Overtaken
            edit(task)

        await (self._attempt.change(once) if edit else self._attempt.reload())

    async def _think(self, task: Task) -> Edit | None:
        context = await self._read_context(task)
        request = await self._request(task, [*context.messages])
        size = context.prompt_tokens(request)
        room = self._limits.context_window_tokens * self._agent.settings.context.compaction_fraction
        can_shrink = len(request.messages) > 1
        if size > room and can_shrink and not task.compactions:
            return await self._compact(task, context, request, min(size, room))
        try:
            return await self._stream(task, request)
        except ModelError as error:
            if not (can_shrink and task.compactions < _MAX_COMPACTIONS and self._may_be_size(task, error)):
                raise
            return self._without_suspects(task) or await self._compact(
                task, context, request, min(size, room)
            )

    def _may_be_size(self, task: Task, error: ModelError) -> bool:
        """Some servers report an overflow as they would an outage, so that is what the last try assumes."""
        passing = isinstance(error, Rejected) and error.retryable
        return isinstance(error, ContextTooLong) or (passing and self._retry_delay(task, error) is None)

    def _without_suspects(self, task: Task, usage: Usage = _NO_USAGE) -> Edit | None:
        """One more try at a first step, so that one bad turn does not ruin its conversation."""
        if task.steps or task.suspects or not (self._context and (suspects := self._context.suspects())):
            return None
        log.warning("the model gave no answer, and is asked again without %d failed tasks", len(suspects))
        self._context = None
        return lambda task: progress.retry_without(task, suspects, usage)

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
        provider = agent.settings.provider
        if stale := [peer for peer in agent.peers.values() if peer.card_is_due]:
            async with anyio.create_task_group() as group:  # Peers that are down are waited for together.
                for peer in stale:
                    group.start_soon(peer.refresh_card)
        peers = [ToolSpec(name, peer.description, ASK_PEER_PARAMETERS) for name, peer in agent.peers.items()]
        notice = UNTRUSTED_NOTICE if peers or agent.toolbox.specs else ""
        return ModelRequest(
            instructions="\n\n".join(
                filter(None, [agent.settings.instructions, agent.toolbox.instructions, notice])
            ),
            messages=messages,
            tools=[*agent.toolbox.specs, *peers, *builtin_tools(agent.settings)],
            emit=_discard,
            model=chosen.model if provider and chosen.model in provider.models else None,
            effort=chosen.effort,
        )

    async def _stream(self, task: Task, request: ModelRequest) -> Edit | None:
        """None if the attempt was overtaken midway."""
        left, reply = task.budget.tokens_left(task.usage.total), None
        room = math.inf if left is None else left * _MOST_CHARACTERS_PER_TOKEN

        def emit(text: str) -> None:
            nonlocal room
            if (room := room - len(text)) < 0:
                raise ModelError(f"Its answer ran past the task's max_tokens ({task.budget.max_tokens}).")
            stream.write(text)

        async with self._agent.store.text.stream(task) as stream:
            reply = await self._call_model(task, request, emit)
        is_no_answer = reply and (reply.stop == "refused" or not (reply.calls or reply.text.strip()))
        if reply and is_no_answer and (again := self._without_suspects(task, reply.usage)):
            return again
        return reply and (lambda task: progress.take_reply(task, reply, "".join(stream.stored)))

    async def _call_model(self, task: Task, request: ModelRequest, write: Callable[[str], None]) -> Reply:
        settings = self._agent.settings
        provider = "openai" if settings.openai else "anthropic" if settings.anthropic else "python"
        name = request.model or (settings.provider.model if settings.provider else "python")

        def emit(text: str) -> None:
            span.first_token()
            write(text)

        with self._agent.tracing.model_call(
            task.trace, provider=provider, model=name, context_id=task.context_id
        ) as span:
            try:
                # A provider times its own silences, so that a long answer may go on streaming.
                with anyio.fail_after(None if settings.provider else self._limits.timeout):
                    reply = await self._agent.model(replace(request, emit=emit))
            except ModelError:
                raise
            except TimeoutError:
                raise ModelError("The model did not answer in time.", retryable=True) from None
            except Exception as error:
                log.exception("the model raised")
                raise ModelError(f"The model raised {type(error).__name__}. See the agent's log.") from None
            span.usage(reply.usage.input_tokens, reply.usage.output_tokens)
            span.content(lambda: as_json(request.messages), lambda: as_json([reply]))
            return reply

    async def _compact(self, task: Task, context: Context, request: ModelRequest, room: float) -> Edit:
        """Summarise the older messages. Each try in a row assumes half the room of the one before."""
        room /= 2**task.compactions
        messages, left_out = context.to_cover()
        older, kept = compaction.split(messages, room / 4)
        text, usage = await self._summarise(task, older, room / 2, request.model)
        return lambda task: progress.take_summary(task, Summary(text, tuple(kept), left_out), usage)

    async def _summarise(
        self, task: Task, messages: Sequence[Message], page_tokens: float, model: str | None
    ) -> tuple[str, Usage]:
        summary, usage = "", Usage()
        for page in compaction.pages(messages, page_tokens):
            text = f"Summary so far:\n{summary}\n\nThe transcript goes on:\n{page}" if summary else page
            asked = ModelRequest(compaction.SUMMARY_INSTRUCTIONS, [UserMessage(text)], [], _discard, model)
            try:
                reply = await self._call_model(task, asked, _discard)
            except ModelError as error:  # The window may be far smaller than the settings say.
                size = min(page_tokens, tokens(asked.messages[0]))
                unexplained = isinstance(error, Rejected) and not error.retryable
                if size <= compaction.SMALLEST_PAGE_TOKENS or not (
                    unexplained or self._may_be_size(task, error)
                ):
                    raise
                return await self._summarise(task, messages, size / 2, model)
            if reply.stop == "refused" or not reply.text.strip():
                raise ModelError("The model gave no summary of the conversation.", retryable=True)
            summary, usage = reply.text, usage + reply.usage
        return summary, usage

    async def _run_command(self, task: Task) -> Edit:
        commands, chosen = self._agent.commands, task.conversation.model_copy()
        try:
            output = await commands.run(task, chosen)
        except Exception:
            log.exception("a command raised")
            return lambda task: task.end(State.FAILED, "The command failed. See the agent's log.")
        return lambda task: progress.take_command_output(task, output, chosen, commands.descriptions)

    def _failed(self, task: Task, error: ModelError) -> Edit:
        cause, failures = redact(str(error)), task.failures + 1
        if (seconds := self._retry_delay(task, error)) is None:
            if again := self._without_suspects(task):
                return again
            tries = f" after {failures} attempts" if failures > 1 else ""
            return lambda task: task.end(State.FAILED, f"The model call failed{tries}: {cause}")
        log.warning("the model call failed and is tried again in %.1f s: %s", seconds, cause)
        return lambda task: progress.retry_step(task, seconds)

    def _retry_delay(self, task: Task, error: ModelError) -> float | None:
        return self._agent.retry_delay(task.failures + 1, error.retry_after) if error.retryable else None


def _place(task: Task) -> tuple[int, ...]:
    return task.steps, task.failures, task.transcript_length, len(task.suspects)


def _discard(text: str) -> None:
    pass
