"""What a task may spend, and the part of it that travels with a delegation."""

import time
from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import Field
from pydantic.dataclasses import dataclass

from tiny_harness.config.agent import BudgetSettings
from tiny_harness.task.transcript import COST_DIGITS, Usage

N = TypeVar("N", int, float)

MAX_TRIES = 100
_TaskId = Annotated[str, Field(max_length=100, pattern=r"^[ -~]*$")]


@dataclass(frozen=True)
class Lineage:
    """Sent with a delegation: the URLs of the agents above, and what is left of their budget."""

    ancestors: Annotated[tuple[str, ...], Field(max_length=100)] = ()
    max_depth: int | None = None
    max_tokens: int | None = None
    seconds_left: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """A duration, since the two machines' clocks may differ."""
    batch: Annotated[str, Field(max_length=100, pattern=r"^[ -~]*$")] | None = None
    """The same for all the delegations of one step."""
    max_cost: Annotated[float, Field(allow_inf_nan=False)] | None = None
    earlier_tries: Annotated[tuple[_TaskId, ...], Field(max_length=MAX_TRIES)] | None = None
    """Under a task that was retried: the receiver's own tasks that worked on the same request."""
    seconds_since_first_try: Annotated[float, Field(ge=0, le=1e9)] | None = None


@dataclass(frozen=True)
class Share:
    """The part of a task's tokens and dollars that one delegation may use. None is no limit."""

    tokens: int | None = None
    dollars: float | None = None


@dataclass(frozen=True)
class Budget:
    max_steps: int
    max_depth: int
    max_tokens: int | None = None
    deadline_at: float | None = None
    ancestors: tuple[str, ...] = ()
    max_cost: float | None = None

    @classmethod
    def granted(cls, own: BudgetSettings, lineage: Lineage) -> "Budget":
        """A caller's limits can only narrow the agent's own."""
        seconds = _least(own.deadline, lineage.seconds_left)
        return cls(
            max_steps=own.max_steps,
            max_depth=_least(own.max_depth, lineage.max_depth) or 0,
            max_tokens=_least(own.max_tokens, lineage.max_tokens),
            deadline_at=None if seconds is None else time.time() + seconds,
            ancestors=lineage.ancestors,
            max_cost=_least(own.max_cost, lineage.max_cost),
        )

    @property
    def seconds_left(self) -> float | None:
        return None if self.deadline_at is None else max(0.0, self.deadline_at - time.time())

    def capped(self, at: float) -> float:
        """That time, or the deadline if it comes first."""
        return at if self.deadline_at is None else min(at, self.deadline_at)

    def tokens_left(self, used: int) -> int | None:
        return None if self.max_tokens is None else max(0, self.max_tokens - used)

    def share(
        self, used: Usage, running: Sequence[tuple[Share, Usage]], among: int, dollars_today: float | None
    ) -> Share:
        """An equal part of what is left. Children that are running keep what they have not yet used."""
        tokens_kept = sum(max(0, (share.tokens or 0) - usage.total) for share, usage in running)
        dollars_kept = sum(max(0, (share.dollars or 0) - usage.least_cost_usd) for share, usage in running)
        tokens = self.tokens_left(used.total + tokens_kept)
        dollars = _least(
            None if self.max_cost is None else self.max_cost - used.least_cost_usd, dollars_today
        )
        return Share(
            None if tokens is None else tokens // among,
            None if dollars is None else round(max(0, dollars - dollars_kept) / among, COST_DIGITS),
        )

    def handed_down(self, own_url: str, share: Share, batch: str | None) -> Lineage:
        ancestors = (*self.ancestors, own_url)
        return Lineage(ancestors, self.max_depth, share.tokens, self.seconds_left, batch, share.dollars)

    def refusal(self, own_url: str) -> str | None:
        """Why the agent at `own_url` must not take this task at all."""
        if own_url in self.ancestors:
            return f"Refused a delegation cycle: {' -> '.join([*self.ancestors, own_url])}."
        return self.too_deep(hops=0)

    def too_deep(self, hops: int) -> str | None:
        if len(self.ancestors) + hops > self.max_depth:
            return f"The delegation would go deeper than max_depth ({self.max_depth})."
        return None

    def exhausted(self, steps: int, usage: Usage) -> str | None:
        tokens, cost = usage.total, usage.least_cost_usd
        if steps >= self.max_steps:
            return f"The task used up its max_steps ({self.max_steps}) without an answer."
        if self.max_tokens is not None and tokens >= self.max_tokens:
            return f"The task used {tokens} tokens, which reaches its max_tokens ({self.max_tokens})."
        if self.max_cost is not None and cost >= self.max_cost:
            return (
                f"The task cost {as_dollars(cost)}, which reaches its max_cost ({as_dollars(self.max_cost)})."
            )
        return None


def as_dollars(amount: float) -> str:
    """Cents, and as many more digits as a small amount needs: $0.50, $0.000177."""
    whole, _, fraction = f"{amount:,.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def _least(*limits: N | None) -> N | None:
    return min((limit for limit in limits if limit is not None), default=None)
