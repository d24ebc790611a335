from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import anyio
import pytest
from temporalio.client import ScheduleHandle
from temporalio.service import RPCError, RPCStatusCode

from tests.support.a2a import Puppet
from tests.support.operations import OLGA, audit_entries, list_schedules, list_tasks, run_schedule
from tests.support.postgres import new_database
from tests.support.schedules import SECOND, begin_firing, described, fire, firing_times, once_made
from tests.support.waiting import eventually, reaches
from tiny_harness import HarnessError
from tiny_harness.operations.schedules import delete_schedules
from tiny_harness.store.store import open_store
from tiny_harness.testing import ScriptedModel

# The schedules fire only in a month that is far off, so the real clock adds no firing to a test's.
NOW = datetime.now(UTC)
FIRST = datetime(NOW.year + 2, (NOW.month + 5) % 12 + 1, 1, 2, tzinfo=UTC)
DAY = timedelta(days=1)
OWNER = {"participant": "schedule:nightly"}


def nightly(**keys):
    return {"id": "nightly", "cron": f"0 2 * {FIRST.month} *", "message": "hi", **keys}


def at_temporal(agent, name="nightly"):
    settings = agent.harness.settings
    return agent.harness.client, f"{settings.agent.id}/{settings.task_queue}/schedules/{name}"


async def task_ids(agent):
    """The newest first."""
    return [task["id"] for task in await list_tasks(agent.harness.settings)]


async def all_completed(agent):
    async def check():
        return all(task["state"] == "COMPLETED" for task in await list_tasks(agent.harness.settings))

    await eventually(check)
    return await task_ids(agent)


async def test_each_firing_makes_one_task_with_a_conversation_of_its_own(start):
    model = ScriptedModel("Done.")
    entry = nightly(message="Write the private report.", participant="reports")
    agent = await start(
        model, schedules=[entry], server={"callers": ["role:staff"], "trusted_agents": ["reports"]}
    )

    for at, count in [(FIRST, 1), (FIRST, 1), (FIRST + DAY, 2), (FIRST, 2)]:
        workflow = await fire(*at_temporal(agent), at)
        made = await all_completed(agent)
        assert len(made) == count

    task = await agent.get(made[0], participant="reports")
    assert (task.text, task.context_id) == ("Done.", "schedule:nightly")
    async with open_store(agent.harness.settings) as store:
        assert (await store.get(task.id)).user_id == "reports"
    assert [[entry.text for entry in request.messages] for request in model.requests] == [
        ["Write the private report."]
    ] * 2
    held = [(await described(*at_temporal(agent))).raw_description, *(await workflow.fetch_history()).events]
    assert not any(b"private" in part.SerializeToString() for part in held)


async def test_no_task_starts_while_the_last_is_parked_whatever_temporal_has_lost(start):
    agent = await start(Puppet(), schedules=[nightly(message="ask")])
    await fire(*at_temporal(agent), FIRST)
    (parked,) = await task_ids(agent)
    await reaches(agent, parked, "INPUT_REQUIRED", **OWNER)
    await fire(*at_temporal(agent), FIRST + DAY)
    await agent.stop()

    # On another queue it has no workflow and no schedule. The participant is another too.
    moved = {"temporal": {"task_queue": f"{agent.harness.settings.task_queue}-new"}}
    agent = await start(Puppet(), schedules=[nightly(participant="reports")], **moved)
    await fire(*at_temporal(agent), FIRST + 2 * DAY)
    with pytest.raises(HarnessError, match=f"{parked}, had not ended"):
        await run_schedule(agent.harness.settings, "nightly")
    assert await task_ids(agent) == [parked]

    await agent.send("CAD", task_id=parked, **OWNER)
    await fire(*at_temporal(agent), FIRST + 3 * DAY)
    assert len(await all_completed(agent)) == 2


async def test_an_operators_run_and_deletion_are_in_the_audit_record(start):
    agent = await start(Puppet(), schedules=[nightly()])
    settings = agent.harness.settings
    await once_made(*at_temporal(agent))
    task_id = await run_schedule(settings, "nightly")
    await delete_schedules(settings, OLGA)

    started, deleted = await audit_entries(settings)
    assert (started.event, started.by, started.task_id, started.text) == (
        "started",
        "olga",
        task_id,
        "nightly",
    )
    assert (deleted.event, deleted.by, "nightly" in deleted.text) == ("unscheduled", "olga", True)


