"""What a task may spend, and the part of it that travels with a delegation."""

import time
from typing import Annotated, TypeVar

from pydantic import Field
from pydantic.dataclasses import dataclass

from tiny_harness.config.agent import BudgetSettings

N = TypeVar("N", int, float)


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


@dataclass(frozen=True)
class Budget:
    max_steps: int
    max_depth: int
    max_tokens: int | None = None
    deadline_at: float | None = None
    ancestors: tuple[str, ...] = ()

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
        )

    @property
    def seconds_left(self) -> float | None:
        return None if self.deadline_at is None else max(0.0, self.deadline_at - time.time())

    def capped(self, at: float) -> float:
        """That time, or the deadline if it comes first."""
        return at if self.deadline_at is None else min(at, self.deadline_at)

    def tokens_left(self, used: int) -> int | None:
        return None if self.max_tokens is None else max(0, self.max_tokens - used)

    def handed_down(self, own_url: str, tokens_used: int, batch: str | None) -> Lineage:
        tokens = self.tokens_left(tokens_used)
        return Lineage((*self.ancestors, own_url), self.max_depth, tokens, self.seconds_left, batch)

    def refusal(self, own_url: str) -> str | None:
        """Why the agent at `own_url` must not take this task at all."""
        if own_url in self.ancestors:
            return f"Refused a delegation cycle: {' -> '.join([*self.ancestors, own_url])}."
        return self.too_deep(hops=0)

    def too_deep(self, hops: int) -> str | None:
        if len(self.ancestors) + hops > self.max_depth:
            return f"The delegation would go deeper than max_depth ({self.max_depth})."
        return None

    def exhausted(self, steps: int, tokens: int) -> str | None:
        if steps >= self.max_steps:
            return f"The task used up its max_steps ({self.max_steps}) without an answer."
        if self.max_tokens is not None and tokens >= self.max_tokens:
            return f"The task used {tokens} tokens, which reaches its max_tokens ({self.max_tokens})."
        return None


def _least(*limits: N | None) -> N | None:
    return min((limit for limit in limits if limit is not None), default=None)
