"""Each API against a server that refuses what the provider would."""

import json
import socket
import subprocess
import sys
import time
from dataclasses import replace
from email.utils import formatdate

import anyio
import pytest
from anyio.abc import SocketAttribute

from tests.agent.models.talking import HELLO, LOOKUP, each_api, end, fragment, talking, with_results
from tests.support.clock import skip_timeouts
from tests.support.providers import APIS, Events, Fail, Say, chunk, fake_provider
from tests.support.waiting import eventually
from tiny_harness.agent.models import open_model
from tiny_harness.agent.models.protocol import ContextTooLong, ModelError, ModelRequest
from tiny_harness.concurrency import owning, racing
from tiny_harness.config.settings import Settings
from tiny_harness.errors import ConfigError
from tiny_harness.task.transcript import Reply, ToolCall, ToolResult, Usage, UserMessage
from tiny_harness.telemetry.redaction import add_secrets


def holds_reasoning(request):
    return any(mark in json.dumps(request.body) for mark in ("sealed-", "signed-", '"signature"'))


@each_api
async def test_an_answer_streams_and_reports_the_whole_prompt_as_usage(api):
    streamed = []
    async with talking(api, "Grüße from the warehouse 📦") as (_, ask):
        reply = await ask(emit=streamed.append)
    assert len(streamed) > 1
    assert "".join(streamed) == reply.text == "Grüße from the warehouse 📦"
    cache = (60, 30) if api == "messages" else ()
    assert (reply.usage, reply.stop, reply.calls) == (Usage(100, 7, *cache), "done", ())


@each_api
async def test_parallel_calls_go_back_with_their_reasoning_and_results(api):
    calls = Say("Looking.", [("lookup", {"id": 48213}), ("lookup", {"id": 2})], think=True)
    async with talking(api, calls, calls, "Both shipped.") as (server, ask):
        first = await ask()
        second = await ask(HELLO, *with_results(first))
        answer = await ask(HELLO, *with_results(first), *with_results(second))
    assert [json.loads(call.arguments) for call in first.calls] == [{"id": 48213}, {"id": 2}]
    assert (answer.text, server.refusals) == ("Both shipped.", [])
    assert holds_reasoning(server.requests[-1])


@each_api
async def test_the_server_does_refuse_dropped_reasoning_and_bad_tools(api):
    async with talking(api, Say(calls=[("lookup", {})], think=True)) as (_, ask):
        reply = await ask()
        calls = tuple(replace(call, opaque=None) for call in reply.calls)
        bare = replace(reply, calls=calls, opaque={api: {"seal": reply.opaque[api]["seal"]}})
        with pytest.raises(ModelError, match=r"missing|dropped"):
            await ask(HELLO, *with_results(bare))
        for tool in (replace(LOOKUP, name="orders.lookup"), replace(LOOKUP, parameters={"type": "object"})):
            with pytest.raises(ModelError, match="400"):
                await ask(tools=[tool])


@each_api
async def test_each_request_extends_the_one_before_so_that_it_can_be_cached(api):
    async with talking(api, Say("One moment.", [("lookup", {"id": 1})], think=True)) as (server, ask):
        transcript = [HELLO]
        for _ in range(3):
            transcript += with_results(await ask(*transcript))
    mark = ', "cache_control": {"type": "ephemeral"}'
    sent = [json.dumps(request.body) for request in server.requests]
    earlier, later = (json.loads(text.replace(mark, "")) for text in sent[1:])
    key = "input" if api == "responses" else "messages"
    assert earlier == {**later, key: later[key][: len(earlier[key])]}
    assert sent[2].count(mark) == (2 if api == "messages" else 0)


@each_api
@pytest.mark.parametrize("origin", APIS)
async def test_a_conversation_goes_on_with_another_model_or_provider(origin, api):
    async with talking(origin, Say("Looking.", [("lookup", {"id": 1})], think=True)) as (_, ask):
        reply = await ask()
    async with talking(api, "Shipped.") as (server, ask):
        assert (await ask(HELLO, *with_results(reply), model="large")).text == "Shipped."
    [request] = server.requests
    assert request.body["model"] == "large"
    assert not holds_reasoning(request)


@pytest.mark.parametrize("edit", ["instructions", "tools", "summary"])
async def test_thinking_is_left_out_once_what_came_before_it_has_changed(edit):
    changes = {"instructions": {"instructions": "Be kind."}, "tools": {"tools": []}}.get(edit, {})
    opening = UserMessage("A summary.") if edit == "summary" else HELLO
    async with talking("messages", Say(calls=[("lookup", {})], think=True)) as (server, ask):
        before = with_results(await ask())
        after = with_results(await ask(opening, *before, **changes))
        await ask(opening, *before, *after, **changes)
    assert [holds_reasoning(request) for request in server.requests] == [False, False, True]
    assert server.refusals == []


