"""The approver's inbox and the operator's pages."""

import re

import anyio
import httpx
import pytest
from playwright.async_api import expect
from starlette.applications import Starlette

from tests.support.browser import button, change_identity, lose_the_answer
from tests.support.files import ACCEPTS, PHOTO, obedient, order
from tests.support.waiting import eventually, reaches
from tiny_harness import File, ModelError, OutcomeUnknown, Reply, operator_routes
from tiny_harness.task.transcript import Usage
from tiny_harness.testing import ScriptedModel, call

pytestmark = pytest.mark.long
CLAIM = 2**60 + 1
# Within the page and not the window, because Playwright scrolls while it waits for a button.
PLACE = "card => [card.offsetTop, card.offsetHeight]"
# Playwright's own clock would stay set for the other tests of the window.
YEARS_LATER = "() => { Date.now = () => Date.UTC(2100) }"


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def payouts(start, me, paid):
    def pay(claim: int, amount: float) -> str:
        """Pay a claim."""
        paid.append((claim, amount))
        if amount == 13:
            raise OutcomeUnknown("The bank hung up.")
        return '{"receipt": "R-1"}'

    def answer(request):
        last = request.messages[-1]
        if last.text == "fail" and not paid:
            return ModelError("The model is away.")
        if last.kind == "result" or not last.text.isdigit():
            return f"Heard {last.text}"
        return Reply(
            calls=(call("pay", claim=CLAIM, amount=int(last.text)),), usage=Usage(90, 10, cost_usd=0.25)
        )

    rule = {"tool": "pay", "by": [me], "editable": ["amount"], "only_lower": ["amount"], "expires": "2h"}
    server = {"ui": True, "operators": [me]}
    return await start(ScriptedModel(answer), {"approval": [rule]}, functions=[pay], server=server)


async def test_an_approver_edits_denies_and_sees_what_others_decided(payouts, page, me, paid):
    edited, denied, withdrawn = [await payouts.send(amount) for amount in ("900", "800", "700")]
    await page.goto(f"{payouts.url}/ui")
    await page.get_by_role("link", name="Approvals 3").click()
    first, second, third = (page.get_by_role("region", name="Approval of pay").nth(n) for n in range(3))
    await expect(first).to_contain_text(re.compile(f"for alice.*{CLAIM}.*only be lowered.*Expires in 1 h 5"))
    place = await third.evaluate(PLACE)

    await second.get_by_label("Reason").fill("Not covered.")
    await button(second, "Deny").click()
    await expect(second.get_by_role("status")).to_have_text("You denied it.")
    assert "Not covered." in (await reaches(payouts, denied.id, "COMPLETED")).text
    await payouts.cancel(withdrawn.id)
    await expect(third.get_by_role("status")).to_have_text("It was decided or withdrawn elsewhere.")
    await expect(third).to_contain_text("Shown as it was asked")
    assert await third.evaluate(PLACE) == place

    for wrong in ("1,000", "", '"600"'):
        await first.get_by_label("amount").fill(wrong)
        await button(first, "Approve with changes").click()
        await expect(first.get_by_role("alert")).to_contain_text("Write amount as a plain number")
    await first.get_by_label("amount").fill("1e999")
    await button(first, "Approve with changes").click()
    await expect(first.get_by_role("alert")).to_contain_text("arguments is wrong")
    await first.get_by_label("amount").fill("600.5")
    await first.get_by_role("link", name="Open the whole chain").click()
    await expect(page.locator("summary")).to_be_visible()
    await page.go_back()
    await button(first, "Approve with changes").click()
    await reaches(payouts, edited.id, "COMPLETED")
    assert paid == [(CLAIM, 600.5)]


