"""Two more agents of the recordings, which use what releases from 0.2 on can store."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio
import httpx
from pydantic import BaseModel

from tiny_harness import (
    File,
    ModelError,
    OutcomeUnknown,
    Participant,
    Reply,
    Settings,
    ToolUse,
    Usage,
    from_untrusted,
)
from tiny_harness.task.retries import RETRY
from tiny_harness.testing import call, running_agent

SAM = Participant("sam", roles=("supervisor",))
PHOTO = File("dent.png", bytes(range(256)))
PRICES = File("prices.csv", b"part,cost\ndoor,450\n")
CALLS = {
    "claim": call("ask_payouts", request="pay"),
    "sleep": call("sleep", seconds=366 * 86400, reason="The parcel is due."),
    "estimate": call("estimate"),
    "wire": call("wire"),
    "transfer": call("transfer"),
    "price": call("price", photo=PHOTO.name),
    "ask": call("ask_participant", question="Which?"),
    "book": call("book"),
}
"""What the claims agent does when it reads one of these words. It repeats any other text."""
_USAGE = Usage(1000, 0)
CLAIMS = {
    "agent": {"id": "claims", "accepts": ["image/png"]},
    "agents": [{"id": "payouts"}],
    "model": {"price": {"input": 1, "output": 1}},
    "budget": {"daily_cost_per_user": 100},
    "tools": {"builtin": ["sleep"], "deferred": {"estimate": "3650d"}},  # The longest that is allowed.
    "server": {"protocols": ["openai"]},
    "schedules": [{"id": "leap-day", "cron": "0 2 29 2 *", "message": "ask", "participant": "alice"}],
}
PAYOUTS = {
    "agent": {"id": "payouts", "output": f"{__name__}:Receipt"},
    "model": {"price": {"input": 1, "output": 1}},
    "tools": {"approval": [{"tool": "pay", "by": ["role:supervisor"], "editable": ["amount"]}]},
    "server": {"trusted_agents": ["claims"]},
}


class Receipt(BaseModel):
    paid: int


@dataclass
class Outside:
    """The tools, and all that they have done."""

    effects: list = field(default_factory=list)
    callback_url: str = ""

    def pay(self, amount: int) -> str:
        self.effects.append(("pay", amount))
        return str(amount)

    def estimate(self, use: ToolUse) -> str:
        self.effects.append("estimate")
        self.callback_url = use.callback_url
        return "Ticket 7"

    def wire(self) -> str:
        self.effects.append("wire")
        raise OutcomeUnknown("No answer.")

    def transfer(self) -> str:
        self.effects.append("transfer")
        raise OutcomeUnknown("No answer.")

    def price(self, photo: File) -> File:
        self.effects.append(photo.data)
        return PRICES

    def book(self) -> str:
        self.effects.append("book")
        return "booked"


async def still_looking(use):
    await anyio.sleep_forever()


async def found(use):
    return f"found {use.idempotency_key}"


async def _claims(request):
    said = [from_untrusted(each.text) for each in request.messages if not each.text.startswith("[It is now")]
    word = said[-1]
    if word == "booked" and RETRY not in said:
        raise ModelError("The model is down.")
    if said[-2:] == [RETRY, "book"]:  # So that the retry is unfinished when it is recorded.
        word = "ask"
    return Reply(calls=(CALLS[word],), usage=_USAGE) if word in CALLS else Reply(word, usage=_USAGE)


async def _payouts(request):
    last = request.messages[-1]
    if last.kind == "user":
        return Reply(calls=(call("pay", amount=900),), usage=_USAGE)
    # A line that tells of an edit comes before the result.
    paid = from_untrusted(last.text[last.text.index("<") :])
    return Reply(json.dumps({"paid": int(paid)}), usage=_USAGE)


@asynccontextmanager
async def claims_and_payouts(settings: Settings, outside: Outside, *, is_recording=False):
    """Both agents use the store that `settings` names."""
    settings = settings.replace({"server": {"stop_timeout": 0.1}})
    check = still_looking if is_recording else found
    own = {"tools": {"verify": {"transfer": f"{__name__}:{check.__name__}"}}}
    if is_recording:  # No pushes, or the store would keep the address of a port that is no longer ours.
        own["agents"] = [{"id": "payouts", "updates": "off"}]
    tools = [outside.estimate, outside.wire, outside.transfer, outside.price, outside.book]
    async with (
        running_agent(_payouts, settings.replace(PAYOUTS), tools=[outside.pay]) as payouts,
        running_agent(_claims, settings.replace(CLAIMS).replace(own), tools=tools) as claims,
    ):
        yield claims, payouts


async def approve(payouts, amount):
    """Sam edits and approves the one open request."""
    [request] = await payouts.approvals(participant=SAM)
    await payouts.decide(request["id"], True, participant=SAM, arguments={"amount": amount}, text="Less.")


async def chat(agent, *texts):
    """The task's id and the answer, for a client that sends the whole history: its text, the agent's, …"""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    async with httpx.AsyncClient(trust_env=False, timeout=60, headers={"X-Participant-Id": "alice"}) as http:
        body = {"model": "claims", "messages": messages}
        response = (await http.post(f"{agent.url}/v1/chat/completions", json=body)).raise_for_status()
    return response.headers["X-Task-Id"], response.json()["choices"][0]["message"]["content"]
