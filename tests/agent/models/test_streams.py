"""What comes of a stream: its text, how it ended, and the bounds on it."""

import json
from itertools import chain, count, repeat

import pytest

from tests.agent.models.talking import (
    HELLO,
    each_api,
    end,
    error_from,
    fragment,
    piece,
    reply_to,
    talking,
    with_results,
)
from tests.support.providers import Events, Say, chunk, framed
from tiny_harness.agent.models.protocol import ContextTooLong
from tiny_harness.task.transcript import Usage

CHAT = "chat_completions"
COUNTS = {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 7}}


async def test_typed_blocks_give_all_their_text_in_order_and_no_thinking():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    summary = {"type": "reasoning", "text": "Hm.", "summary": [{"type": "summary_text", "text": "Hm."}]}
    contents = [[thinking], [summary, {"type": "text", "text": "Do "}, "not"], " ", "ship it."]
    reply = await reply_to(CHAT, Events([*(piece(CHAT, content) for content in contents), *end(CHAT)]))
    assert reply.text == "Do not ship it."


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        ("\n<think>Is 1 < 2? </thin </think>\n\nYes. ", "Yes. "),
        ("<think></think>Use <think> tags.</think>", "Use <think> tags.</think>"),
        ("<think>Never closed", ""),
        (" <thin> is no tag", " <thin> is no tag"),
        ("<thi", "<thi"),
    ],
)
async def test_thinking_that_opens_the_text_is_hidden_wherever_the_chunks_split_it(written, answer):
    sizes = (1, 2, 3, 5, 100)
    splits = ([written[at : at + size] for at in range(0, len(written), size)] for size in sizes)
    turns = [Events([*(piece(CHAT, part) for part in parts), *end(CHAT)]) for parts in splits]
    async with talking(CHAT, *turns) as (_, ask):
        for _ in turns:
            streamed = []
            assert (await ask(emit=streamed.append)).text == "".join(streamed) == answer


async def test_hidden_thinking_goes_back_only_to_the_model_that_wrote_it():
    written = "<think>Look it up.</think>\n\nOne moment."
    async with talking(CHAT, Say(written, [("lookup", {})]), "Done.") as (server, ask):
        transcript = [HELLO, *with_results(await ask())]
        await ask(*transcript)
        await ask(*transcript, model="other")
    assert [r.body["messages"][2]["content"] for r in server.requests[1:]] == [written, "One moment."]


@each_api
async def test_a_character_split_in_two_is_joined_and_half_of_one_is_replaced(api):
    parts = ["Sent \ud83d", "\udce6 and \udce6", " \ud83d"]
    reply = await reply_to(api, Events([*(piece(api, part) for part in parts), *end(api)]))
    assert reply.text == "Sent 📦 and \ufffd \ufffd"


async def test_split_characters_in_calls_and_reasoning_can_be_stored():
    parts = [fragment("lookup", '{"note": "\ud83d', id="x"), fragment(None, '\udce6"}')]
    reply = await reply_to(CHAT, Events([chunk({"reasoning_content": "\ud83d"}), *parts, *end(CHAT)]))
    assert json.loads(reply.calls[0].arguments) == {"note": "📦"}
    assert reply.opaque[CHAT]["reasoning_content"] == "\ufffd"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_events_are_read_however_the_bytes_are_split(newline):
    text = "Grüße\u2028📦"
    lines = json.dumps(piece(CHAT, text), ensure_ascii=False, indent=0).split("\n")
    event = "".join(f"data:{line}\n" for line in lines)
    stream = f": hello\n\nid: 1\nretry: 5\n{event}\ndata:\n\ndata: {json.dumps(chunk({}, 'stop'))}"
    single_bytes = [bytes([byte]) for byte in stream.replace("\n", newline).encode()]
    assert (await reply_to(CHAT, Events(single_bytes))).text == text


@each_api
@pytest.mark.parametrize("reason", ["insufficient_system_resource", "schema_enforcement_failed", "new_word"])
async def test_an_unknown_ending_is_never_complete(api, reason):
    error = await error_from(api, Events([piece(api, "Half an"), *end(api, reason)]))
    assert error.retryable
    assert reason in str(error)


