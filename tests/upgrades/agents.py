"""The two agents that wrote the recordings, and that take them up again."""

from contextlib import asynccontextmanager

import anyio

from tiny_harness import Settings, from_untrusted
from tiny_harness.testing import ScriptedModel, call, running_agent

OPENINGS = {
    "refund": call("refund", order="48213"),
    "delegate": call("ask_ledger", request="count"),
}


@asynccontextmanager
async def desk_and_ledger(
    settings: Settings, refunds: list, *, ledger_answers: bool, rules=(), updates="off"
):
    """Yields the desk, which has those approval rules. Both agents use the store that `settings` names."""

    def refund(order: str) -> str:
        """Pay money back."""
        refunds.append(order)
        return "paid"

    def desk(request):
        said = " / ".join(from_untrusted(message.text) for message in request.messages if message.text)
        return OPENINGS.get(request.messages[-1].text, said)

    async def ledger(request):
        if not ledger_answers:
            await anyio.sleep_forever()
        return "42"

    settings = settings.replace({"server": {"stop_timeout": 0.1}})
    # A recording has no pushes, or its store would keep the address of a port that is no longer ours.
    own = {
        "agent": {"id": "desk"},
        "agents": [{"id": "ledger", "updates": updates}],
        "tools": {"approve": ["*"], "approval": rules},
    }
    async with (
        running_agent(ScriptedModel(ledger), settings.replace({"agent": {"id": "ledger"}})),
        running_agent(ScriptedModel(desk), settings.replace(own), tools=[refund]) as agent,
    ):
        yield agent
