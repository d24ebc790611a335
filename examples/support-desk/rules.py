"""Rules that stand in for a language model, so that the example runs with no key.

Each function here is the `[model] factory` of one agent. The rules know no order: every fact in an
answer comes from a tool's result or a peer's answer. `--model` replaces them with a real model.
"""

import json
import re
from collections.abc import Callable

from tiny_harness import Model, ModelRequest, Reply, ToolCall, ToolResult, UserMessage, from_untrusted

NOTE = "\n\n_This answer comes from a rule-based demo model, not from a language model._"
AMOUNT = r"\$(\d+\.\d\d)"


class Turn:
    """The newest message, and the results of the calls made for it so far."""

    def __init__(self, request: ModelRequest) -> None:
        self.text, self.instructions = "", " ".join(request.instructions.lower().split())
        self.order: str | None = None  # The last one named, so that "refund it" works.
        self.results: dict[str, ToolResult] = {}
        for message in request.messages:
            if isinstance(message, UserMessage):
                self.text, self.results = message.text.lower(), {}
            elif isinstance(message, ToolResult):
                self.results[message.name] = message
            from_user = isinstance(message, UserMessage) or getattr(message, "name", "") == "ask_participant"
            if from_user and (number := re.search(r"\b\d{4,}\b", message.text)):
                self.order = number[0]

    def called(self, tool: str) -> bool:
        return tool in self.results

    def failed(self, tool: str) -> bool:
        return self.results[tool].outcome != "ok"

    def result(self, tool: str) -> str:
        # After an approver's edit, a line that tells of it comes before the result.
        text = from_untrusted(re.sub(r"^An approver changed .*\n", "", self.results[tool].text))
        return text.removesuffix(NOTE).removeprefix(f"Error executing tool {tool}: ")


def call(tool: str, saying: str = "", /, **arguments: object) -> Reply:
    return Reply(saying, (ToolCall(tool, json.dumps(arguments)),))


def rule_based(rules: Callable[[Turn], Reply | str]) -> Callable[[], Model]:
    """Makes a model factory of rules that return either a call or the answer."""

    async def model(request: ModelRequest) -> Reply:
        turn = Turn(request)
        if turn.order:
            step = rules(turn)
        elif re.search("status|where|refund|return", turn.text) and not turn.called("ask_participant"):
            step = call("ask_participant", question="What is the order number?")
        else:
            step = 'I need an order number. Try "What is the status of order 48213?" or "Refund order 48213."'
        reply = Reply(step + NOTE) if isinstance(step, str) else step
        for word in re.findall(r"\s*\S+", reply.text):
            request.emit(word)
        return reply

    return lambda: model


@rule_based
def front_desk(turn: Turn) -> Reply | str:
    if re.search(r"\b(refund|return|money back)\b", turn.text):
        peer, saying, request = "ask_returns", "I'm asking the returns desk.", "Refund order {}."
    else:
        peer, saying, request = "ask_ledger", "I'm checking the order ledger.", "Give the status of order {}."
    return turn.result(peer) if turn.called(peer) else call(peer, saying, request=request.format(turn.order))


@rule_based
def ledger(turn: Turn) -> Reply | str:
    if not turn.called("get_order"):
        return call("get_order", order_id=turn.order)
    if turn.failed("get_order"):
        return turn.result("get_order")
    order = json.loads(turn.result("get_order"))
    delivery = "Delivered: {delivered_on}" if "delivered_on" in order else "Expected delivery: {expected_on}"
    answer = (
        "Order {order_id} ({item}) has been {status}.\n\n- Carrier: {carrier}\n- Shipped: {shipped_on}\n- "
    )
    return (answer + delivery).format(**order)


@rule_based
def returns(turn: Turn) -> Reply | str:
    if "first ask order-lookup" not in turn.instructions:  # It follows them, so an edit shows in a replay.
        if not turn.called("ask_refunds"):
            return call("ask_refunds", request=f"Refund order {turn.order}.")
        return turn.result("ask_refunds")
    if not turn.called("ask_order-lookup"):
        return call("ask_order-lookup", "I'm inspecting the order.", request=f"Inspect order {turn.order}.")
    inspection = turn.result("ask_order-lookup")
    if "can be refunded" not in inspection or not (total := re.search(AMOUNT, inspection)):
        return inspection
    if not turn.called("ask_refunds"):
        return call("ask_refunds", inspection, request=f"Refund order {turn.order}: {total[0]}.")
    return turn.result("ask_refunds")


@rule_based
def order_lookup(turn: Turn) -> Reply | str:
    if not turn.called("inspect_order"):
        return call("inspect_order", order_id=turn.order)
    if turn.failed("inspect_order"):
        return turn.result("inspect_order")
    order = json.loads(turn.result("inspect_order"))
    verdict = "can be refunded" if order["refundable"] else "cannot be refunded: it was a final sale"
    return "Order {order_id} ({item}, ${total:.2f}) {verdict}.".format(**order, verdict=verdict)


@rule_based
def refunds(turn: Turn) -> Reply | str:
    if not turn.called("load_skill"):
        return call("load_skill", name="refund-policy")
    if not turn.called("refund"):
        if not (amount := re.search(AMOUNT, turn.text)):
            return "I need the amount to refund."
        return call("refund", order_id=turn.order, amount=float(amount[1]))
    if turn.failed("refund"):
        lead = "could not be confirmed" if turn.results["refund"].outcome == "unknown" else "was not made"
        return f"The refund of order {turn.order} {lead}. {turn.result('refund')}"
    return "Order {order_id} was {status}: ${amount:.2f}, refund {refund_id}.".format(
        **json.loads(turn.result("refund"))
    )
