"""Declared workers: what the files say that each agent holds, beside what it was seen to do."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import anyio
from pydantic import BaseModel

from tiny_harness.agent.tools.sources import held_tools
from tiny_harness.config import Settings
from tiny_harness.errors import ConfigError, HarnessError
from tiny_harness_supervisor.trace_file import Activity


class Worker(BaseModel):
    id: str
    name: str
    framework_ref: str
    tools: list[str]
    binding: Literal["separate", "shared"]
    delegates_to: list[str]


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
        )
        for settings in agents
    ]
    return Contract(tools=sorted(holders), workers=workers)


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
            "observed": ["ran" if worker.id in ran else "never ran"] if observed else [],
        }
        if seen := ran.get(worker.id):
            rows["used"] = seen.tools
            rows["asked"] = seen.delegated_to
            rows["NOT DECLARED"] = seen.undeclared_tools + seen.undeclared_delegations
        lines = [f"  {label:<14}{', '.join(values)}" for label, values in rows.items() if values]
        paragraphs.append("\n".join([f"{worker.id}: {worker.name} ({worker.framework_ref})", *lines]))
    if observed and observed.undeclared_workers:
        paragraphs.append(f"Ran, but NOT DECLARED: {', '.join(observed.undeclared_workers)}")
    return "\n\n".join(paragraphs)
