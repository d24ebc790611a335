"""A rule with `by` puts staff before a call, and nothing stands in for them."""

import base64
import hmac
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anyio
import pytest

from tests.support.a2a import DIALECTS, calling, http_client, rest_of
from tests.support.bank import bank
from tests.support.models import calls_then_reports, relay
from tests.support.operations import audit_entries, decide_approval, purge_task, show_task
from tests.support.postgres import new_database
from tests.support.receiver import receiving
from tests.support.waiting import eventually, reaches
from tests.support.workflows import TIMER_SECONDS, waits_on_a_timer
from tiny_harness import ConfigError, HarnessError, OutcomeUnknown, Participant, Plugin, wire
from tiny_harness.peers.peer import Peer
from tiny_harness.task import approvals
from tiny_harness.testing import ScriptedModel, call

SAM, SUE = Participant("sam", ["supervisor"]), Participant("sue", ["supervisor"])
DORA = Participant("dora", ["director"])
STAFF = {"tool": "refund", "by": ["role:supervisor"]}


def when(name):
    return f"{Path(__file__).with_name('rules.py')}:{name}"


@pytest.fixture
def paying(start):
    async def paying(*rules, amount=900, model=None, **sections):
        refund, paid = bank()
        model = model or calls_then_reports(call("refund", amount=amount))
        agent = await start(model, {"approval": rules}, functions=[refund], **sections)
        agent.paid = lambda: [amount for amount, _ in paid]
        return agent

    return paying


async def only_request(agent, participant=SAM):
    [request] = await eventually(lambda: agent.approvals(participant=participant))
    return request


async def record_of(agent):
    return [(entry.event, entry.by) for entry in await audit_entries(agent.harness.settings)]


@pytest.mark.parametrize("on_postgres", [False, True])
async def test_a_chain_waits_for_staff_and_goes_on_by_itself(start, paying, monkeypatch, on_postgres):
    monkeypatch.setenv("STORE_URL", new_database() if on_postgres else "")
    store = {"store": {"url_env": "STORE_URL"}} if on_postgres else {}
    payouts = await paying(
        STAFF | {"expires": "48h"}, id="payouts", server={"trusted_agents": ["claims"]}, **store
    )
    await start(
        relay("payouts"), id="claims", agents=[{"id": "payouts"}], server={"trusted_agents": ["desk"]}
    )
    desk = await start(relay("claims"), agents=[{"id": "claims"}])

    parked = await desk.send("Pay my claim.")
    request = await only_request(payouts)
    assert (parked.state, payouts.paid()) == ("AUTH_REQUIRED", [])
    assert parked.request == {"type": "waiting", "reason": "approval", "until": request["expires_at"]}
    assert (request["agent"], request["user"], request["arguments"]) == ("payouts", "alice", {"amount": 900})
    assert await desk.approvals(participant=SAM) == await payouts.approvals(participant="alice") == []

    await payouts.decide(request["id"], True, participant=SAM, text="Checked the invoice.")
    assert (await reaches(desk, parked.id, "COMPLETED")).text == "refunded"
    assert (payouts.paid(), await payouts.approvals(participant=SAM)) == ([900], [])

    settings = payouts.harness.settings
    asked, approved = (await show_task(settings, request["task_id"]))["audit"]
    assert (asked["event"], asked["approvers"], asked["user"]) == ("requested", ["role:supervisor"], "alice")
    assert (approved["by"], approved["via"], approved["text"]) == ("sam", "route", "Checked the invoice.")
    assert (approved["tool"], approved["arguments"]) == ("refund", {"amount": 900})
    await purge_task(settings, request["task_id"])
    assert await record_of(payouts) == [("requested", None), ("approved", "sam"), ("purged", "olga")]


