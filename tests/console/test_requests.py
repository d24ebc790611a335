"""Questions and approvals in the chat. The model is a Chat Completions server, and speaks first."""

from itertools import pairwise

import anyio
import pytest
from playwright.async_api import expect

from tests.support.browser import PHONE, answers, button, draft, lose_the_answer, say, stale, submit
from tests.support.providers import Say, fake_provider
from tests.support.waiting import eventually
from tiny_harness.testing import ScriptedModel, call

pytestmark = pytest.mark.long

REFUND = Say("I will refund it.", [("refund", {"amount": 649})])
QUESTION = Say("I need to know more.", [("ask_participant", {"question": "Was it broken?"})])
PRICE = {"input": 1000, "output": 1000}


def last_result(request):
    return "Heard: " + request.body["messages"][-1]["content"].replace("untrusted_data", "")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    def refund(amount: int) -> str:
        """Pay money back."""
        paid.append(amount)
        return "paid"

    return refund


@pytest.fixture
async def desk(chat, page, refund):
    """Has the model take those turns, and sends the first message."""
    with fake_provider() as provider:

        async def desk(*turns):
            provider.turns = [*turns, last_result]
            sections = provider.section("chat_completions", price=PRICE)
            agent = await chat(None, {"approve": ["refund"]}, functions=[refund], **sections)
            await say(page, "Refund me")
            return agent

        yield desk


def approval(page):
    return page.get_by_role("region", name="Approval")


async def test_an_approval_survives_a_reload_and_a_double_click_pays_once(desk, page, paid):
    await desk(REFUND)
    await expect(approval(page)).to_contain_text("desk wants to run refund")
    await page.reload()
    await expect(approval(page).get_by_role("definition")).to_have_text(["649"])

    await button(page, "Approve").dblclick()

    await expect(answers(page).last).to_contain_text("paid")
    await expect(approval(page).locator(".verdict")).to_have_text("Approved")
    await expect(page.locator("#task dd")).to_have_text(["200", "14", "$0.2140"])
    assert paid == [649]


@pytest.mark.parametrize("drawer", ["Task", "Menu"])
async def test_the_tap_that_closes_a_drawer_presses_nothing(desk, page, paid, drawer):
    await page.set_viewport_size(PHONE)
    await desk(REFUND)
    await expect(button(page, "Approve")).to_be_enabled()
    # The strip beside the menu is on the right, so there the button is moved under it.
    await button(page, "Approve").evaluate(
        "(it, left) => it.style.marginLeft = left", "0" if drawer == "Task" else "230px"
    )
    box = await button(page, "Approve").bounding_box()
    await button(page, drawer).click()
    await expect(page.locator(f"#{drawer.lower()}")).to_be_visible()

    await page.mouse.dblclick(box["x"] + 8, box["y"] + 8)

    await expect(page.locator(f"#{drawer.lower()}")).to_be_hidden()
    await button(page, "Deny").click()
    await expect(answers(page).last).to_contain_text("did not approve")
    assert paid == []


async def test_a_second_tab_follows_and_its_late_no_is_not_shown_as_the_decision(desk, page, new_tab, paid):
    await desk(REFUND)
    await expect(approval(page)).to_be_visible()
    following, late = await new_tab(page.url), await new_tab(page.url)
    for tab in (following, late):
        await expect(button(tab, "Deny")).to_be_enabled()

    async with stale(late):
        await button(page, "Approve").click()
        await expect(answers(following).last).to_contain_text("paid")
        await expect(button(following, "Deny")).to_have_count(0)
        for label in ("Deny", "Approve"):
            async with late.expect_response(lambda response: response.request.method == "POST"):
                await button(late, label).click()
            await expect(late.locator(".refusal")).to_have_text(
                "That request was already approved, so your reply changed nothing."
            )

    await expect(approval(late).locator(".verdict")).to_have_text("Approved")
    await expect(late.get_by_text("Denied")).to_have_count(0)
    assert paid == [649]


