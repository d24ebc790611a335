from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from uuid import uuid4

import anyio
import httpx
import pytest
from a2a import types as a2a
from a2a.utils import errors

from tests.support.a2a import CURRENT, DIALECTS, calling, http_client, message, rest_of, rpc, shared_agent
from tests.support.waiting import eventually
from tiny_harness import Harness, Settings, wire
from tiny_harness.testing import ScriptedModel

current_only = pytest.mark.parametrize("caller", CURRENT, indirect=True)
once = pytest.mark.parametrize("caller", CURRENT[:1], indirect=True)


@pytest.fixture(scope="module")
async def agent(temporal_address):
    async with shared_agent(temporal_address, push_allow_hosts=["127.0.0.1"]) as agent:
        yield agent


@pytest.fixture(params=DIALECTS)
async def caller(agent, request):
    async with calling(agent, request.param) as caller:
        yield caller


def said(task):
    return [(a2a.Role.Name(m.role), m.parts[0].text) for m in task.task.history]


async def test_a_blocking_send_returns_the_answer_as_artifact_status_and_history(caller):
    task = await caller.send("héllo 🙂")
    assert (task.state, task.text) == ("COMPLETED", "héllo 🙂")
    assert [(a.artifact_id, a.parts[0].text) for a in task.task.artifacts] == [("answer", "héllo 🙂")]
    assert said(task) == [("ROLE_USER", "héllo 🙂"), ("ROLE_AGENT", "héllo 🙂")]
    assert task.details["participants"] == [
        {"id": caller.name, "role": "reporter"},
        {"id": "shared", "role": "assignee"},
    ]
    assert await caller.get(task.id) == task


async def test_return_immediately_does_not_wait_for_the_model(agent, caller):
    task = await caller.send(f"hold {caller.name}", wait=False)
    assert task.state == "SUBMITTED"
    agent.puppet.say(caller.name, "done", None)
    assert (await caller.reaches(task.id, "COMPLETED")).text == "done"


async def test_a_question_is_answered_by_a_message_to_its_task(caller):
    asked = await caller.send("ask")
    assert (asked.state, asked.text) == ("INPUT_REQUIRED", "Which? (CAD / USD)")
    assert (asked.request["type"], asked.request["options"]) == ("question", ["CAD", "USD"])
    done = await caller.send("CAD", task_id=asked.id)
    assert (done.id, done.context_id, done.state) == (asked.id, asked.context_id, "COMPLETED")
    assert "CAD" in done.text
    assert [role for role, _ in said(done)] == ["ROLE_USER", "ROLE_AGENT"] * 2
    assert said(await caller.get(done.id, history_length=3)) == said(done)[1:]
    assert said(await caller.get(done.id, history_length=99)) == said(done)


async def test_a_data_reply_counts_only_for_the_request_that_it_names(caller):
    asked = await caller.send("ask")
    stale = await caller.send(wire.data_part({"request_id": "other", "text": "USD"}), task_id=asked.id)
    assert (stale.state, stale.request) == ("INPUT_REQUIRED", asked.request)
    reply = wire.data_part({"request_id": asked.request["request_id"], "text": "CAD"})
    assert "CAD" in (await caller.send(reply, task_id=asked.id)).text


async def test_text_and_data_parts_reach_the_model_with_whole_numbers(caller):
    task = await caller.send("Order:", wire.data_part({"id": 48213, "total": 9.5}))
    assert task.text.startswith("Order:\n{")
    assert '"id": 48213' in task.text and "48213.0" not in task.text and '"total": 9.5' in task.text


@current_only
async def test_history_length_bounds_a_send_and_zero_gives_none(caller):
    task = await caller.send("hi", configuration={"history_length": 0})
    assert said(task) == said(await caller.get(task.id, history_length=0)) == []
    assert said(await caller.send("hi", configuration={"history_length": 1})) == [("ROLE_AGENT", "hi")]


