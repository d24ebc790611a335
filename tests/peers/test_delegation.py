import logging

import anyio
import httpx
import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, create_client

from tests.support.models import Held, calls_then_reports, last_results, relay
from tests.support.waiting import eventually, reaches
from tiny_harness import Reply, Usage, UserMessage
from tiny_harness.testing import ScriptedModel, call


def peers(*ids, **options):
    return [{"id": id, **options} for id in ids]


async def child_of(agent, task):
    async def known():
        return (await agent.get(task.id)).details["sub_tasks"]

    return (await eventually(known))[0]["task_id"]


async def test_a_chain_answers_once_with_the_last_agents_fact_and_adds_up_usage(start):
    await start(ScriptedModel(Reply("The fact.", usage=Usage(7, 3))), id="c")
    b_model = ScriptedModel(
        Reply("Let me check.", (call("ask_c", request="?"),), Usage(10, 1)), lambda r: last_results(r)[0]
    )
    await start(b_model, id="b", agents=peers("c"), agent={"description": "Knows\n  things."})
    model = relay("b")
    a = await start(model, agents=peers("b"))

    task = await a.send("Go.")

    assert (task.state, task.text) == ("COMPLETED", "The fact.")
    assert [(s["agent"], s["state"]) for s in task.details["sub_tasks"]] == [
        ({"kind": "agent", "id": "b"}, "COMPLETED")
    ]
    assert task.details["usage"] == {
        "input_tokens": 17,
        "output_tokens": 4,
        "cached_input_tokens": 0,
        "cost_usd": None,
    }
    assert "Knows things." in next(
        tool.description for tool in model.requests[0].tools if tool.name == "ask_b"
    )


async def test_delegations_of_one_step_run_together_and_their_progress_streams(start):
    held = {id: Held(f"{id} done") for id in "bc"}
    for id, turn in held.items():
        await start(ScriptedModel([f"{id} is planning", call("update_plan", steps=[])], turn), id=id)
    turn = ["Asking both.", call("ask_b", request="?"), call("ask_c", request="?")]
    a = await start(calls_then_reports(*turn), agents=peers("b", "c", updates="follow"))
    message = a2a.Message(message_id="1", role="ROLE_USER", parts=[a2a.Part(text="Go.")])
    said = []
    async with httpx.AsyncClient(headers={"X-Participant-Id": "alice"}, timeout=60) as http:
        client = await create_client(a.url, ClientConfig(httpx_client=http))
        async for event in client.send_message(a2a.SendMessageRequest(message=message)):
            status = event.status_update.status
            said += [(a2a.TaskState.Name(status.state), part.text) for part in status.message.parts]
            if len(said) == 3:
                for turn in held.values():
                    turn.released.set()

    working = "TASK_STATE_WORKING"
    assert said[0] == (working, "Asking both.")
    assert set(said[1:3]) == {(working, "b: b is planning"), (working, "c: c is planning")}
    assert said[3:] == [("TASK_STATE_COMPLETED", "b done | c done")]


async def test_each_conversation_has_its_own_context_at_the_peer(start):
    await start(ScriptedModel(lambda r: str(sum(isinstance(m, UserMessage) for m in r.messages))), id="b")
    a = await start(relay("b"), agents=peers("b"))

    turns = [await a.send("Go.", participant=who, context_id="same") for who in ("alice", "alice", "bob")]

    assert [task.text for task in turns] == ["1", "2", "1"]


@pytest.mark.parametrize("updates", ["auto", "follow", "off"])
async def test_a_childs_question_rises_and_the_reply_resumes_the_same_task(start, updates):
    b = await start(calls_then_reports(call("ask_participant", question="Which currency?")), id="b")
    a = await start(relay("b"), agents=peers("b", updates=updates))

    asked = await a.send("Convert it.")
    assert (asked.state, asked.text) == ("INPUT_REQUIRED", "b asks: Which currency?")
    done = await a.send("CAD", task_id=asked.id)

    assert (done.state, done.text) == ("COMPLETED", "CAD")
    assert (await b.get(await child_of(a, asked), participant="desk")).text == "CAD"


@pytest.mark.parametrize(("reply", "refunds"), [("Yes.", [900]), ("No, too much.", [])])
async def test_an_approval_crosses_two_hops_and_a_restart(start, reply, refunds):
    paid = []

    def refund(amount: int) -> str:
        paid.append(amount)
        return "refunded"

    async def service():
        model = calls_then_reports(call("refund", amount=900))
        c = await start(
            model, functions=[refund], id="c", server=ports.get("c", {}), tools={"approve": ["refund"]}
        )
        b = await start(relay("c"), id="b", agents=peers("c"), server=ports.get("b", {}))
        return c, b, await start(relay("b"), agents=peers("b"), server=ports.get("desk", {}))

    ports = {}
    agents = await service()
    asked = await agents[-1].send("Refund me.")
    assert asked.text.startswith('c asks: Approve the call refund {"amount": 900}?')
    assert (asked.request["asked_by"], asked.request["arguments"]) == ("c", {"amount": 900})
    for agent in reversed(agents):
        ports[agent.harness.settings.agent.id] = {"bind": agent.harness.settings.server.bind}
        await agent.stop()
    *_, a = await service()

    assert (await a.send("Hmm?", task_id=asked.id)).request == asked.request
    done = await a.send(reply, task_id=asked.id)

    assert (done.state, paid) == ("COMPLETED", refunds)
    assert ("refunded" if refunds else "too much") in done.text


