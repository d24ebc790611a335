"""Files through tools and delegations."""

import hashlib
import random

import httpx
import pytest
from a2a import types as a2a
from pydantic import BaseModel, field_serializer
from starlette.responses import Response

from tests.support.a2a import calling, http_client
from tests.support.files import ACCEPTS, PHOTO, REPORT, encoded, obedient, order
from tests.support.models import calls_then_reports
from tests.support.peers import foreign_peer, outcomes
from tests.support.process import Process, until
from tests.support.tools import plain_server
from tiny_harness import File, ModelError, Plugin, Reply, wire
from tiny_harness.testing import ScriptedModel, call

OTHER = File("dent.jpg", b"another photo")


def sizes(photos: list[File], extra: File | None = None) -> list[int]:
    return [len(photo.data) for photo in (*photos, *filter(None, [extra]))]


async def test_a_tool_takes_files_by_name_also_from_an_earlier_task_of_the_conversation(start):
    agent = await start(model := obedient(), [sizes], agent=ACCEPTS)
    first = await agent.send("Look.", files=[PHOTO])
    text = order("sizes", photos=["dent.jpg"], extra="report.csv")

    assert (await agent.send(text, context_id=first.context_id, files=[REPORT])).text == "[3003,23]"
    assert "no file named dent.jpg" in (await agent.send(text, files=[REPORT])).text
    bobs = await agent.send(text, context_id=first.context_id, participant="bob", files=[REPORT])
    assert "no file named dent.jpg" in bobs.text
    assert model.requests[0].tools[0].parameters["properties"]["photos"]["items"] == {
        "type": "string",
        "description": "A file's name, or its id if two have that name.",
    }


async def test_two_files_of_one_name_are_told_apart_by_id_and_never_guessed(start):
    agent = await start(model := obedient(), [sizes], agent=ACCEPTS)
    first = await agent.send(order("sizes", photos=["dent.jpg"]), files=[PHOTO, OTHER])
    ids = [file.short_id for file in model.requests[0].messages[0].files]
    assert (outcomes(first), all(each in first.text for each in ids)) == (["error"], True)

    assert (await agent.send(order("sizes", photos=ids), context_id=first.context_id)).text == "[3003,13]"
    own = await agent.send(order("sizes", photos=["dent.jpg"]), context_id=first.context_id, files=[OTHER])
    assert own.text == "[13]"


async def test_a_file_that_is_sent_after_an_approval_was_asked_cannot_take_the_approved_ones_place(start):
    rule = {"tool": "sizes", "by": ["sam"]}
    agent = await start(obedient(), {"approval": [rule]}, functions=[sizes], agent=ACCEPTS)
    first = await agent.send("Look.", files=[PHOTO])
    task = await agent.send(order("sizes", photos=["dent.jpg"]), context_id=first.context_id)
    await agent.send("", task_id=task.id, files=[OTHER])
    await agent.send("Look.", context_id=first.context_id, files=[OTHER])
    await agent.decide((await agent.approvals(participant="sam"))[0]["id"], True, participant="sam")

    async with calling(agent, participant="alice") as caller:
        assert (await caller.reaches(task.id, "COMPLETED")).text == "[3003]"


class Bundle(BaseModel):
    total: int
    report: File


@pytest.mark.parametrize(
    ("result", "text", "files"),
    [
        (REPORT, "report.csv", [REPORT]),
        (["Two:", PHOTO, OTHER, PHOTO], '["Two:","dent.jpg","dent.jpg","dent.jpg"]', [PHOTO, OTHER]),
        ({"empty": File("e.txt", b"")}, '{"empty":"e.txt"}', [File("e.txt", b"")]),
        (Bundle(total=1, report=REPORT), '{"total":1,"report":"report.csv"}', [REPORT]),
    ],
    ids=["alone", "list", "dict", "model"],
)
async def test_a_file_anywhere_in_a_result_is_an_artifact(start, result, text, files):
    def make():
        return result

    agent = await start(obedient(), [make])
    done = await agent.send(order("make"))
    assert (done.text, await agent.files(done)) == (text, files)


