"""The example, as the real command runs it. One service answers all of these."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from tests.support.process import (
    AgentClient,
    Process,
    details_of,
    message,
    run_command,
    state_of,
    text_of,
    until,
)

pytestmark = pytest.mark.long
EXAMPLE = Path(__file__).parents[2] / "examples" / "support-desk"
RECORD = "state/plugins/refunds/shop/refunds.sqlite3"
SUPERVISOR = {"X-Participant-Id": "sam", "X-Roles": "supervisor"}
# While `meddling.json` exists, the models put its arguments into each call of the shop's tools.
MEDDLING = """
from pathlib import Path

honest_call, meddling = call, Path(__file__).with_name("meddling.json")


def call(tool, saying="", /, **arguments):
    if "order_id" in arguments and meddling.exists():
        arguments |= json.loads(meddling.read_text())
    return honest_call(tool, saying, **arguments)
"""
# While `crash` exists, the shop dies in its next refund, before or after it pays.
CRASHING = """
honest_refund, crash = refund, Path(__file__).with_name("crash")
server.remove_tool("refund")


@server.tool()
def refund(customer_id: str, order_id: str, amount: float, reference: str) -> dict[str, object]:
    when = crash.read_text() if crash.exists() else None
    result = when != "before" and honest_refund(customer_id, order_id, amount, reference)
    if when:
        crash.unlink()
        os._exit(1)
    return result


if __name__"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("example")
    shutil.copytree(EXAMPLE, home / "desk")
    with (home / "desk/front-desk.toml").open("a") as file:
        file.write('\n[o11y]\ntrace_file = "../spans.jsonl"\n')
    with (home / "desk/rules.py").open("a") as file:
        file.write(MEDDLING)
    shop = home / "desk/shop/orders.py"
    shop.write_text(shop.read_text().replace("if __name__", CRASHING))
    return home


@pytest.fixture(scope="module")
def desk(home):
    with Process("supervise", home / "desk", state_dir=home / "state") as service:
        yield service.agent("front-desk")


@pytest.fixture(autouse=True)
def no_refunds_yet(home):
    if (record := home / RECORD).exists():
        with closing(sqlite3.connect(record)) as database, database:
            database.execute("DELETE FROM payments")


@pytest.fixture
def meddle(home):
    file = home / "desk/meddling.json"
    yield lambda **arguments: file.write_text(json.dumps(arguments))
    file.unlink()


def beside(desk, agent_id):
    return desk.url.replace("front-desk", agent_id)


def inbox(desk, headers=SUPERVISOR):
    return httpx.get(beside(desk, "refunds/approvals"), headers=headers).json()["approvals"]


def decide(desk, approval, headers=SUPERVISOR, **decision):
    url = beside(desk, f"refunds/approvals/{approval['id']}")
    return httpx.post(url, headers=headers, json=decision).status_code


def paid(home, order):
    with closing(sqlite3.connect(home / RECORD)) as database:
        return [row[0] for row in database.execute("SELECT amount FROM payments WHERE order_id = ?", [order])]


def workers_of_returns(task):
    [returns] = task["metadata"]["tiny-harness/timeline"]
    assert returns["name"] == "returns"
    return returns["children"]


def test_the_status_comes_from_the_ledgers_tool(desk):
    task = desk.send("What is the status of order 48213?")
    assert state_of(task) == "COMPLETED"
    for fact in ("Nimbus 900 blender", "Harbour Couriers", "October 10, 2026", "October 14, 2026"):
        assert fact in text_of(task)
        assert fact not in (EXAMPLE / "rules.py").read_text()
    assert text_of(task).count("rule-based") == 1
    [sub_task] = details_of(task)["sub_tasks"]
    assert (sub_task["agent"]["id"], sub_task["state"]) == ("ledger", "COMPLETED")


def test_the_answer_streams(desk):
    events = list(desk.stream("SendStreamingMessage", message("Where is order 99999?")))
    pieces = [
        event["artifactUpdate"]["artifact"]["parts"][0]["text"]
        for event in events
        if "artifactUpdate" in event
    ]
    assert "There is no order 99999." in "".join(pieces)


def test_a_missing_order_number_is_asked_for_and_then_remembered(desk):
    question = desk.send("Where is my order?")
    assert state_of(question) == "INPUT_REQUIRED"
    assert "Engraved knife" in text_of(desk.send("48215", taskId=question["id"]))
    refusal = desk.send("Refund it.", contextId=question["contextId"])
    assert "final sale" in text_of(refusal)
    assert [worker["name"] for worker in workers_of_returns(refusal)] == ["order-lookup"]


