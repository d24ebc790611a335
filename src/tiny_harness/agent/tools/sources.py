"""Where an agent's tools come from."""

import importlib
import tempfile
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from tiny_harness.agent.commands import Commands
from tiny_harness.agent.plugins.folders import PluginFolder, read_plugin_folders
from tiny_harness.agent.plugins.loading import load_plugins
from tiny_harness.agent.plugins.plugin import Plugin
from tiny_harness.agent.tools.functions import Function, function_tool
from tiny_harness.agent.tools.rules import held
from tiny_harness.agent.tools.tool import Tool, ToolUnavailable
from tiny_harness.concurrency import Threads
from tiny_harness.config.imports import import_object
from tiny_harness.config.needs import unset_variables
from tiny_harness.config.settings import McpSettings, Settings
from tiny_harness.errors import ConfigError, HarnessError, root_cause
from tiny_harness.telemetry.redaction import add_secrets, redact


async def held_tools(settings: Settings) -> list[Tool]:
    """The tools that the settings give an agent, without the built-in ones. They cannot be called.

    Its MCP servers run for a moment, with an empty data folder, so nothing in the state folder changes.
    """
    add_secrets(settings.secrets())
    if problems := unset_variables(settings, "mcp"):
        raise ConfigError(*problems)
    needed = {name for server in settings.mcp.values() for name in (*server.env_from, server.token_env)}
    if missing := sorted(name for name in needed if name and not settings.secret(name)):
        raise ConfigError(f"{settings.label}: set {', '.join(missing)}, which its MCP servers need to start.")
    with tempfile.TemporaryDirectory(prefix="tiny-harness-") as data:
        folders = await anyio.to_thread.run_sync(read_plugin_folders, settings, Path(data))
        plugins = await anyio.to_thread.run_sync(load_plugins, settings)
        Commands(
            settings, (each for plugin in plugins for each in plugin.commands), built_in=False
        )  # A check.
        local = python_tools(settings, (), plugins, Threads(1, settings.tools.timeout))
        async with server_tools(settings, folders) as remote:
            return held(settings, [*local, *remote]).tools


def python_tools(
    settings: Settings, functions: Iterable[Function], plugins: Sequence[Plugin], threads: Threads
) -> list[Tool]:
    tools = [function_tool(function, threads) for function in functions]
    tools += [
        function_tool(function, threads, plugin.name) for plugin in plugins for function in plugin.tools
    ]
    problems: list[str] = []
    for reference in settings.tools.python:
        try:
            if not callable(function := import_object(reference)):
                raise ConfigError(f"{reference} is not a function.")
            tools.append(function_tool(function, threads))
        except ConfigError as error:
            label = settings.label_of("tools", "python")
            problems += [f"{label}: [tools] python: {problem}" for problem in error.problems]
    if problems:
        raise ConfigError(*problems)
    return tools


@asynccontextmanager
async def server_tools(settings: Settings, folders: Sequence[PluginFolder]) -> AsyncGenerator[list[Tool]]:
    servers = dict(settings.mcp)
    for folder in folders:
        if taken := sorted(servers.keys() & folder.servers.keys()):
            raise ConfigError(
                f"{settings.label}: the plugin {folder.name} has an MCP server named {taken[0]}, "
                "and so has [mcp] or another plugin. Rename one of them."
            )
        servers |= folder.servers
    if not servers:
        yield []
        return
    try:
        async with anyio.create_task_group() as tasks:
            yield await _launch(servers, settings, tasks)
            tasks.cancel_scope.cancel()
    except ExceptionGroup as group:
        # Sessions keep their errors to themselves, so this one is the caller's own.
        raise root_cause(group)  # noqa: B904


async def _launch(servers: Mapping[str, McpSettings], settings: Settings, tasks: TaskGroup) -> list[Tool]:
    # The SDK takes seconds to import, and other agents may be at work on this event loop.
    await anyio.to_thread.run_sync(importlib.import_module, "tiny_harness.agent.tools.servers")
    from tiny_harness.agent.tools.servers import McpServer

    starting = [McpServer(name, server, settings, tasks) for name, server in servers.items()]
    tools: list[Tool] = []
    failures: list[str] = []
    for name, server in zip(servers, starting, strict=True):
        try:
            tools += await server.tools()
        except ToolUnavailable as error:
            label = settings.label_of("mcp", name) if name in settings.mcp else settings.label_of("plugins")
            failures.append(redact(f"{label}: {error}"))
    if failures:
        raise HarnessError("\n".join(failures))
    return tools