async def test_a_model_in_between_cannot_approve(start):
    paid = []

    def refund() -> None:
        paid.append(1)

    await start(calls_then_reports(call("refund")), functions=[refund], id="b", tools={"approve": ["refund"]})
    a = await start(
        calls_then_reports(call("ask_b", request="Refund."), call("ask_b", request="yes")), agents=peers("b")
    )

    asked = await a.send("Go.")
    second = await a.send("no", task_id=asked.id)
    done = await a.send({"request_id": second.request["request_id"], "approved": False}, task_id=asked.id)

    assert second.request["request_id"] != asked.request["request_id"]
    assert (done.state, paid) == ("COMPLETED", [])


async def test_two_children_that_ask_at_once_are_put_one_after_the_other(start):
    for id in "bc":
        await start(calls_then_reports(call("ask_participant", question="Well?")), id=id)
    a = await start(relay("b", "c"), agents=peers("b", "c"))

    task = await a.send("Go.")
    for _ in range(2):
        task = await a.send(f"for {task.request['asked_by']}", task_id=task.id)

    assert task.text == "for b | for c"


async def push_configs(agent, task_id):
    async with httpx.AsyncClient(headers={"X-Participant-Id": "desk", "A2A-Version": "1.0"}) as http:
        return (
            (await http.get(f"{agent.url}/tasks/{task_id}/pushNotificationConfigs")).json().get("configs", [])
        )


async def test_a_push_wakes_the_delegation_and_only_its_own_token_is_taken(start):
    held = Held()
    b = await start(ScriptedModel(held), id="b")
    a = await start(relay("b"), agents=peers("b", follow_interval="1h"))
    other = await start(ScriptedModel("hi"), id="other")
    tasks = [await a.send("Go.", wait=False) for _ in range(2)]
    children = [await child_of(a, task) for task in tasks]
    (ours,), (theirs,) = [await eventually(lambda id=id: push_configs(b, id)) for id in children]

    async with httpx.AsyncClient() as http:
        refusals = [
            await http.post(url, headers={"X-A2A-Notification-Token": token}, json={})
            for url, token in [
                (ours["url"], "wrong"),
                (ours["url"], theirs["token"]),
                (f"{a.url}/a2a/push/unknown.0", ours["token"]),
                (ours["url"].replace(a.url, other.url), ours["token"]),
            ]
        ]
    held.released.set()

    assert {(response.status_code, response.content) for response in refusals} == {(401, refusals[0].content)}
    assert (await reaches(a, tasks[0].id, "COMPLETED")).text == "done"
    assert await push_configs(b, children[0]) == []


async def test_a_lost_push_is_made_up_for_by_the_slow_check(start):
    held = Held()
    b = await start(ScriptedModel(held), id="b")
    a = await start(relay("b"), agents=peers("b", follow_interval=0.3))
    task = await a.send("Go.", wait=False)
    child = await child_of(a, task)
    (config,) = await eventually(lambda: push_configs(b, child))
    async with httpx.AsyncClient(headers={"X-Participant-Id": "desk", "A2A-Version": "1.0"}) as http:
        (
            await http.delete(f"{b.url}/tasks/{child}/pushNotificationConfigs/{config['id']}")
        ).raise_for_status()

    held.released.set()

    assert (await reaches(a, task.id, "COMPLETED")).text == "done"


async def test_a_child_is_waited_for_through_an_outage_of_its_agent(start, caplog):
    held = Held()
    b = await start(ScriptedModel(held), id="b")
    entry = peers("b", url=b.url, updates="off", follow_interval=0.1)
    a = await start(relay("b"), agents=entry, retries={"default": {"maximum_attempts": 1}})
    task = await a.send("Go.", wait=False)
    child = await child_of(a, task)

    await b.stop()
    await eventually(lambda: caplog.text.count("will be asked again") > 2)
    await start(ScriptedModel("back"), id="b", server={"bind": b.harness.settings.server.bind})

    done = await reaches(a, task.id, "COMPLETED")
    assert (done.text, [s["task_id"] for s in done.details["sub_tasks"]]) == ("back", [child])


@pytest.mark.parametrize("updates", ["auto", "follow"])
async def test_cancel_cascades(start, updates):
    held = Held()
    c = await start(ScriptedModel(held), id="c")
    b = await start(relay("c"), id="b", agents=peers("c", updates=updates))
    a = await start(relay("b"), agents=peers("b", updates=updates))
    task = await a.send("Go.", wait=False)
    await held.entered.wait()

    assert (await a.cancel(task.id)).state == "CANCELED"

    child = await reaches(b, await child_of(a, task), "CANCELED", participant="desk")

    async def grandchildren():
        return (await b.get(child.id, participant="desk")).details["sub_tasks"]

    await reaches(c, (await eventually(grandchildren))[0]["task_id"], "CANCELED", participant="b")
    held.released.set()
    assert (await a.get(task.id)).state == "CANCELED"


