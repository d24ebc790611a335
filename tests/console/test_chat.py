"""Conversations in the console: streams, the list, files and typed answers."""

import anyio
import pytest
from playwright.async_api import expect

from tests.support.browser import answers, button, draft, say, stale, submit
from tests.support.files import ACCEPTS, PHOTO, obedient, order
from tests.support.providers import Say, fake_provider
from tests.support.waiting import reaches
from tiny_harness import File, ModelError, Reply
from tiny_harness.testing import ScriptedModel, call

pytestmark = pytest.mark.long


def echo(request):
    return request.messages[-1].text


class Speaker:
    """Streams "Thinking hard", and then each piece that it is given, until an empty one."""

    def __init__(self):
        self._give, self._pieces = anyio.create_memory_object_stream(10)
        self.give = self._give.send_nowait

    async def __call__(self, request):
        request.emit(text := "Thinking hard")
        while piece := await self._pieces.receive():
            request.emit(piece)
            text += piece
        return Reply(text)

    def close(self):
        self._give.close()
        self._pieces.close()


@pytest.fixture
def speaker():
    yield (speaker := Speaker())
    speaker.close()


async def test_a_reload_or_a_second_message_mid_answer_loses_and_repeats_nothing(chat, page, speaker):
    await chat(ScriptedModel(speaker, echo))
    await say(page, "first")
    await expect(page.locator(".answer")).to_have_text("Thinking hard")
    await draft(page).fill("second")
    await page.reload()
    await expect(page.locator(".answer")).to_have_text("Thinking hard")
    await expect(draft(page)).to_have_value("second")

    await draft(page).press("Enter")
    await expect(draft(page)).to_have_value("")
    speaker.give(", done")
    speaker.give("")

    for _ in range(2):
        await expect(page.locator("article[data-state=COMPLETED] :is(.said, .answer)")).to_have_text(
            ["first", "second", "Thinking hard, done", "second"]
        )
        await page.reload()


async def test_a_selection_survives_the_stream_and_its_end(chat, page, speaker):
    await chat(ScriptedModel(speaker))
    await say(page, "go")
    await page.locator(".answer p").dblclick(position={"x": 10, "y": 10})

    for piece in (", and **on**", "\n\nand on"):
        speaker.give(piece)
        await expect(page.locator(".answer")).to_contain_text(piece.replace("*", "").strip())
    speaker.give("")

    await expect(answers(page)).to_be_visible()
    assert await page.evaluate("getSelection().toString().trim()") == "Thinking"


async def test_cancel_gets_through_while_six_tabs_stream(chat, page, new_tab):
    with fake_provider(Say("Thinking hard", breaks="hang"), "Hello again.") as provider:
        await chat(**provider.section("chat_completions"))
        await say(page, "go")
        await expect(page.locator(".answer")).to_be_visible()
        tabs = [page, *[await new_tab(page.url) for _ in range(5)]]
        for tab in tabs:
            await expect(tab.locator(".answer")).to_be_visible()

        await button(page, "Cancel task").click()

        for tab in tabs:
            await expect(tab.locator("article")).to_have_attribute("data-state", "CANCELED")
        await say(page, "hello")
        await expect(answers(page)).to_have_text("Hello again.")


async def test_the_panel_shows_the_plan_of_the_chosen_task(chat, page):
    await chat(obedient())
    await say(page, order("update_plan", steps=[{"name": "Check the order", "state": "done"}]))
    await expect(answers(page)).to_have_count(1)
    await say(page, "/help")
    await expect(answers(page).nth(1)).to_contain_text("/status")
    await expect(page.locator(".plan")).to_have_count(0)

    await button(page, "Task details").first.click()

    await expect(page.locator(".plan li")).to_have_text("Check the order")
    await expect(page.locator(".plan").get_by_role("img", name="done")).to_be_visible()


