"""The console in a real browser."""

from uuid import uuid4

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.programs import chromium

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=60_000)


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
def me():
    return uuid4().hex


@pytest.fixture
async def new_tab(window, me):
    """Opens tabs as `me`. A script error or a breach of the content policy fails the test."""
    tabs, errors = [], []

    async def new_tab(url=None):
        tabs.append(tab := await window.new_page())
        for name, value in {"participant": me, "roles": ""}.items():
            await tab.add_init_script(f'sessionStorage["tiny-harness.{name}"] ??= "{value}"')
        tab.set_default_timeout(60_000)
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        if url:
            await tab.goto(url)
        return tab

    yield new_tab
    for tab in tabs:
        await tab.close()
    await window.clear_cookies()
    assert errors == []


@pytest.fixture
async def page(new_tab):
    return await new_tab()


@pytest.fixture
async def chat(start, page):
    """Starts an agent, and opens its console in `page`."""

    async def chat(*arguments, server=(), **sections):
        agent = await start(*arguments, server={"ui": True, **dict(server)}, **sections)
        await page.goto(f"{agent.url}/ui")
        return agent

    return chat
