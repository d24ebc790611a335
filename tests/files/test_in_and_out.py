"""Files in a message, as a task's artifacts, and in the store."""

import base64
import json
import random
import socket
import sqlite3
from contextlib import closing
from uuid import uuid4

import anyio
import pytest
from a2a import types as a2a
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError, TaskNotFoundError

from tests.support.a2a import DIALECTS, calling, http_client, message, rest_of, rpc
from tests.support.bank import bank
from tests.support.files import ACCEPTS, PHOTO, REPORT, encoded, obedient, order
from tests.support.operations import purge_task
from tests.support.receiver import receiving
from tests.support.waiting import eventually
from tiny_harness import File, wire
from tiny_harness.testing import ScriptedModel, call, running_agent
from tiny_harness.web import shares

LARGE = File("large.png", random.Random(2).randbytes(2_000_000))


def copy(file: File, name: str = "copy.bin", media_type: str = "") -> File:
    return File(name, file.data, media_type)


@pytest.fixture(scope="module")
async def agent(temporal_address):
    settings = {
        "agent": ACCEPTS,
        "temporal": {"address": temporal_address, "task_queue": uuid4().hex},
        "heartbeat": {"interval": "30d"},
        "server": {"operators": ["olga"], "details_for": []},
    }
    async with running_agent(model := obedient(), settings, tools=[copy]) as agent:
        agent.model = model
        yield agent


def rows(agent, table):
    with closing(sqlite3.connect(agent.harness.settings.sqlite_path)) as database:
        return database.execute(f"SELECT * FROM harness_{table}").fetchall()


async def post(agent, *parts, rewrite=lambda text: text):
    body = json.dumps({"message": message(parts=[{"text": order("copy", file="large.png")}, *parts])})
    async with http_client(agent.url) as http:
        headers = {"content-type": "application/json"}
        return await http.post("/message:send", content=rewrite(body), headers=headers)