async def test_too_many_files_are_left_out_and_the_call_still_counts(start):
    def make(first: int, count: int) -> list[File]:
        return [File(f"{number}.bin", b"") for number in range(first, first + count)]

    counts = [(0, 101), (0, 99), (98, 3)]
    model = ScriptedModel(*(call("make", first=first, count=count) for first, count in counts), "Done.")
    done = await (await start(model, [make])).send("Go.")

    results = [message.text for message in model.requests[-1].messages if message.kind == "result"]
    assert (outcomes(done), len(done.task.artifacts)) == (["ok"] * 3, 1 + 100)
    assert ("left out" in results[0], "at most 100" in results[1], "at most 100" in results[2]) == (
        True,
        False,
        True,
    )


@pytest.mark.parametrize(
    "result",
    [b"\xff", memoryview(b"x"), bytearray(b"\xff"), {"photo": b"\xff\xd8"}, [memoryview(b"x")]],
    ids=lambda result: type(result).__name__,
)
async def test_raw_bytes_are_a_clear_error_and_the_tool_is_not_run_again_unasked(start, result):
    runs = []

    def pay():
        runs.append(1)
        return result

    model = ScriptedModel(call("pay"))
    asked = await (await start(model, [pay])).send("Pay.")

    assert (asked.state, outcomes(asked), runs) == ("INPUT_REQUIRED", ["error"], [1])
    assert "must return a tiny_harness.File" in model.requests[1].messages[-1].text


async def test_bytes_that_are_text_are_shown_as_text(start):
    def run():
        return "café".encode()

    done = await (await start(calls_then_reports(call("run")), [run])).send("Run.")
    assert (outcomes(done), done.text) == (["ok"], '"café"')


async def test_a_hook_that_fails_withholds_the_files_too(start):
    def make() -> File:
        return REPORT

    agent = await start(obedient(), [make], [Plugin("guard", after_tool=lambda *_: 1 / 0)])
    assert await agent.files(await agent.send(order("make"))) == []


async def test_an_mcp_tools_image_reaches_the_model_and_the_user_only_if_it_is_meant_for_them(start):
    image = {"type": "image", "data": encoded(PHOTO), "mimeType": "image/jpeg"}
    resource = {"uri": "file:///out/report.csv", "mimeType": "text/csv", "blob": encoded(REPORT)}
    content = [image, {"type": "resource", "resource": resource, "annotations": {"audience": ["user"]}}]
    model = ScriptedModel(call("refund", result={"content": content}), "Done.")
    agent = await start(model, mcp={"plain": plain_server()})
    done = await agent.send("Go.")

    seen = {file.media_type: file for file in model.requests[1].messages[-1].files}
    assert (seen["image/jpeg"].data, await agent.files(done)) == (PHOTO.data, [REPORT])
    async with http_client(agent.url) as http:
        assert (await http.get(f"/tasks/{done.id}/files/{seen['image/jpeg'].id}")).status_code == 404


async def test_old_files_leave_the_prompt_at_compaction_and_can_still_be_named(start):
    obey = obedient()
    model = ScriptedModel(lambda request: obey(request) if request.tools else Reply("A summary."))
    agent = await start(model, [sizes], agent=ACCEPTS, context={"compaction_fraction": 0.02})
    first = await agent.send("Look.", files=[PHOTO])
    await agent.send("Words. " * 1000, context_id=first.context_id)
    done = await agent.send(order("sizes", photos=["dent.jpg"]), context_id=first.context_id)

    assert done.text == "[3003]"
    assert '"dent.jpg"' in next(request for request in model.requests if not request.tools).messages[0].text
    assert not any(getattr(message, "files", ()) for message in model.requests[-1].messages)


async def test_only_the_newest_files_that_fit_are_loaded_for_the_model(start, monkeypatch):
    monkeypatch.setattr("tiny_harness.runner.prompt_files.MAX_PROMPT_BYTES", 3010)
    agent = await start(model := obedient(), agent={"accepts": ["*/*"]})
    first = await agent.send("Look.", files=[OTHER])
    await agent.send("Look.", context_id=first.context_id, files=[File("a.zip", b"PK"), PHOTO])

    said = [message for message in model.requests[-1].messages if message.kind == "user"]
    assert [file.data for message in said for file in message.files] == [None, None, PHOTO.data]