@pytest.mark.parametrize(
    ("reasons", "stop"),
    [
        (["eos"], "done"),
        (["STOP"], "done"),
        (["max_tokens"], "cut_off"),
        (["length", "stop"], "cut_off"),
        (["tool_calls", "length"], "cut_off"),
        (["sensitive"], "refused"),
        (["content_filter: PROHIBITED_CONTENT"], "refused"),
    ],
)
async def test_other_servers_words_for_an_ending_are_understood(reasons, stop):
    turn = Events([piece(CHAT, "Well"), *(chunk({}, reason) for reason in reasons)])
    assert (await reply_to(CHAT, turn)).stop == stop


@pytest.mark.parametrize(("api", "reason"), [(CHAT, "tool_calls"), ("messages", "tool_use")])
async def test_a_reply_whose_call_the_server_lost_is_tried_again(api, reason):
    assert (await error_from(api, Events([piece(api, "I will refund it."), *end(api, reason)]))).retryable


async def test_counts_and_an_end_mark_complete_a_reply_that_has_no_finish_reason():
    turn = Events([piece(CHAT, "Shipped."), COUNTS, "[DONE]"])
    reply = await reply_to(CHAT, turn)
    assert (reply.text, reply.stop, reply.usage) == ("Shipped.", "done", Usage(100, 7))
    assert (await reply_to(CHAT, turn, max_output_tokens=7)).stop == "cut_off"


@pytest.mark.parametrize(
    ("api", "last"), [(CHAT, COUNTS), (CHAT, "[DONE]"), ("messages", {"type": "message_stop"})]
)
async def test_counts_alone_or_an_end_mark_alone_do_not(api, last):
    assert (await error_from(api, Events([piece(api, "Shipp"), last]))).retryable


@pytest.mark.parametrize("stop", ["done", "refused"])
async def test_a_turn_that_claude_ends_with_no_content_is_an_empty_reply(stop):
    reply = await reply_to("messages", Say(stop=stop))
    assert (reply.text, reply.calls, reply.stop) == ("", (), stop)


@pytest.mark.parametrize(
    "events",
    [
        end(CHAT, "model_context_window_exceeded"),
        [chunk({}, "length"), {"choices": [], "usage": {"prompt_tokens": 8192, "completion_tokens": 0}}],
    ],
)
async def test_a_window_that_left_no_room_to_answer_asks_for_compaction(events):
    assert isinstance(await error_from(CHAT, Events(events)), ContextTooLong)


@each_api
async def test_comments_count_as_life(api):
    turn = Events([*[b": PROCESSING\n\n"] * 30, piece(api, "Yes."), *end(api)], pause=0.05)
    assert (await reply_to(api, turn, timeout=1)).text == "Yes."


@each_api
@pytest.mark.parametrize("then", ["hang", "drop"])
async def test_a_finished_reply_stands_whatever_the_connection_does_next(api, then):
    assert (await reply_to(api, Events([piece(api, "Yes."), *end(api)], then=then), timeout=3)).text == "Yes."


@each_api
async def test_one_connection_serves_call_after_call(api):
    async with talking(api, "Yes.") as (server, ask):
        await ask()
        await ask()
    assert len({request.port for request in server.requests}) == 1


@each_api
@pytest.mark.parametrize(("limit", "characters"), [({"max_output_tokens": 1000}, 16_000), ({}, 1_000_000)])
async def test_endless_text_is_cut(api, limit, characters):
    reply = await reply_to(api, Events(repeat(framed(piece(api, "again " * 500)))), **limit)
    assert (reply.stop, len(reply.text), reply.usage.output_tokens) == ("cut_off", characters, characters / 4)