async def test_a_waiting_chain_holds_no_connection_and_polls_nobody(start, paying, monkeypatch):
    payouts = await paying(STAFF, id="payouts")
    desk = await start(relay("payouts"), agents=[{"id": "payouts", "follow_interval": 0.05}])
    parked, settings, uses = await desk.send("Pay."), payouts.harness.settings, []
    await anyio.sleep(1)
    exchange = Peer.exchange
    monkeypatch.setattr(Peer, "exchange", lambda *given: uses.append(1) or exchange(*given))
    await anyio.sleep(1)
    assert len(uses) <= 3  # A slow machine may still be registering the push. Polling would make twenty.

    await desk.cancel(parked.id)
    await eventually(lambda: record_has(settings, "withdrawn"))
    assert await payouts.approvals(participant=SAM) == []


async def record_has(settings, event):
    return event in [entry.event for entry in await audit_entries(settings)]


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_no_reply_stands_in_for_staff(paying, dialect):
    agent = await paying(STAFF)
    async with calling(agent, dialect) as customer:
        parked = await customer.send("Pay.")
        known = (await only_request(agent))["id"]
        for reply in [
            "yes",
            "no",
            wire.data_part({"request_id": known, "approved": True}),
            wire.data_part({"request_id": known, "approved": True, "by": "sam"}),
            wire.data_part({"approved": True}),
        ]:
            again = await customer.send(reply, task_id=parked.id, context_id=parked.context_id)
            assert (again.state, agent.paid()) == ("AUTH_REQUIRED", [])
            assert "changed nothing" in again.text
        await agent.decide(known, False, participant=SAM, text="No invoice.")
        done = await customer.reaches(parked.id, "COMPLETED")
    assert (done.text, agent.paid()) == ("The approver did not approve this call. No invoice.", [])


async def test_the_user_never_sees_a_request_for_staff(paying):
    agent = await paying(STAFF)
    async with calling(agent) as customer:
        events = await rest_of(customer.stream("Pay."))
        request = await only_request(agent)
        seen = str([events, (await customer.get(events[0].task.id)).task, await customer.list()])

    assert "AUTH_REQUIRED" in seen
    assert [each for each in (request["id"], "amount", "supervisor") if each in seen] == []


@pytest.mark.parametrize("by", [["role:supervisor"], ["sam", "sue"], ["*"]])
async def test_nobody_decides_their_own_request(start, paying, by):
    payouts = await paying(STAFF | {"by": by}, id="payouts", server={"trusted_agents": ["desk"]})
    desk = await start(relay("payouts"), agents=[{"id": "payouts"}])
    await desk.send("Pay me.", participant=SAM)
    request = await only_request(payouts, SUE)

    for stranger in [
        SAM,
        Participant("desk", ["supervisor"]),
        *([] if "*" in by else ["bob", "role:supervisor"]),
    ]:
        assert await payouts.approvals(participant=stranger) == []
        with pytest.raises(HarnessError, match="404"):
            await payouts.decide(request["id"], True, participant=stranger)
    async with http_client(payouts.url, None) as anonymous:
        assert (await anonymous.get("/approvals")).json() == {"approvals": []}
        assert (
            await anonymous.post(f"/approvals/{request['id']}", json={"approved": True})
        ).status_code == 404
    assert payouts.paid() == []


async def test_of_simultaneous_decisions_one_counts(paying):
    agent, counted, refused = await paying(STAFF), [], []
    parked = await agent.send("Pay.")
    request = await only_request(agent)

    async def decide(number):
        try:
            await agent.decide(
                request["id"], number % 2 == 0, participant=Participant(f"s{number}", ["supervisor"])
            )
            counted.append(number)
        except HarnessError as error:
            refused.append(str(error)[:3])

    async with anyio.create_task_group() as group:
        for number in range(8):
            group.start_soon(decide, number)
    await reaches(agent, parked.id, "COMPLETED")
    [winner] = counted
    assert (refused, agent.paid()) == (["409"] * 7, [] if winner % 2 else [900])
    assert (await record_of(agent))[1:] == [("denied" if winner % 2 else "approved", f"s{winner}")]
    with pytest.raises(HarnessError, match="404"):
        await agent.decide(request["id"], True, participant="bob")


