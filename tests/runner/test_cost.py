"""Prices, and limits on what tasks, chains and users spend."""

import subprocess
import sys

import anyio
import pytest

from tests.support.models import Held, relay
from tests.support.waiting import eventually, reaches
from tiny_harness import ConfigError, ModelError, Participant, Reply, Settings, Usage
from tiny_harness.agent.models import open_models
from tiny_harness.task.budget import Budget, Share
from tiny_harness.task.transcript import bounded
from tiny_harness.testing import ScriptedModel, call

PLAN = call("update_plan", steps=[])
A_CENT_A_TOKEN = {"price": {"input": 10_000, "output": 10_000}}
FREE = {"price": {"input": 0, "output": 0}}


def spender(tokens):
    return ScriptedModel(Reply(calls=(PLAN,), usage=Usage(tokens, 0)))


async def tariff_of(**sections):
    async with open_models(Settings(**sections), ScriptedModel("unused")) as lineup:
        return await lineup.choices[0].tariff()


async def test_a_price_tells_cached_tokens_apart():
    price = {"input": 2, "output": 10, "cached_input": 0.2, "cache_write": 2.5}
    given = await tariff_of(openai={"model": "m", "price": price})
    plain = await tariff_of(openai={"model": "m", "price": {"input": 2, "output": 10}})
    listed = await tariff_of(anthropic={"model": "claude-sonnet-4-5"})
    assert [each(Usage(100, 7, 60, 30)) for each in (given, plain, listed)] == [0.000177, 0.00027, 0.0002655]


@pytest.mark.parametrize(
    ("table", "is_known"),
    [
        ({"model": "gpt-5"}, True),
        ({"model": "gpt-5", "base_url": "https://shop.openai.azure.com/openai/v1"}, True),
        ({"model": "openai/gpt-5", "base_url": "https://openrouter.ai/api/v1"}, True),
        ({"model": "gpt-5", "base_url": "https://gateway.example/v1"}, False),
        ({"model": "gpt-5", "base_url": "http://127.0.0.1:11434/v1"}, False),
        ({"model": "our-own"}, False),
    ],
)
async def test_a_listed_price_is_that_of_the_seller(table, is_known):
    assert bool(await tariff_of(openai=table)) is is_known


