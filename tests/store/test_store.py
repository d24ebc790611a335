import asyncio

import anyio
import pytest

from tests.support.operations import OLGA
from tests.support.stores import incoming, submit, take_reply
from tiny_harness.store.files import UnknownFile
from tiny_harness.store.queries import Filter
from tiny_harness.store.rows import UnknownTask
from tiny_harness.store.store import open_store
from tiny_harness.store.tables import micros
from tiny_harness.store.webhooks import Webhook
from tiny_harness.task import progress
from tiny_harness.task.delegation import DelegationRecord
from tiny_harness.task.files import Attachment, File
from tiny_harness.task.messages import receive
from tiny_harness.task.requests import Request
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import ToolCall
from tiny_harness.telemetry.spans import TraceIds


async def page_of(store, only, size, before=None):
    page = await store.queries.listing(only, size, before, 0)
    return [snapshot.task for snapshot in page.snapshots], page.total


async def counts(store):
    return {state: count for state, count in (await store.queries.counts()).items() if count}


async def calling(store, **options):
    return await take_reply(store, await submit(store, **options), calls=[ToolCall("refund")])


def start(task, fingerprint):
    task.call(0).start(fingerprint, task.call(0).key, repeatable=False)


async def canceled_with_a_child(store):
    def delegate_and_cancel(task):
        start(task, "f")
        task.call(0).delegation = DelegationRecord(peer="ledger", trace=TraceIds())
        task.cancel()

    return await store.change((await calling(store)).id, delegate_and_cancel)


async def test_a_message_sent_many_times_at_once_makes_one_task(store, twin):
    tasks = await asyncio.gather(*(submit(each, message="m") for each in [store, twin] * 8))
    assert len({task.id for task in tasks}) == 1
    assert (await submit(store, message="m", by="bob")).id != tasks[0].id
    assert await counts(store) == {"SUBMITTED": 2}


async def test_changes_at_once_are_all_kept_and_a_repeated_one_counts_once(store, twin):
    task = await submit(store, "first")

    def follow_up(each, text):
        return each.change(task.id, lambda t: receive(t, incoming(text)), reporter="alice", message_id=text)

    await asyncio.gather(*(follow_up(each, str(n)) for n in range(10) for each in (store, twin)))
    assert sorted(each.text for each in (await store.get(task.id)).inbox) == [*"0123456789", "first"]
    assert [event.seq for event in await store.queries.events(task.id, after=0)] == [*range(1, 12)]


async def test_a_change_that_raises_leaves_nothing(store):
    def fail(task):
        progress.begin_step(task)
        raise ZeroDivisionError

    task = await submit(store)
    with pytest.raises(ZeroDivisionError):
        await store.change(task.id, fail, webhook=Webhook("w", "https://example.com"))
    assert (await store.get(task.id)).model_dump() == task.model_dump()
    assert await store.webhooks.of(task.id) == []


async def test_any_text_comes_back_as_it_went_in(store):
    text = "nul \0 quote ' %s :name \\ \U0001f600 " * 10_000
    task = await take_reply(store, await submit(store, text, by="zoë'", context="%_"), text)
    assert [entry.text for entry in await store.conversations.transcript(task.id)] == [text, text]
    assert (await page_of(store, Filter("zoë'", "%_"), 5))[1] == 1


async def test_agents_and_participants_that_share_a_database_never_meet(store, settings):
    task = await submit(store, message="m")
    async with open_store(settings.replace({"agent": {"id": "ledger"}})) as ledger:
        assert (await submit(ledger, agent="ledger", message="m")).id != task.id
        for stranger in (ledger.get(task.id), store.get(task.id, "bob"), ledger.change(task.id, Task.cancel)):
            with pytest.raises(UnknownTask):
                await stranger
        assert await counts(ledger) == await counts(store) == {"SUBMITTED": 1}


