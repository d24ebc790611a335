"""`[model] name`, through the real SDKs of Bedrock and Gemini."""

import json
from base64 import b64encode
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from pydantic_ai import messages as ai
from pydantic_ai._version_check import version_check_enabled

from tests.agent.models.talking import HELLO, LOOKUP, STORED, with_results
from tests.support.clouds import AWS_SECRET, BEDROCK, GEMINI, SIGNATURE, fake_cloud
from tests.support.providers import Fail, Say
from tiny_harness import (
    ConfigError,
    ContextTooLong,
    File,
    ModelError,
    ModelRequest,
    Reply,
    Settings,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from tiny_harness.agent.models import open_model, other_messages
from tiny_harness.agent.models.history import ModelTurn, PastCall
from tiny_harness.agent.models.retelling import retold
from tiny_harness.task.files import Attachment

each_cloud = pytest.mark.parametrize("name", [BEDROCK, GEMINI], ids=["bedrock", "gemini"])


@pytest.fixture
def cloud(monkeypatch):
    with fake_cloud() as cloud:
        for variable, value in cloud.env.items():
            monkeypatch.setenv(variable, value)
        yield cloud


@asynccontextmanager
async def asking(name, **settings):
    async with open_model(Settings(model={"name": name, **settings})) as model:

        async def ask(*messages, emit=lambda _: None, tools=(LOOKUP,), **more):
            reply = await model(ModelRequest("Be brief.", messages or [HELLO], tools, emit, **more))
            return STORED.validate_json(STORED.dump_json(reply))

        yield ask


async def test_the_librarys_version_check_is_turned_off(cloud, monkeypatch):
    for variable in ("PYDANTIC_AI_NO_VERSION_CHECK", "DO_NOT_TRACK"):
        monkeypatch.delenv(variable, raising=False)
    assert version_check_enabled()
    async with asking(GEMINI):
        assert not version_check_enabled()


@each_cloud
async def test_text_streams_and_a_call_goes_back_with_its_signature(cloud, name):
    cloud.script(Say("Looking for it now.", [("lookup", {"id": 48213})], think=True), "Shipped.")
    streamed = []
    async with asking(name, temperature=0, max_output_tokens=5000, headers={"x-team": "desk"}) as ask:
        reply = await ask(emit=streamed.append)
        answer = await ask(HELLO, *with_results(reply))

    assert (len(streamed), "".join(streamed), reply.usage) == (3, reply.text, Usage(100, 7, 60))
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [("lookup", {"id": 48213})]
    assert (answer.text, answer.stop, cloud.headers[0]["x-team"]) == ("Shipped.", "done", "desk")
    first, second = map(json.dumps, cloud.bodies)
    assert [
        part for part in ("Be brief.", "Finds an order.", '"temperature": 0', "5000") if part not in first
    ] == []
    assert [part for part in (SIGNATURE, "48213", "found") if part not in second] == []


@each_cloud
async def test_only_a_reply_that_says_so_is_done(cloud, name):
    cloud.script(Say("Half", stop="cut_off"), Say("No.", stop="refused"), Say("Your refund is", breaks="end"))
    async with asking(name) as ask:
        assert [(await ask()).stop, (await ask()).stop] == ["cut_off", "refused"]
        with pytest.raises(ModelError) as caught:
            await ask()
    assert caught.value.retryable


@each_cloud
async def test_the_sdk_leaves_retries_to_the_step(cloud, name):
    async with asking(name) as ask:
        for fail, retryable in [
            (Fail(429, "Too many requests", "ThrottlingException"), True),
            (Fail(503, "Try later", "ServiceUnavailableException"), True),
            (Fail(403, "Not yours", "AccessDeniedException"), False),
        ]:
            cloud.script(fail)
            with pytest.raises(ModelError, match=fail.message) as caught:
                await ask()
            assert (caught.value.retryable, len(cloud.bodies)) == (retryable, 1)


async def test_bedrock_takes_extra_fields_and_its_errors_are_understood_and_redacted(cloud):
    cloud.script(Fail(400, f"Input is too long for requested model. {AWS_SECRET}", "ValidationException"))
    async with asking(BEDROCK, extra_body={"top_k": 5}) as ask:
        with pytest.raises(ContextTooLong, match=r"\[redacted\]"):
            await ask()
    assert cloud.bodies[0]["additionalModelRequestFields"] == {"top_k": 5}


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"name": "bedrok:claude"}, "cannot use bedrok:claude: Unknown model"),
        ({"name": GEMINI, "extra_body": {"seed": 7}}, "has extra_body, which cannot be sent"),
    ],
)
async def test_a_model_that_cannot_work_is_refused_at_the_start(cloud, table, words):
    with pytest.raises(ConfigError, match=words):
        async with asking(**table):
            pass


@each_cloud
async def test_files_reach_the_model_and_one_that_it_refuses_becomes_a_notice(cloud, name):
    contents = {"dent.png": b"a photo", "bill.pdf": b"a paper", "map.png": b"a chart"}
    photo, paper, chart = (Attachment.of(File(*each)) for each in contents.items())
    conversation = (
        UserMessage("See.", files=(photo, paper)),
        Reply(calls=(ToolCall("lookup", id="call00001"),)),
        ToolResult("call00001", "lookup", "found", files=(chart,)),
    )
    cloud.script(Fail(400, "Could not process image", "ValidationException"), "Seen.")
    async with asking(name) as ask:
        assert (await ask(*conversation)).text == "Seen."

    sent = [
        [b64encode(data).decode() in json.dumps(body) for data in contents.values()] for body in cloud.bodies
    ]
    assert sent == [[True, True, True], [False, False, True]]
    assert "You cannot see what is in it" in json.dumps(cloud.bodies[1])


@each_cloud
async def test_a_schema_is_sent_unless_the_provider_refuses_it(cloud, name):
    schema = {"type": "object", "properties": {"verdict": {"type": "string"}}, "required": ["verdict"]}
    cloud.script(Fail(400, "This JSON schema is not supported", "ValidationException"), '{"verdict": "pay"}')
    async with asking(name) as ask:
        assert (await ask(tools=(), output_schema=schema)).text == '{"verdict": "pay"}'
    assert ["verdict" in json.dumps(body) for body in cloud.bodies] == [True, False]


def test_a_rewritten_reply_keeps_its_reasoning_and_no_copy_of_its_words():
    parts = [
        ai.ThinkingPart("Hm.", signature="signed"),
        ai.TextPart("Secret."),
        ai.ToolCallPart("look", "{}", "c1"),
    ]
    reply = other_messages.read(ai.ModelResponse(parts), "Secret.", "done")
    reply = retold(replace(reply, opaque={"pydantic_ai": reply.opaque}), "Masked.", reply.calls)

    past = PastCall("c1", "look", "{}", {}, {}, "found", False, [])
    said, _ = other_messages.write([ModelTurn(reply.text, [past], reply.opaque["pydantic_ai"])])
    assert (said.parts[0].signature, said.text, said.tool_calls[0].tool_name) == ("signed", "Masked.", "look")
    assert "Secret" not in repr(reply)
