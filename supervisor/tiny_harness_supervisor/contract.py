"""Declared workers: what the files say that each agent holds, beside what it was seen to do."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import anyio
from pydantic import BaseModel

from tiny_harness.agent.plugins.loading import load_plugins
from tiny_harness.agent.tools.sources import held_tools
from tiny_harness.config import Settings
from tiny_harness.errors import ConfigError, HarnessError
from tiny_harness_supervisor.trace_file import Activity


class Rule(BaseModel):
    tool: str
    when: str | None = None
    by: tuple[str, ...] | None = None
    editable: tuple[str, ...] = ()
    only_lower: tuple[str, ...] | None = None
    expires_seconds: float | None = None


class Worker(BaseModel):
    id: str
    name: str
    framework_ref: str
    tools: list[str]
    binding: Literal["separate", "shared"]
    delegates_to: list[str]
    approvals: list[Rule] | None
    bind: dict[str, str] | None
    verify: dict[str, str] | None
    deferred_seconds: dict[str, float] | None
    builtin: tuple[str, ...] | None
    hooks: dict[str, list[str]] | None


class ObservedWorker(BaseModel):
    id: str
    tools: list[str]
    delegated_to: list[str]
    undeclared_tools: list[str]
    undeclared_delegations: list[str]


class Observed(BaseModel):
    ran: list[ObservedWorker]
    never_ran: list[str]
    undeclared_workers: list[str]


class Contract(BaseModel):
    tools: list[str]
    workers: list[Worker]
    observed: Observed | None = None


async def declare(agents: Sequence[Settings]) -> Contract:
    held: dict[str, list[str]] = {}
    failures: dict[str, HarnessError] = {}

    async def list_tools(settings: Settings) -> None:
        try:
            held[settings.agent.id] = sorted(tool.qualified_name for tool in await held_tools(settings))
        except HarnessError as error:
            failures[settings.label] = error

    async with anyio.create_task_group() as tasks:
        for settings in agents:
            tasks.start_soon(list_tools, settings)
    if failures:
        kind = ConfigError if any(isinstance(e, ConfigError) for e in failures.values()) else HarnessError
        raise kind("\n".join(str(failures[label]) for label in sorted(failures)))
    holders = Counter(tool for tools in held.values() for tool in tools)
    workers = [
        Worker(
            id=settings.agent.id,
            name=settings.name,
            framework_ref=Path(settings.label).name,
            tools=held[settings.agent.id],
            binding="shared" if any(holders[tool] > 1 for tool in held[settings.agent.id]) else "separate",
            delegates_to=[peer.id for peer in settings.agents],
            approvals=_rules(settings) or None,
            bind=settings.tools.bind or None,
            verify={tool: _from_file(settings, name) for tool, name in settings.tools.verify.items()} or None,
            deferred_seconds=settings.tools.deferred or None,
            builtin=settings.tools.builtin or None,
            hooks=_hooks(settings) or None,
        )
        for settings in agents
    ]
    return Contract(tools=sorted(holders), workers=workers)


def _from_file(settings: Settings, function: str) -> str:
    """A path is given from the file's folder, as on any machine."""
    is_a_path = os.path.isabs(function)
    return os.path.relpath(function, settings.source.parent) if settings.source and is_a_path else function


def _hooks(settings: Settings) -> dict[str, list[str]]:
    """For each kind of hook, the plugins that have one, in the order in which they run."""
    plugins, kinds = load_plugins(settings), ("on_message", "before_tool", "after_tool", "on_answer")
    found = {kind: [plugin.name for plugin in plugins if getattr(plugin, kind)] for kind in kinds}
    return {kind: names for kind, names in found.items() if names}


def _rules(settings: Settings) -> list[Rule]:
    """In the order in which they are tried."""
    rules = [
        Rule(
            tool=rule.tool,
            when=rule.when and _from_file(settings, rule.when),
            by=rule.by,
            editable=rule.editable,
            only_lower=rule.only_lower or None,
            expires_seconds=rule.expires,
        )
        for rule in settings.tools.approval
    ]
    return rules + [Rule(tool=pattern) for pattern in settings.tools.approve]


def compare(workers: Sequence[Worker], activity: Mapping[str, Activity]) -> Observed:
    ran = [
        ObservedWorker(
            id=worker.id,
            tools=sorted(seen.tools),
            delegated_to=sorted(seen.peers),
            undeclared_tools=sorted(seen.tools.difference(worker.tools)),
            undeclared_delegations=sorted(seen.peers.difference(worker.delegates_to)),
        )
        for worker in workers
        if (seen := activity.get(worker.id)) is not None
    ]
    return Observed(
        ran=ran,
        never_ran=[worker.id for worker in workers if worker.id not in activity],
        undeclared_workers=sorted(activity.keys() - {worker.id for worker in workers}),
    )


def describe(contract: Contract) -> str:
    """The contract as text for people: a paragraph for each worker."""
    observed = contract.observed
    ran = {worker.id: worker for worker in observed.ran} if observed else {}
    paragraphs: list[str] = []
    for worker in contract.workers:
        rows = {
            "tools": worker.tools or ["none"],
            "binding": [worker.binding] if worker.tools else [],
            "delegates to": worker.delegates_to,
            "fills in": [f"{name} = {source}" for name, source in (worker.bind or {}).items()],
            "checks": [f"{tool} with {check}" for tool, check in (worker.verify or {}).items()],
            "deferred": [f"{tool} for {_duration(s)}" for tool, s in (worker.deferred_seconds or {}).items()],
            "built in": [*(worker.builtin or ())],
            **(worker.hooks or {}),
            "observed": ["ran" if worker.id in ran else "never ran"] if observed else [],
        }
        if seen := ran.get(worker.id):
            rows["used"] = seen.tools
            rows["asked"] = seen.delegated_to
            rows["NOT DECLARED"] = seen.undeclared_tools + seen.undeclared_delegations
        lines = [f"  {label:<14}{', '.join(values)}" for label, values in rows.items() if values]
        lines += [f"  {'approval':<14}{_describe_rule(rule)}" for rule in worker.approvals or ()]
        paragraphs.append("\n".join([f"{worker.id}: {worker.name} ({worker.framework_ref})", *lines]))
    if observed and observed.undeclared_workers:
        paragraphs.append(f"Ran, but NOT DECLARED: {', '.join(observed.undeclared_workers)}")
    return "\n\n".join(paragraphs)


def _describe_rule(rule: Rule) -> str:
    parts = [
        f"{rule.tool} when {rule.when}" if rule.when else rule.tool,
        f"by {'the user' if rule.by is None else ' or '.join(rule.by) or 'nobody'}",
        f"may edit {', '.join(rule.editable)}" if rule.editable else "",
        f"may only lower {', '.join(rule.only_lower)}" if rule.only_lower else "",
        f"expires after {_duration(rule.expires_seconds)}" if rule.expires_seconds else "",
    ]
    return "; ".join(filter(None, parts))


def _duration(seconds: float) -> str:
    units = {"d": 86400, "h": 3600, "m": 60}
    unit = next((unit for unit, length in units.items() if seconds % length == 0), "s")
    return f"{seconds / units.get(unit, 1):.12g}{unit}"
