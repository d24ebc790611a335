"""The model that an agent's settings name."""

import inspect
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, cast

import anyio

from tiny_harness.agent.models.protocol import Model
from tiny_harness.config.imports import import_object
from tiny_harness.errors import ConfigError

if TYPE_CHECKING:
    from tiny_harness.config.settings import Settings


@asynccontextmanager
async def open_model(settings: "Settings") -> AsyncGenerator[Model]:
    """Does the slow work (a factory, certificates) here and off the event loop, so that no call has to."""
    if settings.model:
        # A stop does not wait for a factory that is still loading.
        yield await anyio.to_thread.run_sync(
            _from_factory, settings.label, settings.model.factory, abandon_on_cancel=True
        )
    elif settings.provider:
        from tiny_harness.agent.models.provider import Provider

        provider = await anyio.to_thread.run_sync(Provider, settings.provider, settings.model_key)
        try:
            yield provider
        finally:
            with anyio.move_on_after(2, shield=True):
                await provider.aclose()
    else:
        raise ConfigError(f"{settings.label}: there is no model. Add [openai], [anthropic] or [model].")


def _from_factory(label: str, name: str) -> Model:
    where = f"{label}: [model] factory {name}"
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
