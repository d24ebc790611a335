from tests.support.operations import OLGA
from tests.support.stores import submit
from tiny_harness.store.turns import ChatTurn


async def test_a_turn_is_found_by_its_participant_and_goes_with_its_task(store):
    task = await submit(store, context="chat", message="m")
    first = ChatTurn(task.id, "chat", "m", "asked", "said", "", is_final=False, at=1)
    later = first._replace(said="more", is_final=True, at=2)
    for turn in (first, later, first._replace(at=3)):
        await store.turns.add("alice", turn)

    assert await store.turns.newest("alice", context="chat") == later
    assert await store.turns.newest("alice", asked="asked", said="said") == first
    assert await store.turns.newest("bob", context="chat") is None
    assert await store.task_with("alice", "m") == await store.conversations.latest("alice", "chat") == task.id
    await store.deletion.purge(task.id, OLGA.entry("purged"))
    assert await store.turns.newest("alice", context="chat") is None