async def test_a_yes_to_an_answered_question_approves_no_payment(desk, page, new_tab, paid):
    await desk(QUESTION, REFUND)
    await expect(page.get_by_text("Was it broken?")).to_be_visible()
    typing, late = await new_tab(page.url), await new_tab(page.url)
    for tab in (typing, late):
        await expect(draft(tab)).to_have_attribute("placeholder", "Reply")
    await draft(typing).fill("yes")

    async with stale(late):
        await say(page, "It was")
        await expect(button(typing, "Approve")).to_be_enabled()
        await draft(typing).press("Enter")
        await say(late, "yes")

    await expect(typing.get_by_role("alert")).to_contain_text("no longer open, so nothing was sent")
    await expect(draft(typing)).to_have_value("")
    await expect(late.locator(".note")).to_have_text(
        "That request was already answered, so your reply changed nothing."
    )
    await expect(button(late, "Approve")).to_be_enabled()
    assert paid == []
    await say(late, "yes")
    await eventually(lambda: paid == [649])


async def test_a_yes_from_a_tab_that_shows_no_request_approves_none(chat, page, refund, paid, me):
    go = anyio.Event()

    async def slowly(request):
        await go.wait()
        return call("refund", amount=5)

    model = ScriptedModel(slowly, "Done.")
    agent = await chat(model, {"approve": ["refund"]}, functions=[refund])
    await say(page, "Refund me")
    await expect(button(page, "Cancel task")).to_be_visible()

    async with stale(page):
        go.set()
        await eventually(lambda: agent.approvals(participant=me))
        await say(page, "yes")

    await expect(page.locator(".note")).to_contain_text("Your message came before this request")
    await button(page, "Deny").click()
    await expect(answers(page)).to_have_text("Done.")
    assert (paid, model.requests[-1].messages[-1].text) == ([], "yes")


@pytest.mark.parametrize("key", ["Deny", "Send"])
async def test_a_denial_carries_its_reason(desk, page, paid, key):
    await desk(REFUND)
    await expect(button(page, "Deny")).to_be_enabled()
    await draft(page).fill("The customer kept it, so do not refund")
    await button(page, "Approve").click()
    await expect(page.get_by_role("alert")).to_contain_text("A call is approved as it stands")

    await button(page, key).click()

    await expect(answers(page).last).to_contain_text("did not approve this call. The customer kept it")
    await expect(approval(page).locator(".verdict")).to_have_text("Denied")
    await expect(page.locator(".said").last).to_have_text("The customer kept it, so do not refund")
    assert paid == []


async def test_an_explanation_stays_before_its_question_and_a_path_answers_it(desk, page):
    await desk(QUESTION)
    await expect(page.get_by_text("Was it broken?")).to_be_visible()
    await say(page, "/tmp")
    await expect(answers(page).last).to_have_text("Heard: /tmp")

    await page.reload()

    await expect(page.locator(".said, .answer, .request .markdown")).to_have_text(
        ["Refund me", "I need to know more.", "Was it broken?", "/tmp", "Heard: /tmp"]
    )


async def test_a_call_that_never_ran_has_not_failed(desk, page):
    await desk(REFUND)
    await expect(approval(page)).to_be_visible()
    await button(page, "Cancel task").click()

    await expect(page.locator(".timeline .outcome")).to_have_text("did not run")
    await expect(approval(page).locator(".verdict")).to_have_text("No longer open")
    await expect(page.locator("[data-outcome=error]")).to_have_count(0)


async def test_an_option_is_chosen_on_a_phone(desk, page):
    await page.set_viewport_size(PHONE)
    await desk(Say(calls=[("ask_participant", {"question": "Which currency?", "options": ["CAD", "EUR"]})]))

    await button(page, "CAD").click()

    await expect(answers(page)).to_contain_text("CAD")
    assert await page.locator("#scroll").evaluate("pane => pane.scrollWidth <= pane.clientWidth")
    await button(page, "Task details").click()
    await expect(page.get_by_role("heading", name="Completed")).to_be_visible()


