"""Schedules under the real command: the operator's commands, a reload and an outage."""

import json
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import anyio
import pytest
from anyio.to_thread import run_sync
from temporalio.client import ScheduleIntervalSpec, ScheduleSpec, ScheduleUpdate

from tests.support.desk import call, remote, write_agent
from tests.support.operations import list_tasks, run_schedule
from tests.support.process import Process, run_command, text_of
from tests.support.schedules import SECOND, described, fire, once_made
from tests.support.waiting import eventually
from tiny_harness import Settings
from tiny_harness.durable.connection import attach

LEAP_DAY = datetime(2096, 2, 29, 2, tzinfo=UTC)


def schedule(name, message="Report.", cron="0 2 29 2 *"):
    return f"[[schedules]]\nid = '{name}'\ncron = '{cron}'\nmessage = '{message}'\n"


@pytest.mark.long
async def test_the_commands_and_a_reload(tmp_path, temporal_address):
    folder, state, queue = tmp_path / "agents", tmp_path / "state", uuid4().hex
    server = remote(temporal_address, queue)
    desk = write_agent(folder, "desk", server + schedule("nightly") + schedule("old"))
    ledger = write_agent(folder, "ledger", remote(temporal_address, f"{queue}2") + schedule("nightly"))
    write_agent(folder, "mover", remote(temporal_address, f"{queue}3") + schedule("nightly"))

    async def command(*words):
        return await run_sync(run_command, "schedules", *words, "--config", desk, "--state-dir", state)

    with Process("supervise", folder, state_dir=state) as service:
        async with attach(Settings.load(desk)) as client:
            ours, theirs = f"desk/{queue}/schedules", f"ledger/{queue}2/schedules"
            await once_made(client, f"{ours}/old")
            await once_made(client, f"{theirs}/nightly")
            await once_made(client, f"mover/{queue}3/schedules/nightly")

            write_agent(folder, "desk", server + schedule("nightly", "Sum up.") + schedule("new"))
            write_agent(folder, "mover", remote(temporal_address, f"{queue}4") + schedule("nightly"))
            ledger.unlink()
            assert await run_sync(service.reload) == "reloaded: restarted desk, mover; removed ledger"
            await once_made(client, f"{ours}/new")
            assert not await described(client, f"{ours}/old")
            assert not await described(client, f"{theirs}/nightly")
            assert not await described(client, f"mover/{queue}3/schedules/nightly")
            await once_made(client, f"mover/{queue}4/schedules/nightly")

            task_id = (await command("run", "nightly")).stdout.strip()
            owner = service.agent("desk", participant="schedule:nightly")
            assert text_of(await run_sync(owner.wait_for, task_id)) == "v1: Sum up."
            nightly, new = json.loads((await command("list", "--json")).stdout)
            assert (nightly["last_task"], nightly["last_state"]) == (task_id, "COMPLETED")
            assert (new["last_run"], new["next_run"][4:]) == (None, "-02-29T02:00:00+00:00")
            assert task_id in (await command("list")).stdout
            assert "`schedules list` shows them" in (await command("run", "old")).stderr

            assert (await command("delete")).stdout.count("Deleted") == 3
            assert not await described(client, f"{ours}/nightly")

    write_agent(folder, "desk", schedule("never", cron="0 2 30 2 *"))
    assert "[[schedules]] #1 cron names day 30" in (await run_sync(run_command, "check", desk)).stderr


@pytest.mark.long
async def test_one_run_catches_up_on_what_the_embedded_server_missed(tmp_path):
    asking = call("ask_participant", question="Well?")
    file = write_agent(tmp_path, "desk", schedule("parked", asking) + schedule("often"))
    settings = Settings.load(file, overrides={"state_dir": tmp_path / "state"})
    often = "desk/desk/schedules/often"

    async def tasks_of(name):
        return [task for task in await list_tasks(settings) if task["context_id"] == f"schedule:{name}"]

    with Process("supervise", file, state_dir=settings.state_dir) as service:
        async with attach(settings) as client:
            handle = await once_made(client, often)
            await run_schedule(settings, "parked")
            # Cron fires once a minute at most, so the test has Temporal fire each second for a while.
            begin = datetime.now(UTC) + 6 * SECOND
            changed = (await handle.describe()).schedule
            changed.spec = ScheduleSpec(
                intervals=[ScheduleIntervalSpec(SECOND)], start_at=begin, end_at=begin + 3 * SECOND
            )
            await handle.update(lambda _: ScheduleUpdate(changed))
            assert (await handle.describe()).info.last_updated_at
        await run_sync(service.kill)
        await anyio.sleep((begin + timedelta(seconds=4) - datetime.now(UTC)).total_seconds())

        await run_sync(service.start)
        await run_sync(service.wait_for_log, "task completed")
        async with attach(settings) as client:

            async def is_set_again():
                found = await described(client, often)
                return found.schedule.spec.calendars and found.info

            assert (await eventually(is_set_again)).num_actions == 1
        assert len(await tasks_of("often")) == 1

        await run_sync(service.kill)
        for lost in settings.state_dir.glob("temporal.db*"):
            lost.unlink()
        await run_sync(service.start)
        async with attach(settings) as client:
            await fire(client, "desk/desk/schedules/parked", LEAP_DAY)
        assert [task["state"] for task in await tasks_of("parked")] == ["INPUT_REQUIRED"]
        await run_sync(service.wait_for_log, "is skipped, because its task")
