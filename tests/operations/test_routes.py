"""The routes under /operator: at one agent, and across several."""

import io
import json
import zipfile
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import Depends, FastAPI, HTTPException, Request
from starlette.applications import Starlette

from tests.support.waiting import reaches
from tiny_harness import Participant, operator_routes
from tiny_harness.fastapi import operator_router
from tiny_harness.testing import ScriptedModel, call

OPERATORS = {"operators": ["role:ops"], "roles_header": "X-Roles"}
OLGA = {"X-Participant-Id": "olga", "X-Roles": "ops"}


@asynccontextmanager
async def across(*agents, headers=OLGA, **options):
    app = Starlette(routes=operator_routes(*(agent.harness for agent in agents), **options))
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(
        transport=transport, base_url="http://localhost/operator", headers=headers
    ) as http:
        yield http


@pytest.fixture
async def agents(chain):
    return await chain(server=OPERATORS)


@pytest.fixture
async def http(agents):
    async with across(agents.desk, agents.returns, agents.till) as http:
        yield http


async def test_the_routes_give_what_the_commands_do(agents, http, cli):
    task = await agents.desk.send("lose 5")

    listing = (
        await http.get("/tasks", params={"outcome": "unknown", "user": "alice", "since": "600"})
    ).json()
    assert listing == {"tasks": await cli("tasks", "list", "--json"), "unsearched": {}}
    assert len(listing["tasks"]) == 3
    shown = await http.get(f"/tasks/{task.id}", params={"tree": "true"})
    assert shown.json() == await cli("tasks", "show", task.id, "--tree", "--json")
    assert shown.headers["Cache-Control"] == "no-store"


async def test_the_counts_are_what_each_filter_finds(agents, http):
    await agents.desk.send("lose 5")

    counts = (await http.get("/counts", params={"user": "alice"})).json()
    assert (counts["state"]["COMPLETED"], counts["outcome"]["unknown"]) == (3, 3)
    for name, values in counts.items():
        for value, count in values.items():
            assert len((await http.get("/tasks", params={name: value})).json()["tasks"]) == count


async def test_pages_follow_each_other_without_a_gap(agents, http):
    for amount in range(3):
        await agents.desk.send(f"pay {amount}")
    seen, query = [], {"limit": 2, "state": "completed"}
    while query:
        page = (await http.get("/tasks", params=query)).json()
        seen += page["tasks"]
        query = "next" in page and {**query, "after": page["next"]}

    assert seen == (await http.get("/tasks")).json()["tasks"]
    assert len(seen) == 9


async def test_each_change_is_made_and_recorded_under_the_operator(agents, http, cli):
    agents.down.add("desk")
    failed, asking = await agents.desk.send("lose 5"), await agents.desk.send("ask")
    agents.down.clear()
    [unknown] = (await http.get("/tasks?agent=till&outcome=unknown")).json()["tasks"]

    settled = await http.post(f"/tasks/{unknown['id']}/calls/0/settle", json={"happened": True})
    new = (await http.post(f"/tasks/{failed.id}/retry")).json()
    await reaches(agents.desk, new["id"], "COMPLETED")
    ended = [await http.post(f"/tasks/{new['id']}/purge"), await http.post(f"/tasks/{asking.id}/cancel")]

    assert [each.status_code for each in (settled, *ended)] == [200] * 3
    assert agents.paid == [5]
    entries = [json.loads(line) for line in (await cli("audit")).splitlines()]
    assert [(each["event"], each["by"], each["via"]) for each in entries] == [
        (event, "olga", "route") for event in ("settled", "retried", "purged", "canceled")
    ]
    assert (await http.post(f"/tasks/{failed.id}/retry")).status_code == 409
    assert (await http.get(f"/tasks/{new['id']}")).status_code == 404


async def test_an_operators_cancel_through_a2a_is_recorded_and_a_users_own_is_not(agents, cli):
    own, other = await agents.desk.send("ask"), await agents.desk.send("ask")
    await agents.desk.cancel(own.id)
    await agents.desk.cancel(other.id, participant=Participant("olga", ["ops"]))

    entry = json.loads(await cli("audit"))
    assert (entry["event"], entry["task_id"], entry["by"]) == ("canceled", other.id, "olga")


async def test_erasing_needs_a_plain_yes(agents, http):
    await agents.desk.send("pay 5")
    for body in ({"user": "alice", "yes": "true"}, {"user": "alice", "yes": 1}, {"yes": True}, {"user": ""}):
        assert (await http.post("/erase", json=body)).status_code == 400

    plan = (await http.post("/erase", json={"user": "alice"})).json()
    assert (plan["erased"], len((await http.get("/tasks")).json()["tasks"])) == (False, 3)
    assert (await http.post("/erase", json={"user": "alice", "yes": True})).json() == plan | {"erased": True}
    assert (await http.get("/tasks")).json()["tasks"] == []