async def test_a_callers_task_in_the_same_context_holds_up_no_schedule(start):
    agent = await start(Puppet(), schedules=[nightly()])
    for participant in ("mallory", "schedule:nightly"):
        await agent.send("ask", participant=participant, context_id="schedule:nightly")

    await reaches(agent, await run_schedule(agent.harness.settings, "nightly"), "COMPLETED", **OWNER)


@pytest.mark.parametrize("store", [{}, {"url_env": "STORE_URL"}], ids=["sqlite", "postgres"])
async def test_runs_that_come_together_make_one_task(start, store, monkeypatch):
    if store:
        monkeypatch.setenv("STORE_URL", new_database())
    agent = await start(Puppet(), schedules=[nightly(message="ask")], store=store)

    async def run():
        with suppress(HarnessError):
            await run_schedule(agent.harness.settings, "nightly")

    async with anyio.create_task_group() as group:
        group.start_soon(fire, *at_temporal(agent), FIRST)
        for _ in range(4):
            group.start_soon(run)

    assert len(await task_ids(agent)) == 1


async def test_firings_that_found_no_worker_make_one_task(start):
    agent = await start(Puppet(), schedules=[nightly()])
    schedule, past = at_temporal(agent), FIRST.replace(year=NOW.year - 1)
    await once_made(*schedule)
    await agent.stop()
    await begin_firing(*schedule, past, past + 2 * DAY)
    newest = await begin_firing(*schedule, past + 3 * DAY)

    agent = await start(Puppet(), schedules=[nightly()])
    await newest.result()
    await all_completed(agent)
    await fire(*schedule, past + 4 * DAY)  # A straggler from the same outage.

    assert len(await task_ids(agent)) == 1


async def test_a_start_replaces_a_schedule_that_is_stuck(start, monkeypatch):
    agent = await start(Puppet(), schedules=[nightly()])
    client, schedule_id = at_temporal(agent)
    made_at = (await (await once_made(client, schedule_id)).describe()).info.created_at
    await agent.stop()
    describe = ScheduleHandle.describe

    async def as_after_a_year_of_missed_minutes(handle, **options):
        found = await describe(handle, **options)
        if found.info.created_at == made_at:
            words = "Unable to query workflow due to Workflow Task in failed state."
            raise RPCError(words, RPCStatusCode.FAILED_PRECONDITION, b"")
        return found

    monkeypatch.setattr(ScheduleHandle, "describe", as_after_a_year_of_missed_minutes)
    agent = await start(Puppet(), schedules=[nightly()])
    await fire(client, schedule_id, FIRST)

    assert len(await task_ids(agent)) == 1


@pytest.mark.parametrize(
    ("zone", "night", "cron", "runs"),
    [
        ("Europe/Berlin", "2086-03-31", "30 2 31 3 *", []),
        ("Europe/Berlin", "2086-10-27", "30 2 27 10 *", ["02:30 CET"]),
        ("Europe/Berlin", "2086-10-27", "30 1 27 10 *", ["01:30 CEST"]),
        ("Australia/Lord_Howe", "2086-04-07", "0 1 7 4 *", ["01:00 +11"]),
        ("America/New_York", "2086-11-03", "30 1 3 11 *", ["01:30 EDT"]),
        ("America/New_York", "2086-11-03", "30 * 3 11 *", ["00:30 EDT", "01:30 EDT", "01:30 EST"]),
    ],
)
async def test_a_time_on_the_clock_never_runs_twice_when_the_clocks_change(start, zone, night, cron, runs):
    agent = await start(Puppet(), schedules=[nightly(cron=cron, timezone=zone)])
    await once_made(*at_temporal(agent))
    midnight = datetime.fromisoformat(night).replace(tzinfo=ZoneInfo(zone)).astimezone(UTC)
    hours = 3 if " * " in cron else 12

    ran, since = [], midnight
    for at in await firing_times(*at_temporal(agent), midnight, midnight + timedelta(hours=hours)):
        before = await all_completed(agent)
        # On these nights, the time that Temporal finds depends on where it starts to look.
        await fire(*at_temporal(agent), since, at)
        since = at + 2 * SECOND
        if len(await task_ids(agent)) > len(before):
            ran.append(f"{at.astimezone(ZoneInfo(zone)):%H:%M %Z}")

    assert ran == runs


