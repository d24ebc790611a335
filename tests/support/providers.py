"""Loopback servers that speak the providers' wire formats and refuse what the providers refuse."""

import hashlib
import json
import re
import threading
from collections.abc import Iterable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

APIS = ("responses", "chat_completions", "messages")
PATHS = dict(zip(("/v1/responses", "/v1/chat/completions", "/v1/messages"), APIS, strict=True))
NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
PARAMETER = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


@dataclass
class Say:
    """A reply. `calls` holds (name, arguments) pairs; `stop` is "done", "cut_off" or "refused"."""

    text: str = ""
    calls: list = field(default_factory=list)
    think: bool = False
    stop: str = "done"
    breaks: str | None = None
    """After the first piece of text: "end" the body, "drop" the connection, "hang", or send an "error"."""


@dataclass
class Fail:
    status: int
    message: str = "something went wrong"
    code: str | None = None
    headers: dict = field(default_factory=dict)
    body: object = None
    """The whole JSON body, in place of one made from `message` and `code`."""


@dataclass
class Events:
    """Sent as they are, and they may never end. A string is an event's data; bytes get no framing."""

    events: Iterable
    pause: float = 0
    status: int = 200
    headers: dict = field(default_factory=dict)
    then: str = "end"
    """After the last event: "end" the body, "drop" the connection, or "hang"."""


@dataclass
class Request:
    api: str
    headers: dict
    body: dict
    port: int
    query: str = ""

    @property
    def key(self):
        return self.headers.get("x-api-key") or self.headers.get("authorization", "").removeprefix("Bearer ")


