"""`approvals` and `audit`, on the stores of two running agents and the file of one that never ran."""

import getpass
import json
import os
import subprocess

import anyio
import pytest

from tests.support.desk import remote, write_agent
from tests.support.process import COMMAND, PATIENCE
from tests.support.waiting import reaches
from tiny_harness import OutcomeUnknown
from tiny_harness.testing import ScriptedModel, call
from tiny_harness_supervisor.cli import main

RULE = {"tool": "pay", "by": ["role:boss"], "editable": ["amount"], "only_lower": ["amount"], "expires": "1h"}


def pay(amount: int, note: str = "") -> str:
    """Pay."""
    if note == "lost":
        raise OutcomeUnknown("No answer.")
    return f"paid {amount}"


def obey(request):
    last = request.messages[-1]
    return last.text if last.kind == "result" else call("pay", **json.loads(last.text))


@pytest.fixture
def where(tmp_path, temporal_address):
    write_agent(tmp_path / "agents", "unstarted", remote(temporal_address))
    return ["--config", str(tmp_path / "agents"), "--state-dir", str(tmp_path / "state")]


@pytest.fixture
def started(start, tmp_path, temporal_address):
    async def started(name):
        agent = await start(ScriptedModel(obey), {"approval": [RULE]}, functions=[pay], id=name)
        settings = agent.harness.settings
        write_agent(tmp_path / "agents", name, remote(temporal_address, settings.temporal.task_queue))
        return agent

    return started


@pytest.fixture
def cli(where, capsys):
    def run(arguments):
        with pytest.raises(SystemExit) as exit:
            main([*arguments, *where])
        return exit.value.code

    async def cli(*arguments, code=0):
        capsys.readouterr()
        ended, (out, err) = await anyio.to_thread.run_sync(run, arguments), capsys.readouterr()
        assert ended == code, err
        return err if code else out

    return cli


async def open_ids(cli, *more):
    return [approval["id"] for approval in json.loads(await cli("approvals", "list", "--json", *more))]


async def test_the_list_shows_all_that_will_run(started, cli):
    till = await started("till")
    await till.send(json.dumps({"amount": 5, "note": "é" * 3000 + "\u202e\x1b[2J\n\u200b\u3164end"}))

    listed = await cli("approvals", "list")

    assert "    Editable   amount\n    Only lower amount\n" in listed
    assert "é" * 3000 + r"\u202e\u001b[2J\n\u200b\u3164end" in listed
    assert listed.replace("\n", "").isprintable()
    assert all(fact in listed for fact in ("alice", "role:boss", "Expires", *await open_ids(cli)))


async def test_the_list_warns_of_a_repeat(started, cli):
    till = await started("till")
    first = await till.send('{"amount": 5, "note": "lost"}')
    await cli("approvals", "approve", *await open_ids(cli), "--participant", "sam")
    await reaches(till, first.id, "COMPLETED")
    await till.send('{"amount": 5, "note": "lost"}', context_id=first.context_id)

    assert "WARNING    The same call was interrupted" in await cli("approvals", "list")


async def test_an_edit_runs_and_is_shown_with_its_task(started, cli):
    till = await started("till")
    task = await till.send('{"amount": 500}')
    assert task.id in await cli("tasks", "list", "--agent", "till", "--state", "auth-required")
    approve = ("approvals", "approve", *await open_ids(cli))

    assert "somebody else" in await cli(*approve, "--participant", "alice", code=1)
    assert "Only these may change" in await cli(*approve, "--arguments", '{"amount": 1, "note": "x"}', code=1)
    assert "`approvals list`" in await cli("approvals", "approve", "nothing", code=1)
    await cli(*approve, "--arguments", '{"amount": 300}', "--text", "Part\x1b of it")
    assert "already approved" in await cli(*approve, code=1)

    assert "paid 300" in (await reaches(till, task.id, "COMPLETED")).text
    shown = await cli("tasks", "show", task.id, "--agent", "till")
    assert "User      alice" in shown and r"Part\u001b of it" in shown
    headings = [line for line in shown.splitlines() if line.startswith("audit: ")]
    me = getpass.getuser()
    assert headings == ["audit: requested", f"audit: edited by {me}", f"audit: approved by {me}"]


async def test_a_folder_means_all_its_agents_in_order_of_time(started, cli, where):
    bank, till = await started("bank"), await started("till")
    for agent, user in [(till, "alice"), (bank, "bob"), (till, "bob")]:
        await agent.send('{"amount": 5}', participant=user)
    first, second, third = await open_ids(cli)
    assert await open_ids(cli, "--agent", "till") == [first, third]
    await cli("approvals", "deny", second, "--participant", "sam")

    async def audit(*arguments):
        lines = (await cli("audit", *arguments)).splitlines()
        return [(entry["agent"], entry["event"], entry["by"]) for entry in map(json.loads, lines)]

    asked = [(name, "requested", None) for name in ("till", "bank", "till")]
    assert await audit("--since", "1d") == [*asked, ("bank", "denied", "sam")]
    assert await audit("--user", "alice") == asked[:1]
    assert await audit("--since", "1ms") == []

    reader, writer = os.pipe()
    os.close(reader)  # As `head` does when it has seen enough.
    with os.fdopen(writer, "w") as pipe, anyio.fail_after(PATIENCE):
        env = {**os.environ, "PYTHONUNBUFFERED": "1"}
        cut = await anyio.run_process(
            [COMMAND, "audit", *where], stdout=pipe, stderr=subprocess.PIPE, env=env, check=False
        )
    assert (cut.returncode, cut.stderr) == (1, b"")


async def test_a_folder_need_not_be_one_that_supervise_could_run(started, cli, tmp_path):
    await (await started("till")).send('{"amount": 5}')
    for name, port in [("front", 1), ("back", 2)]:
        mounted = f'[server]\nbind = "127.0.0.1:{port}"\nbase_url = "http://127.0.0.1/app"\n'
        write_agent(tmp_path / "agents", name, mounted + '[[agents]]\nid = "elsewhere"')
    assert len(await open_ids(cli)) == 1
    assert "alice" in await cli("tasks", "list", "--agent", "till")


@pytest.mark.parametrize("command", [("audit",), ("approvals", "list"), ("approvals", "deny", "x")])
async def test_a_state_folder_with_no_store_is_an_error(cli, command):
    assert "Give the --state-dir" in await cli(*command, code=1)