@pytest.fixture
async def inbox(start, page, me, paid):
    """Two requests with an amount that is text, and the card of the first."""

    def pay(amount: str, memo: str) -> str:
        """Pay."""
        paid.append(amount)

    def answer(request):
        last = request.messages[-1]
        return (
            "Done."
            if last.kind == "result"
            else call("pay", amount=last.text, memo="A line.\n" * 14 + "End.")
        )

    rules = {"approval": [{"tool": "pay", "by": [me], "editable": ["amount", "memo"]}]}
    agent = await start(ScriptedModel(answer), rules, functions=[pay], server={"ui": True})
    tasks = [await agent.send(amount) for amount in ("900.00", "7777.00")]
    await page.goto(f"{agent.url}/ui/#/~approvals")
    card = page.get_by_role("region", name="Approval of pay").first
    await expect(button(card, "Approve")).to_be_enabled()
    return agent, tasks[0], card


async def test_a_card_that_closes_with_an_edit_and_an_error_moves_no_other(inbox, page):
    agent, task, card = inbox
    await card.get_by_label("memo").fill("Short.")
    await card.get_by_label("amount").fill("")
    await button(card, "Approve with changes").click()
    await expect(card.get_by_role("alert")).to_contain_text("Write amount as a plain number")
    following = page.get_by_role("region", name="Approval of pay").last
    place = await following.evaluate(PLACE)

    await agent.cancel(task.id)

    await expect(card.get_by_role("status")).to_contain_text("This tab's edit was not used.")
    await expect(card.get_by_label("memo")).to_have_value("Short.")
    await expect(card.get_by_label("memo")).to_have_css("text-decoration-line", "line-through")
    assert await following.evaluate(PLACE) == place


async def test_a_card_waits_for_the_answer_to_its_own_decision(inbox, page, paid):
    go = anyio.Event()

    async def delay_the_answer(route):
        response = await route.fetch()
        await go.wait()
        await route.fulfill(response=response)

    agent, task, card = inbox
    await page.route(f"{agent.url}/approvals/*", delay_the_answer)
    await card.get_by_label("amount").fill("300")
    await button(card, "Approve with changes").click()
    await reaches(agent, task.id, "COMPLETED")
    await agent.send("5")
    await expect(page.get_by_role("region", name="Approval of pay")).to_have_count(3)

    await expect(card.get_by_role("status")).to_have_count(0)
    go.set()
    await expect(card.get_by_role("status")).to_have_text("You approved it, with changes.")
    assert paid == ["300"]


async def test_an_edit_survives_a_reload_and_stays_when_its_decision_gets_no_answer(inbox, page, paid):
    agent, task, card = inbox
    await card.get_by_label("Reason").fill("Less the excess.")
    await card.get_by_label("amount").fill(" 900.00 ")
    await expect(card).to_contain_text("Asked for: 900.00")
    await expect(button(card, "Approve")).to_be_visible()
    await card.get_by_label("amount").fill(" 300.00 ")
    await page.reload()
    await expect(card.get_by_label("Reason")).to_have_value("Less the excess.")
    await page.route(f"{agent.url}/approvals/*", lose_the_answer)

    await button(card, "Approve with changes").click()

    await expect(card.get_by_role("status")).to_contain_text(
        "your approval with amount 300.00, which may have"
    )
    await expect(card.get_by_label("amount")).to_have_value(" 300.00 ")
    await reaches(agent, task.id, "COMPLETED")
    assert paid == ["300.00"]


async def test_a_request_that_expires_says_so(start, page, me):
    rule = {"tool": "pay", "by": [me], "expires": "1h"}

    def pay() -> str:
        """Pay."""

    agent = await start(
        ScriptedModel(call("pay")), {"approval": [rule]}, functions=[pay], server={"ui": True}
    )
    task = await agent.send("Pay")
    await page.goto(f"{agent.url}/ui/#/~approvals")
    await expect(button(page, "Approve")).to_be_enabled()

    await page.evaluate(YEARS_LATER)
    await expect(page.locator(".fine")).to_have_text("Expired")
    await agent.cancel(task.id)
    await expect(page.get_by_role("status")).to_have_text(
        "It has expired, unless it was decided elsewhere first."
    )