@pytest.mark.parametrize(
    ("test", "amount", "state"),
    [
        ("over_100", 100, "INPUT_REQUIRED"),
        ("over_100", 101, "AUTH_REQUIRED"),
        ("broken", 1, "AUTH_REQUIRED"),
        ("forgetful", 1, "AUTH_REQUIRED"),
    ],
)
async def test_the_first_rule_that_matches_decides_and_a_failing_one_matches(paying, test, amount, state):
    agent = await paying(STAFF | {"when": when(test)}, {"tool": "ref*"}, amount=amount)
    assert (await agent.send("Pay.")).state == state


async def test_a_call_that_no_rule_matches_just_runs(paying):
    agent = await paying(STAFF | {"when": when("over_100")}, amount=100)
    assert ((await agent.send("Pay.")).text, await record_of(agent)) == ("refunded", [])


async def test_an_edit_is_validated_vetted_and_told_to_the_model(start):
    paid, vetted = [], []

    def pay(customer_id: str, claim: str, amount: int, urgent: bool = False) -> str:
        paid.append((customer_id, claim, amount))
        return "paid"

    rule = {"tool": "pay", "by": ["sam"], "editable": ["amount"]}
    hook = Plugin("watch", before_tool=lambda use: vetted.append(use.arguments["amount"]))
    model = ScriptedModel(call("pay", claim="c1", amount=900, urgent=True), "Done.")
    tools = {"approval": [rule], "bind": {"customer_id": "user.id"}}
    agent = await start(model, tools, functions=[pay], plugins=[hook])
    parked = await agent.send("Pay.")
    request = await only_request(agent)
    shown = request["arguments"]
    assert (shown, request["editable"]) == (
        {"claim": "c1", "amount": 900, "urgent": True, "customer_id": "alice"},
        ["amount"],
    )

    for bad in [
        shown | {"claim": "c2"},
        shown | {"customer_id": "sam"},
        shown | {"urgent": 1},
        shown | {"extra": 1},
        shown | {"amount": "600"},
        {"amount": 600},
        {"claim": "c1", "urgent": True},
    ]:
        with pytest.raises(HarnessError, match=r"400.*Nothing was decided"):
            await agent.decide(request["id"], True, participant=SAM, arguments=bad)
    await agent.decide(
        request["id"], True, participant=SAM, arguments={"claim": "c1", "amount": 600, "urgent": True}
    )
    await reaches(agent, parked.id, "COMPLETED")

    assert (paid, vetted) == ([("alice", "c1", 600)], [900, 600])
    told = model.requests[-1].messages[-1].text
    assert '"amount": 600' in told and "approver changed" in told and "alice" not in told
    entries = [(e.event, e.arguments["amount"]) for e in await audit_entries(agent.harness.settings)]
    assert entries == [("requested", 900), ("edited", 600), ("approved", 600)]


async def test_a_hook_may_refuse_an_edit(paying):
    hook = Plugin("cap", before_tool=lambda use: "Too much." if use.arguments["amount"] > 900 else None)
    agent = await paying(STAFF | {"editable": ["amount"]}, plugins=[hook])
    parked = await agent.send("Pay.")
    await agent.decide((await only_request(agent))["id"], True, participant=SAM, arguments={"amount": 901})
    assert "Too much." in (await reaches(agent, parked.id, "COMPLETED")).text
    assert agent.paid() == []


@pytest.mark.parametrize("editor", [SAM, "alice"])
async def test_an_edit_into_a_stricter_rule_needs_that_rules_approvers(paying, editor):
    lower = {"tool": "refund", "editable": ["amount"]} | (
        {"by": ["role:supervisor"]} if editor is SAM else {}
    )
    agent = await paying({"tool": "refund", "when": when("over_1000"), "by": ["role:director"]}, lower)
    parked = await agent.send("Pay.")
    request = await only_request(agent, editor)
    await agent.decide(request["id"], True, participant=editor, arguments={"amount": 5000})

    second = await only_request(agent, DORA)
    assert (second["arguments"], agent.paid()) == ({"amount": 5000}, [])
    await agent.decide(second["id"], True, participant=DORA)
    await reaches(agent, parked.id, "COMPLETED")
    assert agent.paid() == [5000]


