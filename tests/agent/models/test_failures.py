"""An error in any wrapping is named, and leads to a retry, a compaction or the end of the task."""

import json

import pytest

from tests.agent.models.talking import CONVERSATION, each_api, end, error_from, piece, talking
from tests.support.providers import Events, Fail
from tiny_harness.agent.models.protocol import ContextTooLong, ModelError

CHAT = "chat_completions"


def relayed(status, raw):
    """As OpenRouter wraps an error."""
    error = {"message": "Provider returned error", "code": status, "metadata": {"raw": raw}}
    return Fail(status, body={"error": error})


async def judged(api, turns):
    """What follows each of these turns."""
    verdicts = []
    async with talking(api, *turns) as (_, ask):
        for _ in turns:
            with pytest.raises(ModelError) as caught:
                await ask()
            error = caught.value
            verdicts.append(
                "compact" if isinstance(error, ContextTooLong) else "retry" if error.retryable else "fail"
            )
    return verdicts


@each_api
async def test_every_known_way_of_saying_too_long_asks_for_compaction(api):
    ways = [
        Fail(400, "Too much.", "context_length_exceeded"),
        Fail(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        Fail(400, "This model's maximum context length is 4096 tokens."),
        Fail(400, "You passed 8193 input tokens. However, the model's context length is only 8192 tokens."),
        Fail(500, "the request exceeds the available context size, try increasing it"),
        Fail(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
        Fail(400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens."),
        Fail(400, "prompt token count of 9 exceeds the limit of 8"),
        Fail(400, "Your request exceeded model token limit: 8"),
        Fail(400, "Please reduce the length of the messages or completion."),
        Fail(413, "Request exceeds the maximum allowed number of bytes."),
        Fail(429, "Request too large for small on tokens per min (TPM): Limit 30000, Requested 41000."),
        Fail(400, body=[{"error": {"code": 400, "message": "The input is too long."}}]),
        relayed(400, json.dumps({"error": {"message": "prompt is too long"}})),
    ]
    assert await judged(api, ways) == ["compact"] * len(ways)


async def test_errors_that_only_sound_like_too_long_are_retried():
    ways = [
        Fail(400, "ThrottlingException: Too many tokens, please wait before trying again."),
        Fail(429, "Input tokens per minute exceed your limit."),
        Fail(500, "context deadline exceeded"),
    ]
    assert await judged(CHAT, ways) == ["retry"] * len(ways)


@each_api
@pytest.mark.parametrize(
    "rejection", [Fail(400, "Prompt 超长", "1261"), Fail(422, body={}), Events([{"error": {"code": 400}}])]
)
async def test_a_conversation_that_is_rejected_in_unknown_words_is_compacted(api, rejection):
    streamed = []
    async with talking(api, lambda r: rejection if "my order" in str(r.body) else "OK.") as (_, ask):
        with pytest.raises(ContextTooLong):
            await ask(*CONVERSATION, emit=streamed.append)
    assert streamed == []


@each_api
async def test_a_request_that_is_rejected_whatever_the_conversation_never_compacts_it(api):
    async with talking(api, Fail(400, "max_tokens: 64000 > 32000"), Fail(400, "No.")) as (server, ask):
        with pytest.raises(ModelError, match="64000 > 32000") as caught:
            await ask(*CONVERSATION)
    assert not isinstance(caught.value, ContextTooLong)
    assert (caught.value.retryable, len(server.requests)) == (False, 2)


async def test_a_call_that_the_server_could_not_parse_is_tried_again():
    failed = {
        "message": "Failed to call a function.",
        "type": "invalid_request_error",
        "code": "tool_use_failed",
    }
    ways = [
        Fail(400, body={"error": failed}),
        Events([{"error": failed | {"status_code": 400}}]),
        Fail(400, """error parsing tool call: raw='{"note": "the context window is open'"""),
        Events(end(CHAT, "function_call_filter: MALFORMED_FUNCTION_CALL")),
    ]
    assert await judged(CHAT, ways) == ["retry"] * len(ways)


async def test_a_limit_reported_after_the_failure_is_named_and_its_wait_honoured():
    failed = {"type": "response.failed", "response": {"status": "failed", "error": None}}
    cause = {"type": "error", "error": {"type": "too_many_requests", "message": "Slow down."}}
    error = await error_from("responses", Events([failed, cause], headers={"retry-after": "30"}))
    assert (error.retryable, error.retry_after) == (True, 30)
    assert "Slow down" in str(error)
    assert (await error_from("responses", Events([failed]))).retryable


@pytest.mark.parametrize(
    ("wait", "seconds"), [("11.5s", 11.5), ("250ms", 0.25), ("1m7s", 67), ("999m1s", 3600)]
)
async def test_a_wait_that_is_given_only_in_words_is_honoured(wait, seconds):
    cause = {"code": "rate_limit_exceeded", "message": f"Rate limit reached. Please try again in {wait}."}
    error = await error_from("responses", Events([{"type": "response.failed", "response": {"error": cause}}]))
    assert (error.retryable, error.retry_after) == (True, seconds)


NO_GPU = {"error": {"message": "No GPU is free"}}
WRAPPINGS = {
    "raw JSON": relayed(502, json.dumps(NO_GPU)),
    "raw text": relayed(502, "No GPU is free"),
    "raw object": relayed(502, NO_GPU),
    "a detail": Fail(503, body={"detail": "No GPU is free"}),
    "a message beside the error": Fail(503, body={"error": "Unavailable", "message": "No GPU is free"}),
    "an unknown shape": Fail(503, body={"why": "No GPU is free"}),
    "200 with a JSON body": Events([json.dumps(NO_GPU, indent=2).encode()]),
    "a bare body in mid-stream": Events([piece(CHAT, "Well"), json.dumps(NO_GPU).encode()]),
    "an error field": Events([b'error: {"message": "No GPU is free"}\n\n', "[DONE]"]),
    "an error event": Events([b"event: error\ndata: No GPU is free\n\n"]),
    "an error object": Events([{"object": "error", "message": "No GPU is free"}, "[DONE]"]),
    "a choice's error": Events([{"choices": [{"finish_reason": "error", **NO_GPU}]}]),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
async def test_the_real_cause_is_shown(wrapping):
    error = await error_from(CHAT, WRAPPINGS[wrapping])
    assert "No GPU is free" in str(error)
    assert error.retryable


async def test_an_overflow_in_a_bare_body_asks_for_compaction():
    body = {"error": {"code": 400, "message": "request (19185 tokens) exceeds the available context size"}}
    assert await judged(CHAT, [Events([json.dumps(body).encode()])]) == ["compact"]


async def test_a_web_page_in_place_of_a_stream_points_to_base_url():
    page = Events([b"<html>\n<title>Welcome</title>\n</html>"], headers={"content-type": "text/html"})
    assert "Check base_url" in str(await error_from(CHAT, page))


async def test_words_that_a_validation_error_quotes_are_not_taken_for_its_own():
    problem = {"loc": ["body", "messages", 1], "msg": "Field required", "input": "My prompt is too long"}
    error = await error_from(CHAT, Fail(422, body={"detail": [problem]}))
    assert not isinstance(error, ContextTooLong)
    assert str(error).endswith("422: body.messages.1: Field required.")


@each_api
@pytest.mark.parametrize(
    "filtered",
    [
        Fail(400, "The prompt was stopped.", "content_filter"),
        Fail(400, "The prompt was stopped: it may violate our usage policy.", "invalid_prompt"),
    ],
)
async def test_a_prompt_that_a_filter_stops_is_a_refusal(api, filtered):
    async with talking(api, filtered) as (server, ask):
        reply = await ask(*CONVERSATION)
    assert (reply.stop, len(server.requests)) == ("refused", 1)
    assert "The prompt was stopped" in reply.text


@pytest.mark.parametrize(
    "refusal",
    [
        Fail(
            400, "Function tools with reasoning_effort are not supported for small in /v1/chat/completions."
        ),
        Fail(404, "This model is only supported in v1/responses and not in v1/chat/completions."),
    ],
)
async def test_a_model_that_needs_the_responses_api_says_how_to_choose_it(refusal):
    async with talking(CHAT, refusal, reasoning_effort="high") as (server, ask):
        with pytest.raises(ModelError, match='api = "responses"') as caught:
            await ask(*CONVERSATION)
    assert refusal.message in str(caught.value)
    assert len(server.requests) == 1
    assert "api =" not in str(await error_from("responses", refusal))
