"""Who the console takes its user for, behind each kind of login."""

import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount

from tests.support.browser import answers, button, change_identity, draft, say, sign_in
from tests.support.hosts import hosting
from tests.support.mounting import server_process
from tiny_harness import Harness, Settings
from tiny_harness.testing import ScriptedModel

pytestmark = pytest.mark.long
FASTAPI_APP = Path(__file__).parents[2] / "examples/mounted/fastapi_app.py"
TOKENS = {"Bearer a": "alice", "Bearer renewed": "alice", "Bearer b": "bob"}


def by_token(request):
    return TOKENS.get(request.headers.get("Authorization"))


def name_shown(page):
    return page.locator("#identity b")


@asynccontextmanager
async def behind_a_login(base_settings, user_of, refuses=lambda path: False, **server):
    """Yields an agent mounted deep in a host, which turns strangers away at the paths that it `refuses`."""
    prefix, own = "/shop/agents/help", {"agent": {"id": f"help-{uuid4()}"}, "server": {"ui": True, **server}}
    harness = Harness(
        Settings(**base_settings).replace(own), prefix=prefix, model=ScriptedModel("Hello, member.")
    )
    routes = Starlette(routes=[Mount(prefix, harness.asgi_app(participant=user_of))])

    async def host(scope, receive, send):
        refused = scope["type"] == "http" and refuses(scope["path"]) and not user_of(Request(scope))
        await (JSONResponse({"detail": "Log in first."}, 401) if refused else routes)(scope, receive, send)

    async with hosting(lambda url: host) as url, harness:
        yield f"{url}{prefix}/ui", harness


async def test_it_works_under_a_prefix_and_follows_the_hosts_cookie(page, base_settings):
    def log_in(name):
        return page.context.add_cookies([{"name": "user", "value": name, "domain": "127.0.0.1", "path": "/"}])

    async with behind_a_login(base_settings, lambda request: request.cookies.get("user"), bool) as (url, _):
        await log_in("alice")
        await page.goto(url)
        await say(page, "hello")
        await expect(answers(page)).to_have_text("Hello, member.")
        await draft(page).fill("a secret")

        await log_in("bob")

        await expect(name_shown(page)).to_have_text("bob")
        await page.get_by_role("link", name="New chat").click()
        await expect(draft(page)).to_have_value("")
        await expect(page.get_by_text("hello")).to_have_count(0)


@pytest.mark.parametrize("host_refuses", [True, False])
async def test_a_token_gives_your_own_name_and_a_wrong_one_says_so(
    page, base_settings, host_refuses, monkeypatch
):
    async with behind_a_login(base_settings, by_token, lambda path: host_refuses and "/ui" not in path) as (
        url,
        _,
    ):
        await page.goto(url)
        await expect(page.get_by_role("dialog")).to_contain_text("Sign in to go on.")
        await expect(page.get_by_label("Participant id")).to_be_hidden()
        await sign_in(page, token="wrong")
        await expect(page.get_by_role("dialog")).to_contain_text("The token is wrong")
        await sign_in(page, token="a")
        await expect(name_shown(page)).to_have_text("alice")
        await say(page, "hello")
        await page.reload()
        await expect(answers(page)).to_have_text("Hello, member.")

        await draft(page).fill("half a thought")
        await change_identity(page, token="a")
        monkeypatch.delitem(TOKENS, "Bearer a")
        await expect(page.get_by_role("dialog")).to_contain_text("has expired")
        await sign_in(page, token="renewed")
        await expect(draft(page)).to_have_value("half a thought")


@pytest.mark.parametrize(("token", "is_down"), [("b", False), ("b", True), ("", False), ("", True)])
async def test_nothing_of_the_last_token_shows(page, base_settings, token, is_down):
    async with behind_a_login(base_settings, by_token) as (url, harness):
        await page.goto(url)
        await sign_in(page, token="a")
        await say(page, "my secret")
        await expect(page.locator("#conversation-list")).to_contain_text("my secret")
        await draft(page).fill("another secret")
        if is_down:
            await harness.__aexit__()

        await change_identity(page, token=token)

        await expect(name_shown(page)).not_to_have_text("alice")
        assert "secret" not in await page.evaluate("document.body.innerHTML + JSON.stringify(sessionStorage)")
        if is_down:
            await harness.__aenter__()
        await expect(name_shown(page)).to_have_text("bob" if token else "not signed in")
        await (expect(draft(page)).to_have_value("") if token else expect(draft(page)).to_have_count(0))


async def test_a_draft_and_a_conversation_stay_with_their_participant(chat, page):
    agent = await chat(ScriptedModel("Hello."))
    for name in ("José", "山田"):
        await change_identity(page, participant=name)
        await expect(name_shown(page)).to_have_text(name)
        await expect(page.locator("#conversation-list")).to_have_text("None yet")
        await expect(draft(page)).to_have_value("")
        await say(page, f"I am {name}")
        await expect(answers(page)).to_have_count(1)
        await draft(page).fill("half a thought")

    await page.get_by_role("link", name="New chat").click()
    await expect(page.locator(".welcome")).to_be_visible()
    await expect(draft(page)).to_have_value("")
    await page.get_by_role("link", name="I am 山田").click()
    await expect(draft(page)).to_have_value("half a thought")

    await change_identity(page, participant="José")
    await page.get_by_role("link", name="I am José").click()
    await expect(draft(page)).to_have_value("half a thought")
    await page.reload()
    await expect(draft(page)).to_have_value("half a thought")

    async with httpx.AsyncClient() as http:  # Release 0.1 took only Latin-1.
        for name in ("José".encode(), "José".encode("latin-1")):
            listed = await http.get(f"{agent.url}/console/conversations", headers={"X-Participant-Id": name})
            assert [each["title"] for each in listed.json()["conversations"]] == ["I am José"]


async def test_an_anonymous_visitor_can_chat(page, base_settings):
    async with behind_a_login(base_settings, by_token, allow_anonymous=True) as (url, _):
        await page.goto(url)
        for count in (1, 2):
            await say(page, "hello")
            await expect(answers(page)).to_have_count(count)


async def test_the_fastapi_example_asks_for_a_sign_in(page, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGIN_SECRET", uuid4().hex)
    token = subprocess.check_output([sys.executable, FASTAPI_APP, "alice"], cwd=tmp_path, text=True)  # noqa: ASYNC221
    with server_process("uvicorn", FASTAPI_APP, tmp_path) as process:
        await page.goto(f"{process.url}/agents/front-desk/ui")
        await sign_in(page, token=token.strip())
        await expect(name_shown(page)).to_have_text("alice")
        await button(page, "What is the status of order 48213?").click()
        await expect(answers(page).last).to_contain_text("Carrier:")
        await page.close()
        assert "Traceback" not in process.output