@pytest.mark.parametrize("file", [PHOTO, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_file_comes_back_byte_for_byte_in_every_dialect(agent, dialect, file):
    async with calling(agent, dialect) as caller, http_client(agent.url, caller.name) as http:
        done = await caller.send(order("copy", file=file.name), wire.upload_part(file))
        [part] = done.task.artifacts[1].parts
        sent = done.task.history[0].parts[1]

        assert (done.text, part.filename, sent.filename) == ("copy.bin", "copy.bin", file.name)
        assert [(await http.get(each.url)).content for each in (part, sent)] == [file.data] * 2


async def test_the_card_lists_what_the_agent_takes_and_gives(agent, start):
    async def modes(agent):
        async with http_client(agent.url) as http:
            card = (await http.get("/.well-known/agent-card.json")).json()
        return card["defaultInputModes"], card["defaultOutputModes"]

    plain = ["text/plain", "application/json"]
    assert await modes(agent) == ([*plain, *ACCEPTS["accepts"]], plain)
    assert await modes(await start(obedient())) == (plain, plain)


async def test_a_message_may_be_only_a_file_and_its_text_stays_the_users_own(agent):
    done = await agent.send("", files=[PHOTO])

    [said] = agent.model.requests[-1].messages
    assert (done.state, done.details["goal"], said.text) == ("COMPLETED", "dent.jpg", "")
    assert [(file.name, file.media_type, file.data) for file in said.files] == [
        ("dent.jpg", "image/jpeg", PHOTO.data)
    ]


async def test_a_type_that_is_not_accepted_is_refused_with_those_that_are(agent):
    before = rows(agent, "files")
    with pytest.raises(ContentTypeNotSupportedError, match=r"application/zip .* image/\*"):
        await agent.send("Look.", files=[PHOTO, File("a.zip", b"PK")])
    assert rows(agent, "files") == before


async def test_a_stream_announces_an_artifact_and_nothing_but_a_download_has_its_bytes(agent):
    async with calling(agent) as caller:
        events = await rest_of(caller.stream(order("copy", file="dent.jpg"), wire.upload_part(PHOTO)))
        listed = await caller.list(include_artifacts=True)

    names = [event.artifact_update.artifact.name for event in events if event.HasField("artifact_update")]
    assert names.count("copy.bin") == 1
    assert PHOTO.data[:50] not in b"".join(each.SerializeToString() for each in (*events, listed))
    stored = str([rows(agent, table) for table in ("tasks", "events", "entries", "calls", "files")])
    assert encoded(PHOTO)[:40] not in stored
    assert base64.urlsafe_b64encode(PHOTO.data)[:40].decode() not in stored


@pytest.mark.parametrize("dialect", [DIALECTS[0], DIALECTS[2]])
async def test_a_push_never_carries_a_files_bytes(start, dialect):
    agent = await start(obedient(), [copy], agent=ACCEPTS, server={"push_allow_hosts": ["127.0.0.1"]})
    async with calling(agent, dialect) as caller, receiving() as receiver:
        pushing = {"task_push_notification_config": {"url": receiver.url}}
        await caller.send(order("copy", file="dent.jpg"), wire.upload_part(PHOTO), configuration=pushing)
        await eventually(lambda: any(b'completed"' in post.body.lower() for post in receiver.posts))

    pushed = b"".join(post.body for post in receiver.posts)
    assert b"copy.bin" in pushed
    assert encoded(PHOTO)[:40].encode() not in pushed


async def test_only_those_who_may_read_the_task_can_download(agent):
    done = await agent.send(order("copy", file="dent.jpg"), files=[PHOTO])
    url = done.task.artifacts[1].parts[0].url
    bobs = await agent.send("Hello.", participant="bob")

    async def status(who, url):
        async with http_client(agent.url, who) as http:
            return (await http.get(url)).status_code

    assert [await status(who, url) for who in ("alice", "olga", "bob", None)] == [200, 200, 404, 404]
    assert await status("bob", url.replace(done.id, bobs.id)) == 404
    assert await status("alice", url + "%00") == 404


@pytest.mark.parametrize("media_type", ["text/html", "image/svg+xml", "text/javascript", "text/html\r\nX: y"])
async def test_a_browser_never_runs_a_file(agent, media_type):
    text = order("copy", file="dent.jpg", name='../é"\r\nX: y', media_type=media_type)
    done = await agent.send(text, files=[PHOTO])
    async with http_client(agent.url) as http:
        headers = (await http.get(done.task.artifacts[1].parts[0].url)).headers

    assert headers["content-type"] == "application/octet-stream"
    assert headers["content-disposition"] == "attachment; filename*=UTF-8''%C3%A9%22%20%20X_%20y"
    assert (headers["x-content-type-options"], "sandbox" in headers["content-security-policy"]) == (
        "nosniff",
        True,
    )


@pytest.mark.parametrize(
    ("given", "name", "media_type"),
    [
        (("../../etc/passwd", ""), "passwd", "application/octet-stream"),
        (("C:\\Users\\ann\\Dent.JPG", ""), "Dent.JPG", "image/jpeg"),
        (("..", "image/PNG; x=1"), "file.png", "image/png"),
        (("re\u0301sume\u0301.yml", ""), "résumé.yml", "application/yaml"),
        ((".bashrc", "text/plain"), "bashrc", "text/plain"),
        (("gpj.\u202eexe\x00.pdf", "application/octet-stream"), "gpj.exe.pdf", "application/pdf"),
        (("é" * 300 + ".webp", "nonsense"), "é" * 97 + ".webp", "image/webp"),
    ],
)
def test_a_name_is_never_a_path(given, name, media_type):
    file = File(given[0], b"", given[1])
    assert (file.name, file.media_type) == (name, media_type)


async def test_a_link_is_passed_on_and_never_fetched(agent):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/dent.jpg?sig=1"
        async with calling(agent) as caller:
            done = await caller.send(order("copy", file="dent.jpg"), a2a.Part(url=url))
            for bad in ("data:image/png;base64,AAAA", "javascript:alert(1)", "/etc/passwd", url * 1000):
                with pytest.raises(InvalidParamsError, match="must be a link"):
                    await caller.send("Look.", a2a.Part(url=bad, media_type="image/png"))
        with pytest.raises(BlockingIOError):
            listener.accept()

    assert "links are never fetched" in done.text
    assert done.task.history[0].parts[1].url == agent.model.requests[-1].messages[0].files[0].url == url


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("/", "\\/"),
        lambda text: text.replace("+", "-").replace("/", "_").replace("=", ""),
        lambda text: text.replace("AA", "A\\nA"),
    ],
    ids=["escaped", "url-safe", "wrapped"],
)
async def test_a_large_file_may_be_encoded_as_clients_really_do(agent, rewrite):
    response = await post(agent, {"filename": "large.png", "raw": encoded(LARGE)}, rewrite=rewrite)
    async with http_client(agent.url) as http:
        url = response.json()["task"]["artifacts"][1]["parts"][0]["url"]
        assert (await http.get(url)).content == LARGE.data


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        ({"text": "x" * 2_000_000}, "Apart from its files"),
        ({"filename": "a.png", "raw": "!" * 2_000_000}, "valid base64"),
        ({"data": {"raw": encoded(LARGE)}}, "only in its files"),
        ({"filename": "a.png", "raw": "A" * 34_000_000}, "limit of 33554432 bytes"),
    ],
    ids=["text", "broken", "data", "huge"],
)
async def test_only_files_may_make_a_request_large(agent, part, problem):
    response = await post(agent, part)
    assert (response.status_code, problem in response.json()["error"]["message"]) == (413, True)