async def test_a_request_that_was_decided_in_time_never_says_that_it_expired(payouts, page, me):
    await payouts.send("900")
    await page.goto(f"{payouts.url}/ui/#/~approvals")
    await page.get_by_label("amount").fill("300")
    [request] = await payouts.approvals(participant=me)
    await payouts.decide(request["id"], True, participant=me)
    status = page.get_by_role("status").first
    await expect(page.locator(".fine")).to_contain_text("What was decided is not shown")

    await page.evaluate(YEARS_LATER)
    await payouts.send("5")

    await expect(page.get_by_role("region", name="Approval of pay")).to_have_count(2)
    await expect(status).to_contain_text("It was decided or withdrawn elsewhere.")


async def test_a_decision_whose_page_was_left_may_have_counted(payouts, page, paid):
    held = []
    await payouts.send("900")
    await page.goto(f"{payouts.url}/ui/#/~approvals")
    await page.route(f"{payouts.url}/approvals/*", lambda route: held.append(route))
    await page.get_by_label("amount").fill("300")
    await button(page, "Approve with changes").click()
    await page.get_by_role("link", name="Open the whole chain").click()
    await expect(page.locator("summary")).to_be_visible()
    await page.go_back()
    await expect(button(page, "Approve with changes")).to_be_enabled()

    await eventually(lambda: held)
    await held[0].continue_()

    await expect(page.get_by_role("status")).to_have_text(
        "It is closed. You got no answer to your approval with amount 300, which may have counted."
    )
    await eventually(lambda: paid == [(CLAIM, 300)])


async def test_a_second_decision_hides_neither_the_first_nor_the_outcome(inbox, page, paid):
    agent, task, card = inbox
    async with page.expect_event("requestfailed"):
        await page.route(f"{agent.url}/approvals", lambda route: route.abort())
    await page.route(f"{agent.url}/approvals/*", lose_the_answer, times=1)
    await card.get_by_label("amount").fill("800")
    await button(card, "Approve with changes").click()
    await expect(card.get_by_role("alert")).to_contain_text("may not have arrived")

    await card.get_by_label("amount").fill("200")
    await button(card, "Deny").click()

    await expect(card.get_by_role("status")).to_contain_text(
        "already approved, so your reply changed nothing. You got no answer to your approval with amount 800,"
    )
    await expect(card.get_by_label("amount")).to_have_css("text-decoration-line", "line-through")
    await reaches(agent, task.id, "COMPLETED")
    assert paid == ["800"]


async def test_an_edit_survives_a_change_of_identity_and_back_and_then_a_reload(inbox, page, me):
    _, _, card = inbox
    await card.get_by_label("amount").fill("300")
    await change_identity(page, participant="kim")
    await expect(page.get_by_text("Nothing waits for your decision.")).to_be_visible()
    await change_identity(page, participant=me)
    await expect(card.get_by_label("amount")).to_have_value("300")

    await page.reload()

    await expect(card.get_by_label("amount")).to_have_value("300")


