"""Where an agent's tools come from, and which of them it holds."""

import importlib
import tempfile
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from tiny_harness.agent.plugins.folders import PluginFolder, read_plugin_folders
from tiny_harness.agent.plugins.plugin import Plugin
from tiny_harness.agent.tools.functions import Function, function_tool
from tiny_harness.agent.tools.tool import Tool, ToolUnavailable
from tiny_harness.concurrency import Threads
from tiny_harness.config.imports import import_object
from tiny_harness.config.settings import McpSettings, Settings
from tiny_harness.config.spelling import closest
from tiny_harness.errors import ConfigError, HarnessError, root_cause
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.redaction import add_secrets, redact

logger = get_logger(__name__)


async def held_tools(settings: Settings) -> list[Tool]:
    """The tools that the settings give an agent, without the built-in ones. They cannot be called.

    Its MCP servers run for a moment, with an empty data folder, so nothing in the state folder changes.
    """
    add_secrets(settings.secrets())
    needed = {name for server in settings.mcp.values() for name in (*server.env_from, server.token_env)}
    if missing := sorted(name for name in needed if name and not settings.secret(name)):
        raise ConfigError(f"{settings.label}: set {', '.join(missing)}, which its MCP servers need to start.")
    with tempfile.TemporaryDirectory(prefix="tiny-harness-") as data:
        folders = await anyio.to_thread.run_sync(read_plugin_folders, settings, Path(data))
        local = python_tools(settings, (), (), Threads(1, settings.tools.timeout))
        async with server_tools(settings, folders) as remote:
            return held(settings, [*local, *remote])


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
            problems += [f"{settings.label}: [tools] python: {problem}" for problem in error.problems]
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
    for server in starting:
        try:
            tools += await server.tools()
        except ToolUnavailable as error:
            failures.append(redact(f"{settings.label}: {error}"))
    if failures:
        raise HarnessError("\n".join(failures))
    return tools


def held(settings: Settings, found: Sequence[Tool]) -> list[Tool]:
    """Applies `allow`, `approve` and `idempotent`. A typo in them must not pass for a rule that holds."""
    rules = settings.tools
    problems = [
        f"{settings.label}: two tools are named {name}. Rename one of them."
        for name, count in Counter(tool.qualified_name for tool in found).items()
        if count > 1
    ]
    problems += _unmatched(settings, "allow", rules.allow or (), found)
    problems += _unmatched(settings, "approve", rules.approve, found)
    if problems:
        raise ConfigError(*problems)
    for problem in _unmatched(settings, "idempotent", rules.idempotent, found):
        logger.warning("%s", problem)
    return [
        replace(
            tool,
            idempotent=tool.idempotent or _matches(tool, rules.idempotent),
            needs_approval=_matches(tool, rules.approve),
        )
        for tool in found
        if rules.allow is None or _matches(tool, rules.allow)
    ]


def _matches(tool: Tool, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, each) for each in patterns for name in (tool.name, tool.qualified_name))


def _unmatched(settings: Settings, key: str, patterns: Iterable[str], found: Sequence[Tool]) -> list[str]:
    names = sorted(tool.qualified_name for tool in found)
    problems: list[str] = []
    for pattern in patterns:
        if not any(_matches(tool, [pattern]) for tool in found):
            close = closest(pattern, [*names, *(tool.name for tool in found)])
            cure = f'Did you mean "{close}"?' if close else f"It can name: {', '.join(names) or 'nothing'}."
            problems.append(f'{settings.label}: [tools] {key} has "{pattern}", which matches no tool. {cure}')
    return problems