async def test_markup_stays_text_and_markdown_reads_as_it_was_meant(chat, page):
    markup = "<img src=x onerror=alert(1)><script>alert(2)</script> [click](javascript:alert(3))"
    text = (
        f"{markup}\n\niPhone שלך נשלח היום!\n\nتم شحن طلبك\n\n"
        "见 https://example.com/a。 [[1]](https://example.com/1) "
        "https://example.com/Go_(game) ![logo](https://example.com/a.png) имя_пользователя_тест\n\n"
        "3. three\n\t- nested\n4. four\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n````md\n```py\n*x*\n```\n````"
    )
    await chat(ScriptedModel(echo))
    await say(page, text)

    answer = answers(page)
    await expect(answer).to_contain_text(markup)
    await expect(answer).to_contain_text("имя_пользователя_тест")
    await expect(page.locator(".said")).to_have_text(text)
    await expect(page.locator("#conversation-list")).to_contain_text(markup)
    await expect(page.locator("body script, img:not([src='icon.svg'])")).to_have_count(0)
    links = await answer.locator("a").evaluate_all("all => all.map(a => [a.textContent, a.pathname])")
    assert links[:2] == [["https://example.com/a", "/a"], ["[1]", "/1"]]
    assert [path for _, path in links[2:]] == ["/Go_(game)", "/a.png"]
    directions = await answer.locator(".markdown > p").evaluate_all(
        "all => all.map(p => getComputedStyle(p).direction)"
    )
    assert directions == ["ltr", "rtl", "rtl", "ltr"]
    await expect(answer.locator("ol[start='3'] > li > ul")).to_have_text("nested")
    await expect(answer.locator("td").last).to_have_css("text-align", "right")
    await expect(answer.locator("pre")).to_have_text("```py\n*x*\n```")


async def test_the_list_has_every_conversation_with_its_title_and_state(start, page, me, speaker):
    async def answer(request):
        text = request.messages[-1].text
        return await speaker(request) if text == "slow" else ModelError("No.") if text == "bad" else "Fine."

    agent = await start(ScriptedModel(answer), server={"ui": True})
    for number in range(120):
        await agent.send(f"Frage {number} über Öl" if number == 3 else f"chat {number}", participant=me)
    await agent.send("bad", participant=me)
    await agent.send("slow", participant=me, wait=False)
    for number in range(130):
        await agent.send(f"turn {number}", participant=me, context_id="long")
    await page.goto(f"{agent.url}/ui")
    listed = page.locator("#conversation-list a")

    await expect(listed.locator("span[title][dir]").first).to_have_text("turn 0")
    await expect(listed.nth(1).get_by_role("img")).to_have_accessible_name("Working")
    await expect(listed.nth(2).get_by_role("img")).to_have_accessible_name("Failed")
    speaker.give("")
    await expect(listed.nth(1).locator("time")).to_be_visible()
    for count in (100, 123):
        await button(page, "Show older").click()
        await expect(listed).to_have_count(count)

    await page.get_by_role("searchbox").fill("öl FRAGE")
    await expect(listed).to_have_count(1)
    await page.get_by_role("searchbox").fill("turn 77")
    await listed.filter(has_text="turn 0").click()
    await expect(page.locator(".said")).to_have_text([f"turn {number}" for number in range(130)])


