"""python -m tests.upgrades.record: keep a store and workflow histories as this version writes them.

Run it for each release. Never record a released version again: later ones must read what it really wrote.
"""

import base64
import json
import os
import re
import shutil
import socket
import sqlite3
import sys
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import anyio

from tests.support.operations import OLGA
from tests.support.schedules import fire
from tests.support.waiting import eventually, reaches
from tests.upgrades.agents import desk_and_ledger
from tests.upgrades.claims import PHOTO, Outside, approve, chat, claims_and_payouts
from tiny_harness import Settings, wire
from tiny_harness.operations.changes import retry_task
from tiny_harness.operations.fleet import open_fleet

RECORDINGS = Path(__file__).with_name("recordings")
RELEASED = {"0.1.0", "0.2.0"}
"""Add a version once it is out."""


async def history_of(agent, task_id):
    name = agent.harness.settings.agent.id
    return await agent.harness.client.get_workflow_handle(f"{name}/{name}/{task_id}").fetch_history()


async def once_it_has(event, agent, task_id):
    async def with_event():
        history = await history_of(agent, task_id)
        return any(each.HasField(f"{event}_event_attributes") for each in history.events) and history

    return await eventually(with_event, timeout=60)


async def record_desk(settings):
    """The ids of the tasks, and the histories, each by name."""
    async with desk_and_ledger(settings, [], ledger_answers=False) as desk:
        tasks = {
            "finished": (await desk.send("yes", task_id=(await desk.send("refund")).id)).id,
            "parked": (await desk.send("refund")).id,
            "delegating": (await desk.send("delegate", wait=False)).id,
        }
        await once_it_has("timer_fired", desk, tasks["delegating"])
        histories = {name: await history_of(desk, task_id) for name, task_id in tasks.items()}
        beat = await fire(desk.harness.client, "desk/desk/heartbeat", datetime(2024, 1, 1, tzinfo=UTC))
        return tasks, histories | {"heartbeat": await beat.fetch_history()}


async def record_claims(settings):
    """The same, and what the agent's clients were told."""
    outside = Outside()
    async with claims_and_payouts(settings, outside, is_recording=True) as (claims, payouts):
        tasks = {"edited": (await claims.send("claim")).id}
        await approve(payouts, 600)
        await reaches(claims, tasks["edited"], "COMPLETED")
        for name, word in [
            ("with_staff", "claim"),
            ("sleeping", "sleep"),
            ("deferred", "estimate"),
            ("unknown", "wire"),
            ("failed", "book"),
        ]:
            tasks[name] = (await claims.send(word)).id
        tasks["checking"] = (await claims.send("transfer", wait=False)).id
        tasks["files"] = (await claims.send("price", files=[PHOTO])).id
        tasks["chat"], question = await chat(claims, "ask")

        leap_day = datetime(2024, 2, 29, 2, tzinfo=UTC)
        firing = await fire(claims.harness.client, "claims/claims/schedules/leap-day", leap_day)
        async with open_fleet([claims.harness.settings]) as fleet:
            tasks["retry"] = (await retry_task(await fleet.locate(tasks["failed"]), OLGA)).id
            last = await fleet.members[0].store.queries.last_scheduled("alice", "schedule:leap-day")
            tasks["scheduled"] = last.id
        for name in ("retry", "scheduled"):
            await reaches(claims, tasks[name], "INPUT_REQUIRED")
        for name in ("sleeping", "deferred"):
            await once_it_has("timer_started", claims, tasks[name])
        await once_it_has("activity_task_scheduled", claims, tasks["checking"])

        histories = {name: await history_of(claims, task_id) for name, task_id in tasks.items()}
        histories["firing"] = await firing.fetch_history()
        told = {
            "url": claims.url,
            "callback": outside.callback_url.removeprefix(claims.url),
            "question": question,
            "tasks": {name: wire.to_json((await claims.get(task)).task) for name, task in tasks.items()},
        }
    return tasks, histories, told


async def record(scratch: Path):
    """The text of each file but the store, by its path in the recording."""
    settings = Settings(state_dir=scratch, store={"sqlite_path": scratch / "store.sqlite3"})
    desk_tasks, desk_histories = await record_desk(settings)
    tasks, histories, told = await record_claims(settings)
    return {
        "tasks.json": json.dumps(desk_tasks | tasks, indent=2),
        "told.json": json.dumps(told),
        **{
            f"histories/{name}.json": anonymous(history.to_json())
            for name, history in (desk_histories | histories).items()
        },
    }


def anonymous(history):
    host = socket.gethostname()
    return json.dumps(json.loads(history.replace(f"{os.getpid()}@{host}", "worker").replace(host, "host")))


def refuse_local_names(folder: Path):
    names = [socket.gethostname(), tempfile.gettempdir(), sys.prefix, str(Path(__file__).parents[2])]
    for path in folder.rglob("*.*"):
        content = path.read_bytes()
        content += b"".join(map(base64.b64decode, re.findall(rb'"data": "([\w+/=]+)"', content)))
        if found := [name for name in names if name.encode() in content]:
            sys.exit(f"{path.name} would name {found[0]}, which is of this machine. Nothing was recorded.")


def main():
    if (release := version("tiny-harness")) in RELEASED:
        sys.exit(f"{release} is released. Raise the version in pyproject.toml, and run `make test-setup`.")
    with tempfile.TemporaryDirectory() as scratch:
        (new := Path(scratch, release)).joinpath("histories").mkdir(parents=True)
        for name, text in anyio.run(record, Path(scratch)).items():
            (new / name).write_text(text + "\n")
        with closing(sqlite3.connect(Path(scratch, "store.sqlite3"))) as store:
            store.execute("PRAGMA page_size = 512")  # Most tables and indexes hold a few short rows.
            store.execute("VACUUM INTO ?", [str(new / "store.sqlite3")])
        refuse_local_names(new)
        if (RECORDINGS / release).exists():
            shutil.rmtree(RECORDINGS / release)
        shutil.move(new, RECORDINGS)


if __name__ == "__main__":
    main()
