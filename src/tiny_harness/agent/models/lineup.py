"""An agent's models in their order: which takes a step, and which takes it over when that one fails."""

import hashlib
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tiny_harness.agent.models.failures import QuotaSpent
from tiny_harness.agent.models.prices import Prices, Tariff
from tiny_harness.agent.models.protocol import ContextTooLong, Model, ModelError, ModelRequest
from tiny_harness.config.models import PYTHON, ModelSettings, ModelTable, section_of
from tiny_harness.task.transcript import Message, Reply, Source
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

T = TypeVar("T")


class OverBudget(ModelError):
    """The task may spend no more, whichever model answers."""


@dataclass(eq=False)
class Candidate:
    """One model by name. A table with `models` has several, which share its client and its prices."""

    name: str
    table: ModelTable
    call: Model = field(repr=False)
    prices: Prices
    is_fallback: bool
    rests_until: float = 0

    @property
    def is_python(self) -> bool:
        return isinstance(self.table, ModelSettings) and not self.table.name

    @property
    def provider(self) -> str:
        if isinstance(self.table, ModelSettings):
            return PYTHON if self.is_python else self.name.partition(":")[0]
        return section_of(self.table)

    async def tariff(self) -> Tariff | None:
        return await self.prices.of(PYTHON if self.is_python else self.name)

    def source(self, instructions: str) -> Source:
        table = self.table
        account = "" if isinstance(table, ModelSettings) else _digest(f"{table.base_url} {table.api_key_env}")
        return Source(self.provider, self.name, _digest(instructions), account)

    def addressed(self, request: ModelRequest) -> ModelRequest:
        """The request without what is only for another model: its opaque data, and the user's choices."""
        own, is_choice = self.source(""), request.model == self.name and self.name in self.table.models
        return replace(
            request,
            messages=[self._readable(message, own) for message in request.messages],
            model=request.model if is_choice else None,
            effort=None if self.is_fallback else request.effort,
        )

    def _readable(self, message: Message, own: Source) -> Message:
        if not (isinstance(message, Reply) and (message.opaque or any(c.opaque for c in message.calls))):
            return message
        if by := message.source:
            is_own = (by.provider, by.model, by.account) == (own.provider, own.model, own.account)
        else:  # Release 0.1 stored it, and had no fallbacks.
            is_own = not self.is_fallback
        if is_own:
            return message
        return replace(message, opaque=None, calls=tuple(replace(c, opaque=None) for c in message.calls))


class Lineup:
    """Each process finds out by itself which models are down."""

    def __init__(self, models: Sequence[tuple[ModelTable, Model]], rest_seconds: float) -> None:
        (table, first), *others = models
        prices, self._rest_seconds = Prices(table), rest_seconds
        self._default = Candidate(table.default_model, table, first, prices, is_fallback=False)
        self._choices = {name: replace(self._default, name=name) for name in table.models}
        self._choices[self._default.name] = self._default
        self.fallbacks = [
            Candidate(_name_of(table), table, model, Prices(table), is_fallback=True)
            for table, model in others
        ]

    @property
    def choices(self) -> list[Candidate]:
        return list(self._choices.values())

    async def answer(
        self, ask: Callable[[Candidate], Awaitable[T]], chosen: str | None, *, needs_price: bool
    ) -> T:
        """Ask each model in turn until one answers. Those that rest are asked last."""
        candidates = [self._choices.get(chosen or "", self._default), *self.fallbacks]
        if needs_price:
            candidates = await _priced(candidates)
        if len(candidates) == 1:
            return await ask(candidates[0])
        errors: list[tuple[Candidate, ModelError]] = []
        while candidates:
            now = time.monotonic()
            candidates.remove(model := next((c for c in candidates if c.rests_until <= now), candidates[0]))
            if has_rested := model.rests_until:  # One step finds out if it is back, and the rest keep away.
                model.rests_until = max(model.rests_until, now + self._rest_seconds)
            try:
                result = await ask(model)
            except ModelError as error:
                if _is_down(model, error):
                    seconds = error.retry_after or self._rest_seconds
                    model.rests_until = time.monotonic() + seconds
                    log.warning("the model %s failed, and rests for %.0f s: %s", model.name, seconds, error)
                else:
                    model.rests_until = 0
                    # What is too long for a fallback may fit another model, or the first once it is back.
                    if not (model.is_fallback and isinstance(error, ContextTooLong)):
                        raise
                errors.append((model, error))
            else:
                if has_rested:
                    log.info("the model %s answers again", model.name)
                    model.rests_until = 0
                return result
        waits = [error.retry_after or 0 for _, error in errors if error.retryable]
        causes = " ".join(f"{model.name}: {error}" for model, error in errors)
        raise ModelError(causes, retryable=bool(waits), retry_after=min(waits, default=None))


async def _priced(candidates: list[Candidate]) -> list[Candidate]:
    """An agent's own limit was checked when it started, so this is for a limit that a caller handed down."""
    if priced := [model for model in candidates if await model.tariff()]:
        return priced
    raise ModelError(
        f"The task has a limit on its cost, but the price of {candidates[0].name} is not known. "
        "Give that model a price in this agent's settings."
    )


def _is_down(model: Candidate, error: ModelError) -> bool:
    """A mistake in the first model's settings fails the task. One in a fallback's must not hide the next."""
    if isinstance(error, ContextTooLong | OverBudget):
        return False
    return error.retryable or isinstance(error, QuotaSpent) or model.is_fallback


def _name_of(fallback: ModelTable) -> str:
    """A factory's folder is left out, as it differs from one machine to the next."""
    if isinstance(fallback, ModelSettings) and fallback.factory:
        return os.path.basename(fallback.factory)
    return fallback.default_model


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
