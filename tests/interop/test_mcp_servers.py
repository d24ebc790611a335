"""MCP's reference servers, and servers on older SDKs, called by a running agent."""

import json
import socket
from base64 import b64encode
from pathlib import Path

import pytest

from tests.interop.counterparts import installed, serving
from tiny_harness import Settings, ToolResult, from_untrusted
from tiny_harness.errors import HarnessError
from tiny_harness.testing import ScriptedModel, call, running_agent

OLD_SERVER = str(Path(__file__).with_name("old_sdk_server.py"))


def reference_server(name, *args):
    program = installed("mcp-reference") / "node_modules/.bin" / f"mcp-server-{name}"
    return {"command": str(program), "args": args}


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


async def results_of(agent, model):
    """The outcome and the text of each call of one task."""
    reply = await agent.send("Go.")
    assert reply.state == "COMPLETED"
    texts = [from_untrusted(m.text) for m in model.requests[-1].messages if isinstance(m, ToolResult)]
    return list(zip((each["outcome"] for each in reply.details["tool_calls"]), texts, strict=True))


async def test_server_everything(start):
    calls = [
        call("echo", message="Zoë 📦"),
        call("get-structured-content", location="Chicago"),
        call("get-tiny-image"),
        call("get-resource-reference", resourceType="Blob", resourceId=2),
        call("get-resource-links", count=1),
    ]
    model = ScriptedModel(calls, "Done.")
    agent = await start(model, mcp={"everything": reference_server("everything", "stdio")})
    outcomes, (echo, weather, image, blob, links) = zip(*await results_of(agent, model), strict=True)
    assert set(outcomes) == {"ok"}
    assert echo == "Echo: Zoë 📦"
    assert json.loads(weather).keys() == {"temperature", "conditions", "humidity"}
    assert "also returned image content" in image and len(image) < 300
    assert "Resource 2: This is a base64 blob" in blob
    assert "](demo://" in links
    assert "simulate-research-query" not in [spec.name for spec in model.requests[0].tools]


async def test_server_filesystem(start, tmp_path):
    files = tmp_path / "files"
    files.mkdir()
    (files / "label.png").write_bytes(picture := bytes(range(256)) * 200)
    (files / "label.pdf").write_bytes(picture)
    model = ScriptedModel(
        call("write_file", path=str(files / "note.txt"), content="Leave it at the door."),
        call("read_text_file", path=str(files / "note.txt")),
        call("read_media_file", path=str(files / "label.png")),
        call("read_media_file", path=str(files / "label.pdf")),
        call("read_text_file", path=str(files / "absent.txt")),
        "Done.",
    )
    agent = await start(model, mcp={"files": reference_server("filesystem", str(files))})
    written, note, png, pdf, absent = await results_of(agent, model)
    assert (written[0], note) == ("ok", ("ok", "Leave it at the door."))
    for outcome, text in (png, pdf):
        assert outcome == "ok" and "also returned" in text
        assert b64encode(picture).decode()[:40] not in text
    assert absent[0] == "error" and "ENOENT" in absent[1]


async def test_server_time(start):
    model = ScriptedModel(
        call("convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo"),
        call("get_current_time", timezone="Mars/Olympus"),
        "Done.",
    )
    server = {"command": str(installed("mcp-time") / "bin/mcp-server-time"), "args": ["--local-timezone=UTC"]}
    converted, mistaken = await results_of(await start(model, mcp={"time": server}), model)
    assert json.loads(converted[1])["time_difference"] == "+9.0h"
    assert mistaken[0] == "error" and "Mars/Olympus" in mistaken[1]


@pytest.mark.parametrize("sdk", ["mcp-1.9", "mcp-1.22"])
async def test_a_launched_server_on_an_older_sdk(start, sdk):
    model = ScriptedModel([call("refund", order="7"), call("parcels")], "Done.")
    server = {"command": str(installed(sdk) / "bin/python"), "args": [OLD_SERVER, "stdio"]}
    refund, parcels = await results_of(await start(model, mcp={"shop": server}), model)
    assert refund == ("ok", "Refunded 7.")
    assert (parcels[1].count("P1"), parcels[1].count("P2")) == (1, 1)


@pytest.mark.parametrize("sdk", ["mcp-1.9", "mcp-1.22"])
async def test_an_http_server_on_an_older_sdk_that_restarts(start, listener, sdk):
    model = ScriptedModel(call("refund", order="7"), "Done.", call("refund", order="8"), "Done.")
    with serving(sdk, "old_sdk_server.py", listener, "http") as url:
        agent = await start(model, mcp={"shop": {"url": f"{url}/mcp"}})
        assert await results_of(agent, model) == [("ok", "Refunded 7.")]
    with serving(sdk, "old_sdk_server.py", listener, "http"):
        assert await results_of(agent, model) == [("ok", "Refunded 8.")]
        await agent.stop()


async def test_a_server_on_the_deprecated_transport_is_named_as_one(base_settings, listener):
    with (
        serving("mcp-1.9", "old_sdk_server.py", listener, "sse") as url,
        pytest.raises(HarnessError, match=r"HTTP\+SSE"),
    ):
        async with running_agent(
            ScriptedModel(""), Settings(**base_settings, mcp={"shop": {"url": f"{url}/sse"}})
        ):
            pass
