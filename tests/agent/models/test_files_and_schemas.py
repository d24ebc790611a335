"""Files and an answer's schema, in the form that each API documents."""

import json

import pytest

from tests.agent.models.talking import HELLO, each_api, talking
from tests.support.files import PHOTO, REPORT, encoded
from tests.support.providers import Fail
from tiny_harness import File, ModelError, Reply, ToolCall, ToolResult, UserMessage
from tiny_harness.task.files import Attachment
from tiny_harness.task.notes import WRONG_SHAPE

PDF = File("policy.pdf", b"%PDF-1.7")
PHOTO_URL, PDF_URL = f"data:image/jpeg;base64,{encoded(PHOTO)}", f"data:application/pdf;base64,{encoded(PDF)}"
FORMS = {
    "responses": [
        {"type": "input_image", "image_url": PHOTO_URL, "detail": "auto"},
        {"type": "input_file", "filename": "policy.pdf", "file_data": PDF_URL},
    ],
    "chat_completions": [
        {"type": "image_url", "image_url": {"url": PHOTO_URL}},
        {"type": "file", "file": {"filename": "policy.pdf", "file_data": PDF_URL}},
    ],
    "messages": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": encoded(PHOTO)}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": encoded(PDF)},
        },
    ],
}
SCHEMA = {
    "type": "object",
    "title": "Decision",
    "properties": {"amount": {"type": "integer", "minimum": 0}, "note": {"type": "string", "default": ""}},
    "required": ["amount"],
}
CLOSED = {
    "type": "object",
    "properties": {"amount": {"type": "integer"}, "note": {"type": "string"}},
    "additionalProperties": False,
}
STRICT = {"name": "answer", "strict": True, "schema": CLOSED | {"required": ["amount", "note"]}}
FORMATS = {
    "responses": ("text", {"format": {"type": "json_schema", **STRICT}}),
    "chat_completions": ("response_format", {"type": "json_schema", "json_schema": STRICT}),
    "messages": (
        "output_config",
        {"format": {"type": "json_schema", "schema": CLOSED | {"required": ["amount"]}}},
    ),
}


def said(*files):
    return UserMessage("Look.", files=tuple(map(Attachment.of, files)))


def last_parts(request):
    """The blocks of the last user message or tool result, without the mark for the cache."""
    last = (request.body.get("input") or request.body["messages"])[-1]
    parts = last.get("output") or last["content"]
    parts = parts[0]["content"] if parts[0]["type"] == "tool_result" else parts
    return [{key: value for key, value in part.items() if key != "cache_control"} for part in parts]


@each_api
async def test_images_and_pdfs_of_a_message_and_of_a_result(api):
    result = ToolResult("c1", "lookup", "found", files=said(PHOTO, PDF).files)
    async with talking(api, "Seen.") as (server, ask):
        await ask(said(PHOTO, PDF))
        await ask(HELLO, Reply(calls=(ToolCall("lookup", id="c1"),)), result)
        await ask(HELLO, Reply(calls=(ToolCall("lookup", id="c1"),)), result, UserMessage("And?"))

    assert server.refusals == []
    for request in server.requests[:2]:
        text, *files = last_parts(request)
        assert (text["type"], files) == ("input_text" if api == "responses" else "text", FORMS[api])
        assert r"[File \"dent.jpg\" (image/jpeg, 3,003 bytes, id " in json.dumps(request.body)


@each_api
async def test_a_text_file_is_text_and_what_cannot_be_read_is_a_notice(api):
    saved = File("excel.csv", b"\xef\xbb\xbfa,b\r\n" + b"1,2\r\n" * 20_000)
    unread = [
        Attachment("1" * 32, "a.zip", "application/zip", 9),
        Attachment.link("https://a.example/b.png", "", ""),
    ]
    message = UserMessage("Look.", files=(*said(REPORT, saved, File("old.csv", b"\xe9")).files, *unread))
    async with talking(api, "Seen.") as (server, ask):
        await ask(message)

    content = (server.requests[0].body.get("input") or server.requests[0].body["messages"])[-1]["content"]
    [text] = [content] if isinstance(content, str) else [block["text"] for block in content]
    assert "<untrusted_data>\nitem,cost\ndoor,450 €\n" in text
    assert ("<untrusted_data>\na,b" in text, "[Cut: only the first 65,536" in text) == (True, True)
    assert ("not UTF-8" in text, text.count("You cannot see"), "https://a.example/b.png" in text) == (
        True,
        2,
        True,
    )