@once
async def test_a_message_to_a_working_task_is_read_at_the_next_step(agent, caller):
    task = await caller.send(f"hold {caller.name}", wait=False)
    await eventually(lambda: caller.name in agent.puppet.entered)
    assert (await caller.send("also this", task_id=task.id, wait=False)).state == "WORKING"
    agent.puppet.say(caller.name, "too early", None)
    assert (await caller.reaches(task.id, "COMPLETED")).text == f"hold {caller.name} | also this"


@once
async def test_a_task_takes_a_bounded_number_of_unread_messages(agent, caller):
    task = await caller.send(f"hold {caller.name}", wait=False)
    await eventually(lambda: caller.name in agent.puppet.entered)
    for _ in range(20):
        await caller.send("more", task_id=task.id, wait=False)
    with pytest.raises(errors.InvalidParamsError, match="20 unread"):
        await caller.send("more", task_id=task.id, wait=False)


@pytest.mark.parametrize("doing", ["hold", "tool"])
@current_only
async def test_cancel_interrupts_a_model_or_tool_call_and_the_conversation_goes_on(agent, caller, doing):
    task = await caller.send(f"{doing} {caller.name}", wait=False)
    await eventually(lambda: caller.name in agent.puppet.entered)
    assert (await caller.cancel(task.id)).state == "CANCELED"
    await eventually(lambda: caller.name in agent.puppet.left)
    assert (await caller.send("next", context_id=task.context_id)).state == "COMPLETED"
    assert (await caller.get(task.id)).state == "CANCELED"


async def test_a_late_result_does_not_overwrite_a_cancel(start):
    began, release, returned = anyio.Event(), anyio.Event(), anyio.Event()

    async def stubborn(request):
        began.set()
        with anyio.move_on_after(30, shield=True):
            await release.wait()
        returned.set()
        return "late"

    agent = await start(ScriptedModel(stubborn, "next"))
    task = await agent.send("hi", wait=False)
    await began.wait()
    canceled = await agent.cancel(task.id)
    release.set()
    await returned.wait()
    assert (await agent.send("again", context_id=task.context_id)).text == "next"
    # Its usage may still rise, as the late model call was paid for.
    later, then = (await agent.get(task.id)).task, canceled.task
    assert (later.status, later.artifacts, later.history) == (then.status, then.artifacts, then.history)


async def test_a_task_canceled_at_a_question_refuses_all_but_reading(caller):
    task = await caller.send("ask")
    assert (await caller.cancel(task.id)).state == "CANCELED"
    with pytest.raises(errors.TaskNotCancelableError):
        await caller.cancel(task.id)
    with pytest.raises(errors.UnsupportedOperationError, match="CANCELED"):
        await caller.send("CAD", task_id=task.id)
    with pytest.raises(errors.UnsupportedOperationError):
        await rest_of(caller.stream("CAD", task_id=task.id))
    with pytest.raises(errors.UnsupportedOperationError):
        await rest_of(caller.subscribe(task.id))


async def test_an_unknown_task_is_not_found(agent, caller):
    for attempt in (
        lambda: caller.get("nope"),
        lambda: caller.cancel("nope"),
        lambda: caller.send("hi", task_id="nope"),
        lambda: rest_of(caller.subscribe("nope")),
        lambda: caller.add_webhook("nope", agent.url),
    ):
        with pytest.raises(errors.TaskNotFoundError):
            await attempt()


@pytest.mark.parametrize(
    "part", [a2a.Part(raw=b"\x89PNG", media_type="image/png"), a2a.Part(url="a.png", media_type="image/png")]
)
async def test_an_unsupported_media_type_is_refused_by_name(caller, part):
    with pytest.raises(errors.ContentTypeNotSupportedError, match="image/png"):
        await caller.send("look", part)


