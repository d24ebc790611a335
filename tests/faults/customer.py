"""A client that sees one task through, whatever happens to the service, and notes all that it is shown."""

import json
from contextlib import aclosing
from dataclasses import dataclass, field

import anyio
import httpx

from tests.support.process import message, state_of

ENDED = ("COMPLETED", "FAILED", "CANCELED", "REJECTED")
TASK_NOT_FOUND = -32001


class Refused(Exception):
    pass


@dataclass
class Customer:
    order: str
    kind: str
    relayed: bool
    approves: bool
    cancels_after: int | None
    """A number of events."""

    task_id: str | None = None
    lost: bool = False
    has_woken_it: bool = False
    final: dict | None = None
    streams: list = field(default_factory=list)
    """For each connection, its events after the opening task."""
    drafts: set = field(default_factory=set)
    """Every text that the answer has shown."""
    streamed_answer: str | None = None

    @property
    def agent(self):
        return "desk" if self.relayed else "ledger"

    @property
    def text(self):
        return f"{'relay ' if self.relayed else ''}{self.kind} {self.order}"

    async def see_through(self, http: httpx.AsyncClient):
        self._http = http
        while not (self.final or self.lost):
            try:
                await self._go_on()
            except (httpx.HTTPError, Refused):
                await anyio.sleep(0.5)

    async def _go_on(self):
        if self.task_id is None:
            await self._watch("SendStreamingMessage", message(self.text, messageId=self.order))
            return
        [task] = [result async for result in self._call("GetTask", {"id": self.task_id})]
        if state_of(task) in ENDED:
            self.final = task
        elif self._impatient():
            [self.final] = [result async for result in self._call("CancelTask", {"id": self.task_id})]
        elif state_of(task) == "INPUT_REQUIRED":
            await self._watch("SendStreamingMessage", self._response(task))
        elif self._wants_to_wake(task):
            wake = message("Get up.", taskId=self.task_id, messageId=f"wake-{self.order}")
            wake["configuration"] = {"returnImmediately": True}
            self.has_woken_it = bool([result async for result in self._call("SendMessage", wake)])
        else:
            await self._watch("SubscribeToTask", {"id": self.task_id})

    def _impatient(self):
        return self.cancels_after is not None and sum(map(len, self.streams)) >= self.cancels_after

    def _wants_to_wake(self, task):
        return self.kind == "sleep_long" and not self.has_woken_it and _data_of(task).get("reason") == "time"

    def _response(self, task):
        request = _data_of(task)
        response = {"text": self.order} if request["type"] == "question" else {"approved": self.approves}
        parts = [{"data": {"request_id": request["request_id"], **response}}]
        return message("", parts=parts, taskId=self.task_id, messageId=request["request_id"])

    async def _watch(self, method, params):
        self.streams.append(seen := [])
        async with aclosing(self._call(method, params)) as events:
            async for event in events:
                if task := event.get("task"):
                    self.task_id, state = task["id"], state_of(task)
                    draft = "".join(map(_text, task.get("artifacts", [])))
                elif update := event.get("artifactUpdate"):
                    seen.append(text := _text(update["artifact"]))
                    draft = (draft if update.get("append") else "") + text
                else:
                    seen.append(state := state_of(event["statusUpdate"]))
                self.drafts.add(draft)
                if state == "COMPLETED":
                    self.streamed_answer = draft
                if state == "INPUT_REQUIRED" or self._impatient():
                    return
                if (status := task or event.get("statusUpdate")) and self._wants_to_wake(status):
                    return

    async def _call(self, method, params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        async with self._http.stream("POST", f"/agents/{self.agent}/", json=request) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith(("data:", "{")):
                    body = json.loads(line.removeprefix("data:"))
                    if "error" in body:
                        self.lost = body["error"]["code"] == TASK_NOT_FOUND
                        raise Refused
                    yield body["result"]


def _data_of(task):
    parts = task["status"].get("message", {}).get("parts", [])
    return next((part["data"] for part in parts if "data" in part), {})


def _text(artifact):
    return "".join(part.get("text", "") for part in artifact["parts"])