class Invalid(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Invalid(message)


@contextmanager
def serving(handler):
    """Runs a request handler class on a free loopback port, and gives its URL."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def fake_provider(*turns):
    """Turns are used in order and the last one repeats. A turn may be a function of the `Request`."""
    provider = FakeProvider(turns)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            with suppress(ConnectionError):
                provider.answer(self)

        def log_message(self, *args):
            pass

    with serving(Handler) as provider.url:
        try:
            yield provider
        finally:
            provider.closing.set()


class FakeProvider:
    def __init__(self, turns):
        self.turns = list(turns)
        self.requests = []
        self.refusals = []
        self.closing = threading.Event()
        self.url = ""
        self.account = "first"
        """Reasoning can be read only by the account that it was written for."""
        self._reasoned_calls = set()

    def section(self, api, **settings):
        """The settings that point an agent here."""
        if api == "messages":
            return {"anthropic": {"model": "small", "base_url": self.url, **settings}}
        return {"openai": {"model": "small", "base_url": f"{self.url}/v1", "api": api, **settings}}

    def answer(self, http):
        body = json.loads(http.rfile.read(int(http.headers["content-length"])))
        path, _, query = http.path.partition("?")
        request = Request(
            PATHS[path], {k.lower(): v for k, v in http.headers.items()}, body, http.client_address[1], query
        )
        self.requests.append(request)
        try:
            require(request.headers["content-type"] == "application/json", "the body must be JSON")
            require(body["stream"] is True and body.get("tools") != [], "stream, and no empty tools")
            getattr(self, f"_check_{request.api}")(request)
            turn = self.turns.pop(0) if len(self.turns) > 1 else self.turns[0]
            turn = turn(request) if callable(turn) else turn
        except Invalid as problem:
            self.refusals.append(str(problem))
            turn = Fail(400, str(problem))
        if isinstance(turn, Fail):
            self._send_failure(http, turn)
        else:
            self._send_stream(http, request, Say(turn) if isinstance(turn, str) else turn)

    def _send_failure(self, http, fail):
        error = {"type": "invalid_request_error", "message": fail.message, "code": fail.code}
        payload = json.dumps({"type": "error", "error": error} if fail.body is None else fail.body).encode()
        http.send_response(fail.status)
        for name, value in {"content-type": "application/json", **fail.headers}.items():
            http.send_header(name, value)
        http.send_header("content-length", str(len(payload)))
        http.end_headers()
        http.wfile.write(payload)

    def _events_of(self, request, say):
        events = list(getattr(self, f"_say_{request.api}")(request.body, say))
        if say.breaks:
            first = json.dumps(pieces(say.text)[0])
            events = events[: next(i for i, event in enumerate(events) if first in json.dumps(event)) + 1]
        if say.breaks == "error":
            events.append({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
        return Events(events, then=say.breaks if say.breaks in ("drop", "hang") else "end")

    def _send_stream(self, http, request, turn):
        turn = turn if isinstance(turn, Events) else self._events_of(request, turn)
        http.send_response(turn.status)
        for name, value in {"content-type": "text/event-stream", **turn.headers}.items():
            http.send_header(name, value)
        http.send_header("transfer-encoding", "chunked")
        http.end_headers()
        for event in turn.events:
            data = event if isinstance(event, bytes) else framed(event)
            http.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
            if self.closing.wait(turn.pause):
                break
        if turn.then == "hang":
            self.closing.wait(60)
        if turn.then == "end":
            http.wfile.write(b"0\r\n\r\n")
        else:
            http.close_connection = True

    def _new_calls(self, body, turn, prefix):
        for index, (name, arguments) in enumerate(turn.calls):
            call_id = f"{prefix}_{len(self.requests)}_{index}"
            if turn.think:
                self._reasoned_calls.add((self.account, body["model"], call_id))
            yield call_id, name, arguments if isinstance(arguments, str) else json.dumps(arguments)

    def _was_reasoned(self, body, call_id):
        return (self.account, body["model"], call_id) in self._reasoned_calls

    # OpenAI Responses

    def _check_responses(self, request):
        body, open_calls, seen, reasoned = request.body, set(), set(), False
        require(body["store"] is False, "this server stores nothing")
        for tool in body.get("tools", []):
            check_tool(tool["name"], tool["parameters"])
            require(tool["strict"] is False, "strict schemas must require every property")
        for item, following in zip(body["input"], [*body["input"][1:], {}], strict=True):
            match item.get("type", "message"):
                case "reasoning":
                    expected = f"sealed-{self.account}-{body['model']}"
                    require(item.get("encrypted_content") == expected, "encrypted content is not verified")
                    require("id" in following, "reasoning was provided without its required following item")
                    reasoned = True
                case "function_call":
                    call_id = item["call_id"]
                    require(NAME.fullmatch(item["name"]), "bad function name")
                    require(0 < len(call_id) <= 64 and call_id not in seen, "bad call_id")
                    require(reasoned or not self._was_reasoned(body, call_id), "reasoning item is missing")
                    open_calls.add(call_id)
                    seen.add(call_id)
                case "function_call_output":
                    require(item["call_id"] in open_calls, "No tool call found for function call output")
                    open_calls.remove(item["call_id"])
                    reasoned = False
        require(not open_calls, "No tool output found for function call")

    def _say_responses(self, body, turn):
        number, output = len(self.requests), []
        yield {"type": "response.created", "response": {"status": "in_progress", "output": []}}
        if turn.think:
            output.append({"type": "reasoning", "id": f"rs_{number}", "summary": []})
            if "reasoning.encrypted_content" in body.get("include", []):
                output[0]["encrypted_content"] = f"sealed-{self.account}-{body['model']}"
        if turn.text:
            kind, key = ("refusal", "refusal") if turn.stop == "refused" else ("output_text", "text")
            for piece in pieces(turn.text):
                yield {"type": f"response.{kind}.delta", "output_index": len(output), "delta": piece}
            message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"}
            output.append({**message, "content": [{"type": kind, key: turn.text}]})
        for call_id, name, arguments in self._new_calls(body, turn, "call"):
            call = {"call_id": call_id, "name": name, "arguments": arguments}
            output.append({"type": "function_call", "id": f"fc_{call_id}", **call})
        for index, item in enumerate(output):
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        status = "incomplete" if turn.stop == "cut_off" else "completed"
        response = {"status": status, "output": output, "usage": {"input_tokens": 100, "output_tokens": 7}}
        if turn.stop == "cut_off":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {"type": f"response.{status}", "response": response}

    # Chat Completions

    def _check_chat_completions(self, request):
        body, open_calls, previous = request.body, [], None
        for tool in body.get("tools", []):
            check_tool(tool["function"]["name"], tool["function"]["parameters"])
        for message in body["messages"]:
            role = message["role"]
            require(message["content"] or message.get("tool_calls"), "content must not be empty")
            if role == "tool":
                require(message["tool_call_id"] in open_calls, "a tool message must answer a call")
                open_calls.remove(message["tool_call_id"])
            else:
                require(not open_calls, "tool_calls must be followed by tool messages")
                require(role != previous, "roles must alternate")
            for call in message.get("tool_calls", []):
                require(NAME.fullmatch(call["function"]["name"]), "bad function name")
                require(0 < len(call["id"]) <= 40, "bad call id")
                require(is_json_object(call["function"]["arguments"]), "arguments must be a JSON object")
                extra = call.get("extra_content")
                if self._was_reasoned(body, call["id"]):
                    require(extra == self._thought_signature(), "the thought signature was dropped")
                else:
                    require(extra in (None, NO_SIGNATURE), "Corrupted thought signature.")
                open_calls.append(call["id"])
            previous = role
        require(not open_calls, "tool_calls must be followed by tool messages")

    def _thought_signature(self):
        return {"google": {"thought_signature": f"signed-{self.account}"}}

    def _say_chat_completions(self, body, turn):
        yield chunk({"role": "assistant", "content": None})
        for piece in pieces(turn.text):
            yield chunk({"refusal" if turn.stop == "refused" else "content": piece})
        for index, (call_id, name, arguments) in enumerate(self._new_calls(body, turn, "call")):
            extra = {"extra_content": self._thought_signature()} if turn.think else {}
            yield chunk(
                {"tool_calls": [{"index": index, "id": call_id, "function": {"name": name}, **extra}]}
            )
            for piece in pieces(arguments):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk({}, "length" if turn.stop == "cut_off" else "tool_calls" if turn.calls else "stop")
        if body.get("stream_options", {}).get("include_usage"):
            yield {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 7}}
        yield "[DONE]"

    # Anthropic Messages

    def _check_messages(self, request):
        body, open_calls, seen = request.body, [], set()
        require(request.headers.get("anthropic-version") and body["max_tokens"], "version and max_tokens")
        require(
            body["messages"][0]["role"] == body["messages"][-1]["role"] == "user", "begin and end with user"
        )
        require(json.dumps(body).count('"cache_control"') <= 4, "at most 4 blocks with cache_control")
        for tool in body.get("tools", []):
            check_tool(tool["name"], tool["input_schema"])
            check_parameter_names(tool["input_schema"])
        for position, message in enumerate(body["messages"]):
            blocks = message["content"]
            require(blocks, "messages must have non-empty content")
            answered = [block.get("tool_use_id") for block in blocks[: len(open_calls)]]
            require(answered == open_calls, "tool_use ids were found without tool_result blocks after them")
            open_calls, signature = [], self._signature(body, position)
            for block in blocks[len(answered) :]:
                require(block["type"] != "tool_result", "unexpected tool_use_id in tool_result")
                if block["type"] == "text":
                    require(block["text"].strip(), "text content blocks must contain non-whitespace text")
                if block["type"] == "thinking":
                    intact = block == {"type": "thinking", "thinking": "Let me see.", "signature": signature}
                    require(intact, "Invalid `signature` in `thinking` block")
                if block["type"] == "tool_use":
                    require(NAME.fullmatch(block["id"]) and block["id"] not in seen, "bad tool_use id")
                    require(
                        NAME.fullmatch(block["name"]) and isinstance(block["input"], dict), "bad tool_use"
                    )
                    owed = (signature, block["id"]) in self._reasoned_calls
                    require(blocks[0]["type"] == "thinking" or not owed, "a thinking block was dropped")
                    open_calls.append(block["id"])
                    seen.add(block["id"])

    def _signature(self, body, position):
        """A thinking block is bound to its model and to everything before it."""
        before = [
            self.account,
            body["model"],
            body.get("system"),
            body.get("tools"),
            body["messages"][:position],
        ]
        text = json.dumps(before).replace(', "cache_control": {"type": "ephemeral"}', "")
        return hashlib.sha256(text.encode()).hexdigest()

    def _say_messages(self, body, turn):
        usage = {"input_tokens": 10, "cache_creation_input_tokens": 30, "cache_read_input_tokens": 60}
        yield {"type": "message_start", "message": {"usage": {**usage, "output_tokens": 1}}}
        yield {"type": "ping"}
        blocks, signature = [], self._signature(body, len(body["messages"]))
        if turn.think:
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces("Let me see.")]
            deltas.append({"type": "signature_delta", "signature": signature})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        if turn.text:
            deltas = [{"type": "text_delta", "text": piece} for piece in pieces(turn.text)]
            blocks.append(({"type": "text", "text": ""}, deltas))
        for call_id, name, arguments in self._new_calls(body, turn, "toolu"):
            if turn.think:
                self._reasoned_calls.add((signature, call_id))
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in ["", *pieces(arguments)]]
            blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        usual = "tool_use" if turn.calls else "end_turn"
        reason = {"cut_off": "max_tokens", "refused": "refusal"}.get(turn.stop, usual)
        usage = {"input_tokens": None, "output_tokens": 7}
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
        yield {"type": "message_stop"}


def chunk(delta, finish_reason=None):
    """One Chat Completions event."""
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}], "usage": None}


def framed(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


def pieces(text):
    return [text[start : start + 8] for start in range(0, len(text), 8)]


def is_json_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def check_parameter_names(schema):
    problem = f"input_schema.properties: Property keys should match pattern '^{PARAMETER.pattern}$'"
    require(all(map(PARAMETER.fullmatch, schema["properties"])), problem)


def check_tool(name, schema):
    require(NAME.fullmatch(name), f"tool name {name!r} does not match the pattern")
    require(schema.get("type") == "object" and "properties" in schema, "object schema missing properties")
    require(not {"oneOf", "anyOf", "allOf"} & schema.keys(), "no oneOf, anyOf or allOf at the top level")
    pending = list(schema["properties"].values())
    while pending:
        if isinstance(part := pending.pop(), dict):
            require(part.get("type") != "array" or "items" in part, "array schema missing items")
            pending += [part.get("items"), *part.get("properties", {}).values(), *part.get("anyOf", [])]
