"""Everything that one agent can call, gathered at start-up and then fixed."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import anyio
import anyio.to_thread

from tiny_harness.agent.models.protocol import ToolSpec
from tiny_harness.agent.plugins.folders import read_plugin_folders
from tiny_harness.agent.plugins.plugin import Plugin
from tiny_harness.agent.plugins.skills import skill_instructions, skill_tools
from tiny_harness.agent.tools.binding import shown_schema
from tiny_harness.agent.tools.functions import Function
from tiny_harness.agent.tools.lost_answers import is_lost_answer
from tiny_harness.agent.tools.portable import by_portable_name
from tiny_harness.agent.tools.returned import RawBytes, Returned, from_python
from tiny_harness.agent.tools.rules import held
from tiny_harness.agent.tools.sources import python_tools, server_tools
from tiny_harness.agent.tools.tool import (
    BadResult,
    OutcomeUnknown,
    Rule,
    Tool,
    ToolDenied,
    ToolError,
    ToolUse,
)
from tiny_harness.concurrency import FairSlots, OutOfTime, Threads
from tiny_harness.config.approvals import ApprovalRule
from tiny_harness.config.settings import Settings
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.redaction import redact_result

logger = get_logger(__name__)

TOOL_THREADS = 32
_HOOK_THREADS = 16
_RAW_BYTES = (
    "The tool ran, so do not call it again. But it returned raw bytes, which cannot be shown. "
    "Its author must return a tiny_harness.File."
)


class Toolbox:
    def __init__(
        self,
        tools: Mapping[str, Tool],
        delegation_rules: Mapping[str, Sequence[Rule]],
        instructions: str,
        plugins: Sequence[Plugin],
        threads: Threads,
    ) -> None:
        self._tools = tools
        self.delegation_rules = delegation_rules
        self._plugins = plugins
        self.threads = threads
        self.thread_slots = FairSlots(TOOL_THREADS)
        self.instructions = instructions
        self.specs: Sequence[ToolSpec] = [
            ToolSpec(name, tool.description, shown_schema(tool)) for name, tool in tools.items()
        ]

    def find(self, model_name: str) -> Tool | None:
        return self._tools.get(model_name)

    async def vet(self, use: ToolUse) -> None:
        """Raises `ToolDenied` unless every `before_tool` hook lets the call pass."""
        for plugin in self._plugins:
            if plugin.before_tool is None:
                continue
            try:
                # A copy, so that what runs is exactly what was validated and approved.
                reason = await self.threads.run(partial(plugin.before_tool, copy.deepcopy(use)))
            except (ToolError, OutOfTime) as error:
                reason = str(error)
            except Exception:
                logger.exception("the before_tool hook of plugin %s failed", plugin.name)
                reason = "its check failed."
            if reason is not None:
                raise ToolDenied(
                    redact_result(f"The tool did not run. {plugin.name} refused the call: {reason}")
                )

    async def rule_for(self, rules: Sequence[Rule], use: ToolUse) -> ApprovalRule | None:
        """The first that matches. Only a plain False from its `when` lets a call past a rule."""
        for rule in rules:
            try:
                answer = await self.threads.run(partial(rule.when, copy.deepcopy(use))) if rule.when else True
            except Exception:
                logger.exception("%s failed, so the call needs approval", rule.settings.when)
                answer = True
            if not isinstance(answer, bool):
                logger.warning("%s returned no bool, so the call needs approval", rule.settings.when)
            if answer is not False:
                return rule.settings
        return None

    async def run(self, tool: Tool, use: ToolUse) -> Returned:
        """The tool's result after the `after_tool` hooks. Every failure is a `ToolError`."""
        try:
            result = await tool.call(use)
        except ToolError as error:
            error.args = (redact_result(str(error)),)
            raise
        except RawBytes:
            logger.error(
                "the tool %s returned bytes. Return File(name, data, media_type).", tool.qualified_name
            )
            raise BadResult(_RAW_BYTES) from None
        except OutOfTime as error:
            raise OutcomeUnknown(str(error)) from None
        except BaseException as error:
            if _must_pass(error):
                raise
            logger.exception("the tool %s failed", tool.qualified_name)
            kind = OutcomeUnknown if is_lost_answer(error) else ToolError
            raise kind(redact_result(f"{type(error).__name__}: {error}")) from error
        return await self.screen(use, result)

    async def check(self, function: Callable[[ToolUse], object], use: ToolUse) -> Returned | None:
        """The result of a call that took effect, or None if it surely did not. Raises OutcomeUnknown."""
        try:
            found = await self.threads.run(partial(function, copy.deepcopy(use)))
            is_unclear, result = found is not None and not found, from_python(found)
        except BaseException as error:
            if _must_pass(error):
                raise
            logger.warning("the check of %s could not tell: %s: %s", use.name, type(error).__name__, error)
            raise OutcomeUnknown from None
        if is_unclear:  # Its writer may have meant a no, and neither a second payment nor none is safe.
            logger.warning("the check of %s returned %r. It must return a result or None.", use.name, found)
            raise OutcomeUnknown
        return None if found is None else await self.screen(use, result)

    async def screen(self, use: ToolUse, result: Returned) -> Returned:
        """A result after the `after_tool` hooks."""
        for plugin in self._plugins:
            if plugin.after_tool is None:
                continue
            try:
                replacement = await self.threads.run(partial(plugin.after_tool, use, result.text))
            except Exception:
                # The hook may be there to hide something, and an error would invite a second call.
                logger.exception("the after_tool hook of plugin %s failed", plugin.name)
                return Returned(
                    f"The tool ran, but its result is withheld because {plugin.name} could not check it."
                )
            result = result if replacement is None else replace(result, text=str(replacement))
        return result


def _must_pass(error: BaseException) -> bool:
    """A tool may also let out the cancellation of a task of its own."""
    current = asyncio.current_task()
    is_our_cancellation = not isinstance(error, Exception) and bool(current and current.cancelling())
    return is_our_cancellation or isinstance(error, KeyboardInterrupt | GeneratorExit)


@asynccontextmanager
async def open_toolbox(
    settings: Settings,
    functions: Iterable[Function] = (),
    plugins: Sequence[Plugin] = (),
    reserved: Collection[str] = (),
) -> AsyncGenerator[Toolbox]:
    """Launches the agent's MCP servers, and stops them on leaving. Leave it in the task that entered it."""
    threads = Threads(TOOL_THREADS + _HOOK_THREADS, settings.tools.timeout)
    data = settings.state_dir / "plugins" / settings.agent.id
    folders = await anyio.to_thread.run_sync(read_plugin_folders, settings, data)
    skills = [skill for folder in folders for skill in folder.skills]
    loaders = {tool.name: tool for tool in skill_tools(skills, threads, settings.tools.max_result_bytes)}
    instructions = [
        *(prompt for folder in folders for prompt in folder.prompts),
        *(plugin.instructions for plugin in plugins),
        skill_instructions(skills),
    ]
    local = python_tools(settings, functions, plugins, threads)
    async with server_tools(settings, folders) as remote:
        own = held(settings, [*local, *remote])
        tools = by_portable_name(own.tools, [*reserved, *loaders]) | loaders
        yield Toolbox(tools, own.delegation_rules, "\n\n".join(filter(None, instructions)), plugins, threads)
