"""Three agents in a row, desk -> returns -> payouts, whose model does what the message tells it to.

    "call NAME {json}"   calls that tool, then answers with the result
    "narrate NAME {json}"  the same, after a few words
    "recall"             answers with the results of all earlier calls in the conversation
    "stall KEY"          streams "thinking", and finishes once `shop.release(KEY)` is called
    "stumble TEXT"       streams "The first try", fails, and then answers TEXT
    "fail"               fails the task
    anything else        answers "You said: <message>"

Tests share the agents, so each should use a participant of its own.
"""

import json
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from uuid import uuid4

import anyio

from tests.support.process import PATIENCE
from tiny_harness import ModelError, Settings, ToolUse
from tiny_harness.task.transcript import Reply, ToolCall, Usage
from tiny_harness.testing import running_agent

PROTOCOLS = ["openai", "mcp", "ag-ui"]


def call(name, **arguments):
    return f"call {name} {json.dumps(arguments)}"


def two_hops(request):
    return call("ask_returns", request=call("ask_payouts", request=request))


def someone():
    return f"user-{uuid4().hex[:8]}"


class Shop:
    def __init__(self):
        self.requests, self._paid = [], defaultdict(list)
        self._released, self._stumbled = defaultdict(anyio.Event), set()

    @classmethod
    @asynccontextmanager
    async def open(cls, temporal_address, folder):
        shop, queue = cls(), uuid4().hex

        async def start(agent_id, peer=None, **server):
            settings = Settings(
                state_dir=folder,
                agent={"id": agent_id, "instructions": "Serve the customer."},
                temporal={"address": temporal_address, "task_queue": f"{agent_id}-{queue}"},
                heartbeat={"interval": "30d"},
                retries={"default": {"initial_interval": 0.05}},
                server={"stop_timeout": 0.1, "trusted_agents": ["shop-desk", "shop-returns"], **server},
                tools={
                    "builtin": ["sleep"],
                    "approval": [{"tool": "refund"}, {"tool": "write_off", "by": ["boss"]}],
                },
                agents=[{"id": peer[0], "url": peer[1].url, "share_user": True}] if peer else [],
            )
            tools = [shop.refund, shop.write_off, shop.tip, shop.look_up]
            return await stack.enter_async_context(running_agent(shop.model, settings, tools=tools))

        async with AsyncExitStack() as stack:
            payouts = await start("shop-payouts")
            returns = await start("shop-returns", ("payouts", payouts))
            shop.desk = await start("shop-desk", ("returns", returns), protocols=PROTOCOLS)
            shop.url = shop.desk.url
            yield shop

    async def refund(self, amount: int, use: ToolUse) -> str:
        return await self.tip(amount, use)

    async def write_off(self, amount: int, use: ToolUse) -> str:
        return await self.tip(amount, use)

    async def tip(self, amount: int, use: ToolUse) -> str:
        self._paid[use.user.id].append(amount)
        return f"paid {amount}"

    async def look_up(self, order: int) -> str:
        return f"order {order} has the code {uuid4().hex}"

    def paid(self, user):
        return self._paid[user]

    def release(self, key):
        self._released[key].set()

    async def tasks(self, user):
        """The user's tasks at the desk, as A2A lists them, oldest first."""
        listed = await self.desk._request("GET", "tasks?A2A-Version=1.0", user)
        return listed.json().get("tasks", [])[::-1]

    async def until(self, user, *states):
        with anyio.fail_after(PATIENCE):
            while [t["status"]["state"][11:] for t in await self.tasks(user)] != [*states]:  # noqa: ASYNC110
                await anyio.sleep(0.1)

    async def model(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        if last.kind == "result":
            return Reply(f"{last.name} said ({last.outcome}): {last.text}")
        text = next(m.text for m in request.messages[::-1] if m.kind == "user" and "[It is now" not in m.text)
        verb, _, rest = text.rpartition("[The new message:]\n")[2].partition(" ")
        if verb in ("call", "narrate"):
            name, _, arguments = rest.partition(" ")
            request.emit(words := "One moment. " if verb == "narrate" else "")
            await anyio.sleep(0.1 if words else 0)
            return Reply(words, (ToolCall(name, arguments),))
        if verb == "recall":
            return Reply(f"I recall: {[m.text for m in request.messages if m.kind == 'result']}")
        if verb == "stall":
            request.emit("thinking")
            await self._released[rest].wait()
            return Reply("thinking, done")
        if verb == "stumble" and text not in self._stumbled:
            self._stumbled.add(text)
            request.emit("The first try")
            await self._released[rest].wait()
            raise ModelError("cut off", retryable=True)
        if verb == "fail":
            return Reply("No.", stop="refused")
        request.emit(answer := rest if verb == "stumble" else f"You said: {text}")
        return Reply(answer, usage=Usage(7, 3))
