"""Servers that want a request in a form of their own get it."""

import json
import re

import pytest

from tests.agent.models.talking import HELLO, end, fragment, talking, with_results
from tests.support.providers import NO_SIGNATURE, Events, Fail, Say, check_parameter_names, chunk
from tiny_harness.agent.models.protocol import ToolSpec
from tiny_harness.task.transcript import Reply, ToolCall, UserMessage

CHAT = "chat_completions"
CALL = fragment("lookup", "{}", id="call_1")
FROM_ANOTHER_MODEL = (HELLO, *with_results(Reply(calls=(ToolCall("lookup", "{}", "toolu_01"),))))


def models_turns(body):
    return [message for message in body["messages"] if message["role"] == "assistant"]


def ids(body):
    return [call["id"] for turn in models_turns(body) for call in turn.get("tool_calls", [])]


def forbidden(*place):
    problem = {"type": "extra_forbidden", "loc": ["body", *place], "msg": "Extra inputs are not permitted"}
    return Fail(422, body={"object": "error", "message": {"detail": [problem]}})


QUIRKS = {
    "no stream_options": (CHAT, lambda body: "stream_options" in body, forbidden("stream_options")),
    "no max_tokens": (
        CHAT,
        lambda body: body.get("max_completion_tokens") != 50,
        Fail(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."),
    ),
    "no null content": (
        CHAT,
        lambda body: models_turns(body)[0]["content"] is None,
        Fail(400, "messages.2.content: Input should be a valid string"),
    ),
    "reasoning in every turn": (
        CHAT,
        lambda body: not all(turn.get("reasoning_content") for turn in models_turns(body)),
        Fail(400, "The `reasoning_content` in the thinking mode must be passed back to the API."),
    ),
    "a signature on every call": (
        CHAT,
        lambda body: models_turns(body)[0]["tool_calls"][0].get("extra_content") != NO_SIGNATURE,
        Fail(400, body=[{"error": {"message": "Function call is missing a thought_signature in parts."}}]),
    ),
    "no effort at Anthropic": (
        "messages",
        lambda body: "output_config" in body,
        Fail(400, "This model does not support the effort parameter."),
    ),
    "no adaptive thinking": (
        "messages",
        lambda body: "thinking" in body,
        Fail(400, "adaptive thinking is not supported on this model"),
    ),
    "no effort at OpenAI": (
        "responses",
        lambda body: "reasoning" in body,
        Fail(400, "Unsupported parameter: 'reasoning.effort' is not supported with this model."),
    ),
    "no encrypted reasoning": (
        "responses",
        lambda body: "include" in body,
        Fail(400, "Encrypted content is not supported with this model."),
    ),
}


@pytest.mark.parametrize("quirk", QUIRKS)
async def test_a_request_is_written_again_and_the_quirk_remembered_for_that_model(quirk):
    api, offends, refusal = QUIRKS[quirk]
    settings = {"max_output_tokens": 50, "reasoning_effort": "high"}
    async with talking(api, lambda r: refusal if offends(r.body) else "Yes.", **settings) as (server, ask):
        for model in (None, None, "other"):
            assert (await ask(*FROM_ANOTHER_MODEL, model=model)).text == "Yes."
    assert [offends(request.body) for request in server.requests] == [True, False, False, True, False]


async def test_several_quirks_of_one_server_are_all_allowed_for():
    def picky(request):
        refusals = (no for api, offends, no in QUIRKS.values() if api == CHAT and offends(request.body))
        return next(refusals, "Yes.")

    async with talking(CHAT, picky, max_output_tokens=50) as (_, ask):
        assert (await ask(*FROM_ANOTHER_MODEL)).text == "Yes."


async def test_a_change_that_did_not_help_is_not_remembered():
    refusal = Fail(400, "With stream_options as sent, use 'max_completion_tokens' instead.")
    turns = (refusal, refusal, "Yes.")
    async with talking(CHAT, *turns, max_output_tokens=50) as (server, ask):
        await ask()
        await ask()
    assert {"stream_options", "max_completion_tokens"} <= server.requests[-1].body.keys()


async def test_an_effort_that_one_conversation_cannot_have_is_not_taken_from_the_others():
    refusal = Fail(400, "This model does not support reasoning effort xhigh.")
    async with talking(CHAT, refusal, "Yes.", reasoning_effort="low") as (server, ask):
        await ask(effort="xhigh")
        await ask()
    assert [request.body.get("reasoning_effort") for request in server.requests] == ["xhigh", None, "low"]


async def test_reasoning_details_go_back_as_whole_blocks():
    text = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    sealed = {"type": "reasoning.encrypted", "id": "call_1", "data": "abc", "index": 0}
    details = [
        text | {"text": "Let"},
        text | {"text": " me see."},
        text | {"signature": "Et8B"},
        sealed,
        sealed,
    ]
    turn = Events([*(chunk({"reasoning_details": [detail]}) for detail in details), CALL, *end(CHAT)])
    async with talking(CHAT, turn, "Done.") as (server, ask):
        await ask(HELLO, *with_results(await ask()))
    [sent] = models_turns(server.requests[1].body)
    assert sent["reasoning_details"] == [text | {"text": "Let me see.", "signature": "Et8B"}, sealed, sealed]


async def test_empty_reasoning_goes_back_empty():
    async with talking(CHAT, Events([chunk({"reasoning_content": ""}), CALL, *end(CHAT)]), "Done.") as (
        server,
        ask,
    ):
        await ask(HELLO, *with_results(await ask()))
    assert models_turns(server.requests[1].body)[0]["reasoning_content"] == ""


async def test_a_server_that_refuses_its_own_reasoning_is_sent_it_only_once():
    def turn(request):
        if "reasoning_content" in str(request.body):
            return Fail(400, "messages.2.assistant.reasoning_content: property is unsupported")
        return Events([chunk({"reasoning_content": "Hm."}), CALL, *end(CHAT)])

    async with talking(CHAT, turn) as (server, ask):
        transcript = [HELLO]
        for _ in range(3):
            transcript += with_results(await ask(*transcript))
    assert len(server.requests) == 4


async def test_one_conversations_stale_reasoning_costs_no_other_its_own():
    async with talking(CHAT, Say(calls=[("lookup", {})], think=True)) as (server, ask):
        stale = await ask()
        server.account = "second"
        await ask(HELLO, *with_results(stale))
        await ask(HELLO, *with_results(await ask()))
    assert len(server.refusals) == 1


async def test_the_user_never_speaks_right_after_a_tool():
    async with talking(CHAT, "Stopped.") as (server, ask):
        await ask(*FROM_ANOTHER_MODEL, UserMessage("Wait!"), UserMessage("Stop!"))
    sent = server.requests[0].body["messages"]
    assert [message["role"] for message in sent[2:]] == ["assistant", "tool", "assistant", "user"]
    assert sent[-1]["content"] == "Wait!\n\nStop!"


async def test_ids_that_the_model_did_not_make_are_nine_letters_or_digits():
    async with talking(CHAT, Events([fragment("lookup", "{}"), *end(CHAT)])) as (server, ask):
        own = Reply(calls=(ToolCall("lookup", "{}", "call_0a1b2c3d_0"),), opaque=(await ask()).opaque)
        repeated = Reply(calls=(ToolCall("lookup", "{}", "call00003"),) * 2)
        await ask(*FROM_ANOTHER_MODEL, *with_results(own), *with_results(repeated))
    sent = ids(server.requests[1].body)
    assert len(set(sent)) == 4
    assert all(re.fullmatch(r"[A-Za-z0-9]{9}", call_id) for call_id in sent)


async def test_a_server_that_refuses_its_own_ids_gets_short_ones():
    def turn(request):
        if all(len(call_id) == 9 for call_id in ids(request.body)):
            return Say(calls=[("lookup", {})])
        return Fail(500, "Tool call id was call_1_0 but must be a-z, A-Z, 0-9, with a length of 9.")

    async with talking(CHAT, turn) as (_, ask):
        assert (await ask(HELLO, *with_results(await ask()))).calls


ODD = {"filter[name]": "Ada", "$top": 5, "top": 1, "订单": 2, "x" * 70: 3, "page.size": 4}
SEARCH = ToolSpec("search", "", {"type": "object", "properties": {n: {} for n in ODD}, "required": ["$top"]})


@pytest.mark.parametrize("api", ["messages", CHAT])
async def test_parameters_that_claude_refuses_are_renamed_for_it_and_back(api):
    def claude(request):
        [tool] = request.body["tools"]
        schema = tool.get("input_schema") or tool["function"]["parameters"]
        check_parameter_names(schema)
        assert schema["required"] == ["top_2"]
        assert schema["properties"]["top_2"] == {"description": "Stands for `$top`."}
        return Say(calls=[("search", dict(zip(schema["properties"], ODD.values(), strict=True)))], think=True)

    async with talking(api, claude) as (server, ask):
        reply = await ask(tools=[SEARCH])
        await ask(HELLO, *with_results(reply), tools=[SEARCH])
    assert json.loads(reply.calls[0].arguments) == ODD
    assert "$top" not in str(models_turns(server.requests[-1].body))
    assert len(server.refusals) == (0 if api == "messages" else 1)


async def test_a_parameter_given_under_both_its_names_loses_neither_value():
    both = {"$top": 5, "top_2": 500}
    async with talking("messages", Say(calls=[("search", both)])) as (_, ask):
        assert json.loads((await ask(tools=[SEARCH])).calls[0].arguments) == both
