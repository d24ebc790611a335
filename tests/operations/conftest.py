"""Three running agents, desk -> returns -> till, and the operator's commands on a folder of their files."""

import json
from types import SimpleNamespace

import anyio
import pytest

from tests.support.desk import remote, write_agent
from tests.support.models import last_results
from tiny_harness import ModelError, OutcomeUnknown, ToolError, UserMessage
from tiny_harness.testing import ScriptedModel, call
from tiny_harness_supervisor.cli import main


@pytest.fixture
def started(start, tmp_path, temporal_address):
    """Like `start`, and it also writes the agent's file for the commands."""

    async def started(name, *arguments, **sections):
        agent = await start(*arguments, id=name, **sections)
        settings = agent.harness.settings
        peers = "".join(f'[[agents]]\nid = "{peer.id}"\n' for peer in settings.agents)
        write_agent(tmp_path / "agents", name, remote(temporal_address, settings.task_queue) + peers)
        return agent

    return started


@pytest.fixture
def cli(tmp_path, capsys):
    """Returns the output, parsed if `--json` asked for that. `cli.errors` has the last stderr."""
    where = ["--config", str(tmp_path / "agents"), "--state-dir", str(tmp_path / "state")]

    def run(arguments):
        with pytest.raises(SystemExit) as exit:
            main([*map(str, arguments), *([] if arguments[:2] == ("eval", "run") else where)])
        return exit.value.code

    async def cli(*arguments, code=0):
        capsys.readouterr()
        ended, (out, cli.errors) = await anyio.to_thread.run_sync(run, arguments), capsys.readouterr()
        assert ended == code, out + cli.errors
        return json.loads(out) if "--json" in arguments else out

    return cli


def newest_message(request):
    return next(each.text for each in reversed(request.messages) if isinstance(each, UserMessage))


@pytest.fixture
def chain(started):
    """The message says what the till does: `pay 5`, `lose 5`, `refuse 5`, `ask` or `sleep`.

    An agent whose id is in `down` fails at the step after its call.
    """
    state = SimpleNamespace(paid=[], down=set())

    def pay(amount: int, how: str) -> str:
        if how == "refuse":
            raise ToolError("No.")
        state.paid.append(amount)
        if how == "lose":
            raise OutcomeUnknown("No answer.")
        return f"paid {amount}"

    def model(name, act):
        def think(request):
            if not (results := last_results(request)):
                return act(newest_message(request))
            return ModelError(f"{name} is down") if name in state.down else results[0]

        return ScriptedModel(think)

    def at_till(text):
        how, _, amount = text.partition(" ")
        if how == "ask":
            return call("ask_participant", question="Which card?")
        return call("sleep", seconds=86400) if how == "sleep" else call("pay", amount=int(amount), how=how)

    async def chain(*, trusts=True, server=(), **tools):
        def below(caller):
            return {"trusted_agents": [caller] if trusts else [], **dict(server)}

        def till(request):
            words = [each for each in request.messages if not each.text.startswith("[It is now")]
            return paying(type(request)(**{**vars(request), "messages": words}))

        paying = model("till", at_till)
        tools = {"builtin": ["sleep"], **tools}
        state.till = await started("till", till, tools, functions=[pay], server=below("returns"))
        for name, peer, more in [("returns", "till", below("desk")), ("desk", "returns", dict(server))]:
            relay = model(name, lambda text, peer=peer: call(f"ask_{peer}", request=text))
            setattr(state, name, await started(name, relay, agents=[{"id": peer}], server=more))
        return state

    return chain