async def test_temporal_reads_each_line_as_cron_does(start):
    """January 2030 begins on a Tuesday."""
    expected = {
        "0 0 13 * fri": ["Jan 04 00:00", "Jan 11 00:00", "Jan 13 00:00", "Jan 18 00:00"],
        "0 0 * * 7": ["Jan 06 00:00", "Jan 13 00:00"],
        "0 0 * * SAT-Sun": ["Jan 05 00:00", "Jan 06 00:00", "Jan 12 00:00"],
        "0 0 * * */3": ["Jan 02 00:00", "Jan 05 00:00", "Jan 06 00:00", "Jan 09 00:00"],
        "0 0 */15 * *": ["Jan 16 00:00", "Jan 31 00:00", "Feb 01 00:00"],
        " 05,10-50/40\t9 1 March *": ["Mar 01 09:05", "Mar 01 09:10", "Mar 01 09:50"],
        "0 0 29 feb *": ["Feb 29 00:00"],
        "@monthly": ["Feb 01 00:00", "Mar 01 00:00"],
    }
    entries = [nightly(id=str(number), cron=cron) for number, cron in enumerate(expected)]
    london = nightly(id="london", cron="30 * * * *", timezone="Europe/London")
    agent = await start(Puppet(), schedules=[*entries, london])
    await once_made(*at_temporal(agent, "london"))

    begin = datetime(2030, 1, 1, 0, 1, tzinfo=UTC)
    for entry in entries:
        times = await firing_times(*at_temporal(agent, entry["id"]), begin, begin + 800 * DAY)
        wanted = expected[entry["cron"]]
        assert [f"{time:%b %d %H:%M}" for time in times[: len(wanted)]] == wanted, entry["cron"]
    long_day = datetime(2030, 10, 26, 23, tzinfo=UTC)
    assert len(await firing_times(*at_temporal(agent, "london"), long_day, long_day + DAY * 25 / 24)) == 25
    await delete_schedules(agent.harness.settings)


async def test_a_start_adds_changes_and_removes_only_its_own_schedules(start):
    before = [nightly(id=name) for name in ("kept", "changed", "removed", "heartbeat")]
    agent = await start(Puppet(), schedules=before)
    queue = agent.harness.settings.task_queue
    client, prefix = at_temporal(agent, "")
    await once_made(client, f"{prefix}heartbeat")
    await client.get_schedule_handle(f"{prefix}changed").pause()
    await agent.stop()
    others = []
    for other in (
        {"id": "other", "temporal": {"task_queue": queue}},
        {"temporal": {"task_queue": f"{queue}2"}},
    ):
        neighbour = await start(Puppet(), schedules=[nightly(id="removed")], **other)
        others.append(await once_made(*at_temporal(neighbour, "removed")))
        await neighbour.stop()

    after = [
        nightly(id="kept", message="new"),
        nightly(id="changed", timezone="Asia/Tokyo"),
        nightly(id="added"),
    ]
    agent = await start(Puppet(), schedules=after)
    await once_made(client, f"{prefix}added")

    kept, changed, *gone = [await described(client, prefix + entry["id"]) for entry in before]
    assert (kept.info.last_updated_at, gone) == (None, [None, None])
    assert (changed.schedule.spec.time_zone_name, changed.schedule.state.paused) == ("Asia/Tokyo", True)
    assert [bool(row["next_run"]) for row in await list_schedules(agent.harness.settings)] == [
        True,
        False,
        True,
    ]
    await agent.stop()

    await start(Puppet())

    async def none_is_left():
        return not any([await described(client, prefix + entry["id"]) for entry in after])

    await eventually(none_is_left)
    for schedule in others:
        await schedule.describe()
