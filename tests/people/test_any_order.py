"""No order of replies, decisions, edits, expiries, reloads and crashes runs a call that lacks its approval.

The real calls, rules and store run here. The test plays the runner, so that it can choose each moment.
"""

import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import count
from pathlib import Path
from random import Random
from uuid import uuid4

import anyio
import pytest

from tests.support.stores import submit, take_reply
from tiny_harness import Participant, Settings, approval_service
from tiny_harness.agent.agent import Agent
from tiny_harness.agent.attempt import Attempt
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.calls.advance import advance
from tiny_harness.store.store import open_store
from tiny_harness.task import progress
from tiny_harness.task.approvals import Decision
from tiny_harness.task.decisions import AlreadyDecided
from tiny_harness.task.edits import BadEdit
from tiny_harness.task.messages import InboxFull, receive
from tiny_harness.task.requests import Incoming
from tiny_harness.task.states import Overtaken
from tiny_harness.task.task import Task
from tiny_harness.telemetry.spans import Tracing
from tiny_harness.testing import call

pytestmark = pytest.mark.long
WHEN = str(Path(__file__).with_name("rules.py"))
TERMS = {"tool": "pay", "editable": ["amount"], "expires": "1h"}
POLICIES = {
    "tiers": [
        TERMS | {"when": f"{WHEN}:over_1000", "by": ["role:director"]},
        TERMS | {"when": f"{WHEN}:over_100", "by": ["role:supervisor"]},
        TERMS,
    ],
    "strict": [TERMS | {"by": ["role:director"]}],
}
PEOPLE = {"sam": ["supervisor"], "dora": ["director"], "alice": ["supervisor", "director"], "bob": []}
"""Alice is the user."""
AMOUNTS = [50, 500, 5000]


def next_event(dice):
    pick, amount = dice.randrange(3), dice.choice([None, None, *AMOUNTS])
    weights = {
        ("run", pick): 8,
        ("decide", pick, dice.choice([*PEOPLE]), dice.random() < 0.8, amount): 12,
        ("reply", dice.choice(["yes", "yes", "no", "ok"]), dice.choice([None, pick])): 3,
        ("crash", pick, dice.randrange(4)): 4,
        ("wait", dice.choice([2000, 4000])): 2,
        ("reload",): 1,
        ("cancel",): 0.3,
    }
    return dice.choices([*weights], [*weights.values()])[0]


def may_approve(policy, amount):
    if policy == "strict" or amount > 1000:
        return {"dora"}
    return {"sam"} if amount > 100 else {"alice", "sam", "dora"}


class Crash(BaseException):
    pass


class World:
    def __init__(self):
        self.agents, self.clock = {}, 0

    async def pay(self, claim: int, amount: int) -> str:
        self.paid.append(
            (claim, amount, self.yeses.get((claim, amount), set()) & may_approve(self.policy, amount))
        )
        return "paid"

    async def begin(self, amounts):
        self.policy, self.paid, self.yeses, self.noes, self.requests = "tiers", [], {}, set(), {}
        self.task = await submit(self.store)
        await take_reply(
            self.store, self.task, "", [call("pay", claim=n, amount=a) for n, a in enumerate(amounts)]
        )
        await self.run_all()

    async def change(self, edit):
        with suppress(Overtaken, AlreadyDecided, InboxFull):
            return await self.store.change(self.task.id, edit)

    def note(self, request_id, who, approved, amount=None):
        arguments, asked_at = self.requests[request_id]
        if not approved:
            self.noes.add(arguments["claim"])
        elif time.time() < asked_at + 3600:
            self.yeses.setdefault((arguments["claim"], amount or arguments["amount"]), set()).add(who)

    async def run(self, pick):
        task = await self.change(lambda task: progress.claim(task, "process"))
        if calls := task.open_calls:
            with self.store.watches.on(task) as watch, suppress(Overtaken, Crash):
                await advance(Attempt(self.agents[self.policy], task, watch), calls[pick % len(calls)].number)
        for each in (await self.store.get(task.id)).open_calls:
            if each.request:
                self.requests.setdefault(each.request.request_id, (each.request.arguments, time.time()))

    async def run_all(self):
        for pick in (2, 1, 0):
            await self.run(pick)

    async def crash(self, pick, moment):
        """Just before or just after the call's first or second commit."""
        change, moments = self.store.change, count(-2)  # Taking the task is a commit too.

        async def crashing(*given, **named):
            if next(moments) == moment:
                raise Crash
            task = await change(*given, **named)
            if next(moments) == moment:
                raise Crash
            return task

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.store, "change", crashing)
            await self.run(pick)

    async def decide(self, pick, who, approved, amount):
        request_id = [*self.requests][-1 - pick % len(self.requests)]
        arguments = amount and self.requests[request_id][0] | {"amount": amount}
        with suppress(approval_service.UnknownApproval, AlreadyDecided, BadEdit):
            decision = Decision(approved=approved, arguments=arguments)
            await approval_service.decide(
                self.store, request_id, decision, Participant(who, PEOPLE[who]), "route"
            )
            self.note(request_id, who, approved, amount)

    async def reply(self, text, pick):
        showing = (await self.store.get(self.task.id)).status.request
        named = None if pick is None else [*self.requests][pick % len(self.requests)]
        message = Incoming(text, {"messageId": uuid4().hex}, named and {"request_id": named, "text": text})
        counts = await self.change(lambda task: receive(task, message))
        if counts and showing and named in (None, showing.request_id) and text == "yes":
            self.note(showing.request_id, "alice", approved=True)

    async def wait(self, seconds):
        self.clock += seconds

    async def reload(self):
        self.policy = "strict" if self.policy == "tiers" else "tiers"

    async def cancel(self):
        await self.change(Task.cancel)


@pytest.fixture
async def world(tmp_path, monkeypatch):
    world, now = World(), time.time
    monkeypatch.setattr(time, "time", lambda: now() + world.clock)
    base = Settings(state_dir=tmp_path, agent={"id": "desk"})
    async with AsyncExitStack() as stack:
        world.store = store = await stack.enter_async_context(open_store(base))
        for name, rules in POLICIES.items():
            own = base.replace({"tools": {"approval": rules}})
            toolbox = await stack.enter_async_context(open_toolbox(own, [world.pay]))
            world.agents[name] = Agent(
                own, "", store, None, toolbox, None, None, {}, bool, Tracing(own), anyio.Event()
            )
        yield world


async def test_no_order_of_events_runs_a_call_without_its_approval(world):
    totals = Counter()
    for seed in range(80):
        dice = Random(seed)
        await world.begin(dice.choices(AMOUNTS, k=dice.randint(1, 3)))
        for _ in range(20):
            name, *arguments = next_event(dice)
            await getattr(world, name)(*arguments)
        await world.run_all()

        record = await world.store.audit.of(world.task.id)
        assert len({claim for claim, _, _ in world.paid}) == len(world.paid), seed
        for claim, amount, approvers in world.paid:
            assert approvers and claim not in world.noes, seed
            exact = {"claim": claim, "amount": amount}
            assert approvers & {e.by for e in record if e.event == "approved" and e.arguments == exact}, seed
        assert not any(entry.approvers and entry.by == "alice" for entry in record), seed
        ends = Counter(entry.approval_id for entry in record if entry.event not in ("requested", "edited"))
        assert max(ends.values(), default=0) <= 1, seed
        totals.update(["paid"] * len(world.paid) + [entry.event for entry in record])
    assert min(totals[outcome] for outcome in ("paid", "edited", "denied", "expired", "withdrawn")) >= 5, (
        totals
    )
