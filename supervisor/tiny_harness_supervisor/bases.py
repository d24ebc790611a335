"""What is easy to get wrong with shared settings, though the files are valid."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tiny_harness.config import Settings
from tiny_harness.config.document import Location, leaves
from tiny_harness.config.marks import Mark, rewrite
from tiny_harness.config.problems import NO_VARIABLES_HERE
from tiny_harness.errors import ConfigError
from tiny_harness_supervisor.replaced_rules import rule_warnings


def sharing_warnings(settings: Settings) -> Iterator[str]:
    yield from rule_warnings(settings)
    for _, value in leaves(settings.model_dump(exclude_unset=True)):
        if isinstance(value, Path) and "${" in str(value):
            yield f"the path {value} is used as it is written. {NO_VARIABLES_HERE}"
    for name in _variables_without_braces(settings):
        yield f"${name} is used as it is written. For a variable, write ${{{name}}}."


def _variables_without_braces(settings: Settings) -> list[str]:
    """In the names of models and in URLs. An address or a namespace that is written so is refused anyway."""
    names = list[str]()

    def look(text: str, mark: Mark, _: Location) -> str:
        if mark in (Mark.MODEL, Mark.URL, Mark.PUBLIC_URL):
            names.extend(re.findall(r"\$([A-Z_][A-Z0-9_]*)", text))
        return text

    rewrite(settings.layers.merged, Settings, look)
    # A key that came from a variable may have a dollar sign in it.
    return [name for name in dict.fromkeys(names) if not any(name in s for s in settings.layers.secrets)]


def bases_of(agents: Sequence[Settings]) -> set[Path]:
    labels = {layer.label for each in agents for layer in each.layers.layers if layer.label != each.label}
    return {Path(label).resolve() for label in labels}


def require_same_roles(running: Sequence[Settings], bases: set[Path], wanted: Sequence[Settings]) -> None:
    """An edit of another file must not take an agent away, or serve a base with its tools."""
    ids, old_ids, new_bases = {s.agent.id for s in wanted}, {s.agent.id for s in running}, bases_of(wanted)
    for settings in running:
        if Path(settings.label).resolve() in new_bases and settings.agent.id not in ids:
            raise ConfigError(
                f"{settings.label} is now extended, so its agent {settings.agent.id} would stop. "
                "Move what they share to a base of its own or, if that is meant, restart."
            )
    for settings in wanted:
        if Path(settings.label).resolve() in bases and settings.agent.id not in old_ids:
            raise ConfigError(
                f"{settings.label} is no longer extended, so it would start as an agent. "
                "Move it out of the way or, if that is meant, restart."
            )