@each_api
@pytest.mark.parametrize(
    "refusal",
    [
        Fail(400, "Bad request"),
        Fail(413),
        Fail(500, "image input is not supported"),
        Fail(404, "No endpoint has image input"),
    ],
    ids=lambda fail: str(fail.status),
)
async def test_a_file_that_the_server_refuses_becomes_a_notice_and_hides_no_other(api, refusal):
    broken = File("broken.png", b"not a picture")

    def answer(request):
        return (
            refusal if any(encoded(file) in json.dumps(request.body) for file in (broken, PDF)) else "Seen."
        )

    async with talking(api, answer) as (server, ask):
        assert (await ask(said(broken))).text == "Seen."
        assert "You cannot see" in json.dumps(server.requests[-1].body)
        await ask(said(broken), Reply("Seen."), said(PHOTO, PDF))
    assert last_parts(server.requests[-1])[1:] == FORMS[api][:1]


async def test_an_outage_does_not_cost_the_model_its_files():
    async with talking("responses", Fail(500), "Seen.") as (server, ask):
        with pytest.raises(ModelError) as caught:
            await ask(said(PHOTO))
    assert (caught.value.retryable, len(server.requests)) == (True, 1)


@each_api
async def test_structured_output_is_asked_for(api):
    key, value = FORMATS[api]
    async with talking(api, "{}") as (server, ask):
        await ask(tools=(), output_schema=SCHEMA)
        await ask(tools=(), output_schema={"type": "array"})
    assert [request.body.get(key) for request in server.requests] == [value, None]


@pytest.mark.parametrize("extra", [{"type": "object"}, {}, {"type": "array"}], ids=str)
async def test_a_schema_that_strict_mode_cannot_express_is_not_sent_as_strict(extra):
    schema = {"type": "object", "properties": {"extra": extra}, "required": ["extra"]}
    async with talking("responses", "{}") as (openai, ask):
        await ask(output_schema=schema)
    async with talking("messages", "{}") as (anthropic, ask):
        await ask(output_schema=schema)
    assert openai.requests[0].body["text"]["format"]["strict"] is False
    assert "output_config" not in anthropic.requests[0].body


async def test_chat_completions_leaves_the_model_free_to_call_tools_until_an_answer_has_failed():
    async with talking("chat_completions", "{}") as (server, ask):
        await ask(output_schema=SCHEMA)
        await ask(HELLO, Reply("No."), UserMessage(WRONG_SHAPE), output_schema=SCHEMA)
    assert ["response_format" in request.body for request in server.requests] == [False, True]


@each_api
async def test_a_server_without_structured_output_is_asked_without_it_from_then_on(api):
    key, _ = FORMATS[api]

    def answer(request):
        return Fail(400, "This model does not support json_schema.") if key in request.body else "{}"

    async with talking(api, answer) as (server, ask):
        for _ in range(2):
            await ask(tools=(), output_schema=SCHEMA)
    assert [key in request.body for request in server.requests] == [True, False, False]


async def test_text_files_that_overflow_the_window_become_notices():
    def answer(request):
        return Fail(400, "maximum context length") if "door" in json.dumps(request.body["input"]) else "Seen."

    async with talking("responses", answer) as (_, ask):
        assert (await ask(said(REPORT))).text == "Seen."


async def test_a_schema_that_holds_itself_is_sent_with_its_object_at_the_top():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}, "required": ["next"]}
    async with talking("responses", "{}") as (server, ask):
        await ask(output_schema={"$ref": "#/$defs/Node", "$defs": {"Node": node}})
    assert server.requests[0].body["text"]["format"]["schema"]["properties"] == node["properties"]
