"""What the service says about itself once it is up."""

import os
import shlex
import shutil
import socket
import sys
from collections.abc import Sequence

from tiny_harness.config import Settings
from tiny_harness.config.addresses import local_url
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.web.identity import missing_token
from tiny_harness.web.protocols import protocols_of
from tiny_harness.web.server import address_of, warn_if_exposed
from tiny_harness_supervisor.agents import Agents
from tiny_harness_supervisor.bases import sharing_warnings
from tiny_harness_supervisor.cli.terminal import printable
from tiny_harness_supervisor.plan import Plan

_log = get_logger(__name__)


def started(plan: Plan, agents: Sequence[Settings], sock: socket.socket | None) -> None:
    warn_of_mistakes(plan, agents)
    if sock is None:
        _log.info("ready for work")
        return
    if plan.participant is None:
        warn_if_exposed(sock)
    url = local_url(address_of(sock))
    _log.info("ready at %s", url)
    print(printable(_banner(plan, agents, url)), flush=True)


def status(agents: Agents, sock: socket.socket | None) -> str:
    running = ", ".join(agent_id for agent_id, agent in agents.by_id.items() if agent.is_running)
    return f"Serving {running} at {address_of(sock)}" if sock else f"Working for {running}"


def warn_of_mistakes(plan: Plan, agents: Sequence[Settings]) -> None:
    ids = {settings.agent.id for settings in agents}
    for settings in agents:
        for warning in sharing_warnings(settings):
            _log.warning("%s: %s", settings.label, warning)
        for peer in settings.agents:
            if plan.participant and peer.id in ids and (warning := missing_token(settings, peer)):
                _log.warning("%s: %s", settings.label, warning)


def _banner(plan: Plan, agents: Sequence[Settings], url: str) -> str:
    delegates = {peer.id for settings in agents for peer in settings.agents}
    front = next((settings for settings in agents if settings.agent.id not in delegates), agents[0])
    example = next((text for skill in front.card.skills for text in skill.examples), "What can you do?")
    program = (
        "tiny-harness" if shutil.which("tiny-harness") else sys.argv[0]
    )  # `make demo` activates nothing.
    # Some clients resolve the card's path against the URL, and without the slash lose its last segment.
    rows = [(settings.agent.id, f"{settings.base_url}/") for settings in agents]
    rows += [("Console", f"{url}/ui/")] if plan.ui else []
    rows += dict.fromkeys(
        (each.label, (url if each.addressees and not plan.at_root else settings.base_url) + each.path)
        for settings in agents
        for each in protocols_of(settings)
    )
    rows += [("State", str(front.state_dir)), ("Reload", f"kill -HUP {os.getpid()}")]
    width = max(len(name) for name, _ in rows)
    table = "\n".join(f"  {name:{width}}  {value}" for name, value in rows)
    return f"\n{table}\n\nTry: {shlex.join([program, 'send', front.base_url, example])}\n"