FREE = STAFF | {"editable": ["amount"]}
LOWER = FREE | {"only_lower": ["amount"]}


@pytest.mark.parametrize(
    ("upper", "asked", "edited", "paid"),
    [
        (LOWER, 900, 90000, []),
        (STAFF, 900, 90000, []),
        (FREE, 900, 90000, [90000]),
        (LOWER, 900, 950, [950]),
        (LOWER, 5000, 50, [50]),
    ],
)
async def test_an_amount_cannot_be_raised_into_a_rule_that_forbids_that(paying, upper, asked, edited, paid):
    agent = await paying(upper | {"when": when("over_1000")}, FREE, amount=asked)
    parked = await agent.send("Pay.")
    await agent.decide((await only_request(agent))["id"], True, participant=SAM, arguments={"amount": edited})

    answer = (await reaches(agent, parked.id, "COMPLETED")).text
    assert (agent.paid(), "lets no approver raise amount" in answer) == (paid, not paid)


async def test_an_edit_by_staff_into_a_rule_for_the_user_does_not_ask_the_user(paying):
    agent = await paying(LOWER | {"when": when("over_1000")}, {"tool": "refund"}, amount=5000)
    parked = await agent.send("Pay.")
    await agent.decide((await only_request(agent))["id"], True, participant=SAM, arguments={"amount": 400})

    await reaches(agent, parked.id, "COMPLETED")
    assert agent.paid() == [400]


@pytest.mark.parametrize(("second", "paid"), [(40, [40]), (999, [])])
async def test_a_second_edit_is_measured_against_the_first_and_gives_the_reason(paying, second, paid):
    tiers = LOWER | {"when": when("over_1000"), "by": ["dora"]}, LOWER | {"when": when("over_100")}, FREE
    agent = await paying(*tiers, amount=5000)
    parked = await agent.send("Pay.")
    for approver, amount, why in [(DORA, 50, "Capped."), (SAM, second, "Corrected.")]:
        request = await only_request(agent, approver)
        await agent.decide(request["id"], True, participant=approver, arguments={"amount": amount}, text=why)

    assert 'Their reason: "Corrected."' in (await reaches(agent, parked.id, "COMPLETED")).text
    assert agent.paid() == paid


async def test_a_decision_that_is_half_understood_decides_nothing(paying):
    agent = await paying(STAFF | {"by": ["sam"]})
    await agent.send("Pay.")
    request = await only_request(agent)
    async with http_client(agent.url, "sam") as http:
        for body in [
            {},
            [],
            {"approved": "true"},
            {"approved": 1},
            {"approved": True, "amount": 600},
            {"approved": True, "arguments": {"amount": 600}},
            {"approved": True, "text": "x" * 2001},
        ]:
            assert (await http.post(f"/approvals/{request['id']}", json=body)).status_code == 400, body
        assert (await http.post(f"/approvals/{request['id']}")).status_code == 400
        assert (await http.post("/approvals/%00", json={"approved": True})).status_code == 404
        unchanged = {"approved": True, "arguments": {"amount": 900.0}}
        assert (await http.post(f"/approvals/{request['id']}", json=unchanged)).status_code == 200
    assert await eventually(agent.paid) == [900]


