import logging
from collections import defaultdict
from typing import TYPE_CHECKING

from tiny_harness.errors import ConfigError, HarnessError, root_cause
from tiny_harness.telemetry.context import acting_as, current_agent
from tiny_harness_supervisor.cli import flags
from tiny_harness_supervisor.cli.terminal import printable

if TYPE_CHECKING:
    from tiny_harness.agent.tools.tool import Tool
    from tiny_harness.config import Settings


async def check(
    *files: flags.Files,
    base_url: flags.BaseUrl = None,
    model: flags.Model = None,
    model_url: flags.ModelUrl = None,
    participant: flags.Participant = None,
) -> None:
    """Report every mistake in the files, and warn of skipped parts and of rules that cannot work.

    It loads them as `supervise` does, and briefly launches their MCP servers to list the tools.
    It starts no Temporal server and calls no model.

    ```
    tiny-harness check *.toml
    ```
    """
    import anyio

    from tiny_harness.config.files import bases_among
    from tiny_harness.telemetry.redaction import redact
    from tiny_harness_supervisor.access import access_warnings
    from tiny_harness_supervisor.bases import sharing_warnings
    from tiny_harness_supervisor.plan import load_files, toml_files

    if participant is not None:
        flags.resolver(participant)
    overrides = flags.overrides(model=model, model_url=model_url)
    paths = toml_files(files)
    agents = load_files(paths, overrides, base_url=flags.checked_url("--base-url", base_url))
    problems = {settings.label: list[str]() for settings in agents}
    tools: dict[str, list[Tool]] = {settings.label: [] for settings in agents}
    warnings, logger = _Warnings(), logging.getLogger("tiny_harness")
    logger.addHandler(warnings)
    try:
        async with anyio.create_task_group() as group:
            for settings in agents:
                with acting_as(settings.agent.id):
                    group.start_soon(_try_parts, settings, tools[settings.label], problems[settings.label])
    finally:
        logger.removeHandler(warnings)
    for settings in agents:
        warnings.by_agent[settings.agent.id] += access_warnings(
            settings, tools[settings.label], agents, has_resolver=participant is not None
        )
        warnings.by_agent[settings.agent.id] += sharing_warnings(settings)
        for warning in warnings.by_agent[settings.agent.id]:
            text = redact(warning.removeprefix(f"{settings.label}: "))
            print(printable(f"{settings.label}: warning: {text}"))
    if any(problems.values()):
        raise ConfigError(*dict.fromkeys(problem for found in problems.values() for problem in found))
    for settings in agents:
        count = len(warnings.by_agent[settings.agent.id])
        but = f", with {count} warning{'s' * (count > 1)}" if count else ""
        print(printable(f"{settings.label}: ok ({settings.agent.id}){but}"))
    for base, (first, *others) in bases_among(paths).items():
        more = f" and {len(others)} more" if others else ""
        print(printable(f"{base}: not an agent, but the base of {first}{more}"))


class _Warnings(logging.Handler):
    """Collects what each agent would log when it starts, such as the parts that it skips."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.by_agent = defaultdict[str | None, list[str]](list)

    def emit(self, record: logging.LogRecord) -> None:
        self.by_agent[current_agent.get()].append(record.getMessage())


async def _try_parts(settings: "Settings", tools: list["Tool"], problems: list[str]) -> None:
    from tiny_harness.agent.answer_type import load_answer_type
    from tiny_harness.agent.models import open_models
    from tiny_harness.agent.tools.sources import held_tools

    async def load_model() -> None:
        async with open_models(settings):
            pass

    async def load_tools() -> None:
        tools.extend(await held_tools(settings))

    async def load_output() -> None:
        load_answer_type(settings)

    for try_part in (load_model, load_tools, load_output):
        try:
            await try_part()
        except Exception as error:
            if not isinstance(cause := root_cause(error), HarnessError):
                raise
            labels = tuple(
                f"{layer.label}{end}" for layer in settings.layers.layers for end in (": ", " with ")
            )
            lines = cause.problems if isinstance(cause, ConfigError) else [str(cause)]
            problems += [line if line.startswith(labels) else f"{settings.label}: {line}" for line in lines]
