"""The console in a real browser."""

import re
from contextlib import asynccontextmanager
from pathlib import Path
from uuid import uuid4

import anyio
import httpx
import pytest
from playwright.async_api import async_playwright, expect
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount

from tests.support.desk import REFUND_TOOL, call, write_agent
from tests.support.hosts import hosting
from tests.support.process import Process
from tests.support.programs import chromium
from tests.support.waiting import eventually
from tiny_harness import Harness, Reply, Settings
from tiny_harness.errors import ConfigError
from tiny_harness.task.transcript import Usage
from tiny_harness.testing import ScriptedModel
from tiny_harness.web.console import console_routes

SUPPORT_DESK = Path(__file__).parents[2] / "examples/support-desk"
STAFF_ONLY = '[[tools.approval]]\ntool = "refund"\nby = ["sam"]\n[server]\ndetails_for = []\n'
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIRST_VISIT = """
if (!sessionStorage.visited) {
  sessionStorage.visited = "yes";
  localStorage.clear();
  localStorage["tiny-harness.participant"] = crypto.randomUUID();
}
"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    echo = write_agent(folder, "echo", REFUND_TOOL + 'approve = ["refund"]\n')
    discreet = write_agent(folder, "discreet", REFUND_TOOL + STAFF_ONLY)
    with Process("supervise", SUPPORT_DESK, echo, discreet, state_dir=folder / "state") as service:
        yield service


@pytest.fixture(scope="module")
async def window():
    """Tests share one window, because Chromium takes longer to open one than most of them take to run."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium(), args=OFFLINE)
        window = await browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")
        await window.new_page()  # Keeps it open.
        yield window
        await browser.close()


@pytest.fixture
async def page(window):
    """A tab with its own participant. A script error or a breach of the content policy fails the test."""
    page, errors = await window.new_page(), []
    await page.add_init_script(FIRST_VISIT)
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    yield page
    await page.close()
    await window.clear_cookies()
    assert errors == []


async def say(page, text):
    await expect(page.get_by_role("button", name="Send")).to_be_enabled()
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("Message")).to_be_empty()


def answers(page):
    return page.locator("article[data-state=COMPLETED] .answer")


async def set_identity(page, **fields):
    for label, value in fields.items():
        await page.get_by_role("dialog").get_by_label(label).fill(value)
    await page.get_by_role("button", name="Save").click()


async def test_the_overview_shows_health_and_delegation_and_leads_to_a_chat(page, service):
    await page.goto(f"{service.url}/ui")
    overview = page.locator("#overview")
    await expect(overview.get_by_role("img", name="healthy")).to_have_count(7)
    await expect(overview.locator("svg path")).to_have_count(4)

    await overview.get_by_text("Delegates to Order ledger, Returns desk").click()
    await page.get_by_role("button", name="What is the status of order 48213?").click()

    await expect(answers(page).get_by_role("listitem").first).to_contain_text("Carrier:")
    await expect(page.locator(".timeline li")).to_have_text([re.compile("^ledger"), re.compile("^get_order")])


async def test_an_approval_survives_a_reload(page, service, tmp_path):
    (tmp_path / "paid.release").touch()
    await page.goto(f"{service.url}/ui/#/echo")
    await say(page, asked := call("refund", path=tmp_path / "paid"))
    approval = page.get_by_role("region", name="Approval")
    await expect(approval).to_contain_text("echo wants to run refund")
    await expect(approval.get_by_role("definition")).to_have_text([str(tmp_path / "paid")])

    await page.reload()
    async with page.expect_request(lambda request: "approved" in (request.post_data or "")) as sent:
        await approval.get_by_role("button", name="Approve").dblclick()

    assert (await sent.value).post_data_json["params"]["message"]["parts"][0]["data"]["request_id"]
    await expect(answers(page)).to_contain_text("refund made")
    await expect(page.locator(".said")).to_have_text([asked, "Approved"])


async def test_a_wait_for_a_supervisor_has_no_buttons_and_goes_on_by_itself(page, service):
    await page.goto(f"{service.url}/ui/#/front-desk")
    await say(page, "Please refund order 48214.")
    await expect(page.get_by_role("heading", name="Waiting for an approver")).to_be_visible()
    await page.reload()
    await say(page, "yes")
    await expect(page.locator(".progress")).to_contain_text("Only an approver can decide")
    await expect(page.locator(".request")).to_have_count(0)
    await expect(page.locator("#conversation-list").get_by_label("Waiting for an approver")).to_be_visible()

    async with httpx.AsyncClient(headers={"X-Participant-Id": "sam", "X-Roles": "supervisor"}) as sam:
        inbox = f"{service.url}/agents/refunds/approvals"
        [approval] = (await sam.get(inbox)).json()["approvals"]
        await sam.post(f"{inbox}/{approval['id']}", json={"approved": True})

    await expect(answers(page)).to_contain_text("$649.00")
    await expect(page.locator(".timeline li").last).to_contain_text("refund")
    await expect(page.locator(".request")).to_have_count(0)