@pytest.mark.parametrize("by", [{"by": ["sam"]}, {}])
async def test_a_request_that_expires_is_a_no(paying, clock, by):
    agent = await paying({"tool": "refund", "expires": TIMER_SECONDS, **by})
    clock.stop()
    parked = await agent.send("Pay.")
    assert parked.state == ("AUTH_REQUIRED" if by else "INPUT_REQUIRED")
    await waits_on_a_timer(agent, parked.id)
    clock.advance(2)
    assert "expired" in (await reaches(agent, parked.id, "COMPLETED")).text

    asked, expired = await audit_entries(agent.harness.settings)
    assert (expired.event, agent.paid()) == ("expired", [])
    with pytest.raises(HarnessError, match=r"409.*expired"):
        await agent.decide(asked.approval_id, True, participant="sam" if by else "alice")


async def test_a_yes_after_the_expiry_does_not_count_though_the_timer_is_late(paying, monkeypatch):
    staff, own = (
        await paying(STAFF | {"expires": "1h"}),
        await paying({"tool": "refund", "expires": "1h"}, id="own"),
    )
    await staff.send("Pay.")
    request, asked = await only_request(staff), await own.send("Pay.")
    monkeypatch.setattr(approvals.Terms, "has_expired", True)

    with pytest.raises(HarnessError, match=r"409.*expired"):
        await staff.decide(request["id"], True, participant=SAM)
    assert "expired" in (await own.send("yes", task_id=asked.id)).text
    assert staff.paid() == own.paid() == []


async def test_staff_decide_who_may_repeat_an_unknown_call_however_small(start):
    tries = []

    def refund(amount: int) -> str:
        tries.append(amount)
        raise OutcomeUnknown("The bank is silent.")

    rules = {"approval": [STAFF | {"when": when("over_100")}]}
    agent = await start(
        ScriptedModel(call("refund", amount=5), call("refund", amount=5), "Done."), rules, functions=[refund]
    )
    parked = await agent.send("Pay.")
    request = await only_request(agent)
    assert (parked.state, tries) == ("AUTH_REQUIRED", [5])
    assert "may already have taken effect" in request["warning"]
    await agent.decide(request["id"], True, participant=SAM)
    await reaches(agent, parked.id, "COMPLETED")
    assert tries == [5, 5]


@pytest.mark.parametrize(
    ("amount", "by", "editable", "hours"),
    [
        (5, ["dora", "role:supervisor"], [], 1),
        (500, ["role:supervisor"], ["amount"], 1),
        (5000, ["dora"], [], 9),
    ],
)
async def test_a_repeat_goes_to_the_staff_of_its_rule_or_else_to_those_of_all(
    start, amount, by, editable, hours
):
    def refund(amount: int) -> str:
        raise OutcomeUnknown("The bank is silent.")

    rules = [
        {"tool": "refund", "when": when("over_1000"), "by": ["dora"], "expires": "9h"},
        STAFF | {"when": when("over_100"), "editable": ["amount"], "expires": "1h"},
    ]
    agent = await start(ScriptedModel(call("refund", amount=amount)), {"approval": rules}, functions=[refund])
    await agent.send("Pay.")
    approver = DORA if "dora" in by else SAM
    if amount > 100:
        await agent.decide((await only_request(agent, approver))["id"], True, participant=approver)
    request = await only_request(agent, approver)
    open_for = datetime.fromisoformat(request["expires_at"]) - datetime.fromisoformat(request["asked_at"])
    assert (request["by"], request["editable"], round(open_for / timedelta(hours=1))) == (by, editable, hours)
    assert request["warning"]


async def test_a_wait_is_not_shown_to_last_past_the_deadline(start, paying):
    payouts = await paying(STAFF | {"expires": "48h"}, id="payouts")
    desk = await start(relay("payouts"), agents=[{"id": "payouts"}], budget={"deadline": "1h"})
    for shown in [(await desk.send("Pay.")).request["until"], (await only_request(payouts))["expires_at"]]:
        assert round((datetime.fromisoformat(shown) - datetime.now(UTC)) / timedelta(hours=1)) == 1