MORE = "x" * 5000
ENDLESS = {
    "reasoning": (CHAT, lambda n: chunk({"reasoning_content": MORE})),
    "think tag": (CHAT, lambda n: piece(CHAT, f"<think>{MORE}")),
    "thinking blocks": (CHAT, lambda n: piece(CHAT, [{"type": "thinking", "thinking": MORE}])),
    "reasoning details": (CHAT, lambda n: chunk({"reasoning_details": [{"type": "sealed", "data": MORE}]})),
    "arguments": (CHAT, lambda n: fragment("refund", MORE, id="x")),
    "calls": (CHAT, lambda n: fragment("refund", index=n)),
    "line": (CHAT, lambda n: b"data: " + MORE.encode()),
    "event": (CHAT, lambda n: f"data: {MORE}\n".encode()),
    "page": (CHAT, lambda n: f"<p>{MORE}\n\n".encode()),
    "summary": ("responses", lambda n: {"type": "response.reasoning_summary_text.delta", "delta": MORE}),
    "call": ("responses", lambda n: {"type": "response.function_call_arguments.delta", "delta": MORE}),
    "items": ("responses", lambda n: {"type": "response.output_item.done", "item": {"id": MORE}}),
    "thinking": ("messages", lambda n: {"type": "content_block_delta", "delta": {"thinking": MORE}}),
    "input": ("messages", lambda n: {"type": "content_block_delta", "delta": {"partial_json": MORE}}),
    "signature": ("messages", lambda n: {"type": "content_block_delta", "delta": {"signature": MORE}}),
    "blocks": (
        "messages",
        lambda n: {"type": "content_block_start", "index": n, "content_block": {"id": MORE}},
    ),
}


@pytest.mark.parametrize("what", ENDLESS)
async def test_anything_else_that_is_endless_is_cut_and_no_call_of_it_runs(what):
    api, event = ENDLESS[what]
    reply = await reply_to(api, Events(map(event, count())), max_output_tokens=1000)
    assert (reply.stop, reply.text, reply.calls) == ("cut_off", "", ())


async def test_an_endless_error_page_is_not_read_to_its_end():
    error = await error_from(CHAT, Events(chain([b"Bad gateway "], repeat(b"x " * 5000)), status=502))
    assert error.retryable
    assert "502: Bad gateway" in str(error)


async def test_a_byte_order_mark_costs_no_text():
    events = [b"\xef\xbb\xbf" + framed(piece(CHAT, "Do not ")), piece(CHAT, "ship it."), *end(CHAT)]
    assert (await reply_to(CHAT, Events(events))).text == "Do not ship it."


@pytest.mark.parametrize(
    "ending",
    [
        [COUNTS, piece(CHAT, " not")],
        [{"choices": [{"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}]}],
        [{"choices": [{"finish_reason": 3}]}, COUNTS],
        [{"choices": [{"finish_reason": {"type": "abort"}}]}, COUNTS],
    ],
)
async def test_an_ending_that_only_looks_whole_is_tried_again(ending):
    assert (await error_from(CHAT, Events([piece(CHAT, "It is"), *ending, "[DONE]"]))).retryable


@pytest.mark.parametrize(
    ("api", "ending"),
    [
        (
            "responses",
            [
                {"type": "response.output_item.done", "item": {"type": "message", "status": "incomplete"}},
                {"type": "response.completed", "response": {"status": "completed"}},
            ],
        ),
        (
            "messages",
            [{"type": "message_delta", "usage": {"output_tokens": 16000}}, {"type": "message_stop"}],
        ),
    ],
)
async def test_a_reply_that_shows_its_cut_in_another_place_is_cut_off(api, ending):
    assert (await reply_to(api, Events([piece(api, "Half an"), *ending]))).stop == "cut_off"


async def test_padding_does_not_spoil_a_good_answer():
    blank = {"index": 0, "id": "", "function": {"name": "", "arguments": ""}}
    deep = json.loads('{"a":' * 220 + "1" + "}" * 220)
    padded = chunk({"content": "Yes.", "tool_calls": [blank], "reasoning_details": [deep]}, "null")
    reply = await reply_to(CHAT, Events([padded, *end(CHAT)]))
    assert (reply.text, reply.calls, reply.stop) == ("Yes.", (), "done")
    assert "reasoning_details" not in json.dumps(reply.opaque)


async def test_a_name_that_streams_in_pieces_is_one_call():
    pieces = [{"id": "x", "function": {"name": "ref"}}, {"function": {"name": "und", "arguments": "{}"}}]
    reply = await reply_to(CHAT, Events([*(chunk({"tool_calls": [each]}) for each in pieces), *end(CHAT)]))
    assert [made.name for made in reply.calls] == ["refund"]