@each_api
async def test_reasoning_that_the_provider_can_no_longer_read_is_dropped(api):
    async with talking(api, Say(calls=[("lookup", {})], think=True), "Shipped.") as (server, ask):
        reply = await ask()
        server.account = "second"
        assert (await ask(HELLO, *with_results(reply))).text == "Shipped."
    assert len(server.refusals) == 1


@each_api
async def test_an_untidy_transcript_is_made_valid(api):
    calls = (
        ToolCall("orders.look up", '{"id": 4', "functions.lookup:0"),
        ToolCall("", "[1]", "x" * 90),
        ToolCall("lookup", '{"id": NaN}', "call_0"),
    )
    transcript = [
        UserMessage(" "),
        UserMessage("Hello?"),
        Reply(""),
        UserMessage("Anyone?"),
        Reply("\n", calls),
        *(ToolResult(call.id, call.name, "", "error") for call in calls),
        *with_results(Reply(calls=(ToolCall("lookup", "{}", "call_0"),))),
        UserMessage("Hurry."),
    ]
    async with talking(api, "Here.") as (server, ask):
        assert (await ask(*transcript, instructions="", tools=())).text == "Here."
    assert all(text in json.dumps(server.requests[0].body) for text in ("Hello?", "Anyone?", "Hurry."))


@each_api
@pytest.mark.parametrize("stop", ["cut_off", "refused"])
async def test_a_cut_off_or_refused_answer_says_so(api, stop):
    async with talking(api, Say("I would rather", stop=stop)) as (_, ask):
        reply = await ask()
    assert (reply.text, reply.stop) == ("I would rather", stop)


@each_api
async def test_arguments_are_kept_as_written_and_missing_ones_are_an_empty_object(api):
    async with talking(api, Say(calls=[("lookup", ""), ("lookup", '{"id": 48')])) as (_, ask):
        assert [call.arguments for call in (await ask()).calls] == ["{}", '{"id": 48']


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        ("responses", {"reasoning": {"effort": "high"}, "max_output_tokens": 50}),
        ("chat_completions", {"reasoning_effort": "high", "max_tokens": 50}),
        (
            "messages",
            {"output_config": {"effort": "high"}, "thinking": {"type": "adaptive"}, "max_tokens": 50},
        ),
    ],
)
async def test_the_conversations_effort_overrides_the_files(api, expected):
    async with talking(api, "Yes.", reasoning_effort="low", max_output_tokens=50) as (server, ask):
        await ask()
        await ask(effort="high")
    assert '"low"' in json.dumps(server.requests[0].body)
    assert expected.items() <= server.requests[1].body.items()


@pytest.mark.parametrize(("effort", "thinking"), [("none", None), ("minimal", {"type": "adaptive"})])
async def test_an_effort_that_anthropic_lacks_becomes_its_lowest(effort, thinking):
    async with talking("messages", "Yes.") as (server, ask):
        await ask(effort=effort)
    body = server.requests[0].body
    assert (body["output_config"], body.get("thinking")) == ({"effort": "low"}, thinking)


ONE, TWO = '{"id": 1}', '{"id": 2}'
STREAMED_CALLS = {
    "both at index 0": [fragment("a", ONE, index=0, id="x"), fragment("a", TWO, index=0, id="y")],
    "no ids or indexes": [fragment("a", ONE), fragment("a", TWO[:4]), fragment(None, TWO[4:])],
    "one id for both": [fragment("a", ONE, index=0, id="x"), fragment("a", TWO, index=1, id="x")],
    "objects for arguments": [fragment("a", {"id": 1}, id="x"), fragment("a", {"id": 2}, id="y")],
    "interleaved": [
        *(fragment("a", ONE[:4], index=0, id="x"), fragment("a", TWO[:4], index=1, id="y")),
        *(fragment(None, ONE[4:], index=0), fragment(None, TWO[4:], index=1)),
    ],
    "all the arguments so far in each piece": [
        *(fragment("a", ONE[:stop], index=0, id="x") for stop in (3, 6, 9, 9)),
        *(fragment("a", TWO[:stop], index=1, id="y") for stop in (1, 9)),
    ],
    "the whole call once more at its end": [
        *(fragment("a", ONE[:4], index=0, id="x"), fragment(None, ONE[4:], index=0)),
        *(fragment(None, ONE, index=0), fragment("a", TWO, index=1, id="y"), fragment("a", TWO, index=1)),
    ],
    "an empty object first": [
        *(fragment("a", "{}", index=0, id="x"), fragment(None, ONE, index=0)),
        *(fragment("a", "{}", index=1, id="y"), fragment(None, TWO[:4], index=1)),
        fragment(None, TWO[4:], index=1),
    ],
    "name repeated, or a new id for each piece": [
        *(fragment("a", ONE[:4], index=0, id="x"), fragment("a", ONE[4:], index=0, id="x")),
        *(fragment("a", TWO[:4], index=1, id="y"), fragment("", TWO[4:], index=1, id="z")),
    ],
}


