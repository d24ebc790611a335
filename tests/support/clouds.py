"""A loopback server that speaks Bedrock's ConverseStream and Gemini's streamGenerateContent."""

import json
import struct
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from zlib import crc32

from tests.support.providers import Fail, Say, framed, pieces, serving

BEDROCK = "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0"
GEMINI = "google:gemini-3.5-flash-lite"
AWS_SECRET = "dummy-aws-secret-0123456789"
SIGNATURE = "c2lnbmVkIGJ5IHRoZSBjbG91ZA=="


@dataclass
class Cloud:
    url: str = ""
    turns: list = field(default_factory=list)
    """Used in order, and the last one repeats."""
    bodies: list = field(default_factory=list)
    headers: list = field(default_factory=list)

    def script(self, *turns):
        self.turns, self.bodies, self.headers = list(turns), [], []

    @property
    def env(self):
        """Points both SDKs here, and keeps them from looking for credentials anywhere else."""
        return {
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": self.url,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": AWS_SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GOOGLE_API_KEY": "dummy-google-key-0123456789",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }


@contextmanager
def fake_cloud():
    cloud = Cloud()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            cloud.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            cloud.headers.append({name.lower(): value for name, value in self.headers.items()})
            turn = cloud.turns.pop(0) if len(cloud.turns) > 1 else cloud.turns[0]
            turn = Say(turn) if isinstance(turn, str) else turn
            if isinstance(turn, Fail):
                error = {"code": turn.status, "message": turn.message}
                status, kind = turn.status, "application/json"
                payload = json.dumps({"message": turn.message, "error": error}).encode()
            elif self.path.endswith("/converse-stream"):
                status, kind, payload = 200, "application/vnd.amazon.eventstream", b"".join(_bedrock(turn))
            else:
                status, kind, payload = 200, "text/event-stream", b"".join(map(framed, _gemini(turn)))
            self.send_response(status)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(payload)))
            if isinstance(turn, Fail) and turn.code:
                self.send_header("x-amzn-errortype", turn.code)
            self.end_headers()
            self.wfile.write(payload)

        def log_message(self, *args):
            pass

    with serving(Handler) as cloud.url:
        yield cloud


def _bedrock(say):
    def delta(index, **fields):
        return _frame("contentBlockDelta", {"contentBlockIndex": index, "delta": fields})

    yield _frame("messageStart", {"role": "assistant"})
    if say.think:
        yield delta(0, reasoningContent={"text": "Let me see."})
        yield delta(0, reasoningContent={"signature": SIGNATURE})
    yield from (delta(1, text=piece) for piece in pieces(say.text))
    if say.breaks:
        return
    for index, (name, arguments) in enumerate(say.calls, 2):
        start = {"toolUse": {"toolUseId": f"tooluse_{index}", "name": name}}
        yield _frame("contentBlockStart", {"contentBlockIndex": index, "start": start})
        yield from (delta(index, toolUse={"input": piece}) for piece in pieces(json.dumps(arguments)))
    usual = "tool_use" if say.calls else "end_turn"
    reason = {"cut_off": "max_tokens", "refused": "guardrail_intervened"}.get(say.stop, usual)
    yield _frame("messageStop", {"stopReason": reason})
    usage = {"inputTokens": 40, "cacheReadInputTokens": 60, "outputTokens": 7, "totalTokens": 107}
    yield _frame("metadata", {"usage": usage, "metrics": {"latencyMs": 1}})


def _frame(kind, body):
    """One message of AWS's binary event stream."""
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = json.dumps(body).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", crc32(prelude)) + headers + payload
    return message + struct.pack(">I", crc32(message))


def _gemini(say):
    def chunk(parts, **fields):
        candidate = {"content": {"role": "model", "parts": parts}, **fields}
        return {"candidates": [candidate], "modelVersion": "gemini-3.5-flash-lite"}

    yield from (chunk([{"text": piece}]) for piece in pieces(say.text))
    if say.breaks:
        return
    signed = {"thoughtSignature": SIGNATURE} if say.think else {}
    calls = [{"functionCall": {"name": name, "args": arguments}, **signed} for name, arguments in say.calls]
    reason = {"cut_off": "MAX_TOKENS", "refused": "SAFETY"}.get(say.stop, "STOP")
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "candidatesTokenCount": 7}
    yield chunk(calls or [{"text": ""}], finishReason=reason) | {"usageMetadata": usage}
