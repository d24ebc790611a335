"""Applies the `[tools]` table to the tools that were found. A typo must not pass for a rule that holds."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from pydantic import JsonValue

from tiny_harness.agent.builtins import ASK_PEER_PARAMETERS, peer_tool_name
from tiny_harness.agent.tools.binding import folded, parameters_of
from tiny_harness.agent.tools.tool import Rule, Tool, ToolUse
from tiny_harness.config.approvals import ApprovalRule
from tiny_harness.config.imports import import_function
from tiny_harness.config.settings import Settings
from tiny_harness.config.spelling import closest
from tiny_harness.errors import ConfigError
from tiny_harness.telemetry.logs import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class Held:
    tools: list[Tool]
    delegation_rules: dict[str, tuple[Rule, ...]]
    """By the name of the tool that delegates."""


def held(settings: Settings, found: Sequence[Tool]) -> Held:
    table, delegations = settings.tools, [peer_tool_name(peer.id) for peer in settings.agents]
    problems = [
        f"two tools are named {name}. Rename one of them."
        for name, count in Counter(tool.qualified_name for tool in found).items()
        if count > 1
    ]
    problems += _unmatched("[tools] allow", table.allow or (), found)
    problems += _unmatched("[tools] approve", table.approve, found, delegations)
    problems += _unmatched("[[tools.approval]] tool", [r.tool for r in table.approval], found, delegations)
    problems += _unmatched("[tools.verify]", table.verify, found)
    problems += _unmatched("[tools] deferred", table.deferred, found)
    problems += _conflicts("[tools.verify]", table.verify, found)
    problems += _conflicts("[tools] deferred", table.deferred, found)
    problems += _unbound(settings, found)
    rules = [Rule(rule, _load("[[tools.approval]] when", rule.when, problems)) for rule in table.approval]
    checks = {pattern: _load("[tools.verify]", name, problems) for pattern, name in table.verify.items()}
    problems += (
        problem for rule in table.approval for problem in _uneditable(settings, rule, found, delegations)
    )
    if problems:
        label = settings.label_of("tools")
        if not label.startswith(settings.label):  # A base's rules may be wrong for this agent alone.
            label = f"{settings.label} with {label}"
        raise ConfigError(*(f"{label}: {problem}" for problem in problems))
    for problem in _unmatched("[tools] idempotent", table.idempotent, found):
        logger.warning("%s: %s", settings.label, problem)
    short = [Rule(ApprovalRule(tool=pattern)) for pattern in table.approve]
    tools = [
        replace(
            tool,
            idempotent=tool.idempotent or any(map(tool.matches, table.idempotent)),
            bound=_bound(settings, tool),
            check=next((check for pattern, check in checks.items() if tool.matches(pattern)), None),
            deferred_seconds=next(
                (s for pattern, s in table.deferred.items() if tool.matches(pattern)), None
            ),
            rules=tuple(rule for rule in (*rules, *short) if tool.matches(rule.settings.tool)),
        )
        for tool in found
        if table.allow is None or any(map(tool.matches, table.allow))
    ]
    # `approve = ["*"]` has always meant the tools alone, so only a glob that names none is for delegations.
    rules += [rule for rule in short if not any(tool.matches(rule.settings.tool) for tool in found)]
    return Held(
        tools, {name: tuple(r for r in rules if fnmatchcase(name, r.settings.tool)) for name in delegations}
    )


def _conflicts(place: str, table: Mapping[str, object], found: Sequence[Tool]) -> Iterator[str]:
    """Another tool's check would never find this one's effect, and would have it made again."""
    for tool in found:
        patterns = [*filter(tool.matches, table)]
        if len({table[pattern] for pattern in patterns}) > 1:
            yield f"{place}: {' and '.join(patterns)} both match {tool.qualified_name}. Make only one match."


def _is_deferred(settings: Settings, tool: Tool) -> bool:
    return any(map(tool.matches, settings.tools.deferred))


def _load(place: str, name: str | None, problems: list[str]) -> Callable[[ToolUse], object] | None:
    if name is None:
        return None
    try:
        return import_function(name, takes="a ToolUse")
    except ConfigError as error:
        problems.append(f"{place}: {error}")
    return None


def _bound(settings: Settings, tool: Tool) -> dict[str, str]:
    if not (sources := _sources(settings)):
        return {}
    parameters = parameters_of(tool.parameters)
    inner = _inner_names([*parameters.values(), tool.parameters.get("$defs")])
    for name in sorted(name for name in inner if folded(name) in sources):
        text = "%s has %s inside another parameter, where [tools.bind] does not reach and the model sets it"
        logger.warning(text, tool.qualified_name, name)
    bound = {name: sources[folded(name)] for name in parameters if folded(name) in sources}
    # Any other tool has no URL, and means something else by that name.
    return {name: s for name, s in bound.items() if s != "callback_url" or _is_deferred(settings, tool)}


def _sources(settings: Settings) -> dict[str, str]:
    return {folded(name): source for name, source in settings.tools.bind.items()}


def _inner_names(schema: JsonValue) -> set[str]:
    inner = [*schema.values()] if isinstance(schema, dict) else schema if isinstance(schema, list) else []
    own = schema.get("properties") if isinstance(schema, dict) else None
    return set(own if isinstance(own, dict) else ()).union(*map(_inner_names, inner))


def _unbound(settings: Settings, found: Sequence[Tool]) -> Iterator[str]:
    if sources := _sources(settings):
        names = {name for tool in found for name in parameters_of(tool.parameters)}
        for name, source in sorted(settings.tools.bind.items()):
            if folded(name) not in map(folded, names):
                yield f'[tools.bind] has "{name}", which is no parameter of a tool. {_cure(name, names)}'
            elif source == "callback_url" and not any(
                folded(name) in map(folded, parameters_of(tool.parameters))
                for tool in found
                if _is_deferred(settings, tool)
            ):
                yield f'[tools.bind] gives "{name}" the callback URL. List its tool in [tools] deferred.'
            if source != sources[folded(name)]:
                yield f'[tools.bind] gives "{name}" another value under another spelling. Keep one of them.'


def _uneditable(
    settings: Settings, rule: ApprovalRule, found: Sequence[Tool], delegations: Sequence[str]
) -> Iterator[str]:
    schemas = [tool.parameters for tool in found if tool.matches(rule.tool)]
    schemas += [ASK_PEER_PARAMETERS for name in delegations if fnmatchcase(name, rule.tool)]
    for name in rule.editable if schemas else ():
        place, names = (
            f'[[tools.approval]] editable has "{name}"',
            set[str]().union(*map(parameters_of, schemas)),
        )
        if folded(name) in _sources(settings):
            yield f"{place}, which [tools.bind] fills in. Remove it from one of them."
        elif name not in names:
            yield f'{place}, which is no parameter of "{rule.tool}". {_cure(name, names)}'


def _unmatched(
    place: str, patterns: Iterable[str], found: Sequence[Tool], delegations: Sequence[str] = ()
) -> Iterator[str]:
    names = [*(tool.qualified_name for tool in found), *delegations]
    short_names = [tool.name for tool in found]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in (*names, *short_names)):
            yield f'{place} has "{pattern}", which matches no tool. {_cure(pattern, names, short_names)}'


def _cure(typed: str, names: Iterable[str], others: Iterable[str] = ()) -> str:
    names = sorted(names)
    close = closest(typed, [*names, *others])
    return f'Did you mean "{close}"?' if close else f"It can name: {', '.join(names) or 'nothing'}."