@pytest.mark.parametrize("style", STREAMED_CALLS)
async def test_two_streamed_calls_stay_two_however_a_server_numbers_them(style):
    async with talking("chat_completions", Events([*STREAMED_CALLS[style], chunk({}, "stop")])) as (_, ask):
        assert [(call.name, call.arguments) for call in (await ask()).calls] == [("a", ONE), ("a", TWO)]


@pytest.mark.parametrize("parts", [(ONE, TWO), ('{"id": ', "{}", "}"), ('{"note": "', "{}")])
async def test_arguments_that_do_not_repeat_each_other_are_never_guessed_at(parts):
    turn = Events([*(fragment("a", part, id="x") for part in parts), chunk({}, "tool_calls")])
    async with talking("chat_completions", turn) as (_, ask):
        assert [call.arguments for call in (await ask()).calls] == ["".join(parts)]


async def test_a_compatible_server_gets_its_own_reasoning_and_call_ids_back():
    thinking = [chunk({"reasoning_content": piece}) for piece in ("Hm", "m.")]
    turn = Events([*thinking, fragment("lookup", ONE, id="functions.lookup:0"), chunk({}, "tool_calls")])
    async with talking("chat_completions", turn, "Done.") as (server, ask):
        reply = await ask()
        await ask(HELLO, *with_results(reply))
    sent = server.requests[1].body["messages"][2]
    assert (reply.text, sent["reasoning_content"]) == ("", "Hmm.")
    assert sent["tool_calls"][0]["id"] == "functions.lookup:0"


@each_api
@pytest.mark.parametrize("breaks", ["end", "drop", "error", "hang"])
async def test_a_stream_that_breaks_off_can_be_retried(api, breaks):
    said = []

    async def let_the_silence_pass():
        await eventually(lambda: said)
        while breaks == "hang":
            skip_timeouts(30)
            await anyio.sleep(0.05)

    turn = Say("Your refund is on its way", breaks=breaks)
    async with talking(api, turn, timeout=30) as (_, ask), owning() as group:
        group.start_soon(let_the_silence_pass)
        with pytest.raises(ModelError) as caught:
            await ask(emit=said.append)
    assert said and caught.value.retryable


async def test_an_answer_that_keeps_streaming_may_outlast_the_timeout():
    slow = Events([*[chunk({"content": "."})] * 50, chunk({}, "stop")], pause=0.05)
    async with talking("chat_completions", slow, timeout=2) as (_, ask):
        assert (await ask()).text == "." * 50


async def test_a_model_that_only_pings_while_it_thinks_is_not_silent():
    answer = {"type": "content_block_start", "content_block": {"type": "text", "text": "Yes."}}
    thinking = Events([*[{"type": "ping"}] * 50, answer, *end("messages")], pause=0.05)
    async with talking("messages", thinking, timeout=2) as (_, ask):
        assert (await ask()).text == "Yes."


async def test_an_event_that_is_not_json_can_be_retried():
    async with talking("chat_completions", Events(['{"choices": ['])) as (_, ask):
        with pytest.raises(ModelError, match="not JSON") as caught:
            await ask()
    assert caught.value.retryable


@pytest.mark.parametrize(
    ("code", "too_long", "retryable"),
    [
        ("server_error", False, True),
        ("never_seen_before", False, True),
        ("invalid_prompt", False, False),
        ("context_length_exceeded", True, False),
    ],
)
async def test_a_failed_response_is_judged_by_its_code(code, too_long, retryable):
    failed = {"type": "response.failed", "response": {"error": {"code": code, "message": "No luck."}}}
    async with talking("responses", Events([failed])) as (_, ask):
        with pytest.raises(ModelError, match="No luck") as caught:
            await ask()
    assert (isinstance(caught.value, ContextTooLong), caught.value.retryable) == (too_long, retryable)


@each_api
async def test_failures_are_sorted_into_retry_and_give_up(api):
    cases = [
        (Fail(429, headers={"retry-after": "7"}), True, 7),
        (Fail(429, headers={"retry-after-ms": "250", "retry-after": "1"}), True, 0.25),
        (
            Fail(503, headers={"retry-after": formatdate(time.time() + 900)}),
            True,
            pytest.approx(900, abs=180),
        ),
        (Fail(529, headers={"retry-after": "soon"}), True, None),
        (Fail(408), True, None),
        (Fail(429, code="insufficient_quota"), False, None),
        (Fail(400), False, None),
        (Fail(404), False, None),
        (Fail(307, headers={"location": "/v1/messages"}), False, None),
    ]
    async with talking(api, *(fail for fail, _, _ in cases)) as (server, ask):
        for fail, retryable, retry_after in cases:
            with pytest.raises(ModelError, match=f"{fail.status}: something went wrong") as caught:
                await ask()
            assert (caught.value.retryable, caught.value.retry_after) == (retryable, retry_after)
    assert len(server.requests) == len(cases)


