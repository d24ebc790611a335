"""What tokens cost: by the settings' price, or else by the list that genai-prices was released with."""

import importlib
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from tiny_harness.agent.models.loading import load
from tiny_harness.config.addresses import is_loopback
from tiny_harness.config.models import ModelSettings, ModelTable, Price, section_of
from tiny_harness.task.transcript import COST_DIGITS, Usage

Tariff = Callable[[Usage], float]
"""The dollars for one call."""


class Prices:
    """Of the models of one table. The list is loaded only when it is asked about a model that it may have."""

    def __init__(self, table: ModelTable) -> None:
        self._table = table
        given = table.prices | ({table.default_model: table.price} if table.price else {})
        self._tariffs: dict[str, Tariff | None] = {name: partial(_cost, p) for name, p in given.items()}

    async def of(self, model: str) -> Tariff | None:
        if model not in self._tariffs:
            self._tariffs[model] = await self._look_up(model)
        return self._tariffs[model]

    async def _look_up(self, model: str) -> Tariff | None:
        """The seller sets the price, so a model's name alone tells nothing."""
        table = self._table
        if isinstance(table, ModelSettings):
            provider, _, name = model.partition(":")
            return await load(lambda: _listed(name, provider=provider)) if table.name else None
        if table.base_url is None:
            return await load(lambda: _listed(model, provider=section_of(table)))
        if is_loopback(urlsplit(table.base_url).hostname or ""):
            return None
        return await load(lambda: _listed(model, url=table.base_url))


def _cost(price: Price, usage: Usage) -> float:
    read, written = usage.cached_input_tokens, usage.cache_write_tokens
    millionths = (
        (usage.input_tokens - read - written) * price.input
        + read * (price.input if price.cached_input is None else price.cached_input)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + usage.output_tokens * price.output
    )
    return round(millionths / 1e6, COST_DIGITS)


def _listed(name: str, *, provider: str | None = None, url: str | None = None) -> Tariff | None:
    import genai_prices
    from genai_prices.data_snapshot import DataSnapshot

    # By name, as a type checker would spend minutes on this module of nearly 2 MB.
    providers = importlib.import_module("genai_prices.data").providers
    # Not the package's shared snapshot, which a host program may have set to update itself.
    bundled = DataSnapshot(providers, from_auto_update=False)
    try:
        seller, model = bundled.find_provider_model(name, None, provider, url)
    except LookupError:
        return None

    def cost(usage: Usage) -> float:
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cached_input_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        return round(float(model.calc_price(counts, seller).total_price), COST_DIGITS)

    cost(Usage())  # The first sum imports more of the package.
    return cost