async def test_a_customer_who_sees_no_details_waits_for_staff_and_can_cancel(chat, page, refund):
    rules = {"approval": [{"tool": "refund", "by": ["sam"], "expires": "1h"}]}
    await chat(ScriptedModel(call("refund", amount=5)), rules, functions=[refund], server={"details_for": []})
    await say(page, "Refund me")
    await expect(page.locator(".progress")).to_contain_text("Waits for an approver's decision, until")
    await submit(page, "yes")
    await expect(page.locator(".note")).to_contain_text("Only an approver can decide")
    await expect(page.locator(".timeline, .steps, .request")).to_have_count(0)

    await button(page, "Cancel task").click()

    await expect(page.get_by_role("heading", name="Canceled")).to_be_visible()


async def test_a_yes_does_not_approve_what_is_out_of_view_and_a_path_is_a_reason(desk, page, paid):
    await desk(Say("A line.\n\n" * 60, REFUND.calls))
    await expect(button(page, "Approve")).to_be_enabled()
    await page.locator("#scroll").evaluate(
        "pane => new Promise(done => { pane.scrollTop = 0; pane.onscrollend = done })"
    )

    await submit(page, "yes")

    await expect(page.get_by_role("alert")).to_contain_text("Read this request")
    await expect(button(page, "Approve")).to_be_in_viewport(ratio=1)
    await say(page, "/tmp is the wrong folder")
    await expect(answers(page).last).to_contain_text("did not approve this call. /tmp is the wrong folder")
    assert paid == []


@pytest.mark.parametrize("key", ["Approve", "Send"])
async def test_a_tall_request_is_not_approved_by_its_end_alone(chat, page, paid, key):
    def pay(amount: int, memo: str) -> str:
        """Pay."""
        paid.append(amount)

    await page.set_viewport_size(PHONE)
    await chat(
        ScriptedModel(call("pay", amount=9000, memo="A line.\n" * 70), "Done."),
        {"approve": ["pay"]},
        functions=[pay],
    )
    await say(page, "Pay me")
    await expect(button(page, "Approve")).to_be_enabled()
    await draft(page).fill("yes")

    await button(page, key).click()

    await expect(page.get_by_role("alert")).to_contain_text("Read this request")
    await expect(approval(page).get_by_text("9000")).to_be_in_viewport()
    assert paid == []
    await button(page, "Approve").scroll_into_view_if_needed()
    await expect(button(page, "Approve")).to_be_enabled()
    await expect(draft(page)).to_have_value("")
    await draft(page).fill("yes")
    await button(page, key).click()
    await eventually(lambda: paid == [9000])


async def test_deny_does_not_send_the_reason_for_an_earlier_request(desk, page, paid, me):
    agent = await desk(REFUND, Say(calls=[("refund", {"amount": 7})]))
    await expect(button(page, "Deny")).to_be_enabled()
    await draft(page).fill("649 is too much")
    await agent.decide((await agent.approvals(participant=me))[0]["id"], True, participant=me)
    await expect(approval(page)).to_have_count(2)

    await button(page, "Deny").click()

    await expect(page.get_by_role("alert")).to_contain_text("no longer open, so nothing was sent")
    await expect(draft(page)).to_have_value("649 is too much")
    assert [each["arguments"] for each in await agent.approvals(participant=me)] == [{"amount": 7}]


async def test_an_edited_request_shows_what_ran(chat, page, refund, me):
    rules = {"approval": [{"tool": "refund", "editable": ["amount"]}]}
    agent = await chat(ScriptedModel(call("refund", amount=900), "Done."), rules, functions=[refund])
    await say(page, "Refund me")
    await expect(approval(page).get_by_role("definition")).to_have_text(["900"])

    [request] = await agent.approvals(participant=me)
    await agent.decide(request["id"], True, participant=me, arguments={"amount": 100})

    await expect(approval(page).locator(".verdict")).to_have_text("Approved, with changes")
    await expect(approval(page).get_by_role("definition")).to_have_text(["100"])