async def test_a_peers_question_is_answered_with_a_file_and_its_files_rise_two_hops(start):
    def assess(photo: File) -> File:
        return File("report.csv", photo.data)

    model = ScriptedModel(
        call("ask_participant", question="A photo?"), call("assess", photo="dent.jpg"), "Done."
    )
    await start(model, [assess], id="inner", agent={"id": "inner", **ACCEPTS})
    middle = ScriptedModel(call("ask_inner", request="Go."), "Done.")
    await start(middle, id="middle", agent={"id": "middle", **ACCEPTS}, agents=[{"id": "inner"}])
    front = await start(obedient(), agent=ACCEPTS, agents=[{"id": "middle"}])
    done = await front.send(
        "", task_id=(await front.send(order("ask_middle", request="Go."))).id, files=[PHOTO]
    )

    assert (done.text, await front.files(done)) == ("Done.", [File("report.csv", PHOTO.data)])
    assert done.task.artifacts[1].parts[0].url.startswith(front.url)


async def test_files_are_offered_to_the_model_only_where_there_are_some(start):
    def make() -> File:
        return REPORT

    await start(obedient(), id="inner")
    model = ScriptedModel(call("make"), call("ask_inner", request="Look.", files=["report.csv"]), "Done.")
    await (await start(model, [make], agents=[{"id": "inner"}])).send("Go.")

    offered = [next(tool for tool in request.tools if tool.name == "ask_inner") for request in model.requests]
    assert [[*tool.parameters["properties"]] for tool in offered[:2]] == [["request"], ["request", "files"]]
    assert "text/csv is not supported" in model.requests[2].messages[-1].text


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_a_foreign_peer_gets_files_and_links_and_returns_them(start, version):
    link = a2a.Part(url="https://files.example/old.pdf", filename="old.pdf", media_type="application/pdf")

    async def assess(context, updater):
        await updater.add_artifact([wire.upload_part(REPORT), link, a2a.Part(url="file:///etc/passwd")])
        await updater.complete()

    async with foreign_peer(assess, version=version) as peer:
        agent = await start(obedient(), agent=ACCEPTS, agents=[{"id": "b", "url": peer.url}])
        async with calling(agent, participant="alice") as caller:
            text = order("ask_b", request="Assess.", files=["dent.jpg", "old.pdf"])
            done = await caller.send(text, wire.upload_part(PHOTO), link)

    assert [*peer.contexts[0].message.parts[1:]] == [wire.upload_part(PHOTO), link]
    assert (await agent.files(done), [*done.task.artifacts[2].parts]) == ([REPORT], [link])
    assert len(done.task.artifacts) == 3


async def test_a_peers_stored_file_is_asked_for_only_at_that_peer_and_again_if_it_is_busy(start):
    answers = [Response(status_code=503), Response(REPORT.data), Response(status_code=404)]

    def stored(file_id):
        metadata = {wire.FILE_KEY: {"id": file_id}}
        return a2a.Part(url="http://127.0.0.1:1/elsewhere", filename="report.csv", metadata=metadata)

    async def assess(context, updater):
        await updater.add_artifact([stored("a1"), stored("b2")])
        await updater.complete()

    async def intercept(request):
        return answers.pop(0) if "/files/" in request.path else None

    async with foreign_peer(assess, intercept=intercept) as peer:
        agent = await start(model := obedient(), agents=[{"id": "b", "url": peer.url}])
        done = await agent.send(order("ask_b", request="Assess."))

    assert (outcomes(done), await agent.files(done)) == (["ok"], [REPORT])
    assert "answered with 404" in model.requests[-1].messages[-1].text


DESK = """
import hashlib, json, pathlib, time
from tiny_harness import File, from_untrusted
from tiny_harness.testing import ScriptedModel, call

HERE = pathlib.Path(__file__).parent

def assess(photo: File) -> File:
    (HERE / "began").touch()
    while not (HERE / "go").exists():
        time.sleep(0.05)
    return File("estimate.csv", b"sha256\\n" + hashlib.sha256(photo.data).hexdigest().encode())

def once(made):
    return ScriptedModel(lambda request: "Assessed." if request.messages[1:] else made)

def front():
    return once(call("ask_garage", request="Assess this.", files=["dent.jpg"]))

def garage():
    return once(call("assess", photo="dent.jpg"))
"""