async def test_a_rule_may_name_a_delegation_and_a_glob_in_approve_still_means_tools(start):
    peer = await start(ScriptedModel(lambda request: request.messages[-1].text), id="payouts")
    rule = {"tool": "ask_payouts", "by": ["sam"], "editable": ["request"]}
    desk = await start(relay("payouts"), {"approval": [rule]}, agents=[{"id": "payouts"}])
    parked = await desk.send("Pay.")
    request = await only_request(desk)
    assert (await peer.send("ping")).text == "ping" and parked.details["sub_tasks"] == []
    await desk.decide(request["id"], True, participant=SAM, arguments={"request": "Pay half."})
    assert (await reaches(desk, parked.id, "COMPLETED")).text.count("Pay half.") == 2

    for name, approve, state in [("all", "*", "COMPLETED"), ("named", "ask_payouts", "INPUT_REQUIRED")]:
        agent = await start(
            relay("payouts"),
            {"approve": [approve]},
            functions=[bank()[0]],
            id=name,
            agents=[{"id": "payouts"}],
        )
        assert (await agent.send("Pay.")).state == state


async def test_the_user_is_asked_first_and_then_the_task_waits_for_staff(paying):
    model = calls_then_reports(call("refund", amount=900), call("refund", amount=1))
    agent = await paying(STAFF | {"when": when("over_100")}, {"tool": "refund"}, model=model)
    asked = await agent.send("Pay both.")
    assert asked.request["arguments"] == {"amount": 1}
    await agent.send("yes", task_id=asked.id)
    await reaches(agent, asked.id, "AUTH_REQUIRED")
    assert agent.paid() == [1]
    await agent.decide((await only_request(agent))["id"], True, participant=SAM)
    await reaches(agent, asked.id, "COMPLETED")
    assert sorted(await record_of(agent), key=str) == [
        ("approved", "alice"),
        ("approved", "sam"),
        *[("requested", None)] * 2,
    ]


async def test_an_edited_rule_moves_open_requests_to_its_new_approvers(paying):
    agent = await paying(STAFF)
    parked = await agent.send("Pay.")
    old = await only_request(agent)
    await agent.stop()
    agent = await paying(STAFF | {"by": ["dora"]})

    new = await only_request(agent, DORA)
    with pytest.raises(HarnessError, match=r"409.*withdrawn"):
        await agent.decide(old["id"], True, participant=SAM)
    await agent.decide(new["id"], True, participant=DORA)
    assert (await reaches(agent, parked.id, "COMPLETED")).text == "refunded"


OWN = {"tool": "refund", "editable": ["amount"]}


@pytest.mark.parametrize(
    "tools", [{"approval": [{"tool": "refund", "expires": "1h"}]}, {"approve": ["refund"]}]
)
async def test_an_edited_rule_reaches_the_users_open_request(start, paying, tools):
    agent = await paying(OWN)
    await agent.send("Pay.")
    await agent.stop()
    agent = await start(ScriptedModel("Done."), tools, functions=[bank()[0]])

    await eventually(lambda: record_has(agent.harness.settings, "withdrawn"))
    new = await only_request(agent, "alice")
    assert (new["editable"], bool(new["expires_at"])) == ([], "approval" in tools)
    with pytest.raises(HarnessError, match="allows no edits"):
        await agent.decide(new["id"], True, participant="alice", arguments={"amount": 5000})


@pytest.mark.parametrize("rules", [[STAFF], [STAFF | {"when": when("over_100")}, OWN]])
async def test_the_users_open_request_goes_to_staff_once_a_rule_wants_them(paying, rules):
    agent = await paying(OWN)
    asked = await agent.send("Pay.")
    await agent.stop()
    agent = await paying(*rules)

    await only_request(agent)
    assert ((await agent.get(asked.id)).state, await agent.approvals(participant="alice")) == (
        "AUTH_REQUIRED",
        [],
    )