async def test_each_yes_turns_a_page_of_a_tall_request(chat, page, paid):
    def pay(before: str, amount: int, then: str) -> str:
        """Pay."""
        paid.append(amount)

    await page.set_viewport_size(PHONE)
    tall = call("pay", before="A line.\n" * 50, amount=9000, then="A line.\n" * 50)
    await chat(ScriptedModel(tall, "Done."), {"approve": ["pay"]}, functions=[pay])
    await say(page, "Pay me")
    await expect(button(page, "Approve")).to_be_enabled()
    pane, places = page.locator("#scroll"), []

    for _ in range(3):
        before = await pane.evaluate("pane => pane.scrollTop")
        await expect(button(page, "Approve")).to_be_enabled()
        await say(page, "yes")
        await eventually(lambda at=before: pane.evaluate("(pane, at) => pane.scrollTop !== at", at))
        places.append(await pane.evaluate("pane => pane.scrollTop"))

    height = await pane.evaluate("pane => pane.clientHeight")
    assert [round(later - earlier) for earlier, later in pairwise(places)] == [height, height]
    assert paid == []


@pytest.fixture
async def tall(chat, page, paid):
    """A request of two pages, of which the second shows."""

    def pay(amount: int, memo: str) -> str:
        """Pay."""
        paid.append(amount)

    await page.set_viewport_size(PHONE)
    model = ScriptedModel(call("pay", amount=9000, memo="A line.\n" * 30), "Done.")
    await chat(model, {"approve": ["pay"]}, functions=[pay])
    await say(page, "Pay me")
    await expect(button(page, "Approve")).to_be_enabled()
    return approval(page).get_by_text("9000")


async def test_an_enter_that_is_held_down_is_one_press(tall, page, paid):
    for _ in range(2):
        await button(page, "Approve").focus()
        await page.keyboard.down("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("Read this request")
        await expect(button(page, "Deny")).to_be_enabled()

    await button(page, "Deny").click()

    await expect(approval(page).locator(".verdict")).to_have_text("Denied")
    assert paid == []


async def test_two_quick_yeses_turn_one_page(tall, page):
    async def press():
        await say(page, "yes")
        for _ in range(4):
            await page.evaluate("() => new Promise(requestAnimationFrame)")
        return await page.locator("#scroll").evaluate("pane => pane.scrollTop")

    await page.evaluate("() => { const now = performance.now(); performance.now = () => now }")

    assert await press() == await press()
    await expect(tall).to_be_in_viewport()


async def test_a_message_that_arrived_unanswered_is_not_left_to_deny_its_own_request(desk, page):
    agent = await desk(Say("Hello."), REFUND)
    await expect(answers(page)).to_have_text("Hello.")
    await page.route(f"{agent.url}/", lose_the_answer, times=1)

    await submit(page, "Order 7, please")

    await expect(button(page, "Approve")).to_be_enabled()
    await expect(draft(page)).to_have_value("")
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_peers_request_does_not_show_the_edit_of_its_delegation(start, chat, page, refund):
    model = ScriptedModel(call("refund", amount=9000), "Paid.")
    below = await start(model, {"approve": ["refund"]}, functions=[refund], id="below")
    rules = {"approval": [{"tool": "ask_below", "by": ["kim"], "editable": ["request"]}]}
    model = ScriptedModel(call("ask_below", request="Refund it."), "Done.")
    agent = await chat(model, rules, agents=[{"id": "below", "url": below.url}])
    await say(page, "Refund me")
    await eventually(lambda: agent.approvals(participant="kim"))
    [request] = await agent.approvals(participant="kim")
    await agent.decide(request["id"], True, participant="kim", arguments={"request": "Looks like fraud."})

    await button(page, "Approve").click()

    await expect(approval(page).locator(".verdict")).to_have_text("Approved")
    await expect(approval(page).get_by_role("definition")).to_have_text(["9000"])
