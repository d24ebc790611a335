"""Real processes on one PostgreSQL and one Temporal server. One is killed and one frozen, mid-task.

Each victim serves one agent alone at first, so it is the one that runs that agent's tasks. The survivor
then joins and serves both.
"""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import psycopg
import pytest

from tests.support.desk import remote
from tests.support.postgres import new_database
from tests.support.process import Process, details_of, state_of, text_of, until

BRAIN = '''
import os

import anyio

from tiny_harness import Reply, ToolCall

MACHINE = os.environ["MACHINE"]


async def note(name):
    async with await anyio.open_file(name, "a") as visitors:
        await visitors.write(MACHINE + " ")


async def hold(name):
    """Note that this machine is at `name`, and wait until the machine is released."""
    await note(name)
    while not await anyio.Path(MACHINE + ".release").exists():
        await anyio.sleep(0.02)


async def refund(name: str) -> str:
    """Pay money back."""
    await hold(name)
    return "paid"


async def pay(name: str) -> str:
    """Pay money back, but only once released."""
    await hold(name)
    if "canceled" in name:
        await anyio.sleep_forever()
    await note(name + ".paid")
    return "paid"


async def find_payment(use):
    await note(use.arguments["name"] + ".checked")
    return "found" if await anyio.Path(use.arguments["name"] + ".paid").exists() else None


async def obey(request):
    last = request.messages[-1]
    if last.kind == "result":
        return Reply(last.outcome)
    if (tool := last.text.rpartition("-")[2]) != "answer":
        return Reply(calls=(ToolCall(tool, '{"name": "%s"}' % last.text),))
    request.emit(MACHINE)
    await hold(last.text)
    return Reply(MACHINE + " answers")


def model():
    return obey
'''
AGENT = """
[model]
factory = "brain.py:model"
[tools]
python = ["brain.py:refund", "brain.py:pay"]
verify = { pay = "brain.py:find_payment" }
[store]
url_env = "STORE_URL"
[heartbeat]
interval = "30d"
"""
VICTIMS = ("killed", "frozen")

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, temporal_address):
    folder, database = tmp_path_factory.mktemp("fleet"), new_database()
    (folder / "brain.py").write_text(BRAIN)
    for name in VICTIMS:
        (folder / f"{name}.toml").write_text(f'[agent]\nid = "{name}"\n{AGENT}{remote(temporal_address)}')

    def machine(name, files):
        env = {"STORE_URL": database, "MACHINE": name}
        return Process("supervise", files, state_dir=folder / name, env=env, cwd=folder, wait=False)

    def visitors(name):
        return (folder / name).read_text().split() if (folder / name).exists() else []

    def stored_call(work):
        with psycopg.connect(database) as store:
            [(body,)] = store.execute("SELECT body FROM harness_calls WHERE task = %s", [tasks[work]])
        return json.loads(body)

    with ThreadPoolExecutor() as readers, ExitStack() as stack:
        victims = {name: stack.enter_context(machine(name, f"{name}.toml")) for name in VICTIMS}
        tasks, streams = {}, {}
        for name, victim in victims.items():
            victim.wait_until_ready()
            for work in (f"{name}-answer", f"{name}-refund", f"{name}-pay", f"{name}-canceled-pay"):
                tasks[work] = victim.agent(name).send(work, wait=False)["id"]
        until(lambda: all(map(visitors, tasks)))
        survivor = stack.enter_context(machine("survivor", folder))
        survivor.wait_until_ready()
        for name in VICTIMS:
            events = survivor.agent(name).stream("SubscribeToTask", {"id": tasks[f"{name}-answer"]})
            streams[name] = next(events)["task"], readers.submit(list, events)

        victims["killed"].kill()
        victims["frozen"].signal(signal.SIGSTOP)
        survivor.agent("killed").call("CancelTask", {"id": tasks["killed-canceled-pay"]})
        until(lambda: all("survivor" in visitors(f"{name}-answer") for name in VICTIMS))
        survivor.agent("frozen").wait_for(tasks["frozen-refund"])
        waiting = ("frozen-pay", "frozen-canceled-pay")
        until(lambda: all(stored_call(work)["check"]["first_look_at"] for work in waiting))
        survivor.agent("frozen").call("CancelTask", {"id": tasks["frozen-canceled-pay"]})
        checked_while_frozen = [work for work in waiting if visitors(f"{work}.checked")]
        # The frozen one wakes with its results ready, while its successor is still at work on the answer.
        (folder / "frozen.release").touch()
        victims["frozen"].signal(signal.SIGCONT)
        until(
            lambda: stored_call("frozen-canceled-pay")["maker"] is None, "the end of its try to be reported"
        )
        assert victims["frozen"].stop() == 0
        after_the_thaw = survivor.agent("frozen").get(tasks["frozen-answer"])
        (folder / "survivor.release").touch()
        yield SimpleNamespace(
            survivor=survivor,
            tasks=tasks,
            streams=streams,
            visitors=visitors,
            after_the_thaw=after_the_thaw,
            stored_call=stored_call,
            checked_while_frozen=checked_while_frozen,
        )


@pytest.mark.parametrize("victim", VICTIMS)
def test_a_stream_from_another_machine_carries_on_to_the_successors_one_answer(fleet, victim):
    opening, rest = fleet.streams[victim]
    answer, states = opening["artifacts"][0]["parts"][0]["text"], []
    assert answer == victim
    for event in rest.result(timeout=90):
        if update := event.get("artifactUpdate"):
            answer = (answer if update.get("append") else "") + update["artifact"]["parts"][0].get("text", "")
        else:
            states.append(state_of(event["statusUpdate"]))
    assert (answer, states) == ("survivor answers", ["COMPLETED"])
    assert fleet.visitors(f"{victim}-answer") == [victim, "survivor"]


@pytest.mark.parametrize("victim", VICTIMS)
def test_the_successor_does_not_repeat_a_refund_and_its_verdict_stands(fleet, victim):
    task = fleet.survivor.agent(victim).wait_for(fleet.tasks[f"{victim}-refund"])
    assert details_of(task)["tool_calls"] == [{"name": "refund", "outcome": "unknown"}]
    assert text_of(task) == "unknown"
    assert fleet.visitors(f"{victim}-refund") == [victim]


def test_a_worker_that_was_only_frozen_cannot_finish_a_task_that_was_taken_over(fleet):
    assert state_of(fleet.after_the_thaw) == "WORKING"


def test_no_check_runs_while_a_frozen_process_may_still_make_the_call(fleet):
    assert fleet.checked_while_frozen == []
    assert text_of(fleet.survivor.agent("frozen").wait_for(fleet.tasks["frozen-pay"])) == "ok"
    assert fleet.visitors("frozen-pay") == fleet.visitors("frozen-pay.paid") == ["frozen"]


def test_the_call_of_a_killed_process_is_checked_and_made_again(fleet):
    assert text_of(fleet.survivor.agent("killed").wait_for(fleet.tasks["killed-pay"])) == "ok"
    assert fleet.visitors("killed-pay.checked") == fleet.visitors("killed-pay.paid") == ["survivor"]


@pytest.mark.parametrize("victim", VICTIMS)
def test_the_call_of_a_canceled_task_is_settled_and_not_made_again(fleet, victim):
    work = f"{victim}-canceled-pay"
    assert until(lambda: fleet.stored_call(work)["entry"]["settled"]) == "error"
    assert fleet.visitors(work) == [victim]
