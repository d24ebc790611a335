"""What each kind of call is given, and what it returns: its result, or what it now waits for."""

import copy
import time
from dataclasses import dataclass

from tiny_harness.agent.attempt import Attempt
from tiny_harness.agent.tools.results import as_untrusted
from tiny_harness.agent.tools.tool import ToolUse
from tiny_harness.calls.repeats import Doubts, Fingerprint
from tiny_harness.store.store import Edit
from tiny_harness.task.approvals import Terms
from tiny_harness.task.calls import Call
from tiny_harness.task.delegation import DelegationRecord
from tiny_harness.task.files import Attachment
from tiny_harness.task.requests import Request
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject, Outcome
from tiny_harness.task.waiting import Waiting


@dataclass(frozen=True)
class Done:
    outcome: Outcome
    text: str = ""
    also: Edit | None = None
    """A change that goes into the same commit."""
    files: tuple[Attachment, ...] = ()


@dataclass(frozen=True)
class Ask:
    request: Request
    terms: Terms | None = None
    also: Edit | None = None


@dataclass(frozen=True)
class Wait:
    """Until the call has news, or for this long. With 0, the runner takes it up again at once."""

    seconds: float


@dataclass(frozen=True)
class Park:
    """Like Wait, but the task's status tells its caller what it waits for, and until when."""

    waiting: Waiting
    also: Edit | None = None


@dataclass(frozen=True)
class Retry:
    seconds: float
    maybe_happened: bool
    uses_attempt: bool = True
    then_check: bool = False


Next = Done | Ask | Wait | Park | Retry


class CallContext:
    def __init__(self, attempt: Attempt, number: int) -> None:
        self.attempt, self.agent, self.number = attempt, attempt.agent, number
        self.change = attempt.change
        self._looked_for_doubts = False

    @property
    def task(self) -> Task:
        return self.attempt.task

    @property
    def record(self) -> Call:
        """The call as it is stored."""
        return self.task.call(self.number)

    @property
    def delegation(self) -> DelegationRecord:
        return self.record.open_delegation

    @property
    def id(self) -> str:
        """The same on every attempt."""
        return self.task.call_id(self.number)

    @property
    def age(self) -> float:
        return time.time() - self.record.entry.started_at

    def use(self, name: str, arguments: JsonObject, key: str, callback_url: str | None = None) -> ToolUse:
        task = self.task
        return ToolUse(
            name,
            arguments,
            task.id,
            task.context_id,
            task.reporter or None,
            key,
            copy.deepcopy(task.user),
            callback_url,
            self.agent.settings.state_dir,
        )

    async def doubts(self, fingerprint: Fingerprint) -> Doubts:
        """Whether the same call may already have taken effect in this conversation."""
        if not self.task.has_doubts:  # This saves most calls a query, and `start` makes sure of it.
            return Doubts()
        self._looked_for_doubts, conversations = True, self.agent.store.conversations
        either = {fingerprint.plain, fingerprint.exact}  # Release 0.1 stored the exact one.
        return Doubts.among(await self.attempt.insist(lambda: conversations.same_calls(self.task, either)))

    async def start(self, edit: Edit, key: str) -> bool:
        """Commit `edit`, which starts the call with `key`. False if the doubts have to be looked at again."""
        started = False

        def start(task: Task) -> None:
            nonlocal started
            is_informed = self._looked_for_doubts or not task.has_doubts
            if started := is_informed and key not in self.keys_of_others(task):
                edit(task)

        await self.change(start)
        return started

    def keys_of_others(self, task: Task) -> set[str]:
        """The calls of one step are separate effects, so no two of them share a key."""
        return {call.key for call in task.step_calls if call.number != self.number}

    def retry(self, *, maybe_happened: bool, retry_after: float | None = None) -> Retry | None:
        """None if the attempts are used up."""
        seconds = self.agent.retry_delay(self.record.failures + 1, retry_after)
        return None if seconds is None else Retry(seconds, maybe_happened)

    def untrusted(self, text: str) -> str:
        return as_untrusted(text, self.agent.settings.tools.max_result_bytes)
