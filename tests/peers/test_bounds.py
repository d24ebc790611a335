"""What a peer can make us store, and what our waiting can cost a peer."""

import json
import time

import pytest
from starlette.responses import JSONResponse, Response

from tests.support.models import calls_then_reports, relay
from tests.support.peers import asking_peer, canned_peer, methods, outcomes, replies, task_json
from tests.support.waiting import eventually
from tiny_harness import Settings, wire
from tiny_harness.config.agent import PeerSettings
from tiny_harness.peers.pacing import CHECKS_PER_SECOND, Pacing
from tiny_harness.peers.peer import Peer
from tiny_harness.task.delegation import DelegationRecord
from tiny_harness.telemetry.spans import TraceIds
from tiny_harness.testing import call

HUGE = "x" * 2**21
TIMELINE = "tiny-harness/timeline"


def nested(levels, width, name="step"):
    return [{"name": name, "children": nested(levels - 1, width, name)}] * width if levels else []


def levels_of(entries):
    return (
        [entries, *levels_of([child for entry in entries for child in entry["children"]])] if entries else []
    )


@pytest.mark.parametrize(
    ("timeline", "sizes"),
    [(nested(3, 60), [50, 50]), (nested(60, 1), [1] * 8), (nested(2, 1, HUGE), [1, 1])],
    ids=["wide", "deep", "long"],
)
async def test_a_peers_timeline_is_capped_at_every_depth(start, timeline, sizes):
    async with asking_peer({"text": "Well?"}, metadata={TIMELINE: timeline}) as peer:
        task = await (await start(relay("b"), agents=[{"id": "b", "url": peer.url}])).send("Go.")

    (ours,) = wire.to_json(task.task.metadata)[TIMELINE]
    assert [len(level) for level in levels_of(ours["children"])] == sizes
    assert task.task.ByteSize() < 20_000


OUR_QUESTION = {"type": "question", "asked_by": HUGE, "text": HUGE, "request_id": "r" * 5000}


@pytest.mark.parametrize(
    "part",
    [{"text": HUGE}, {"data": {**OUR_QUESTION, "options": ["y" * 2000] * 1000, "arguments": {"a": HUGE}}}],
    ids=["in words", "in our format"],
)
async def test_a_huge_question_is_cut_with_a_notice_and_can_be_answered(start, part):
    async with asking_peer(part) as peer:
        a = await start(relay("b"), agents=[{"id": "b", "url": peer.url}])
        asked = await a.send("Go.")
        done = await a.send("CAD", task_id=asked.id)

    assert len(asked.request["text"]) == 8000 and asked.request["text"].endswith("too long to show.]")
    assert (asked.task.ByteSize() < 100_000, done.text) == (True, "Thanks.")
    ((reply,),) = replies(peer)
    assert reply.get("data", reply).get("request_id") == part.get("data", {}).get("request_id")


@pytest.mark.parametrize(("size", "is_offered"), [(100_000, True), (200_000, False)])
async def test_an_approval_is_shown_whole_or_not_at_all(start, size, is_offered):
    paid = []

    def pay(memo: str) -> None:
        paid.append(memo)

    memo = "x" * size + " and 900 more"
    model = calls_then_reports(call("pay", memo=memo))
    b = await start(model, functions=[pay], id="b", tools={"approve": ["pay"]})
    task = await (await start(relay("b"), agents=[{"id": "b"}])).send("Go.")

    child = await b.get(task.details["sub_tasks"][0]["task_id"], participant="desk")
    if is_offered:
        assert (task.request["arguments"], memo in task.text) == ({"memo": memo}, True)
    else:
        assert (outcomes(task), child.state) == (["error"], "CANCELED")
        assert "over the limit of 262,144 bytes" in task.text
    assert paid == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"id": HUGE}, "an id of over 1,000"), ({"metadata": {"n": [0] * 200_000}}, "over 100,000 JSON values")],
)
async def test_an_answer_past_another_limit_is_unknown(start, fields, cause):
    async with asking_peer({"text": "Well?"}, **fields) as peer:
        task = await (await start(relay("b"), agents=[{"id": "b", "url": peer.url}])).send("Go.")
    assert (outcomes(task), cause in task.text) == (["unknown"], True)


