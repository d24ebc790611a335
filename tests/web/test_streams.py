from contextlib import aclosing

import anyio
import pytest

from tests.support.a2a import (
    CURRENT,
    DIALECTS,
    Puppet,
    answer_in,
    calling,
    http_client,
    message,
    read_until,
    rest_of,
    shared_agent,
    states_in,
)
from tests.support.waiting import eventually
from tiny_harness.telemetry.redaction import mint_token


@pytest.fixture(scope="module")
async def agent(temporal_address):
    async with shared_agent(temporal_address) as agent:
        yield agent


def watchers(agent, task_id):
    watch = agent.harness._state.store.watches._watches.get(task_id)
    return watch.watchers if watch else 0


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_each_token_arrives_before_the_model_makes_the_next(agent, dialect):
    async with calling(agent, dialect) as caller:
        stream = caller.stream(f"hold {caller.name}")
        events = [await anext(stream)]
        for piece in ("one", " two", " three"):
            agent.puppet.say(caller.name, piece)
            await read_until(stream, events, answer_in(events) + piece)
        agent.puppet.say(caller.name, None)
        events += await rest_of(stream)
    assert events[0].HasField("task")
    assert (states_in(events), answer_in(events)) == (["WORKING", "COMPLETED"], "one two three")
    assert events[-2].artifact_update.last_chunk
    assert events[-1].status_update.status.message.parts[0].text == "one two three"


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_streamed_send_ends_at_a_question_and_a_subscription_goes_on(agent, dialect):
    async with calling(agent, dialect) as caller:
        events = await rest_of(caller.stream("ask"))
        assert states_in(events)[-1] == "INPUT_REQUIRED"
        subscription = caller.subscribe(events[0].task.id)
        assert (await anext(subscription)).task.status == events[-1].status_update.status
        replied = await rest_of(caller.stream("CAD", task_id=events[0].task.id))
        followed = await rest_of(subscription)
    assert states_in(replied)[-1] == states_in(followed)[-1] == "COMPLETED"
    assert "CAD" in answer_in(replied) == answer_in(followed)


async def test_subscribers_get_the_same_events_whenever_they_join_or_others_leave(agent):
    async with calling(agent) as one, calling(agent, CURRENT[1], one.name) as other:
        task, streams = await one.send(f"hold {one.name}", wait=False), []
        for number in range(12):
            agent.puppet.say(one.name, f"{number} ")
            stream = (one, other)[number % 2].subscribe(task.id)
            streams.append((stream, await anext(stream)))
        await streams.pop(3)[0].aclose()
        agent.puppet.say(one.name, "end", None)
        seen = [[first, *await rest_of(stream)] for stream, first in streams]
    for events in seen:
        assert answer_in(events) == "0 1 2 3 4 5 6 7 8 9 10 11 end"
        assert events[1:] == seen[0][1 - len(events) :]


@pytest.mark.parametrize("dialect", CURRENT)
async def test_a_model_error_is_one_redacted_failure_and_the_context_stays_usable(agent, dialect):
    secret = mint_token()
    async with calling(agent, dialect) as caller:
        events = await rest_of(caller.stream(f"fail HTTP 401: bad key {secret}"))
        after = await caller.send("again", context_id=events[0].task.context_id)
    cause = events[-1].status_update.status.message.parts[0].text
    assert states_in(events) == ["WORKING", "FAILED"]
    assert "HTTP 401" in cause and secret not in cause
    assert after.state == "COMPLETED"


async def test_a_reader_who_reads_nothing_does_not_stall_the_task_and_misses_nothing(agent):
    pieces = [str(number) * 1_000_000 for number in range(6)]  # More than the kernel buffers.
    async with calling(agent, CURRENT[1]) as caller:
        stream = caller.stream(f"hold {caller.name}")
        first = await anext(stream)
        agent.puppet.say(caller.name, *pieces, None)

        async def completed():
            return (await caller.list(status="TASK_STATE_COMPLETED", page_size=1, history_length=0)).tasks

        await eventually(completed)
        events = [first, *await rest_of(stream)]
    assert answer_in(events) == "".join(pieces)
    assert states_in(events)[-1] == "COMPLETED"


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_vanished_reader_is_forgotten_and_the_task_goes_on(agent, dialect):
    async with calling(agent, dialect) as caller:
        async with calling(agent, dialect, caller.name) as leaver:
            stream = leaver.stream(f"hold {caller.name}")
            task_id = (await anext(stream)).task.id
            await eventually(lambda: caller.name in agent.puppet.entered)
            assert watchers(agent, task_id) == 2  # The runner watches too, for a cancel.
        await eventually(lambda: watchers(agent, task_id) == 1)
        await stream.aclose()
        agent.puppet.say(caller.name, "done", None)
        assert (await caller.reaches(task_id, "COMPLETED")).text == "done"


async def test_a_blocking_send_whose_caller_hangs_up_stops_waiting_and_the_task_goes_on(agent):
    async with calling(agent) as caller, http_client(agent.url, caller.name) as http:
        async with anyio.create_task_group() as group:
            body = {"message": message(f"hold {caller.name}")}
            group.start_soon(lambda: http.post("/message:send", json=body))
            await eventually(lambda: caller.name in agent.puppet.entered)
            (task,) = (await caller.list()).tasks
            await eventually(lambda: watchers(agent, task.id) == 2)
            group.cancel_scope.cancel()
        await eventually(lambda: watchers(agent, task.id) == 1)
        agent.puppet.say(caller.name, "done", None)
        assert (await caller.reaches(task.id, "COMPLETED")).text == "done"


async def test_a_stop_closes_streams_and_a_subscriber_after_the_restart_has_no_gap_or_repeat(start):
    puppet = Puppet()
    agent = await start(puppet, server={"stop_timeout": 0.1})
    async with calling(agent, participant="alice") as alice:
        async with aclosing(alice.stream("hold it")) as stream:
            events = [await anext(stream)]
            puppet.say("it", "1", "2")
            await read_until(stream, events, "12")
        subscription = alice.subscribe(events[0].task.id)
        assert answer_in([await anext(subscription)]) == "12"
        await agent.stop()
        assert await rest_of(subscription) == []

    agent = await start(puppet)
    async with calling(agent, CURRENT[1], "alice") as alice:
        subscription = alice.subscribe(events[0].task.id)
        resumed = [await anext(subscription)]
        puppet.say("it", *"12345", None)  # The interrupted model call is made again.
        resumed += await rest_of(subscription)
    assert (answer_in(resumed), states_in(resumed)[-1]) == ("12345", "COMPLETED")