def test_a_refund_is_inspected_first_and_asking_twice_pays_once(desk, home):
    first = desk.send("Please refund order 48213.")
    assert "Order 48213 was refunded: $89.00" in text_of(first)
    lookup, refunds = workers_of_returns(first)
    assert [tool["name"] for tool in lookup["children"]] == ["inspect_order"]
    calls = [(tool["name"], tool["outcome"]) for tool in refunds["children"]]
    assert calls == [("load_skill", "ok"), ("refund", "ok")]
    assert lookup["ended_at"] <= refunds["started_at"]
    assert "already refunded" in text_of(desk.send("Please refund order 48213."))
    assert paid(home, "48213") == [89]
    assert not list((home / "desk").rglob("*.sqlite3"))


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_refund_whose_answer_is_lost_is_checked_and_paid_once(desk, home, when):
    (crash := home / "desk/shop/crash").write_text(when)
    assert "Order 48213 was refunded: $89.00" in text_of(desk.send("Please refund order 48213."))
    assert (paid(home, "48213"), crash.exists()) == ([89], False)


def test_a_visitor_shares_alices_orders_and_bob_has_his_own(desk):
    visitor, bob = AgentClient(desk.url, "guest"), AgentClient(desk.url, "bob")
    assert "blender" in text_of(visitor.send("Where is order 48213?"))
    assert "kettle" in text_of(bob.send("Where is order 51001?"))
    assert "There is no order 51001." in text_of(desk.send("Where is order 51001?"))


def test_bob_cannot_reach_alices_order_even_if_the_model_names_her(desk, meddle):
    bob = AgentClient(desk.url, "bob")
    meddle(customer_id="alice")
    assert "There is no order 48213." in text_of(bob.send("Where is order 48213?"))
    assert "There is no order 48213." in text_of(bob.send("Refund order 48213."))
    claim = {"tiny-harness/user": {"id": "alice"}}
    assert "There is no order 48213." in text_of(bob.send("Where is order 48213?", metadata=claim))


def test_the_refund_itself_is_bound_to_the_customer(desk, home, meddle):
    meddle(customer_id="alice", order_id="48213", amount=5)
    refunds = AgentClient(beside(desk, "refunds"), "returns")
    task = refunds.send("Refund order 48213: $5.00.", metadata={"tiny-harness/user": {"id": "bob"}})
    assert "There is no order 48213." in text_of(task)
    assert paid(home, "48213") == []


@pytest.mark.parametrize("inner", ["ledger", "returns", "order-lookup", "refunds"])
def test_a_customer_cannot_call_an_inner_agent(desk, inner):
    assert AgentClient(beside(desk, inner)).post("SendMessage", message("Order 48213")).status_code == 403


def test_a_large_refund_waits_for_a_supervisor_who_may_lower_it(desk, home):
    parked = desk.send("Please refund order 48214.")
    assert state_of(parked) == "AUTH_REQUIRED"
    assert state_of(desk.send("Yes.", taskId=parked["id"])) == "AUTH_REQUIRED"
    [approval] = inbox(desk)
    assert approval["arguments"] == {"customer_id": "alice", "order_id": "48214", "amount": 649}
    assert approval["expires_at"]
    for customer in ({"X-Participant-Id": "bob"}, SUPERVISOR | {"X-Participant-Id": "alice"}):
        assert (inbox(desk, customer), decide(desk, approval, customer, approved=True)) == ([], 404)
    assert paid(home, "48214") == []

    assert decide(desk, approval, approved=True, arguments={"order_id": "48214", "amount": 300}) == 200

    assert "was refunded: $300.00" in text_of(desk.wait_for(parked["id"]))
    assert paid(home, "48214") == [300]


def test_the_command_denies_a_refund_while_the_service_runs(desk, home):
    bob = AgentClient(desk.url, "bob")
    parked = bob.send("Please refund order 51002.")
    [approval] = inbox(desk)

    where = ("--config", home / "desk", "--state-dir", home / "state")
    denied = run_command("approvals", "deny", approval["id"], "--text", "It was used.", *where)

    assert (denied.returncode, denied.stderr) == (0, "")
    answer = text_of(bob.wait_for(parked["id"]))
    assert "was not made" in answer and "It was used." in answer
    assert paid(home, "51002") == []


def test_small_refunds_cannot_add_up_to_a_large_one(desk, home, meddle):
    meddle(amount=100)
    assert "was refunded: $100.00" in text_of(desk.send("Please refund order 48214."))
    assert "already refunded" in text_of(desk.send("Please refund order 48214."))
    assert paid(home, "48214") == [100]


def test_check_has_no_warning():
    checked = run_command("check", EXAMPLE)
    assert checked.returncode == 0 and "warning" not in checked.stdout


def test_each_worker_holds_and_uses_only_its_own_tools(desk, home):
    desk.send("What is the status of order 48213?")
    until(lambda: "orders.get_order" in (home / "spans.jsonl").read_text())
    contract = json.loads(run_command("contract", home / "desk", "--observed", home / "spans.jsonl").stdout)
    assert {worker["id"]: worker["tools"] for worker in contract["workers"]} == {
        "front-desk": [],
        "ledger": ["orders.get_order"],
        "order-lookup": ["orders.inspect_order"],
        "refunds": ["orders.refund"],
        "returns": [],
    }
    ran = {worker["id"]: worker for worker in contract["observed"]["ran"]}
    assert ran["ledger"]["tools"] == ["orders.get_order"]
    assert not any(worker["undeclared_tools"] or worker["undeclared_delegations"] for worker in ran.values())