@each_api
async def test_a_server_that_is_down_is_named_and_can_be_retried(api):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        async with talking(api, base_url=f"http://{address}") as (_, ask):
            with pytest.raises(ModelError, match=address) as caught:
                await ask()
    assert caught.value.retryable


@each_api
async def test_an_echoed_key_is_redacted_even_where_the_message_is_cut(api):
    key = "sk-echoed-0123456789abcdef"
    add_secrets([key])
    async with talking(api, Fail(401, "x" * 480 + key)) as (_, ask):
        with pytest.raises(ModelError, match="api_key_env") as caught:
            await ask()
    assert "sk-echoed" not in str(caught.value)


@each_api
async def test_only_the_agents_own_key_is_sent_whatever_the_environment_holds(api, monkeypatch):
    monkeypatch.setenv("LEDGER_KEY", "ledger-key-0001")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "ambient-admin-key")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "ambient-token")
    with fake_provider("Proxied.") as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "")
        for settings, key in (({"api_key_env": "LEDGER_KEY"}, "ledger-key-0001"), ({}, "")):
            async with talking(api, "Direct.", **settings) as (server, ask):
                assert (await ask()).text == "Direct."
            assert server.requests[0].key == key
            assert "ambient" not in str(server.requests[0].headers)


async def test_slow_calls_do_not_hold_up_the_next_one():
    waiting, all_waiting = [], anyio.Event()

    def note(text):
        waiting.append(text)
        if len(waiting) == 110:
            all_waiting.set()

    def turn(request):
        return "Quick." if request.body["model"] == "quick" else Say("Slow.", breaks="hang")

    async with talking("chat_completions", turn) as (_, ask), anyio.create_task_group() as group:
        for _ in range(110):
            group.start_soon(lambda: ask(emit=note))
        with anyio.fail_after(50):
            await all_waiting.wait()
            assert (await ask(model="quick")).text == "Quick."
        group.cancel_scope.cancel()


FIRST_CALL = """
import anyio, json, sys
from tiny_harness.agent.models import open_model
from tiny_harness.agent.models.protocol import ModelRequest
from tiny_harness.config.settings import Settings
from tiny_harness.task.transcript import UserMessage

async def main():
    async with open_model(Settings(**json.loads(sys.argv[1]))) as model:
        before = set(sys.modules)
        await model(ModelRequest("", [UserMessage("Hello")], [], lambda text: None))
        late = [m for m in set(sys.modules) - before if m.split(".")[0] not in sys.stdlib_module_names]
        print(json.dumps(late))

anyio.run(main)
"""


def test_the_first_call_does_not_stall_on_an_import():
    with fake_provider("Hello.") as server:
        output = subprocess.check_output(
            [sys.executable, "-c", FIRST_CALL, json.dumps(server.section("responses"))]
        )
    assert json.loads(output) == []


FACTORIES = """
import socket
from tiny_harness.task.transcript import Reply

async def echo(request):
    return Reply(request.messages[-1].text)

def good():
    return echo

def broken():
    raise OSError("no weights")

def empty():
    pass

def slow():
    with socket.create_connection(ADDRESS, timeout=10) as gate:
        gate.recv(1)
    return echo
"""


async def test_a_factory_supplies_the_model_and_its_mistakes_are_named(tmp_path):
    (tmp_path / "mine.py").write_text(FACTORIES)

    def using(name):
        return open_model(Settings(model={"factory": f"{tmp_path}/mine.py:{name}"}))

    async with using("good") as model:
        assert await model(ModelRequest("", [HELLO], [], print)) == Reply("Hello")
    for name, problem in (
        ("echo", "not a factory"),
        ("broken", "no weights"),
        ("empty", "returned NoneType"),
    ):
        with pytest.raises(ConfigError, match=problem):
            async with using(name):
                pass


async def test_the_event_loop_runs_on_while_a_factory_loads(tmp_path):
    async def open_the_gate(connection):
        async with connection:
            await connection.send(b"!")

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as gate:
        address = gate.extra(SocketAttribute.local_address)
        (tmp_path / "mine.py").write_text(f"{FACTORIES}\nADDRESS = {address}\nslow()")
        settings = Settings(model={"factory": f"{tmp_path}/mine.py:slow"})
        async with racing(lambda: gate.serve(open_the_gate)), open_model(settings) as model:
            assert await model(ModelRequest("", [HELLO], [], print)) == Reply("Hello")
