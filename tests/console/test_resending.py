"""A message that got no answer: it runs once, and takes nothing else with it."""

import pytest
from playwright.async_api import expect

from tests.support.browser import answers, button, draft, lose_the_answer, say, stale, submit
from tests.support.files import ACCEPTS
from tests.support.waiting import eventually
from tiny_harness.testing import ScriptedModel

pytestmark = pytest.mark.long


@pytest.fixture
def model():
    return ScriptedModel(lambda request: "Done.")


@pytest.fixture
async def agent(chat, model):
    return await chat(model, agent=ACCEPTS)


@pytest.fixture
def send_unanswered(agent, page):
    async def send_unanswered(text):
        await page.route(f"{agent.url}/", lose_the_answer, times=1)
        await submit(page, text)
        await expect(page.locator(".refusal")).to_contain_text("may not have arrived")

    return send_unanswered


async def attach(page, name, data):
    await page.locator("#files").set_input_files({"name": name, "mimeType": "text/csv", "buffer": data})
    await expect(button(page, f"Remove {name}").last).to_be_visible()


async def send_again(page):
    await draft(page).press("Enter")
    await expect(answers(page)).to_have_text("Done.")


@pytest.mark.parametrize("between", ["nothing", "a reload", "an expired login"])
async def test_it_is_kept_and_runs_once_when_sent_again(agent, model, page, send_unanswered, between):
    await send_unanswered("hello")
    if between == "an expired login":
        await page.route(f"{agent.url}/", lambda route: route.fulfill(status=401), times=1)
        await draft(page).press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("401")
    if between != "nothing":
        await page.reload()

    await send_again(page)

    await expect(page.locator("#conversation-list a")).to_have_count(1)
    assert len(model.requests) == 1


@pytest.mark.parametrize(("amount", "runs"), [(b"900", 1), (b"100", 2)])
async def test_its_files_count_by_their_bytes_in_any_order(model, page, send_unanswered, amount, runs):
    await attach(page, "order.csv", b"7")
    await attach(page, "amount.csv", b"900")
    await send_unanswered("Refund these")
    await page.reload()
    await attach(page, "amount.csv", amount)
    await attach(page, "order.csv", b"7")

    await send_again(page)

    await eventually(lambda: len(model.requests) == runs)


async def test_once_it_has_been_seen_the_same_words_are_a_new_message(page, send_unanswered):
    await send_unanswered("hello")
    await page.locator("#conversation-list a").click()
    await expect(answers(page)).to_have_text("Done.")
    await page.get_by_role("link", name="New chat").click()
    await expect(answers(page)).to_have_count(0)
    await expect(draft(page)).to_have_value("")

    await say(page, "hello")

    await expect(page.locator("#conversation-list a")).to_have_count(2)


async def test_its_arrival_leaves_what_was_typed_and_attached_since(page, send_unanswered):
    await say(page, "hello")
    await expect(answers(page)).to_have_count(1)
    async with stale(page):
        await attach(page, "amount.csv", b"50")
        await send_unanswered("Refund 50")
        await draft(page).fill("Refund 500")
        await attach(page, "amount.csv", b"500")
        await expect(button(page, "Remove amount.csv")).to_have_count(2)

    await expect(answers(page)).to_have_count(2)

    await expect(button(page, "Remove amount.csv")).to_have_count(1)
    await expect(draft(page)).to_have_value("Refund 500")