async def test_a_flood_of_progress_is_not_all_stored(start):
    def event(number):
        result = {"task": task_json("WORKING", {"text": f"Step {number}."})}
        return f"data: {json.dumps({'jsonrpc': '2.0', 'id': 1, 'result': result})}\n\n"

    def answer(method, params):
        if method == "GetTask":
            return task_json("COMPLETED", {"text": "Done."})
        return Response("".join(map(event, range(2000))), media_type="text/event-stream")

    async with canned_peer(answer, streaming=True) as peer:
        task = await (await start(relay("b"), agents=[{"id": "b", "url": peer.url}])).send("Go.")
    assert task.text == "Done."
    assert int(task.task.status.message.message_id.rpartition("-")[2]) < 450  # The number of its last event.


def record(quiet, **fields):
    return DelegationRecord(peer="b", trace=TraceIds(), changed_at=time.time() - quiet, **fields)


@pytest.mark.parametrize(
    ("quiet", "parked", "expected"),
    [(0, False, 0.2), (20, False, 5), (600, False, 60), (1e6, False, 300), (0, True, 5), (1e6, True, 3600)],
)
def test_the_longer_a_child_is_quiet_the_less_it_is_asked_about(quiet, parked, expected):
    assert record(quiet).next_check(5, parked=parked) == pytest.approx(expected, rel=0.5)


@pytest.mark.parametrize(("failing", "expected"), [(0, 1), (60, 30), (1e6, 300)])
def test_the_longer_a_peer_is_down_the_less_it_is_asked(failing, expected):
    down = record(1e6, failing_since=time.time() - failing)
    assert down.next_check(5, parked=False) == pytest.approx(expected, rel=0.5)


@pytest.mark.parametrize("count", [100, 20_000])
def test_any_number_of_waiting_calls_check_at_the_same_total_rate(count):
    pacing = Pacing()
    for _ in range(2):
        waits = [pacing.join(str(number), 5) for number in range(count)]
    assert sum(1 / seconds for seconds in waits) == pytest.approx(CHECKS_PER_SECOND)
    for number in range(count):
        pacing.leave(str(number))
    assert pacing.join("alone", 5) == 5


@pytest.mark.parametrize("is_dead", [False, True], ids=["parked", "a dead peer"])
async def test_many_waiting_delegations_share_one_rate_of_checks(start, is_dead):
    checks = []

    def answer(method, params):
        task = task_json("WORKING" if is_dead else "INPUT_REQUIRED", {"text": "Well?"})
        if method == "SendMessage":
            return {"task": task}
        checks.append(time.monotonic())
        return JSONResponse({}, 503) if is_dead else task

    async with canned_peer(answer) as peer:
        a = await start(relay(*["b"] * 8), agents=[{"id": "b", "url": peer.url, "follow_interval": 0.01}])
        await a.send("Go.", wait=False)
        await eventually(lambda: len(checks) >= 24)
    # Each was free to check a hundred times a second. A slow machine only makes this longer.
    assert checks[23] - checks[0] > 1.5
    assert set(methods(peer)) == {"SendMessage", "GetTask"}


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        ("https://billing.invalid", "https://desk.invalid", True),
        ("https://billing.invalid", "http://127.0.0.1:8080", False),
        ("http://127.0.0.1:8081", "http://127.0.0.1:8080", True),
    ],
)
def test_a_peer_on_another_machine_is_not_asked_to_push_to_loopback(theirs, ours, expected):
    peer = Peer(PeerSettings(id="b", url=theirs), Settings())
    peer.card.capabilities.push_notifications = True
    assert peer.can_push_to(ours) == expected
