"""The invariants, checked against what customers and the garage saw, the bank's journal and the stores."""

import json
from collections import Counter, defaultdict

from tests.faults.agents.model import SLEEP_SECONDS
from tests.faults.customer import ENDED
from tests.faults.garage import price_of
from tests.support.process import state_of, text_of

INVARIANTS = (
    "tasks lost",
    "tasks stuck",
    "tasks made twice",
    "wrong endings",
    "effects repeated",
    "effects that contradict the outcome",
    "calls left unknown",
    "waits that never ended",
    "sleeps cut short",
    "posts answered wrongly",
    "streams with a gap",
    "internal errors",
)


def outcomes_of(customer):
    completed = customer.final and state_of(customer.final) == "COMPLETED"
    return text_of(customer.final).partition("=> ")[2] if completed else None


def audit(customers, garage, deployment, journal, logs):
    """For each invariant, what broke it."""
    broken = {invariant: [] for invariant in INVARIANTS}
    logged, goal_of, effects = defaultdict(list), {}, Counter(effect["order"] for effect in journal)
    for task, body in deployment.rows("SELECT task, body FROM harness_events ORDER BY task, seq"):
        if (event := json.loads(body))["kind"] != "message":
            logged[task].append(event["text"] if event["kind"] == "text" else event["status"]["state"])
    for task, body, state, busy in deployment.rows("SELECT task, body, state, busy FROM harness_tasks"):
        goal_of[task] = json.loads(body)["goal"]
        if busy or state not in ENDED:
            broken["tasks stuck"].append(body)
    broken["tasks made twice"] = [goal for goal, count in Counter(goal_of.values()).items() if count > 1]
    broken["effects repeated"] = [order for order, count in effects.items() if count > 1]
    broken["internal errors"] = [record for record in logs if "internal error" in record["msg"]]
    references = Counter(effect["reference"] for effect in journal)
    for task, body in deployment.rows("SELECT task, body FROM harness_calls"):
        call = json.loads(body)
        if call["tool"] == "ask_ledger" and call["entry"]["request"] not in goal_of.values():
            continue  # A cancel cut it off before it arrived, and nobody can prove that it never will.
        if invariant := _broken_by(call, references[call["key"]], goal_of[task]):
            broken[invariant].append(body)
    for customer in customers:
        if customer.lost:
            broken["tasks lost"].append(customer)
        elif customer.final is None:
            broken["tasks stuck"].append(customer)
        elif not _ended_well(customer):
            broken["wrong endings"].append(customer)
        if effects[customer.order] not in _possible_effects(customer):
            broken["effects that contradict the outcome"].append(customer)
        if effects[customer.order] and garage.heard[customer.order] not in _possible_replies(customer):
            broken["posts answered wrongly"].append((garage.heard[customer.order], customer))
        if not _saw_everything(customer, logged[customer.task_id]):
            broken["streams with a gap"].append(customer)
    return broken


def _broken_by(call, effects, goal):
    """The store knows of each refund whether it was paid, even if its task was canceled meanwhile."""
    entry = call["entry"]
    outcome = entry["settled"] or entry["outcome"]
    if call["state"] not in ("done", "settled"):
        return "waits that never ended"
    if outcome == "unknown":
        return "calls left unknown"
    if call["tool"].startswith("refund") and effects != (outcome == "ok"):
        return "effects that contradict the outcome"
    has_slept = goal.startswith("sleep ") and call["tool"] == "sleep" and outcome == "ok"
    if has_slept and entry["ended_at"] < entry["started_at"] + SLEEP_SECONDS["sleep"]:
        return "sleeps cut short"
    return None


def _ended_well(customer):
    if state_of(customer.final) == "CANCELED":
        return customer.cancels_after is not None
    expected = {
        "tell": "told",
        "ask": customer.order,
        "refund": "ok",
        "refund_large": "ok" if customer.approves else "denied",
        "sleep": "slept,ok",
        "sleep_long": "woken,ok",
        "estimate": price_of(customer.order),
        "estimate_urgent": "error",
    }
    return outcomes_of(customer) == expected[customer.kind]


def _possible_effects(customer):
    if customer.kind in ("tell", "ask") or (customer.kind == "refund_large" and not customer.approves):
        return [0]
    # An urgent request may expire before it goes out.
    return [0, 1] if outcomes_of(customer) is None or customer.kind == "estimate_urgent" else [1]


def _possible_replies(customer):
    """To the garage's two posts. The first reads "repeated" if the answer to an earlier try was lost."""
    if not customer.kind.startswith("estimate"):
        return [[]]
    taken, late = [["accepted", "repeated"], ["repeated", "repeated"]], [[410, 410]]
    if outcomes_of(customer) is None:
        return taken + late
    return taken if customer.kind == "estimate" else late


def _saw_everything(customer, log):
    """Each connection got an unbroken run of the log, and joined it to its opening task without a seam."""
    for seen in customer.streams:
        if seen and not any(log[start : start + len(seen)] == seen for start in range(len(log))):
            return False
    if outcomes_of(customer) is None:
        return True
    answer = text_of(customer.final)
    return customer.streamed_answer in (None, answer) and all(map(answer.startswith, customer.drafts))
