"""What `check` warns about: settings on people that load, but cannot do what they were written for."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from tiny_harness.agent.builtins import peer_tool_name
from tiny_harness.agent.tools.tool import Tool
from tiny_harness.config import Settings
from tiny_harness.config.agent import PeerSettings
from tiny_harness.config.service import ServerSettings
from tiny_harness.task.people import EVERYONE


def access_warnings(
    settings: Settings, tools: Sequence[Tool], agents: Sequence[Settings], *, has_resolver: bool
) -> Iterator[str]:
    """For one of `agents`, which holds `tools`."""
    if EVERYONE in settings.server.trusted_agents:
        yield '[server] trusted_agents has "*", so any caller can act as any user. List the agents by id.'
    for index, rule in enumerate(settings.tools.approval):
        if rule.by is not None and (problem := _no_approver(rule.by, settings.server, has_resolver)):
            yield f"{_rule_name(settings, index)} {problem}"
    yield from _covered_rules(settings, tools)
    by_id = {other.agent.id: other for other in agents}
    for peer in settings.agents:
        if (other := by_id.get(peer.id)) and (not peer.url or peer.url.rstrip("/") == other.base_url):
            yield from _sibling_warnings(settings, peer, other, has_resolver)


def _rule_name(settings: Settings, index: int) -> str:
    return f'[[tools.approval]] rule {index + 1}, for "{settings.tools.approval[index].tool}",'


def _no_approver(by: Sequence[str], server: ServerSettings, has_resolver: bool) -> str | None:
    if not by:
        return "has an empty `by`, so nobody can approve. Name the approvers, or remove it to ask the user."
    possible = {entry for entry in by if has_resolver or server.roles_header or not _is_role(entry)}
    if not possible:
        return (
            "names only roles, and no caller has one. Set [server] roles_header or, "
            "if a resolver gives the roles, name it with --participant."
        )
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
    settings: Settings, peer: PeerSettings, sibling: Settings, has_resolver: bool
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
    if not may_be_among(server.callers):
        yield f'{place} refuses this agent\'s tasks. Add "{name}" to [server] callers in {sibling.label}.'
    if peer.share_user is not False and not may_be_among(server.trusted_agents):
        yield (
            f'{place} is told who the user is but does not believe it, so its user is "{name}". '
            f'Add "{name}" to [server] trusted_agents in {sibling.label}, or set share_user = false here.'
        )


def _is_role(entry: str) -> bool:
    return entry.startswith("role:")
