"""Durable LLM agents: each an A2A server whose tasks are Temporal workflows."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tiny_harness.agent.commands import Command, CommandCall
    from tiny_harness.agent.models.protocol import ContextTooLong, Model, ModelError, ModelRequest
    from tiny_harness.agent.plugins.plugin import Plugin
    from tiny_harness.agent.screens.screen import Refused, Said
    from tiny_harness.agent.tools.results import from_untrusted
    from tiny_harness.agent.tools.tool import OutcomeUnknown, ToolError, ToolUse
    from tiny_harness.config import Settings
    from tiny_harness.errors import ConfigError, HarnessError
    from tiny_harness.harness import Harness, harnesses_lifespan, operator_routes
    from tiny_harness.task.files import File
    from tiny_harness.task.people import Participant
    from tiny_harness.task.transcript import Reply, ToolCall, ToolResult, Usage, UserMessage
    from tiny_harness.telemetry.observe import observe
    from tiny_harness.web.routes import RouteOptions

__all__ = [
    "Command",
    "CommandCall",
    "ConfigError",
    "ContextTooLong",
    "File",
    "Harness",
    "HarnessError",
    "Model",
    "ModelError",
    "ModelRequest",
    "OutcomeUnknown",
    "Participant",
    "Plugin",
    "Refused",
    "Reply",
    "RouteOptions",
    "Said",
    "Settings",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "ToolUse",
    "Usage",
    "UserMessage",
    "from_untrusted",
    "harnesses_lifespan",
    "observe",
    "operator_routes",
]

# Loaded on first use, so that `tiny-harness --help` need not import Temporal and the A2A SDK.
_MODULES = {
    "agent.commands": ("Command", "CommandCall"),
    "agent.models.protocol": ("ContextTooLong", "Model", "ModelError", "ModelRequest"),
    "agent.plugins.plugin": ("Plugin",),
    "agent.screens.screen": ("Refused", "Said"),
    "agent.tools.results": ("from_untrusted",),
    "agent.tools.tool": ("OutcomeUnknown", "ToolError", "ToolUse"),
    "config": ("Settings",),
    "errors": ("ConfigError", "HarnessError"),
    "harness": ("Harness", "harnesses_lifespan", "operator_routes"),
    "task.files": ("File",),
    "task.people": ("Participant",),
    "task.transcript": ("Reply", "ToolCall", "ToolResult", "Usage", "UserMessage"),
    "telemetry.observe": ("observe",),
    "web.routes": ("RouteOptions",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
