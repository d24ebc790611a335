"""An A2A client on one kept connection. httpx would use a good part of a core at a hundred of them."""

import asyncio
import json
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.benchmarks.model import answer_after, tokens
from tests.support.process import message, state_of, text_of

_PIECE = 1 << 20


class Connection:
    def __init__(self, url, user="alice"):
        self._url, self._user = urlsplit(url), user

    async def __aenter__(self):
        self._reader, self._writer = await asyncio.open_connection(self._url.hostname, self._url.port)
        return self

    async def __aexit__(self, *_):
        self._writer.close()

    async def request(self, method, params):
        """Sends, and returns the response's headers."""
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        return await self.post(body.encode())

    async def post(self, body):
        head = (
            f"POST {self._url.path}/ HTTP/1.1\r\nhost: {self._url.netloc}\r\n"
            "content-type: application/json\r\na2a-version: 1.0\r\n"
            f"x-participant-id: {self._user}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self._writer.write(head.encode() + body[:_PIECE])
        for start in range(_PIECE, len(body), _PIECE):  # All at once, it would stall the measuring client.
            await self._writer.drain()
            self._writer.write(body[start : start + _PIECE])
        return await self._headers()

    async def _headers(self):
        status, *lines = (await self._reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()
        assert " 200" in status, status
        return dict(line.split(": ", 1) for line in lines)

    async def get(self, path):
        head = f"GET {self._url.path}{path} HTTP/1.1\r\nhost: {self._url.netloc}\r\n"
        self._writer.write(f"{head}x-participant-id: {self._user}\r\n\r\n".encode())
        return json.loads(await self._reader.readexactly(int((await self._headers())["content-length"])))

    async def call(self, method, params):
        return await self.answer(await self.request(method, params))

    async def answer(self, headers):
        answer = json.loads(await self._reader.readexactly(int(headers["content-length"])))
        assert "result" in answer, answer
        return answer["result"]

    async def submit(self, text):
        """Returns the task's id as soon as the message is accepted."""
        params = {**message(text), "configuration": {"returnImmediately": True}}
        return (await self.call("SendMessage", params))["task"]["id"]

    async def park(self):
        task = (await self.call("SendMessage", message("park")))["task"]
        assert state_of(task) == "INPUT_REQUIRED", task
        return task["id"]

    async def sleep(self):
        params = {**message("sleep"), "metadata": {"tiny-harness/return-at-wait": True}}
        task = (await self.call("SendMessage", params))["task"]
        assert text_of(task).startswith("This sleeps until"), task
        return task["id"]

    async def plain(self):
        await self._ask("plain", results=0)

    async def tools(self, count=1):
        await self._ask(f"tools {count}", results=count)

    async def hop(self):
        await self._ask("hop", results=1)

    async def _ask(self, text, results):
        task = (await self.call("SendMessage", message(text)))["task"]
        assert (state_of(task), text_of(task)) == ("COMPLETED", answer_after(results)), task

    async def stream(self, count, rate):
        """Only notes what arrives and when. The caller checks it once the measuring is over."""
        began, reads, tail = time.perf_counter(), [], b""
        await self.request("SendStreamingMessage", message(f"stream {count} {rate}"))
        while tail != b"\r\n0\r\n\r\n":
            data = await self._reader.read(1 << 20)
            assert data, "the stream was cut off"
            reads.append((time.perf_counter() - began, data))
            tail = (tail + data)[-7:]
        return Stream(count, reads)


@dataclass
class Stream:
    count: int
    reads: list[tuple[float, bytes]]
    """Each with its seconds since the request."""

    @property
    def seconds(self):
        return self.reads[-1][0]

    @property
    def updates(self):
        """When text arrived. Events that arrive together are one update, as they are to a reader."""
        return [moment for moment, data in self.reads if b'"artifactUpdate"' in data]

    def check(self):
        text = ""
        for event in (events := self._events()):
            if update := event.get("artifactUpdate"):
                piece = "".join(part.get("text", "") for part in update["artifact"]["parts"])
                text = text + piece if update.get("append") else piece
        assert state_of(events[-1]["statusUpdate"]) == "COMPLETED", events[-1]
        assert text.split() == "".join(tokens(self.count)).split(), text

    def _events(self):
        raw, at, body = b"".join(data for _, data in self.reads), 0, bytearray()
        while size := int(raw[at : (end := raw.index(b"\r\n", at))], 16):
            at = end + size + 4
            body += raw[end + 2 : at - 2]
        return [json.loads(line[5:])["result"] for line in body.splitlines() if line.startswith(b"data:")]