async def test_a_customer_who_sees_no_details_can_cancel_a_wait(page, service, tmp_path):
    await page.goto(f"{service.url}/ui/#/discreet")
    await say(page, call("refund", path=tmp_path / "paid"))
    await expect(page.get_by_role("heading", name="Waiting for an approver")).to_be_visible()
    await expect(page.locator(".timeline, .steps")).to_have_count(0)

    await page.get_by_role("button", name="Cancel task").click()

    await expect(page.get_by_role("heading", name="Canceled")).to_be_visible()


async def test_a_question_is_answered_on_a_phone(page, service):
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(f"{service.url}/ui/")
    await page.get_by_role("button", name="Menu").click()
    await page.get_by_role("navigation").get_by_role("link", name="Echo").click()
    await say(page, call("ask_participant", question="Which currency?", options=["CAD", "EUR"]))

    await page.get_by_role("button", name="CAD").click()

    await expect(answers(page)).to_contain_text("CAD")
    assert await page.locator("#scroll").evaluate("pane => pane.scrollWidth <= pane.clientWidth")
    await page.get_by_role("button", name="Task details").click()
    await expect(page.get_by_role("heading", name="Completed")).to_be_visible()


async def test_the_panel_shows_the_plan_of_the_chosen_task(page, service):
    await page.goto(f"{service.url}/ui/#/echo")
    await say(page, call("update_plan", steps=[{"name": "Check the order", "state": "done"}]))
    await expect(answers(page)).to_have_count(1)
    await say(page, "/help")
    await expect(answers(page).nth(1)).to_contain_text("/status")
    await expect(page.locator(".plan")).to_have_count(0)

    await page.get_by_role("button", name="Task details").first.click()

    await expect(page.locator(".plan li")).to_have_text("Check the order")
    await expect(page.locator(".plan").get_by_role("img", name="done")).to_be_visible()


async def test_a_reload_mid_answer_loses_and_repeats_nothing(page, service, tmp_path):
    await page.goto(f"{service.url}/ui/#/echo")
    await say(page, f"stall {tmp_path / 'go'}")
    await expect(page.locator(".answer")).to_have_text("thinking")
    await page.get_by_label("Message").fill("half a thought")

    await page.reload()
    await expect(page.locator(".answer")).to_have_text("thinking")
    (tmp_path / "go").touch()

    await expect(answers(page)).to_have_text("thinking, done")
    await expect(page.get_by_label("Message")).to_have_value("half a thought")


async def test_cancel_ends_the_task_and_the_conversation_goes_on(page, service, tmp_path):
    await page.goto(f"{service.url}/ui/#/echo")
    await say(page, f"stall {tmp_path / 'never'}")
    await expect(page.locator(".answer")).to_have_text("thinking")

    await page.get_by_role("button", name="Cancel task").click()

    await expect(page.locator("article")).to_have_attribute("data-state", "CANCELED")
    await say(page, "hello")
    await expect(answers(page)).to_have_text("v1: hello")


async def test_markup_stays_text_and_markdown_is_rendered(page, service):
    markup = "<img src=x onerror=alert(1)><script>alert(2)</script> [click](javascript:alert(3))"
    text = (
        f"{markup}\n\n**bold** `<b>` snake_case_name 2 * 3 * 4 ![logo](https://example.com/a.png)\n\n"
        "3. three\n   - nested\n4. four\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n```html\n<i>*x*</i>\n```"
    )
    await page.goto(f"{service.url}/ui/#/echo")
    await say(page, text)

    answer = answers(page)
    await expect(answer).to_contain_text(markup)
    await expect(answer).to_contain_text("snake_case_name 2 * 3 * 4")
    await expect(page.locator(".said")).to_have_text(text)
    await expect(page.locator("#conversation-list")).to_contain_text(markup)
    await expect(page.locator("body script, img:not([src='icon.svg'])")).to_have_count(0)
    await expect(answer.locator("a")).to_have_attribute("href", "https://example.com/a.png")
    await expect(answer.locator("strong")).to_have_text("bold")
    await expect(answer.locator("ol[start='3'] > li > ul")).to_have_text("nested")
    await expect(answer.locator("td")).to_have_text(["1", "2"])
    await expect(answer.locator("pre")).to_have_text("<i>*x*</i>")