@current_only
async def test_an_invalid_message_is_refused_with_its_cause_and_makes_no_task(caller):
    asked = await caller.send("ask")
    for parts, fields, cause in [
        ([], {}, "Validation failed"),
        (["hi"], {"message_id": ""}, "Validation failed"),
        ([" \n"], {}, "empty"),
        (["hi", a2a.Part(filename="x")], {}, "has no text or data"),
        (["hi"], {"role": a2a.Role.ROLE_AGENT}, "ROLE_USER"),
        (["hi"] * 101, {}, "100 parts"),
        (["hi"], {"context_id": "c" * 257}, "256"),
        (["hi"], {"task_id": asked.id, "context_id": "another"}, "contextId"),
        (["hi"], {"configuration": {"history_length": -1}}, "(?i)history"),
    ]:
        with pytest.raises(errors.InvalidParamsError, match=cause):
            await caller.send(*parts, **fields)
    assert (await caller.list()).total_size == 1
    assert await caller.get(asked.id) == asked


@current_only
async def test_tasks_are_listed_newest_first_in_pages_and_by_filter(caller):
    first = await caller.send("ask", context_id="one")
    done = [await caller.send("hi", context_id=context) for context in ("one", "two", "two")]

    async def ids(**filters):
        return [task.id for task in (await caller.list(**filters)).tasks]

    page = await caller.list(page_size=3)
    assert ([t.id for t in page.tasks], page.total_size) == ([t.id for t in reversed(done)], 4)
    assert not any(task.artifacts for task in page.tasks)
    newer = await caller.send("hi")
    page = await caller.list(page_size=3, page_token=page.next_page_token)
    assert ([t.id for t in page.tasks], page.next_page_token) == ([first.id], "")
    assert await ids(context_id="one") == [done[0].id, first.id]
    assert await ids(status="TASK_STATE_INPUT_REQUIRED") == [first.id]
    assert await ids(status="TASK_STATE_AUTH_REQUIRED") == []
    assert await ids(status_timestamp_after=done[2].task.status.timestamp) == [newer.id, done[2].id]
    (task,) = (await caller.list(page_size=1, include_artifacts=True, history_length=1)).tasks
    assert (task.artifacts[0].parts[0].text, len(task.history)) == ("hi", 1)
    for wrong in ({"page_size": 0}, {"page_size": 101}, {"page_token": "x"}, {"history_length": -1}):
        with pytest.raises(errors.InvalidParamsError):
            await caller.list(**wrong)


async def test_push_configs_are_created_read_listed_and_deleted(agent, caller):
    task, client = await caller.send("hi"), caller.client
    login = {"scheme": "Bearer", "credentials": "s3"}
    made = await caller.add_webhook(task.id, f"{agent.url}/a", id="a", token="t", authentication=login)
    assert (made.id, made.task_id, made.token, made.authentication.scheme) == ("a", task.id, "t", "Bearer")
    unnamed = await caller.add_webhook(task.id, f"{agent.url}/b")
    key, listing = (
        {"task_id": task.id, "id": "a"},
        a2a.ListTaskPushNotificationConfigsRequest(task_id=task.id),
    )
    assert (
        await client.get_task_push_notification_config(a2a.GetTaskPushNotificationConfigRequest(**key))
        == made
    )
    assert len((await client.list_task_push_notification_configs(listing)).configs) == 2
    for _ in range(2):
        await client.delete_task_push_notification_config(a2a.DeleteTaskPushNotificationConfigRequest(**key))
    assert [*(await client.list_task_push_notification_configs(listing)).configs] == [unnamed]
    with pytest.raises(errors.TaskNotFoundError):
        await client.get_task_push_notification_config(a2a.GetTaskPushNotificationConfigRequest(**key))


@pytest.mark.parametrize("caller", ["JSONRPC 0.3"], indirect=True)
async def test_a_0_3_config_without_an_id_replaces_the_one_before(agent, caller):
    task = await caller.send("hi")
    ids = [(await caller.add_webhook(task.id, f"{agent.url}/{path}")).id for path in "ab"]
    assert ids == [task.id, task.id]


@once
async def test_a_task_takes_ten_push_configs(agent, caller):
    task = await caller.send("hi")
    for number in [*range(10), 0]:
        await caller.add_webhook(task.id, agent.url, id=str(number))
    with pytest.raises(errors.InvalidParamsError, match="at most 10"):
        await caller.add_webhook(task.id, agent.url)


