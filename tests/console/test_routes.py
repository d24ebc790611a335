"""What the console is served and reads, without a browser."""

import json

import httpx
import pytest
from starlette.applications import Starlette

from tiny_harness.errors import ConfigError
from tiny_harness.task import requests
from tiny_harness.testing import ScriptedModel
from tiny_harness.web.console import console_routes
from tiny_harness.web.console.markdown import as_tree
from tiny_harness.web.console.turns import MAX_FORMATTED


def files_of(ui_dir=None):
    transport = httpx.ASGITransport(Starlette(routes=console_routes(ui_dir)))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


async def test_the_page_has_a_strict_content_policy():
    policy = (await files_of().get("/ui/")).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


async def test_the_page_takes_the_same_words_for_a_yes_as_the_server():
    script = (await files_of().get("/ui/composer.js")).text
    assert f"const YES = /^{requests._YES.pattern}$/i;" in script


async def test_ui_dir_replaces_the_console_and_nothing_outside_it_is_served(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("mine")
    (tmp_path / "secret").write_text("secret")
    files = files_of(tmp_path / "site")

    assert (await files.get("/ui", follow_redirects=True)).text == "mine"
    assert (await files.get("/ui/%2e%2e/secret")).status_code == 404
    with pytest.raises(ConfigError, match="not a folder"):
        console_routes(tmp_path / "missing")


async def read_turns(agent, participant, **body):
    async with httpx.AsyncClient(headers={"X-Participant-Id": participant}) as http:
        response = await http.post(f"{agent.url}/console/turns", json=body)
    return [json.loads(line) for line in response.raise_for_status().iter_lines()]


async def test_only_its_participant_reads_a_conversation_and_only_what_has_changed(start):
    agent = await start(ScriptedModel("Hello."), server={"operators": ["olga"], "allow_anonymous": True})
    first, second = [await agent.send(text, context_id="c") for text in ("one", "two")]

    order, newest, _ = await read_turns(agent, "alice", context_id="c")
    assert order["order"] == [first.id, second.id]
    known = {second.id: newest["turn"]["version"]}
    assert (await read_turns(agent, "alice", context_id="c", known=known))[-1]["turn"]["id"] == first.id
    assert (await read_turns(agent, "alice", context_id="c", limit=1))[0]["has_earlier"]
    for other in ("bob", "olga", ""):
        lines = await read_turns(agent, other, context_id="c", known={first.id: 0})
        assert lines == [{"order": [], "has_earlier": False}]


async def test_watching_does_not_use_up_the_rate_of_messages(start):
    agent = await start(ScriptedModel("Hello."), server={"rate_limit_per_minute": 3})
    async with httpx.AsyncClient(headers={"X-Participant-Id": "alice"}) as http:
        statuses = [(await http.get(f"{agent.url}/console/me")).status_code for _ in range(4)]
    assert statuses == [200, 200, 200, 429]
    assert (await agent.send("hi")).text == "Hello."


async def test_a_very_long_answer_is_shown_whole_as_plain_text(start):
    agent = await start(ScriptedModel(text := "[" * (MAX_FORMATTED + 1)))
    lines = await read_turns(agent, "alice", context_id=(await agent.send("hi")).context_id)
    assert lines[-1]["turn"]["items"][-1]["markdown"] == [["p", {"class": "plain", "dir": "ltr"}, text]]


def flat(node):
    """As HTML would have it, with only links' addresses for attributes."""
    if isinstance(node, str):
        return node
    tag, attributes, *children = node
    return (
        f"<{' '.join([tag, *[attributes.get('href')] * (tag == 'a')])}>{''.join(map(flat, children))}</{tag}>"
    )


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://a.example/x、次", "<p><a https://a.example/x>https://a.example/x</a>、次</p>"),
        (
            "\uff08https://a.example/x\uff09で",
            "<p>\uff08<a https://a.example/x>https://a.example/x</a>\uff09で</p>",
        ),
        ("https://a.example/x\u060cثم", "<p><a https://a.example/x>https://a.example/x</a>\u060cثم</p>"),
        ("(see https://a.example/x)", "<p>(see <a https://a.example/x>https://a.example/x</a>)</p>"),
        ("main.py, 2 * 3 * 4, a_b_c", "<p>main.py, 2 * 3 * 4, a_b_c</p>"),
        ("[a](/operator/erase) ![b](data:image/png,x)", "<p>[a](/operator/erase) ![b](data:image/png,x)</p>"),
        ("one\ntwo", "<p>one<br></br>two</p>"),
        ("# Title", "<h2>Title</h2>"),
        ("Steps:\n\n\t- a\n\t\t- b", "<p>Steps:</p><ul><li><p>a</p><ul><li><p>b</p></li></ul></li></ul>"),
        ("请看https://a.example/x了解", "<p>请看<a https://a.example/x>https://a.example/x</a>了解</p>"),
        ("    - old\n    + new", "<pre><code>- old\n+ new</code></pre>"),
        ("    x = a * b * c", "<pre><code>x = a * b * c</code></pre>"),
        ("> " * 40 + "deep", f"<p>{'> ' * 40}deep</p>"),
    ],
)
def test_markdown(text, shown):
    assert "".join(map(flat, as_tree(text))) == shown


def test_nesting_of_any_kind_has_an_end():
    assert "deep" in json.dumps(as_tree("-     " * 200 + "deep"))
    assert "deep" in json.dumps(as_tree("*" * 5000 + "deep" + "*" * 5000))
    assert "deep" in json.dumps(
        as_tree("".join("    " * depth + "- a\n\n" for depth in range(1, 140)) + "deep")
    )
