"""The models that an agent's settings name."""

import inspect
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, cast

import anyio

from tiny_harness.agent.models.lineup import Lineup
from tiny_harness.agent.models.loading import load
from tiny_harness.agent.models.protocol import Model
from tiny_harness.config.imports import import_object
from tiny_harness.config.models import ModelSettings, ModelTable, section_of
from tiny_harness.errors import ConfigError

if TYPE_CHECKING:
    from tiny_harness.config.settings import Settings


@asynccontextmanager
async def open_models(settings: "Settings", given: Model | None = None) -> AsyncGenerator[Lineup]:
    """`given` takes the place of the first model."""
    async with AsyncExitStack() as stack:
        models: list[tuple[ModelTable, Model]] = []
        for position, table in enumerate(settings.model_tables):
            model = None if position else given
            models.append((table, model or await stack.enter_async_context(open_model(settings, position))))
        lineup = Lineup(models, settings.retries.model_rest)
        if settings.budget.limits_cost:
            await _require_prices(settings, lineup)
        yield lineup


@asynccontextmanager
async def open_model(settings: "Settings", position: int = 0) -> AsyncGenerator[Model]:
    """Does the slow work (a factory, certificates) here and off the event loop, so that no call has to."""
    table = settings.model_tables[position]
    label = settings.label_of("fallback" if position else section_of(table))
    where = f"{label}: {settings.model_place(position)}"
    headers = table.headers | {name: _secret_header(settings, v) for name, v in table.headers_env.items()}
    if not isinstance(table, ModelSettings):
        from tiny_harness.agent.models.provider import Provider

        provider = await load(lambda: Provider(table, settings.key_for(table), headers))
        try:
            yield provider
        finally:
            with anyio.move_on_after(2, shield=True):
                await provider.aclose()
    elif table.name:
        async with await load(lambda: _other_provider(where, table, headers)) as model:
            yield model
    elif table.factory:
        # A stop does not wait for a factory that is still loading.
        yield await anyio.to_thread.run_sync(_from_factory, where, table.factory, abandon_on_cancel=True)
    else:
        raise ConfigError(f"{settings.label}: there is no model. Add [openai], [anthropic] or [model].")


def _other_provider(
    where: str, table: ModelSettings, headers: Mapping[str, str]
) -> AbstractAsyncContextManager[Model]:
    if find_spec("pydantic_ai") is None:
        raise ConfigError(f"{where} name needs the extra `providers`. Install tiny-harness[providers].")
    from tiny_harness.agent.models.other_providers import OtherProvider

    return OtherProvider(where, table, headers).connected()


async def _require_prices(settings: "Settings", lineup: Lineup) -> None:
    problems: list[str] = []
    for position, model in [*((0, each) for each in lineup.choices), *enumerate(lineup.fallbacks, 1)]:
        if not await model.tariff():
            is_other = position == 0 and model.name != model.table.default_model
            key = f'prices."{model.name}"' if is_other else "price"
            problems.append(
                f"{settings.label}: [budget] limits the cost, but the price of {model.name} is not known. "
                f"Add {key} = {{ input = 1.25, output = 10 }} to {settings.model_place(position)}, "
                "with its dollars for a million tokens."
            )
    if problems:
        raise ConfigError(*problems)


def _secret_header(settings: "Settings", variable: str) -> str:
    if not re.fullmatch(r"[ -~]*", value := settings.secret(variable) or ""):
        raise ConfigError(
            f"{settings.label}: {variable} is sent as a header, so it must be one line of ASCII."
        )
    return value


def _from_factory(place: str, name: str) -> Model:
    where = f"{place} factory {name}"
    cure = "Name a function or class that takes no arguments and returns an async function of a ModelRequest."
    factory = import_object(name)
    if not callable(factory) or inspect.iscoroutinefunction(factory):
        raise ConfigError(f"{where} is not a factory. {cure}")
    try:
        model = factory()
    except Exception as error:
        raise ConfigError(f"{where} raised {type(error).__name__}: {error}") from error
    if not callable(model):
        raise ConfigError(f"{where} returned {type(model).__name__}, not a model. {cure}")
    return cast(Model, model)