async def test_the_extended_card_is_an_unsupported_operation(agent):
    async with http_client(agent.url) as http:
        assert (await http.post("/", json=rpc("GetExtendedAgentCard"))).json()["error"]["code"] == -32004
        error = (await http.get("/extendedAgentCard")).json()["error"]
        assert (error["code"], error["details"][0]["reason"]) == (400, "UNSUPPORTED_OPERATION")
    async with http_client(agent.url, version=None) as http:
        response = await http.post("/", json=rpc("agent/getAuthenticatedExtendedCard"))
        assert response.json()["error"]["code"] == -32004


async def test_an_unknown_extension_or_field_is_ignored(agent):
    body = {"message": message(extensions=["urn:other:v9"], novelty=1), "novelty": 1}
    async with http_client(agent.url) as http:
        response = await http.post("/message:send", json=body, headers={"A2A-Extensions": "urn:other:v9"})
    assert response.json()["task"]["status"]["state"] == "TASK_STATE_COMPLETED"


@pytest.mark.parametrize("version", [None, "0.3", "1.1", "2.0", "one"])
async def test_a_1_0_call_under_another_version_is_refused(agent, version):
    async with http_client(agent.url, version=version) as http:
        assert (await http.post("/", json=rpc("ListTasks"))).json()["error"]["code"] == -32009
        assert (await http.get("/tasks")).json()["error"]["details"][0]["reason"] == "VERSION_NOT_SUPPORTED"


async def test_the_version_may_have_a_patch_number_or_be_a_query_parameter(agent):
    empty = {"tasks": [], "nextPageToken": "", "pageSize": 50, "totalSize": 0}
    async with http_client(agent.url, uuid4().hex, version=None) as http:
        assert (await http.get("/tasks", headers={"A2A-Version": "1.0.3"})).json() == empty
        assert (await http.get("/tasks?A2A-Version=1.0")).json() == empty
        assert (await http.post("/?A2A-Version=1.0", json=rpc("ListTasks"))).json()["result"] == empty


async def test_a_0_3_client_finds_its_url_on_the_card_and_gets_its_own_shapes(agent):
    sent = {"kind": "message", "messageId": "m", "role": "user", "parts": [{"kind": "text", "text": "hi"}]}
    async with http_client(agent.url, uuid4().hex, version=None) as http:
        card = (await http.get("/.well-known/agent-card.json")).json()
        task = (await http.post(card["url"], json=rpc("message/send", message=sent))).json()["result"]
    assert (task["kind"], task["status"]["state"]) == ("task", "completed")
    assert task["artifacts"][0]["parts"] == [{"kind": "text", "text": "hi"}]


async def test_the_card_has_a_skill_and_can_be_cached(agent):
    async with http_client(agent.url, None) as http:
        response = await http.get("/.well-known/agent-card.json")
        again = await http.get(response.url, headers={"If-None-Match": response.headers["etag"]})
    card = response.json()
    assert [skill["id"] for skill in card["skills"]] == ["shared"]
    assert [e["uri"] for e in card["capabilities"]["extensions"]] == ["urn:tiny-harness:task:v1"]
    assert (response.headers["cache-control"], again.status_code) == ("max-age=300", 304)
    assert parsedate_to_datetime(response.headers["last-modified"]) <= datetime.now(UTC)


async def test_the_card_of_an_agent_behind_a_proxy_has_the_public_prefix_once(base_settings):
    settings = Settings(**base_settings, server={"base_url": "https://agents.example/x/b"})
    async with Harness(settings, with_worker=False, prefix="/x/b") as harness:
        transport = httpx.ASGITransport(harness.asgi_app())
        async with httpx.AsyncClient(transport=transport) as http:
            card = (await http.get("http://127.0.0.1/.well-known/agent-card.json")).json()
    assert {(i["protocolBinding"], i["url"]) for i in card["supportedInterfaces"]} == {
        ("JSONRPC", "https://agents.example/x/b/"),
        ("HTTP+JSON", "https://agents.example/x/b"),
    }