async def test_an_operator_filters_retries_settles_and_cancels(payouts, page, me, paid):
    async def open_only(chip):
        await page.get_by_role("navigation").get_by_role("link", name="All tasks").click()
        await expect(rows).not_to_have_count(1)
        await page.get_by_role("button", name=chip).click()
        await expect(rows).to_have_count(1)
        await rows.click()

    await payouts.send("fail", participant="bob")
    unknown = await payouts.send("13")
    await payouts.decide((await payouts.approvals(participant=me))[0]["id"], True, participant=me)
    await reaches(payouts, unknown.id, "COMPLETED")
    waiting = await payouts.send("900")
    await page.goto(f"{payouts.url}/ui/#/~tasks")
    rows = page.get_by_role("list", name="Tasks").get_by_role("link")
    states = page.get_by_role("group", name="State").get_by_role("button")
    await expect(states).to_have_text(["Needs an approver 1", "Completed 1", "Failed 1"])
    await page.get_by_label("User").fill("bob")
    await page.keyboard.press("Enter")
    await expect(states).to_have_text(["Failed 1"])
    await page.reload()
    await expect(rows).to_have_count(1)

    await open_only("Task failed 1")
    await button(page, "Retry").click()
    await button(page, "Confirm").click()
    await expect(page.locator(".node").last).to_contain_text("Heard fail")
    await expect(button(page, "Retry")).to_have_count(0)

    await open_only("Outcome unknown 1")
    await expect(page.locator("details")).to_contain_text(
        re.compile(f"{CLAIM}.*hung up.*100 tokens, \\$0.2500", re.S)
    )
    await button(page, "It happened").click()
    await page.get_by_label("What you found").fill("It is on the statement.")
    await button(page, "Confirm").click()
    await expect(page.locator("summary")).to_contain_text("found to have happened")

    await open_only("An approval 1")
    await button(page, "Cancel task").dblclick()
    assert (await payouts.get(waiting.id)).state == "AUTH_REQUIRED"
    await button(page, "Confirm").click()
    await expect(page.locator("summary")).to_contain_text("did not run")
    assert paid == [(CLAIM, 13)]


async def test_a_settlement_below_reaches_the_customers_chat(start, new_tab, me):
    def pay() -> str:
        """Pay."""
        raise OutcomeUnknown("The bank hung up.")

    server = {"ui": True, "operators": ["olga"]}
    below = await start(ScriptedModel(call("pay"), "Unsure."), [pay], id="below", server=server)
    model = ScriptedModel(call("ask_below", request="Pay."), "Unsure.")
    desk = await start(model, server=server, agents=[{"id": "below", "url": below.url}])
    task = await desk.send("Pay", participant=me)
    page = await new_tab(f"{desk.url}/ui/#/desk/{task.context_id}")
    await expect(page.locator(".notice.unknown")).to_be_visible()

    app = Starlette(routes=operator_routes(desk.harness, below.harness))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as http:
        path = f"/operator/tasks/{task.details['sub_tasks'][0]['task_id']}/calls/0/settle"
        (
            await http.post(path, json={"happened": False}, headers={"X-Participant-Id": "olga"})
        ).raise_for_status()

    await expect(page.locator(".steps")).to_contain_text("found not to have happened")
    await expect(page.locator(".notice.unknown")).to_have_count(0)


async def test_a_customer_has_neither_page(payouts, page):
    task = await payouts.send("900")
    await page.add_init_script('sessionStorage["tiny-harness.participant"] = "alice"')
    await page.goto(f"{payouts.url}/ui/#/~approvals")
    await expect(page.get_by_text("Nothing waits for your decision.")).to_be_visible()
    await expect(page.get_by_role("link", name="All tasks")).to_have_count(0)
    await page.goto(f"{payouts.url}/ui/#/~tasks/{task.id}")
    await expect(page.get_by_role("alert")).to_contain_text("[server] operators")


async def test_an_approver_opens_the_photo_of_a_claim(start, page, me):
    def pay(photo: File) -> str:
        """Pay."""

    rules = {"approval": [{"tool": "pay", "by": [me]}]}
    agent = await start(obedient(), rules, functions=[pay], agent=ACCEPTS, server={"ui": True})
    await agent.send(order("pay", photo=PHOTO.name), files=[PHOTO])
    await page.goto(f"{agent.url}/ui/#/~approvals")
    async with page.expect_download() as started:
        await page.get_by_role("button", name=PHOTO.name).click()
    assert (await (await started.value).path()).read_bytes() == PHOTO.data
    await button(page, "Deny").click()
    await expect(page.get_by_role("button", name=PHOTO.name)).to_be_disabled()
