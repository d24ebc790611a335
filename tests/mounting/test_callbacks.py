"""Whoever answers a deferred tool has no login at the host app."""

import re
from pathlib import Path

import pytest

from tests.support.models import calls_then_reports
from tests.support.process import state_of, text_of
from tests.support.waiting import eventually
from tiny_harness import Harness, Settings, ToolUse
from tiny_harness.testing import call

MANUAL = Path(__file__).parents[2] / "docs/authentication.md"
ALICE = {"Authorization": "Bearer key"}


@pytest.fixture
def urls():
    return []


@pytest.fixture
def harness(host, urls):
    def estimate(use: ToolUse) -> None:
        urls.append(use.callback_url)

    def harness(name="desk"):
        settings = host.settings(name, tools={"deferred": {"estimate": "1d"}})
        return Harness(settings, model=calls_then_reports(call("estimate")), tools=[estimate])

    return harness


async def answer_after_a_post(host, urls):
    task = await host.send("How much?", wait=False, headers=ALICE)
    [url] = await eventually(lambda: urls)
    assert (await host.http.post(url[:-1], content="$9")).status_code == 404
    assert (await host.http.post(url, content="$450")).json() == {"status": "accepted"}

    async def answer():
        now = await host.call("GetTask", {"id": task["id"]}, headers=ALICE)
        return state_of(now) == "COMPLETED" and text_of(now)

    return await eventually(answer)


async def test_a_callback_asks_no_resolver(host, mount, harness, urls):
    asked = []

    def resolve(request):
        asked.append(request.url.path)
        return {"Bearer key": "alice"}[request.headers["Authorization"]]

    async with host.serving(mount(harness(), participant=resolve)):
        assert await answer_after_a_post(host, urls) == "$450"
    assert set(asked) == {"/agents/desk/"}


async def test_the_manuals_login_lets_a_callback_past_and_nothing_else(host, harness, urls, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.MULTILINE | re.DOTALL)
    exec(next(block for block in blocks if "def log_in" in block), names := {})
    harnesses = {f"{name}.toml": harness(name) for name in ("desk", "ledger")}
    monkeypatch.setattr(Settings, "load", harnesses.get)  # The router takes a Harness as well.

    async with host.serving(names["create_app"]({"key": "alice"})):
        assert await answer_after_a_post(host, urls) == "$450"
        for route in harnesses["desk.toml"].routes():
            path = "/agents/desk" + re.sub(r"{.*?}", "callbacks", route.path)
            statuses = {(await host.http.request(method, path)).status_code for method in route.methods}
            assert statuses == ({404} if route.name == "callback" else {401}), path