async def test_a_delegated_request_that_looks_like_a_command_is_text(start):
    b = await start(ScriptedModel(lambda request: f"Read: {request.messages[-1].text}"), id="b")
    a = await start(calls_then_reports(call("ask_b", request="/status of order 7")), agents=peers("b"))

    assert (await a.send("Go.")).text == "Read: /status of order 7"
    assert "is running" in (await b.send("/status")).text


async def test_a_cycle_is_refused_as_a_tool_error(start):
    await start(relay("desk"), id="b", agents=peers("desk"))
    a = await start(relay("b"), agents=peers("b"))

    task = await a.send("Go.")

    assert task.state == "COMPLETED"
    assert "delegation cycle" in task.text


async def test_the_callers_depth_limit_binds_its_peers(start):
    last = ScriptedModel("too deep")
    await start(last, id="c")
    await start(relay("c"), id="b", agents=peers("c"))
    a = await start(relay("b"), agents=peers("b"), budget={"max_depth": 1})

    assert "max_depth (1)" in (await a.send("Go.")).text
    assert last.requests == []


async def test_the_callers_tokens_bind_its_peers_and_theirs_count_against_it(start):
    spender = ScriptedModel(Reply(calls=(call("update_plan", steps=[]),), usage=Usage(40, 0)))
    await start(spender, id="b", budget={"max_tokens": 10_000})
    a = await start(relay("b"), agents=peers("b"), budget={"max_tokens": 100})

    task = await a.send("Go.")

    assert (task.state, len(spender.requests)) == ("FAILED", 3)
    assert "max_tokens (100)" in task.text


async def test_the_deadline_ends_the_whole_chain(start, clock):
    b = await start(ScriptedModel(held := Held()), id="b")
    a = await start(relay("b"), agents=peers("b"), budget={"deadline": 2})
    clock.stop()
    task = await a.send("Go.", wait=False)
    child = await child_of(a, task)
    await held.entered.wait()
    clock.resume(skipping=2)

    async def child_ended():
        return (await b.get(child, participant="desk")).state in ("FAILED", "CANCELED")

    assert "deadline" in (await reaches(a, task.id, "FAILED")).text
    assert await eventually(child_ended)


async def test_a_peer_that_is_down_is_a_tool_error_and_is_found_once_it_is_up(start, caplog):
    caplog.set_level(logging.INFO, "tiny_harness")
    b = await start(ScriptedModel("here"), id="b")
    await b.stop()
    a = await start(relay("b"), agents=peers("b", url=b.url))
    assert "agents roster: b" in caplog.messages

    task = await a.send("Go.")
    assert task.details["tool_calls"] == [{"name": "ask_b", "outcome": "error"}]
    assert "b could not be asked" in task.text

    await start(ScriptedModel("here"), id="b", server={"bind": b.harness.settings.server.bind})
    assert (await a.send("Go.")).text == "here"


async def test_blocked_delegations_do_not_starve_their_own_agent(start, monkeypatch):
    def look() -> str:
        return "pong"

    def think(request):
        if request.messages[-1].text == "Go.":
            return [call("ask_b", request="?")] * 2
        return " ".join(last_results(request)) or call("look")

    await start(ScriptedModel(Held()), id="b")
    # The user has two runners and one slot for tools. The three tasks and their six calls are over each cap.
    for cap, size in {"MAX_RUNNERS": 4, "MAX_TOOL_CALLS": 2, "MAX_FOLLOWERS": 1}.items():
        monkeypatch.setattr(f"tiny_harness.agent.agent.{cap}", size)
    monkeypatch.setattr("tiny_harness.runner.runner.BRIEF_SECONDS", 0)
    a = await start(ScriptedModel(think), [look], agents=peers("b", updates="follow"))
    tasks = [await a.send("Go.", wait=False) for _ in range(3)]

    async def all_blocked():
        return all([len((await a.get(task.id)).details["sub_tasks"]) == 2 for task in tasks])

    await eventually(all_blocked)
    with anyio.fail_after(30):
        assert (await a.send("ping")).text == "pong"


async def test_a_child_that_its_agent_has_lost_is_unknown_and_needs_approval_to_repeat(start, tmp_path):
    b = await start(ScriptedModel(Held()), id="b")
    a = await start(
        ScriptedModel(call("ask_b", request="Refund.")), agents=peers("b", url=b.url, updates="off")
    )
    task = await a.send("Go.", wait=False)
    await child_of(a, task)
    await b.stop()

    server, empty = {"bind": b.harness.settings.server.bind}, {"sqlite_path": tmp_path / "empty.sqlite3"}
    await start(ScriptedModel("Refunded again."), id="b", server=server, store=empty)

    asked = await reaches(a, task.id, "INPUT_REQUIRED")
    assert asked.details["tool_calls"] == [{"name": "ask_b", "outcome": "unknown"}]