async def test_files_are_attached_and_downloaded(chat, page, tmp_path):
    def copy(file: File) -> File:
        return File("copie é.bin", file.data)

    def upload(name, data, media_type):
        return page.locator("#files").set_input_files({"name": name, "mimeType": media_type, "buffer": data})

    await chat(obedient(), [copy], agent=ACCEPTS, server={"max_request_bytes": 30_000})
    await upload("large.jpg", bytes(25_000), "image/jpeg")
    await expect(page.get_by_role("alert")).to_contain_text("A message takes 23 kB of files")
    await upload("macro.exe", b"MZ", "application/x-msdownload")
    await submit(page, "See this")
    await expect(page.get_by_role("alert")).to_contain_text("is not supported by this agent")
    await button(page, "Remove macro.exe").click()

    await upload("costs.csv", b"a,b", "application/vnd.ms-excel")
    await upload(PHOTO.name, PHOTO.data, PHOTO.media_type)
    await page.evaluate("location.hash = '#/nobody'")
    await expect(page.get_by_role("main")).to_contain_text('There is no agent "nobody"')
    await page.go_back()
    await draft(page).fill("")
    await say(page, order("copy", file=PHOTO.name))

    await expect(page.locator("article .file bdi")).to_have_text(["costs.csv", "dent.jpg", "copie é.bin"])
    await expect(page.locator("#composer .file")).to_have_count(0)
    for name in ("dent.jpg", "copie é.bin"):
        async with page.expect_download() as started:
            await page.locator(".file", has_text=name).click()
        await (download := await started.value).save_as(tmp_path / "saved")
        assert (download.suggested_filename, (tmp_path / "saved").read_bytes()) == (name, PHOTO.data)


async def test_a_typed_answer_is_shown_as_data(chat, page, tmp_path):
    (tmp_path / "decision.json").write_text('{"type": "object"}')
    answer = '{"note": "a_b *c* ❤\ufe0f", "claim": 12345678901234567891}'
    await chat(ScriptedModel(answer), agent={"output": str(tmp_path / "decision.json")})
    await say(page, "Decide")
    await expect(answers(page).locator("dt, dd")).to_have_text(
        ["note", "a_b *c* ❤\ufe0f", "claim", "12345678901234567891"]
    )


async def test_it_says_what_a_task_waits_for(chat, page):
    await chat(
        ScriptedModel(call("sleep", seconds=3600, reason="the parcel"), "Awake."), {"builtin": ["sleep"]}
    )
    await say(page, "Wait")
    await expect(page.locator(".progress")).to_contain_text("(the parcel). A message wakes it sooner.")
    await expect(page.locator("#conversation-list").get_by_role("img")).to_have_accessible_name("Sleeping")
    await say(page, "Wake up")
    await expect(answers(page)).to_have_text("Awake.")


async def test_a_message_to_a_turn_that_has_just_ended_opens_the_next(chat, page, speaker, me):
    agent = await chat(model := ScriptedModel(speaker, echo))
    await say(page, "first")
    await expect(page.locator(".answer")).to_be_visible()

    async with stale(page):
        speaker.give("")
        await reaches(agent, model.requests[0].task_id, "COMPLETED", participant=me)
        await say(page, "second")

    await expect(answers(page)).to_have_text(["Thinking hard", "second"])


async def test_a_send_that_ends_after_its_page_was_left_spares_the_next_draft(chat, page):
    go = anyio.Event()

    async def delay(route):
        await go.wait()
        await route.continue_()

    agent = await chat(ScriptedModel(echo), server={"operators": ["*"]})
    await page.route(f"{agent.url}/", delay, times=1)
    await submit(page, "first")
    await page.get_by_role("link", name="All tasks").click()
    await expect(draft(page)).to_have_count(0)
    await page.go_back()
    await draft(page).fill("another matter")

    go.set()
    await expect(page.locator("#conversation-list a")).to_have_count(1)
    await page.reload()

    await expect(draft(page)).to_have_value("another matter")


async def test_a_message_that_never_arrived_opens_the_next_turn_if_its_own_has_ended(chat, page, speaker):
    agent = await chat(ScriptedModel(speaker, echo))
    await say(page, "first")
    await expect(page.locator(".answer")).to_be_visible()
    await page.route(f"{agent.url}/", lambda route: route.abort(), times=1)
    await submit(page, "second")
    await expect(page.get_by_role("alert")).to_contain_text("may not have arrived")
    speaker.give("")
    await expect(answers(page)).to_have_count(1)

    await page.keyboard.press("Enter")

    await expect(answers(page)).to_have_text(["Thinking hard", "second"])
