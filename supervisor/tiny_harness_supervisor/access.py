"""What `check` warns about: settings on people that load, but cannot do what they were written for."""

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from tiny_harness.agent.builtins import peer_tool_name
from tiny_harness.agent.tools.tool import Tool
from tiny_harness.config import Settings
from tiny_harness.config.agent import PeerSettings
from tiny_harness.config.service import ServerSettings
from tiny_harness.task.people import EVERYONE
from tiny_harness.web.identity import exposed_default, missing_token

_GIVE_ROLES = "Set [server] roles_header or, if a resolver gives the roles, name it with --participant."


def access_warnings(
    settings: Settings, tools: Sequence[Tool], agents: Sequence[Settings], *, has_resolver: bool
) -> Iterator[str]:
    """For one of `agents`, which holds `tools`."""
    yield from _list_warnings(settings, has_resolver)
    if not has_resolver and (warning := exposed_default(settings)):
        yield warning
    for index, rule in enumerate(settings.tools.approval):
        if rule.by is not None and (problem := _no_approver(rule.by, settings.server, has_resolver)):
            yield f"{_rule_name(settings, index)} {problem}"
    yield from _covered_rules(settings, tools)
    yield from _late_expiries(settings, agents)
    for peer, sibling in _siblings(settings, agents):
        yield from _sibling_warnings(settings, peer, sibling, agents, has_resolver)


def _siblings(settings: Settings, agents: Sequence[Settings]) -> Iterator[tuple[PeerSettings, Settings]]:
    by_id = {other.agent.id: other for other in agents}
    for peer in settings.agents:
        if (other := by_id.get(peer.id)) and (not peer.url or peer.url.rstrip("/") == other.base_url):
            yield peer, other


def _chain(first: Settings, agents: Sequence[Settings], *, with_user: bool = False) -> list[Settings]:
    """That agent and all the siblings below it. `with_user` keeps to those that are told the user."""
    found = [first]
    for settings in found:
        for peer, sibling in _siblings(settings, agents):
            if sibling not in found and not (with_user and peer.share_user is False):
                found.append(sibling)
    return found


def _list_warnings(settings: Settings, has_resolver: bool) -> Iterator[str]:
    server = settings.server
    if EVERYONE in server.trusted_agents:
        yield '[server] trusted_agents has "*", so any caller can act as any user. List the agents by id.'
    if server.default_participant in server.trusted_agents and not has_resolver:
        yield (
            f'[server] default_participant "{server.default_participant}" is in trusted_agents, so a request '
            "that names no caller can act as any user. Remove it from one of them."
        )
    if "*" in server.operators:
        yield '[server] operators has "*", so any caller can read and erase every task. List the people.'
    if server.default_participant in server.operators and not has_resolver:
        yield (
            f'[server] default_participant "{server.default_participant}" is in operators, so a request '
            "that names no caller can read and erase every task. Remove it from one of them."
        )
    lists = {
        "[server] trusted_agents": server.trusted_agents,
        "[server] callers": server.callers,
        "[server] details_for": server.details_for,
        "[server] operators": server.operators,
    }
    for place, people in lists.items():
        if not (has_resolver or server.roles_header) and (role := next(filter(_is_role, people), None)):
            yield f'{place} has "{role}", and no caller has a role. {_GIVE_ROLES}'
    lists |= {
        _rule_name(settings, index): rule.by or () for index, rule in enumerate(settings.tools.approval)
    }
    for place, people in lists.items():
        for entry in people:
            if "," in entry:
                yield f'{place} has "{entry}", which is read as one name. If it is several, list each apart.'


def _late_expiries(settings: Settings, agents: Sequence[Settings]) -> Iterator[str]:
    """A task's deadline also holds for all that it delegates."""
    above = [other for other in agents if settings in _chain(other, agents)]
    deadlines = [(other.budget.deadline, other.label) for other in above if other.budget.deadline]
    deadline, label = min(deadlines, default=(math.inf, ""))
    for index, rule in enumerate(settings.tools.approval):
        if rule.expires and rule.expires > deadline:
            yield (
                f"{_rule_name(settings, index)} expires later than the [budget] deadline in {label}, so the "
                "task fails while its request is open. Shorten `expires`, or lengthen the deadline."
            )
    for tool, seconds in settings.tools.deferred.items():
        if seconds > deadline:
            yield (
                f'[tools] deferred waits longer for "{tool}" than the [budget] deadline in {label}, so the '
                "task fails before a late answer. Shorten the wait, or lengthen the deadline."
            )


