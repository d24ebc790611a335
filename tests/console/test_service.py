"""The console of a supervised service: the demo, reloads and restarts."""

import re
from pathlib import Path

import anyio
import pytest
from playwright.async_api import expect

from tests.support.browser import PHONE, answers, button, change_identity, draft, say
from tests.support.desk import REFUND_TOOL, call, write_agent
from tests.support.process import Process
from tests.support.waiting import eventually

pytestmark = pytest.mark.long
SUPPORT_DESK = Path(__file__).parents[2] / "examples/support-desk"
# Each arrow as the two cards that it joins. It runs left of its own card, and of all between the two.
ARROWS = """() => [...document.querySelectorAll(".map ul > li")].map((item) => {
  const name = (each) => each.querySelector("h2").textContent;
  const edge = item.getBoundingClientRect().left;
  const cards = [...item.parentNode.querySelectorAll(".card")];
  const crosses = cards.some((card) => card.getBoundingClientRect().left <= edge);
  return crosses ? "crossed" : `${name(item.parentNode.parentNode)} > ${name(item)}`;
})"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Process("supervise", SUPPORT_DESK, state_dir=tmp_path_factory.mktemp("console")) as service:
        yield service


async def test_the_overview_leads_to_a_chat_and_a_good_refund_has_no_red_row(page, demo):
    await page.goto(f"{demo.url}/ui")
    await expect(page.locator("#overview").get_by_role("img", name="healthy")).to_have_count(5)

    await page.locator("#overview").get_by_text("Front desk").click()
    await button(page, "Please refund order 48213.").click()

    await expect(answers(page).last).to_contain_text("$89.00")
    await expect(page.locator(".timeline li").last).to_contain_text("refund")
    await expect(page.locator(".timeline li:not([data-outcome=ok])")).to_have_count(0)


async def test_a_newcomer_is_the_customer_and_then_the_supervisor(page, demo):
    await page.goto(f"{demo.url}/ui/#/front-desk")
    await button(page, "guest").click()
    await button(page, "Please refund order 48214.").click()
    await expect(page.locator("#conversation-list").get_by_label("Waiting for an approver")).to_be_visible()

    await button(page, "Decide as sam (supervisor)").click()
    await page.get_by_label("amount").fill("300")
    await button(page, "Approve with changes").click()
    await expect(page.get_by_role("status")).to_have_text("You approved it, with changes.")
    await page.get_by_role("link", name="Open the whole chain").click()
    refunds = (
        page.get_by_label("Task of front-desk")
        .get_by_label("Task of returns")
        .get_by_label("Task of refunds")
    )
    await refunds.locator("summary").last.click()
    await expect(refunds.locator("details").last).to_contain_text(
        re.compile("649.*300.*Approved by sam", re.S)
    )

    await button(page, "guest").click()
    await expect(answers(page).last).to_contain_text("$300.00")


@pytest.mark.parametrize(
    ("address", "said"),
    [
        ("nobody", 'There is no agent "nobody"'),
        ("front-desk/nothing", "You have no conversation at this address"),
        ("%E0%A4%A", "There is nothing at this address"),
        ("~nothing", 'There is no agent "~nothing"'),
        ("refunds", "Refunds takes no tasks from you"),
    ],
)
async def test_an_address_that_leads_nowhere_says_so(page, demo, address, said):
    await page.goto(f"{demo.url}/ui/#/{address}")
    await expect(page.get_by_role("main")).to_contain_text(said)


async def test_the_list_and_its_arrows_follow_a_reload_and_only_the_agent_that_is_down_is_red(page, tmp_path):
    def peers(*names):
        return "".join(f'[[agents]]\nid = "{name}"\n' for name in names)

    folder, workers = tmp_path / "agents", [f"w{number}" for number in range(6)]
    write_agent(folder, "till", REFUND_TOOL)
    gone = write_agent(folder, "gone")
    with Process("supervise", folder, state_dir=tmp_path / "state") as service:
        await page.set_viewport_size(PHONE)
        await page.goto(f"{service.url}/ui")
        await expect(page.locator(".card h2")).to_have_text(["Gone", "Till"])

        gone.unlink()
        write_agent(folder, "boss", peers(*workers))
        for name in workers:
            write_agent(folder, name, peers("boss", "till") if name == "w0" else "")
        await anyio.to_thread.run_sync(service.reload)

        await expect(page.locator("#agent-list li")).to_have_count(8)
        true_arrows = {*(f"Boss > {name.title()}" for name in workers), "W0 > Boss", "W0 > Till"}
        assert set(await page.evaluate(ARROWS)) == true_arrows
        assert await page.locator("#overview").evaluate("pane => pane.scrollWidth <= pane.clientWidth")

        # A reload waits for the call that is under way, and meanwhile that agent is down.
        service.agent("till").send(call("refund", path=tmp_path / "paid"), wait=False)
        await eventually((tmp_path / "paid").exists)
        write_agent(folder, "till", REFUND_TOOL, instructions="version two")
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, service.reload)
            await expect(page.locator("#agent-list li:has(.down)")).to_have_text(["Till"])
            await expect(page.locator("#agent-list .up")).to_have_count(7)
            (tmp_path / "paid.release").touch()
        await expect(page.locator("#agent-list .up")).to_have_count(8)


async def test_a_request_of_an_agent_that_is_removed_does_not_pass_for_decided(page, tmp_path, me):
    folder = tmp_path / "agents"
    write_agent(folder, "desk")
    till = write_agent(folder, "till", f'{REFUND_TOOL}approval = [{{ tool = "refund", by = ["{me}"] }}]')
    with Process("supervise", folder, state_dir=tmp_path / "state") as service:
        service.agent("till").send(call("refund", path=tmp_path / "paid"))
        await page.goto(f"{service.url}/ui/#/~approvals")
        await expect(button(page, "Approve")).to_be_enabled()

        till.unlink()
        await anyio.to_thread.run_sync(service.reload)

        await expect(page.get_by_role("status")).to_contain_text("Its agent is not served here now")


async def test_the_page_rides_out_a_crash_and_flags_the_unknown_outcome(page, new_tab, tmp_path):
    effects = tmp_path / "effects"
    with Process(
        "supervise", write_agent(tmp_path, "till", REFUND_TOOL), state_dir=tmp_path / "state"
    ) as till:
        await page.goto(f"{till.url}/ui/#/till")
        await say(page, call("refund", path=effects))
        await eventually(effects.exists)
        opening, switching = await new_tab(f"{till.url}/ui/#/till"), await new_tab(page.url)
        await expect(opening.locator("#conversation-list a")).to_be_visible()
        await expect(switching.locator("article")).to_be_visible()
        await draft(switching).fill("a secret")

        await anyio.to_thread.run_sync(till.kill)
        await opening.locator("#conversation-list a").click()
        await change_identity(switching, participant="bob")
        for tab in (page, opening, switching):
            await expect(tab.get_by_role("alert")).to_contain_text("Reconnecting")
        await expect(switching.locator("article, textarea, #conversation-list a")).to_have_count(0)
        await anyio.to_thread.run_sync(till.start)

        for tab in (page, opening):
            await expect(answers(tab)).to_contain_text("refund said (unknown)")
            await expect(tab.locator(".notice.unknown")).to_contain_text("refund was interrupted")
            await expect(tab.locator(".timeline")).to_contain_text("outcome unknown")
            await expect(tab.get_by_role("alert")).to_have_count(0)
        await expect(switching.locator("#identity b")).to_have_text("bob")
        await expect(draft(switching)).to_have_value("")


async def test_a_customer_who_sees_no_details_is_shown_no_inner_agent(page, tmp_path):
    write_agent(tmp_path, "desk", '[server]\ndetails_for = []\n[[agents]]\nid = "payouts"\n')
    write_agent(tmp_path, "payouts", '[server]\ncallers = ["desk"]\n')
    with Process("supervise", tmp_path, state_dir=tmp_path / "state") as service:
        async with page.expect_response("**/payouts/console/me"):
            await page.goto(f"{service.url}/ui/#/payouts")
        await expect(page.get_by_text("takes no tasks from you")).to_be_visible()
        await page.get_by_role("link", name="tiny-harness").click()
        await expect(page.locator("#agent-list li, .card h2")).to_have_text(["Desk", "Desk"])