async def test_the_limit_rises_only_with_accepts_and_only_if_it_is_not_set(start):
    part = {"filename": "large.png", "raw": encoded(LARGE)}
    limited = await start(
        obedient(), id="a", agent={"id": "a", **ACCEPTS}, server={"max_request_bytes": 2_000_000}
    )
    assert (await post(limited, part)).status_code == 413
    assert (await post(await start(obedient()), part)).status_code == 413


async def test_one_callers_uploads_wait_for_room_and_are_not_refused(agent, monkeypatch):
    monkeypatch.setattr(shares, "MAX_HELD", 3_000_000)
    statuses = []

    async def upload():
        statuses.append((await post(agent, {"filename": "large.png", "raw": encoded(LARGE)})).status_code)

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(upload)
    assert statuses == [200] * 3


async def test_a_file_answers_a_question_but_never_approves(start):
    def pay() -> str:
        return "paid"

    model = ScriptedModel(call("ask_participant", question="A photo?"), call("pay"), "Done.")
    agent = await start(model, {"approve": ["pay"]}, functions=[pay], agent=ACCEPTS)
    task = await agent.send("I had an accident.")
    asked = await agent.send("", task_id=task.id, files=[PHOTO])
    assert model.requests[1].messages[-1].files[0].data == PHOTO.data

    yes = {"request_id": asked.request["request_id"], "approved": True}
    assert (await agent.send(yes, task_id=task.id, files=[REPORT])).state == "INPUT_REQUIRED"
    done = await agent.send(yes, task_id=task.id)
    assert (done.text, await agent.files(done)) == ("Done.", [])


async def test_a_yes_in_words_never_approves_beside_a_file(start):
    refund, paid = bank()
    model = ScriptedModel(call("refund", amount=1), "Done.")
    agent = await start(model, {"approve": ["refund"]}, functions=[refund], agent=ACCEPTS)
    asked = await agent.send("Refund.")

    assert ((await agent.send("yes", task_id=asked.id, files=[PHOTO])).request, paid) == (asked.request, [])
    assert ((await agent.send("yes", task_id=asked.id)).text, len(paid)) == ("Done.", 1)


async def test_nothing_is_stored_under_somebody_elses_task(agent):
    task, before = await agent.send(order("ask_participant", question="Well?")), rows(agent, "files")
    with pytest.raises(TaskNotFoundError):
        await agent.send("", task_id=task.id, participant="bob", files=[PHOTO])
    assert rows(agent, "files") == before


async def test_a_purge_leaves_no_copy_and_retention_deletes_files_too(start, tmp_path, monkeypatch):
    agent = await start(obedient(), agent=ACCEPTS)
    purged, old = await agent.send("Look.", files=[PHOTO]), await agent.send("Look.", files=[LARGE])
    await purge_task(agent.harness.settings, purged.id)
    assert not any(PHOTO.data[:50] in file.read_bytes() for file in tmp_path.rglob("*.sqlite3*"))
    assert {row[1] for row in rows(agent, "file_pieces")} == {old.id}

    async with calling(agent) as caller:  # The repeat's bytes belong to no task.
        for _ in range(2):
            await caller.send(
                order("ask_participant", question="?"), wire.upload_part(REPORT), message_id="1"
            )
    await agent.stop()
    monkeypatch.setattr("tiny_harness.store.files._UNCLAIMED_SECONDS", 0)
    agent = await start(obedient(), retention={"tasks": 0.1}, heartbeat={"interval": 1})
    await eventually(lambda: len(rows(agent, "files")) == 1)
    assert [row[-1] for row in rows(agent, "file_pieces")] == [REPORT.data]


@pytest.mark.parametrize("file", [PHOTO, LARGE], ids=["small", "large"])
async def test_bytes_arrive_exactly_or_are_refused_however_they_are_encoded(agent, file):
    def send(text):
        old = {"messageId": uuid4().hex, "role": "user", "kind": "message"}
        rest = {"fileWithBytes": text, "name": file.name}
        return [
            ("1.0", "/", rpc("SendMessage", message=message(parts=[{"raw": text, "filename": file.name}]))),
            (
                "0.3",
                "/",
                rpc("message/send", message=old | {"parts": [{"file": {"bytes": text, "name": file.name}}]}),
            ),
            (
                "0.3",
                "/v1/message:send",
                {"message": {"messageId": uuid4().hex, "role": "ROLE_USER", "content": [{"file": rest}]}},
            ),
        ]

    for text in (base64.urlsafe_b64encode(file.data).decode(), f"data:image/png;base64,{encoded(file)}"):
        for version, path, body in send(text):
            seen = len(agent.model.requests)
            async with http_client(agent.url, version=version) as http:
                assert "error" not in (await http.post(path, json=body)).json()
            await eventually(lambda seen=seen: agent.model.requests[seen:])
            assert agent.model.requests[-1].messages[0].files[0].data == file.data
    for version, path, body in send("not base64!"):
        async with http_client(agent.url, version=version) as http:
            assert "not valid base64" in (await http.post(path, json=body)).text