def test_the_price_list_is_not_loaded_to_start_nor_for_a_model_that_it_cannot_have():
    program = """
import sys, anyio
from tiny_harness import Harness, Settings
from tiny_harness.agent.models import open_models

async def main():
    local = {"openai": {"model": "gpt-5", "base_url": "http://127.0.0.1:1"}}
    async with open_models(Settings(openai={"model": "gpt-5"}, fallback=[local])) as lineup:
        await lineup.fallbacks[0].tariff()

anyio.run(main)
print([name for name in ("genai_prices", "pydantic_ai") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == "[]\n"


@pytest.mark.parametrize("limit", ["max_cost", "daily_cost_per_user"])
async def test_a_limit_needs_the_price_of_every_model(limit):
    local = {"model": "a", "base_url": "http://127.0.0.1:1"}
    with pytest.raises(ConfigError) as caught:
        await tariff_of(
            openai=local | FREE | {"models": ["b"]}, fallback=[{"openai": local}], budget={limit: 1}
        )
    other, fallback = caught.value.problems
    assert 'Add prices."b" = ' in other
    assert "the price of a is not known" in fallback and "to [[fallback]] #1 openai" in fallback


def test_a_sum_with_unpriced_tokens_is_unknown_and_its_known_part_still_counts():
    priced, total = Usage(10, cost_usd=0.1), Usage(10, cost_usd=0.1) + Usage(5) + Usage(1, cost_usd=0.2)
    assert (total.cost_usd, total.least_cost_usd) == (None, 0.3)
    assert (Usage() + priced, (Usage() + Usage()).cost_usd) == (priced, None)
    assert bounded(Usage(10, -1, 50, 50, float("nan"), -3)) == Usage(10, 0, 10, 0)


def test_running_children_keep_their_shares_and_a_late_one_gets_the_rest():
    budget = Budget(25, 5, max_tokens=100, max_cost=1)
    running = [(Share(30, 0.3), Usage(10, cost_usd=0.1))]
    assert budget.share(Usage(20, cost_usd=0.2), running, 2, None) == Share(30, 0.3)
    assert budget.share(Usage(20, cost_usd=0.2), running, 1, 0.25) == Share(60, 0.05)
    assert budget.share(Usage(200, cost_usd=2), [], 1, None) == Share(0, 0)


async def test_parallel_children_share_the_tokens(start):
    model = spender(10)
    await start(model, id="b")
    a = await start(relay("b", "b"), agents=[{"id": "b"}], budget={"max_tokens": 40})

    task = await a.send("Go.")

    assert (task.state, len(model.requests), task.details["usage"]["input_tokens"]) == ("FAILED", 4, 40)


async def test_a_child_with_no_price_spends_nothing_of_a_callers_limit(start):
    await start(unpriced := spender(10), id="b")
    settings = {"agents": [{"id": "b"}], "budget": {"daily_cost_per_user": 1}, "model": FREE}
    a = await start(relay("b"), sections=settings)

    assert "the price of python is not known" in (await a.send("Go.")).text
    assert unpriced.requests == []


async def test_a_reply_without_counts_is_not_free_and_the_model_is_told_whose_task_it_is(start):
    model = ScriptedModel(PLAN)
    agent = await start(model, sections={"model": A_CENT_A_TOKEN, "budget": {"max_cost": 0.5}})

    task = await agent.send("Go.", participant=Participant("alice", roles=["customer"]))

    [request] = model.requests
    assert "reaches its max_cost ($0.50)" in task.text
    assert (request.user, request.task_id) == (Participant("alice", roles=["customer"]), task.id)


async def test_an_answer_that_is_canceled_midway_counts_against_the_day(start):
    async def endless(request):
        request.emit("word " * 500)
        spoke.set()
        await anyio.sleep_forever()

    async def cost():
        return (await agent.get(task.id)).details["usage"]["cost_usd"]

    spoke = anyio.Event()
    agent = await start(endless, sections={"model": A_CENT_A_TOKEN, "budget": {"daily_cost_per_user": 5}})
    task = await agent.send("Go.", wait=False)
    await spoke.wait()
    await agent.cancel(task.id)
    await eventually(cost)
    assert "daily_cost_per_user" in (await agent.send("Again.")).text


async def test_an_answer_that_breaks_off_counts_and_an_outage_does_not(start):
    async def breaks_off(request):
        request.emit("word " * 500)
        raise down

    down = ModelError("Down.", retryable=True)
    model = ScriptedModel(down, breaks_off, "Done.")
    task = await (await start(model, sections={"model": A_CENT_A_TOKEN, "budget": {"max_cost": 5}})).send(
        "Go."
    )
    assert ("reaches its max_cost" in task.text, len(model.requests)) == (True, 2)


async def test_a_child_is_stopped_once_the_users_other_tasks_have_spent_the_day(start):
    cheap, dear = (Reply(calls=(PLAN,), usage=Usage(tokens, 0)) for tokens in (1, 100))
    await start(ScriptedModel(slow := Held(cheap), dear, Held()), id="b", sections={"model": A_CENT_A_TOKEN})
    settings = {"agents": [{"id": "b"}], "budget": {"daily_cost_per_user": 1}, "model": FREE}
    a = await start(relay("b"), sections=settings)

    first = await a.send("Go.", wait=False)
    await slow.entered.wait()
    second = await a.send("Go.")
    slow.released.set()
    first = await reaches(a, first.id, "FAILED")

    assert [task.details["sub_tasks"][0]["state"] for task in (first, second)] == ["CANCELED", "FAILED"]
    assert "daily_cost_per_user" in first.text
