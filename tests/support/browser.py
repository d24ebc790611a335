"""What a person does in the console."""

from contextlib import asynccontextmanager

from playwright.async_api import expect

PHONE = {"width": 375, "height": 700}


def draft(page):
    return page.get_by_label("Message", exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def answers(page):
    return page.locator("article[data-state=COMPLETED] .answer")


async def submit(page, text):
    await expect(button(page, "Send")).to_be_enabled()
    await draft(page).fill(text)
    await page.keyboard.press("Enter")


async def say(page, text):
    await submit(page, text)
    await expect(draft(page)).to_have_value("")


async def sign_in(page, **fields):
    dialog = page.get_by_role("dialog")
    for name, value in fields.items():
        await dialog.locator(f"[name={name}]").fill(value)
    await button(dialog, "Save").click()


async def change_identity(page, **fields):
    await page.locator("#identity").click()
    await sign_in(page, **fields)


@asynccontextmanager
async def stale(page):
    """The tab learns of no change, as if its reads were slow. What it sends gets through."""
    async with page.expect_event("requestfailed"):
        await page.route("**/console/turns", lambda route: route.abort())
    yield
    await page.unroute("**/console/turns")


async def lose_the_answer(route):
    """For `page.route`: the request arrives, and the page never learns that it did."""
    await route.fetch()
    await route.abort()