async def test_cases_come_as_an_archive(agents, http):
    response = await http.get(f"/tasks/{(await agents.desk.send('pay 5')).id}/cases")

    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        assert [name.partition("-")[0] for name in archive.namelist()] == ["desk", "returns", "till"]
        assert b"amount: 5" in archive.read(archive.namelist()[-1])


async def test_only_operators_get_in_and_an_agent_without_any_has_no_such_routes(agents, started):
    task = await agents.desk.send("ask")
    plain = await started("plain", ScriptedModel("Hi."))
    paths = [("GET", "tasks"), ("POST", "erase"), ("POST", f"tasks/{task.id}/calls/0/settle")]
    paths += [("GET", f"tasks/{task.id}{end}") for end in ("", "/cases")]
    paths += [("POST", f"tasks/{task.id}/{verb}") for verb in ("cancel", "retry", "purge")]
    async with httpx.AsyncClient(trust_env=False) as http:
        for headers in ({}, {"X-Participant-Id": "alice"}, {"X-Participant-Id": "role:ops"}):
            for method, path in paths:
                response = await http.request(method, f"{agents.desk.url}/operator/{path}", headers=headers)
                assert response.status_code == 403
        assert (await http.get(f"{plain.url}/operator/tasks", headers=OLGA)).status_code == 404

        forged = {**OLGA, "Sec-Fetch-Site": "cross-site"}
        cancel = f"{agents.desk.url}/operator/tasks/{task.id}/cancel"
        assert (await http.post(cancel, headers=forged)).status_code == 403
        own = (await http.get(f"{agents.desk.url}/operator/tasks", headers=OLGA)).json()["tasks"]
    assert [(each["agent"], each["state"]) for each in own] == [("desk", "INPUT_REQUIRED")]


async def test_an_operator_of_one_agent_sees_and_erases_nothing_at_another(started):
    ledger = await started("ledger", ScriptedModel("Secret."), server={"operators": ["sam"]})
    desk = await started(
        "desk",
        ScriptedModel(call("ask_ledger", request="?"), "Done."),
        agents=[{"id": "ledger"}],
        server=OPERATORS,
    )
    task = await desk.send("Go.")
    child = task.details["sub_tasks"][0]["task_id"]

    async with across(ledger, desk, headers={}, participant=lambda _: Participant("olga", ["ops"])) as http:
        assert [each["agent"] for each in (await http.get("/tasks")).json()["tasks"]] == ["desk"]
        assert (await http.get(f"/tasks/{child}")).status_code == 404
        assert (await http.get("/tasks?agent=ledger")).status_code == 404
        assert (await http.get(f"/tasks/{task.id}?tree=1")).json()["calls"][0]["sub_task"]["shown"] is None
        report = (await http.post("/erase", json={"user": "alice", "yes": True})).json()
    assert [(each["agent"], each["task_id"]) for each in report["out_of_reach"]] == [
        ("ledger", None),
        ("ledger", child),
    ]
    assert (await ledger.get(child, participant="desk")).text == "Secret."


async def test_an_agent_that_is_not_running_is_named(agents, http):
    await agents.desk.send("pay 5")
    await agents.desk.stop()

    listing = (await http.get("/tasks")).json()
    assert (len(listing["tasks"]), listing["unsearched"]) == (2, {"desk": "It is not running."})
    assert (await http.get("/tasks?agent=desk")).status_code == 503


async def test_a_wrong_query_is_refused_and_never_taken_for_no_filter(http):
    for query in (
        "usr=alice",
        "state=broken",
        "outcome=ok",
        "since=soon",
        "user=a&user=b",
        "limit=0",
        "after=x",
        "user=%00",
    ):
        response = await http.get(f"/tasks?{query}")
        assert response.status_code == 400
        assert query.partition("=")[0] in response.json()["error"]["message"]
    assert (await http.get("/tasks/%00")).status_code == 404


async def test_on_fastapi_the_apps_login_guards_them(agents):
    def log_in(request: Request):
        if request.headers.get("Authorization") != "Bearer olga":
            raise HTTPException(401)
        request.state.user = Participant("olga", ["ops"])

    await agents.desk.send("pay 5")
    app = FastAPI(dependencies=[Depends(log_in)])
    harnesses = [agents.desk.harness, agents.till.harness]
    app.include_router(operator_router(*harnesses, participant=lambda request: request.state.user))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
        assert (await http.post("/operator/erase", json={"user": "alice"}, headers=OLGA)).status_code == 401
        plan = await http.post(
            "/operator/erase", json={"user": "alice"}, headers={"Authorization": "Bearer olga"}
        )
        assert plan.json()["tasks"] == {"desk": 1, "till": 1}
        assert "/operator/tasks/{id}/retry" in (await http.get("/openapi.json")).json()["paths"]
