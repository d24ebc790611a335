"""What reaches the model from the tool lists and results that servers really send."""

import json
from base64 import b64encode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.plain_mcp_server import REFUND
from tests.support.tools import offered, plain_server, use_tool
from tiny_harness.agent.tools.lines import without_half_pairs
from tiny_harness.agent.tools.tool import ToolError
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.config import Settings

PNG = b64encode(bytes(range(256)) * 20).decode()
IMAGE = {"type": "image", "data": PNG, "mimeType": "image/png"}
NO_IMAGE = "[The tool also returned image content.]"
LETTER = "Dear Alice, " * 20


def shop(**options):
    return open_toolbox(Settings(mcp={"shop": plain_server(**options)}))


def result(*blocks, data=None):
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in blocks]
    return {"content": content} | ({} if data is None else {"structuredContent": data})


def blob(content, kind):
    return {
        "type": "resource",
        "resource": {"uri": "a:b", "mimeType": kind, "blob": b64encode(content).decode()},
    }


RESULTS = {
    "half a surrogate pair": (result("Shipped 📦 ½"), "Shipped 📦 \ufffd"),
    "a summary and data": (result("1 parcel found", data={"id": "P7"}), '1 parcel found\n{"id":"P7"}'),
    "data and its JSON": (result('{"b": 2, "a": 1}', data={"a": 1, "b": 2}), '{"b": 2, "a": 1}'),
    "wrapped text": (result("sent", data={"result": "sent"}), "sent"),
    "a value with a telling key": (result("500", data={"owed": 500}), '500\n{"owed":500}'),
    "text that has a type": (
        result(data={"data": "SELECT 1;", "mimeType": "application/sql"}),
        '{"data":"SELECT 1;","mimeType":"application/sql"}',
    ),
    "a wrapped list": (result("a", '{"b": 1}', data={"result": ["a", {"b": 1}]}), 'a\n{"b": 1}'),
    "data that has the text": (
        result(LETTER, data={"id": 7, "body": LETTER}),
        LETTER + '\n{"id":7,"body":"[the text above]"}',
    ),
    "an empty list": (result(data={"result": []}), '{"result":[]}'),
    "a list as data": (result("2 found", data=[1, 2]), "2 found\n[1,2]"),
    "an image twice": (result(IMAGE, data={"content": [IMAGE]}), NO_IMAGE),
    "an image among data": (
        result(IMAGE, data={"width": 9, "url": f"data:image/png;base64,{PNG}"}),
        NO_IMAGE + '\n{"width":9,"url":"data:image/png;base64,[binary data]"}',
    ),
    "an image in data and its JSON": (
        result(json.dumps(IMAGE), data=IMAGE),
        json.dumps(IMAGE | {"data": "[binary data]"}),
    ),
    "a text file as a blob": (result(blob("Zoë".encode(), "text/plain; charset=utf-8")), "Zoë"),
    "a PDF": (result(blob(b"%PDF", "application/pdf")), NO_IMAGE.replace("image", "resource")),
    "data and no content": ({"structuredContent": {"rows": 3}}, '{"rows":3}'),
    "null content": ({"content": None, "isError": None}, ""),
    "a block of a new type": (result("ok", {"type": "chart", "x": 1}), 'ok\n{"type":"chart","x":1}'),
    "a bare object": ({"success": False}, '{"success":false}'),
    "the draft's wrapper": ({"toolResult": result("sent")}, "sent"),
}


@pytest.mark.parametrize(("sent", "read"), RESULTS.values(), ids=RESULTS)
async def test_the_model_reads_every_fact_once_and_no_binary_data(sent, read):
    async with shop(timeout=5) as toolbox:
        assert await use_tool(toolbox, "refund", result=sent) == read


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["\\", "\ud83d", "\udce6", "📦", "ud83d", "\\ud83d", "a"])).map("".join))
def test_only_half_pairs_are_replaced(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(without_half_pairs(json.dumps(text))) == expected


async def test_arguments_arrive_as_they_were_approved():
    arguments = {"note": None, "lines": [{"sku": None}], "cents": 2**63 + 1}
    async with shop() as toolbox:
        assert json.loads(await use_tool(toolbox, "refund", **arguments))["arguments"] == arguments


ODD_TOOLS = {
    "no type": {"inputSchema": {"properties": {"id": {"type": "integer"}}}},
    "no schema": {},
    "a list of types": {"inputSchema": {"type": ["object", "null"]}},
    "empty tables as lists": {"inputSchema": {"type": "object", "properties": [], "required": None}},
    "required among the properties": {"inputSchema": {"type": "object", "properties": {"required": ["id"]}}},
    "a bad output schema": {"inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}},
    "bad details": {"inputSchema": {"type": "object"}, "description": 1, "icons": "x", "annotations": []},
    "a hint that is text": {"inputSchema": {"type": "object"}, "annotations": {"idempotentHint": "yes"}},
}


@pytest.mark.parametrize("odd", ODD_TOOLS.values(), ids=ODD_TOOLS)
async def test_an_odd_tool_is_repaired(odd):
    async with shop(tools=[{"name": "odd", **odd}, REFUND]) as toolbox:
        assert offered(toolbox) == ["odd", "refund"]
        assert not toolbox.find("odd").idempotent
        assert json.loads(await use_tool(toolbox, "odd", id=1))["arguments"] == {"id": 1}


async def test_a_repaired_schema_still_checks_arguments():
    async with shop(tools=[{"name": "odd", **ODD_TOOLS["no type"]}]) as toolbox:
        with pytest.raises(ToolError, match="is not of type 'integer'"):
            await use_tool(toolbox, "odd", id="one")


async def test_a_tool_that_cannot_be_called_is_skipped_with_a_warning(caplog):
    tools = [
        REFUND | {"name": "research", "execution": {"taskSupport": "required"}},
        REFUND | {"execution": {"taskSupport": "optional"}},
        {"name": "lookup", "inputSchema": {"type": "string"}},
        {"description": "Nameless."},
    ]
    async with shop(tools=tools) as toolbox:
        assert offered(toolbox) == ["refund"]
    assert caplog.messages == [
        "MCP server shop: the tool research is skipped: "
        "it can only be run as an MCP task, and those are not supported",
        "MCP server shop: the tool lookup is skipped: its inputSchema does not describe an object",
        "MCP server shop: the tool without a name is skipped: every tool needs one",
    ]


@pytest.mark.parametrize(("tools", "names"), [([REFUND], ["refund"]), (None, []), ("unknown method", [])])
async def test_a_server_that_declares_no_tools_is_asked_anyway(tools, names):
    async with shop(capabilities={}, tools=tools) as toolbox:
        assert offered(toolbox) == names