async def test_tallies_follow_tasks_that_move_at_once(store, twin):
    async def live(number, each):
        task = await submit(each, by=("alice", "bob")[number % 2])
        await each.change(task.id, progress.begin_step)
        if number % 3 == 0:
            await take_reply(each, task)
        elif number % 3 == 1:
            await each.change(task.id, Task.cancel)
            await each.deletion.prune(older_than=3600)

    await asyncio.gather(*(live(number, (store, twin)[number // 15]) for number in range(30)))
    assert await counts(store) == {"COMPLETED": 10, "CANCELED": 10, "WORKING": 10}
    listed, total = await page_of(store, Filter("bob", state="WORKING"), 100)
    assert len(listed) == total == 5


async def test_a_listing_ends_at_its_size_or_its_weight(store):
    large = [await submit(store, "x" * 900_000) for _ in range(3)]  # Unread, each is held twice.
    small = [await submit(store) for _ in range(10)]
    newest_first = [task.id for task in [*large, *small]][::-1]
    for size, count in [(9, 9), (100, 12)]:
        page = await store.queries.listing(Filter("alice"), size, None, None)
        assert [snapshot.task.id for snapshot in page.snapshots] == newest_first[:count]
        assert (page.total, page.has_more) == (13, True)


async def test_pages_go_from_the_last_changed_and_skip_nothing(store):
    tasks = [await submit(store, context=f"c{number % 2}") for number in range(7)]
    await submit(store, by="bob")
    tasks.append(await take_reply(store, tasks.pop(0)))

    async def walk(only):
        seen, before = [], None
        while (page := await page_of(store, only, 3, before))[0]:
            seen += [task.id for task in page[0]]
            before = (micros(page[0][-1].status.at), seen[-1])
        assert page[1] == len(seen)
        return seen

    newest_first = tasks[::-1]
    assert await walk(Filter("alice")) == [task.id for task in newest_first]
    assert await walk(Filter("alice", "c0")) == [task.id for task in newest_first if task.context_id == "c0"]
    assert await walk(Filter("alice", state="COMPLETED")) == [tasks[-1].id]
    assert await walk(Filter("alice", since=micros(tasks[-2].status.at))) == [tasks[-1].id, tasks[-2].id]


async def test_a_conversation_is_its_participants_own_turns_in_order(store):
    await take_reply(store, await submit(store, "one", context="c"), "1")
    await take_reply(store, await submit(store, "other", context="c", by="bob"))
    task = await store.change((await submit(store, "two", context="c")).id, progress.begin_step)
    turns = await store.conversations.turns(task)
    assert [[entry.text for entry in turn.entries.values()] for turn in turns] == [["one", "1"], ["two"]]


async def test_a_task_knows_the_doubts_of_every_task_in_its_conversation(store):
    interrupted, in_flight, latest = [await calling(store, context="c") for _ in range(3)]
    await store.change(interrupted.id, lambda task: start(task, "first"))
    await store.change(interrupted.id, lambda task: progress.finish_call(task, 0, "unknown", ""))
    await take_reply(store, interrupted)
    await store.change(in_flight.id, lambda task: start(task, "second"))
    found = [await store.conversations.same_calls(latest, {call}) for call in ("first", "second", "third")]
    assert [[call.key for call in calls] for calls in found] == [
        [f"{interrupted.id}.0"],
        [f"{in_flight.id}.0"],
        [],
    ]
    assert not await store.conversations.same_calls(await submit(store, context="another"), {"first"})


async def test_a_start_strands_busy_tasks_and_a_new_temporal_parked_ones_too(store):
    async def wake():
        stranded = await store.upkeep.stranded()
        await store.upkeep.woken(stranded)
        return {task_id for task_id, _ in stranded}

    await store.upkeep.adopt("here")
    working, parked = await calling(store), await calling(store)
    await take_reply(store, await submit(store))
    await wake()
    new = await submit(store)
    await store.change(
        parked.id, lambda task: progress.ask(task, 0, Request("question", "desk", "Which?", "r"))
    )
    withdrawing = await canceled_with_a_child(store)
    assert await wake() == {new.id, withdrawing.id}
    assert await wake() == set()
    await store.upkeep.adopt("here")
    assert await wake() == {new.id, working.id, withdrawing.id}
    await store.upkeep.adopt("elsewhere")
    assert await wake() == {new.id, working.id, withdrawing.id, parked.id}


async def test_a_message_that_arrives_during_a_wake_is_still_owed_one(store):
    task = await submit(store)
    await store.change(task.id, lambda task: receive(task, incoming("more")))
    await store.upkeep.woken([(task.id, task.pending_wake)])
    assert await store.upkeep.stranded() == [(task.id, 2)]


async def test_retention_deletes_only_tasks_that_are_old_and_done(store, twin):
    old = await take_reply(store, await submit(store, message="m", webhook=Webhook("w", "https://a.example")))
    kept = {(await calling(store)).id, (await canceled_with_a_child(store)).id}
    await store.deletion.prune(older_than=3600)
    assert (await store.get(old.id)).state is State.COMPLETED
    await asyncio.gather(store.deletion.prune(older_than=0), twin.deletion.prune(older_than=0))
    assert {task.id for task in (await page_of(store, Filter(), 10))[0]} == kept
    assert await counts(store) == {"WORKING": 1, "CANCELED": 1}
    assert await store.queries.events(old.id, 0) == await store.conversations.transcript(old.id) == []
    assert await store.webhooks.of(old.id) == []


async def test_a_purge_leaves_no_bytes_in_the_files_of_a_store_that_is_in_use(on_sqlite):
    def on_disk():
        return b"".join(path.read_bytes() for path in on_sqlite.sqlite_path.parent.iterdir())

    async with open_store(on_sqlite) as service, open_store(on_sqlite) as operator:
        webhook = Webhook("w", "https://a.example", token="classified")
        task = await submit(service, "classified " * 5000, context="classified", webhook=webhook)
        await take_reply(service, await submit(service, "harmless"))
        await take_reply(service, task, "also classified")
        assert b"classified" in on_disk()
        await operator.deletion.purge(task.id, OLGA.entry("purged"))
        assert b"classified" not in on_disk()
        assert b"harmless" in on_disk()


async def test_only_one_process_gets_each_push_and_they_come_in_order(store, twin):
    task = await take_reply(store, await submit(store, webhook=Webhook("w", "https://a.example")))
    assert [due[1:3] for due in await twin.webhooks.upcoming(10)] == [(task.id, "w")]
    states = []
    while claims := [
        *filter(None, await asyncio.gather(*(s.webhooks.claim(task.id, "w") for s in (store, twin))))
    ]:
        [delivery] = claims
        states.append(delivery.event.status.state)
        await store.webhooks.release(delivery, retry_in=None)
    assert states == [State.WORKING, State.COMPLETED]
    assert await store.webhooks.upcoming(10) == []


async def test_a_reader_is_woken_by_commits_and_purges_made_elsewhere(store, twin):
    task = await submit(store)
    with anyio.fail_after(30), store.watches.on(task) as watch:
        done = await take_reply(twin, task)
        await watch.until(lambda: watch.state is State.COMPLETED)
        assert watch.version == done.version
        await twin.deletion.purge(task.id, OLGA.entry("purged"))
        await watch.until(lambda: watch.purged)


async def test_a_file_is_kept_in_pieces_and_goes_with_its_task(store, twin):
    data = bytes(range(256)) * 5000
    task = await submit(store)
    [file] = await store.files.put(task.id, [Attachment.of(File("a.bin", data))])
    assert await twin.files.of_conversation(task, 0) == []
    for _ in range(2):
        await store.change(task.id, lambda task: task.attach([file]))
    await store.files.delete_unclaimed()

    [stored] = await twin.files.of_conversation(task, 0)
    assert (stored.file, await twin.files.read(stored)) == (file, data)
    await store.deletion.purge(task.id, OLGA.entry("purged"))
    with pytest.raises(UnknownFile):
        await twin.files.read(stored)