def _rule_name(settings: Settings, index: int) -> str:
    return f'[[tools.approval]] rule {index + 1}, for "{settings.tools.approval[index].tool}",'


def _no_approver(by: Sequence[str], server: ServerSettings, has_resolver: bool) -> str | None:
    if not by:
        return "has an empty `by`, so nobody can approve. Name the approvers, or remove it to ask the user."
    possible = {entry for entry in by if has_resolver or server.roles_header or not _is_role(entry)}
    if not possible:
        return f"names only roles, and no caller has one. {_GIVE_ROLES}"
    only, *others = possible
    if others or only == EVERYONE or _is_role(only):
        return None
    own = "Nobody decides their own request, so name another approver."
    if only == server.default_participant and not has_resolver:
        return f'can be decided only by "{only}", who is also [server] default_participant. {own}'
    if set(server.callers) == {only}:
        return f'can be decided only by "{only}", who is also the only one in [server] callers. {own}'
    return None


def _covered_rules(settings: Settings, tools: Sequence[Tool]) -> Iterator[str]:
    rules = settings.tools.approval
    names = [(tool.name, tool.qualified_name) for tool in tools]
    names += [(peer_tool_name(peer.id),) for peer in settings.agents]
    taken = set[tuple[str, ...]]()
    for index, rule in enumerate(rules):
        matched = {each for each in names if any(fnmatchcase(name, rule.tool) for name in each)}
        if matched and matched <= taken:
            yield (
                f"{_rule_name(settings, index)} never applies, because an earlier rule without `when` "
                "matches first. Move it up, or remove it."
            )
        if rule.when is None:
            taken |= matched


def _sibling_warnings(
    settings: Settings, peer: PeerSettings, sibling: Settings, agents: Sequence[Settings], has_resolver: bool
) -> Iterator[str]:
    server = sibling.server
    headers = {} if has_resolver else {name.lower(): value for name, value in peer.headers.items()}
    name = headers.get(server.participant_header.lower(), settings.agent.id).strip()
    roles = headers.get((server.roles_header or "").lower(), "").split(",")
    known_as = {EVERYONE, name, *(f"role:{role.strip()}" for role in roles)}

    def may_be_among(people: Sequence[str]) -> bool:
        """Only the resolver knows which roles it gives to an agent."""
        return any(entry in known_as or (has_resolver and _is_role(entry)) for entry in people)

    place = f'[[agents]] "{peer.id}"'
    if has_resolver and (warning := missing_token(settings, peer)):
        yield warning
    if not may_be_among(server.callers):
        yield f'{place} refuses this agent\'s tasks. Add "{name}" to [server] callers in {sibling.label}.'
    harm = next(filter(None, map(_harm_without_user, _chain(sibling, agents, with_user=True))), None)
    trust = f'"{name}" to [server] trusted_agents in {sibling.label}'
    if peer.share_user is False:
        if harm:
            also = "" if may_be_among(server.trusted_agents) else f", and add {trust}"
            yield f'{place} has share_user = false, so its user is "{name}". {harm} Remove share_user{also}.'
    elif not may_be_among(server.trusted_agents):
        cure = f"{harm} Add {trust}." if harm else f"Add {trust}, or set share_user = false here."
        yield f'{place} is told who the user is but does not believe it, so its user is "{name}". {cure}'


def _harm_without_user(settings: Settings) -> str | None:
    """What goes wrong at this agent if it takes another agent for the user."""
    if any(rule.by is not None for rule in settings.tools.approval):
        return f"An approver can then decide their own request in {settings.label}."
    if any(source.startswith("user.") for source in settings.tools.bind.values()):
        return f"[tools.bind] in {settings.label} then takes that agent for every customer."
    if any(server.token_from for server in settings.mcp.values()):
        return f"token_from in {settings.label} then takes that agent for every customer."
    return None


def _is_role(entry: str) -> bool:
    return entry.startswith("role:")
