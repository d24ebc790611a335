"""The invariants, checked against what the customers saw, the bank's journal and the stores."""

import json
from collections import Counter, defaultdict

from tests.support.process import state_of, text_of

INVARIANTS = (
    "tasks lost",
    "tasks stuck",
    "tasks made twice",
    "wrong endings",
    "effects repeated",
    "effects that contradict the outcome",
    "streams with a gap",
    "internal errors",
)


def outcomes_of(customer):
    completed = customer.final and state_of(customer.final) == "COMPLETED"
    return text_of(customer.final).partition("=> ")[2] if completed else None


def audit(customers, deployment, effects: Counter, logs):
    """For each invariant, what broke it."""
    broken = {invariant: [] for invariant in INVARIANTS}
    logged, goals = defaultdict(list), Counter()
    for task, body in deployment.rows("SELECT task, body FROM harness_events ORDER BY task, seq"):
        if (event := json.loads(body))["kind"] != "message":
            logged[task].append(event["text"] if event["kind"] == "text" else event["status"]["state"])
    for body, stuck in deployment.rows("SELECT body, busy OR state = 'INPUT_REQUIRED' FROM harness_tasks"):
        goals[json.loads(body)["goal"]] += 1
        broken["tasks stuck"] += [body] * stuck
    broken["tasks made twice"] = [goal for goal, count in goals.items() if count > 1]
    broken["effects repeated"] = [order for order, count in effects.items() if count > 1]
    broken["internal errors"] = [record for record in logs if "internal error" in record["msg"]]
    for customer in customers:
        if customer.lost:
            broken["tasks lost"].append(customer)
        elif customer.final is None:
            broken["tasks stuck"].append(customer)
        elif not _ended_well(customer):
            broken["wrong endings"].append(customer)
        if effects[customer.order] not in _possible_effects(customer):
            broken["effects that contradict the outcome"].append(customer)
        if not _saw_everything(customer, logged[customer.task_id]):
            broken["streams with a gap"].append(customer)
    return broken


def _ended_well(customer):
    if state_of(customer.final) == "CANCELED":
        return customer.cancels_after is not None
    if customer.kind == "refund_large" and not customer.approves:
        return outcomes_of(customer) == "denied"
    expected = {"tell": ["told"], "ask": [customer.order]}.get(customer.kind, ["ok", "unknown,denied"])
    return outcomes_of(customer) in expected


def _possible_effects(customer):
    if not (customer.kind == "refund" or (customer.kind == "refund_large" and customer.approves)):
        return [0]
    return [1] if outcomes_of(customer) == "ok" else [0, 1]


def _saw_everything(customer, log):
    """Each connection got an unbroken run of the log, and joined it to its opening task without a seam."""
    for seen in customer.streams:
        if seen and not any(log[start : start + len(seen)] == seen for start in range(len(log))):
            return False
    if outcomes_of(customer) is None:
        return True
    answer = text_of(customer.final)
    return customer.streamed_answer in (None, answer) and all(map(answer.startswith, customer.drafts))