async def test_past_conversations_resume_for_their_participant_only(page, service):
    await page.goto(f"{service.url}/ui/#/front-desk")
    await say(page, "Order 48213, please")
    await expect(answers(page)).to_have_count(1)
    await page.get_by_role("link", name="New chat").click()
    await expect(page.locator("article")).to_have_count(0)

    await page.get_by_role("link", name="Order 48213, please").click()
    await expect(answers(page)).to_have_count(1)
    await say(page, "Say that again")
    await expect(answers(page).nth(1)).to_contain_text("48213")
    await page.reload()
    await expect(page.locator(".said")).to_have_text(["Order 48213, please", "Say that again"])

    await page.locator("#identity").click()
    await set_identity(page, Participant="mallory")
    await expect(page.locator("#conversation-list")).to_have_text("None yet")
    await expect(page.locator("article")).to_have_count(0)


async def test_a_message_that_got_no_answer_is_kept_and_runs_once_when_sent_again(page, service):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    await page.goto(f"{service.url}/ui/#/echo")
    await expect(page.locator("#conversation-list")).to_have_text("None yet")
    await page.route("**/agents/echo/", lose_the_answer, times=1)
    await page.get_by_label("Message").fill("hello")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

    await page.keyboard.press("Enter")

    await expect(answers(page)).to_have_text("v1: hello")
    await expect(page.locator("#conversation-list a")).to_have_count(1)


async def test_the_page_rides_out_a_crash_and_flags_the_unknown_outcome(page, tmp_path):
    effects = tmp_path / "effects"
    with Process(
        "supervise", write_agent(tmp_path, "till", REFUND_TOOL), state_dir=tmp_path / "state"
    ) as till:
        await page.goto(f"{till.url}/ui/#/till")
        await say(page, call("refund", path=effects))
        await eventually(effects.exists)

        await anyio.to_thread.run_sync(till.kill)
        await expect(page.get_by_text("Reconnecting")).to_be_visible()
        await anyio.to_thread.run_sync(till.start)

        await expect(answers(page)).to_contain_text("refund said (unknown)")
        await expect(page.locator(".notice.unknown")).to_contain_text("refund was interrupted")
        await expect(page.locator(".timeline")).to_contain_text("outcome unknown")


@asynccontextmanager
async def behind_a_login(base_settings, user_of, open_paths=()):
    """Yields the URL of an agent mounted deep in a host that refuses strangers."""
    prefix = "/shop/agents/help"
    settings = Settings(**base_settings).replace({"agent": {"id": f"help-{uuid4()}"}, "server": {"ui": True}})
    harness = Harness(
        settings, prefix=prefix, model=ScriptedModel(Reply("Hello, member.", usage=Usage(120, 7)))
    )
    routes = Starlette(routes=[Mount(prefix, harness.asgi_app(participant=user_of))])

    async def host(scope, receive, send):
        allowed = (
            scope["type"] != "http" or user_of(Request(scope)) or any(p in scope["path"] for p in open_paths)
        )
        await (routes if allowed else JSONResponse({"detail": "Log in first."}, 401))(scope, receive, send)

    async with hosting(lambda url: host) as url, harness:
        yield url + prefix


async def test_it_works_under_a_prefix_behind_a_cookie_login(page, base_settings):
    async with behind_a_login(base_settings, lambda request: request.cookies.get("user")) as url:
        await page.context.add_cookies(
            [{"name": "user", "value": "alice", "domain": "127.0.0.1", "path": "/"}]
        )
        await page.goto(f"{url}/ui")
        await expect(page.locator(".welcome")).to_be_visible()
        await say(page, "hello")
        await expect(answers(page)).to_have_text("Hello, member.")
        await expect(page.locator("#task dd")).to_have_text(["120", "7"])


async def test_it_asks_for_a_bearer_token_when_the_host_refuses(page, base_settings):
    def user_of(request):
        return "alice" if request.headers.get("Authorization") == "Bearer opensesame" else None

    async with behind_a_login(base_settings, user_of, open_paths=["/ui"]) as url:
        await page.goto(f"{url}/ui")
        await expect(page.get_by_role("dialog")).to_contain_text("Log in first.")
        await set_identity(page, Bearer="opensesame")
        await expect(page.locator(".welcome")).to_be_visible()
        await say(page, "hello")
        await expect(answers(page)).to_have_text("Hello, member.")
        await page.reload()
        await expect(answers(page)).to_have_text("Hello, member.")


def files_of(ui_dir=None):
    transport = httpx.ASGITransport(Starlette(routes=console_routes(ui_dir)))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


async def test_the_page_has_a_strict_content_policy():
    policy = (await files_of().get("/ui/")).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


async def test_ui_dir_replaces_the_console_and_nothing_outside_it_is_served(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("mine")
    (tmp_path / "secret").write_text("secret")
    files = files_of(tmp_path / "site")

    assert (await files.get("/ui", follow_redirects=True)).text == "mine"
    assert (await files.get("/ui/%2e%2e/secret")).status_code == 404
    with pytest.raises(ConfigError, match="not a folder"):
        console_routes(tmp_path / "missing")