@pytest.mark.long
def test_a_photo_reaches_a_tool_one_hop_down_across_a_kill_and_its_csv_comes_back(tmp_path):
    photo = tmp_path / "dent.jpg"
    photo.write_bytes(random.Random(3).randbytes(5_000_000))
    (tmp_path / "desk.py").write_text(DESK)
    more = {
        "front": '[[agents]]\nid = "garage"',
        "garage": '[tools]\npython = ["desk.py:assess"]\nidempotent = ["*"]',
    }
    for name, rest in more.items():
        agent = f'[agent]\nid = "{name}"\naccepts = ["image/*"]\n[model]\nfactory = "desk.py:{name}"\n{rest}'
        (tmp_path / f"{name}.toml").write_text(agent)

    with Process("supervise", tmp_path, state_dir=tmp_path / "state") as service:
        front = service.agent("front")
        parts = [{"text": "My car."}, {"filename": "dent.jpg", "raw": encoded(File("", photo.read_bytes()))}]
        task = front.send("", wait=False, parts=parts)
        until((tmp_path / "began").exists)
        service.kill()
        (tmp_path / "go").touch()
        service.start()
        [part] = front.wait_for(task["id"])["artifacts"][1]["parts"]
        csv = httpx.get(part["url"], headers=front.headers).text

    assert (part["filename"], part["mediaType"]) == ("estimate.csv", "text/csv")
    assert csv.split() == ["sha256", hashlib.sha256(photo.read_bytes()).hexdigest()]


async def test_a_results_own_serializers_work_as_they_do_without_files(start):
    class Customer(Bundle):
        @field_serializer("total")
        def _masked(self, total, info):
            return total if info.context and info.context.get("admin") else "****"

    def make():
        return Customer(total=4111, report=REPORT)

    agent = await start(obedient(), [make])
    done = await agent.send(order("make"))
    assert (done.text, await agent.files(done)) == ('{"total":"****","report":"report.csv"}', [REPORT])


async def test_a_call_is_the_same_if_its_file_is_however_that_is_named(start):
    def pay(invoice: File) -> None:
        raise TimeoutError

    agent = await start(model := obedient(), [pay], agent=ACCEPTS)
    first = await agent.send(order("pay", invoice="dent.jpg"), files=[PHOTO])
    by_id = order("pay", invoice=model.requests[0].messages[0].files[0].short_id)

    assert (await agent.send(by_id, context_id=first.context_id)).state == "INPUT_REQUIRED"
    another = await agent.send(order("pay", invoice="dent.jpg"), context_id=first.context_id, files=[OTHER])
    assert (another.state, outcomes(another)) == ("COMPLETED", ["unknown"])


async def test_large_text_files_leave_room_for_a_photo_and_the_last_try_has_no_files(start, monkeypatch):
    monkeypatch.setattr("tiny_harness.runner.prompt_files.MAX_PROMPT_BYTES", 4000)
    model, tables = ScriptedModel(ModelError("500", retryable=True), "Done."), range(6)
    agent = await start(model, agent=ACCEPTS, retries={"default": {"maximum_attempts": 2}})
    await agent.send("Look.", files=[*(File(f"{n}.csv", b"1" * 70_000) for n in tables), PHOTO])

    loaded = [[file.data is not None for file in request.messages[0].files] for request in model.requests]
    assert loaded == [[True] * 4 + [False, False, True], [False] * 7]


async def test_a_peer_that_refuses_the_file_of_a_reply_still_gets_its_words(start):
    await start(calls_then_reports(call("ask_participant", question="Was it red?")), id="inner")
    front = await start(obedient(), agent=ACCEPTS, agents=[{"id": "inner"}])
    asked = await front.send(order("ask_inner", request="Go."))

    done = await front.send("Yes, see.", task_id=asked.id, files=[PHOTO])
    assert done.text.startswith("Yes, see.\n[The user also sent dent.jpg, which you refused")
