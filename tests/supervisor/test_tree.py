import anyio
import pytest

from tiny_harness_supervisor.tree import ComponentFailed, open_tree


def recorded(name, events, watch=anyio.sleep_forever, closing=anyio.lowlevel.checkpoint):
    async def run(component):
        events.append(f"+{name}")
        await component.hold(watch)
        await closing()
        events.append(f"-{name}")

    return run


def never():
    pytest.fail("the tree gave up")


async def fail():
    raise ValueError("broken")


async def test_components_stop_in_reverse_even_when_the_block_is_cancelled():
    events = []
    with anyio.CancelScope() as scope:
        async with open_tree(give_up=never) as tree:
            for name in "ab":
                await tree.add(name, recorded(name, events)).ready()
            await tree.add("early", recorded("early", events), before=tree.components[1]).ready()
            scope.cancel()
            await anyio.sleep_forever()
    assert events == ["+a", "+b", "+early", "-b", "-early", "-a"]


async def test_a_failed_component_stops_the_tree_and_still_closes_in_its_turn():
    events, broken = [], anyio.Event()

    async def fail_later():
        await broken.wait()
        await fail()

    with pytest.raises(ComponentFailed) as raised:
        async with open_tree(give_up=never) as tree:
            await tree.add("a", recorded("a", events, fail_later)).ready()
            await tree.add("b", recorded("b", events)).ready()
            broken.set()
            await anyio.sleep_forever()
    assert (raised.value.name, str(raised.value.error)) == ("a", "broken")
    assert events == ["+a", "+b", "-b", "-a"]


async def test_a_failed_start_unwinds_what_had_started():
    events = []
    with pytest.raises(ComponentFailed, match="broken"):
        async with open_tree(give_up=never) as tree:
            await tree.add("a", recorded("a", events)).ready()
            await tree.add("b", lambda component: fail()).ready()
    assert events == ["+a", "-a"]


async def test_a_component_that_never_stops_is_named_and_the_rest_stop_before_giving_up(caplog):
    events, released = [], anyio.Event()

    async def stuck():
        with anyio.CancelScope(shield=True):
            await released.wait()

    def give_up():
        events.append("gave up")
        released.set()

    async with open_tree(give_up=give_up) as tree:
        await tree.add("a", recorded("a", events)).ready()
        await tree.add("slow", recorded("slow", [], closing=stuck), stop_timeout=0.05).ready()
    assert events == ["+a", "-a", "gave up"]
    assert "slow did not stop within 0.05 s" in caplog.text