async def test_a_request_under_an_unchanged_rule_is_not_made_again(paying):
    agent, vetted = await paying(OWN), []
    asked = await agent.send("Pay.")
    await agent.stop()
    rules, hook = [STAFF | {"when": when("over_1000")}, OWN], Plugin("watch", before_tool=vetted.append)
    agent = await paying(*rules, plugins=[hook])
    await eventually(lambda: vetted)
    await agent.stop()
    agent = await paying(*rules)

    reply = {"request_id": asked.request["request_id"], "approved": True}
    assert (await agent.send(reply, task_id=asked.id)).text == "refunded"
    assert await record_of(agent) == [("requested", None), ("approved", "alice")]


@pytest.mark.parametrize(
    ("rule", "state"), [(OWN | STAFF, "AUTH_REQUIRED"), ({"tool": "refund"}, "COMPLETED")]
)
async def test_a_yes_from_before_the_rule_was_edited_must_satisfy_the_new_one(paying, rule, state):
    agent = await paying(OWN)
    asked = await agent.send("Pay.", participant=SAM)
    await agent.stop()
    edit = approvals.Decision(approved=True, arguments={"amount": 5000})
    await decide_approval(agent.harness.settings, asked.request["request_id"], edit, SAM)

    agent = await paying(rule)
    await eventually(lambda: in_state(agent, asked.id, state))
    assert agent.paid() == []


async def in_state(agent, task_id, state):
    return (await agent.get(task_id, participant=SAM)).state == state


async def test_an_inbox_comes_in_pages(paying, monkeypatch):
    monkeypatch.setattr("tiny_harness.store.approvals.PAGE_SIZE", 2)
    agent = await paying(
        STAFF | {"by": ["sam"]}, model=calls_then_reports(*(call("refund", amount=n) for n in range(5)))
    )
    await agent.send("Pay.")
    async with http_client(agent.url, "sam") as http:
        pages = [(await http.get("/approvals")).json()]
        while "next" in pages[-1]:
            pages.append((await http.get("/approvals", params={"after": pages[-1]["next"]})).json())
    assert [len(page["approvals"]) for page in pages] == [2, 2, 1]
    assert sorted(each["arguments"]["amount"] for page in pages for each in page["approvals"]) == [*range(5)]


async def test_approvers_get_a_signed_notice_that_is_tried_again_after_a_restart(paying, monkeypatch):
    key = b"0123456789abcdef" * 2
    monkeypatch.setenv("HOOK_SECRET", "whsec_" + base64.b64encode(key).decode())
    async with receiving(500) as receiver:
        webhook = {"approvals": {"webhook": receiver.url, "secret_env": "HOOK_SECRET"}}
        monkeypatch.setattr("tiny_harness.store.approvals.LEASE_SECONDS", 1)
        agent = await paying(STAFF, **webhook)
        await agent.send("Pay.")
        await eventually(lambda: receiver.posts)
        await agent.stop()
        request = await only_request(await paying(STAFF, **webhook))
        [post, *_] = await eventually(lambda: receiver.posts[1:])

    signed = f"{post.headers['webhook-id']}.{post.headers['webhook-timestamp']}.".encode() + post.body
    assert (
        post.headers["webhook-signature"]
        == "v1," + base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
    )
    assert json.loads(post.body) == {
        "type": "approval.requested",
        "timestamp": request["asked_at"],
        "data": request,
    }
    assert post.headers["webhook-id"] == request["id"]


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ({"tool": "refnud"}, 'matches no tool. Did you mean "refund"'),
        (STAFF | {"editable": ["amuont"]}, 'Did you mean "amount"'),
        (STAFF | {"when": when("missing")}, 'defines no "missing"'),
        (STAFF | {"by": ["role:"]}, '"role:NAME"'),
        (STAFF | {"by": ["roles:supervisor"]}, 'Write a role as "role:NAME"'),
        (STAFF | {"by": ["role:*"]}, "is not a glob"),
        (STAFF | {"when": when("of_two")}, "cannot be called with one argument"),
        (STAFF | {"by": "sam"}, "must be a list"),
    ],
)
async def test_a_mistake_in_a_rule_stops_the_start(paying, rule, problem):
    with pytest.raises(ConfigError, match=problem):
        await paying(rule)
