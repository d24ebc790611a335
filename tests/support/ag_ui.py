"""Just enough of an AG-UI client. The official one is in tests/interop."""

import json
from uuid import uuid4

import httpx

from tests.support.process import PATIENCE


class Thread:
    """Keeps the messages. `events` are those of the last run."""

    def __init__(self, url, who):
        self.url, self.who, self.id, self.messages = url, who, uuid4().hex, []

    async def post(self, **fields):
        body = {"threadId": self.id, "runId": uuid4().hex, "messages": self.messages, **fields}
        async with httpx.AsyncClient(timeout=PATIENCE) as http:
            return await http.post(f"{self.url}/ag-ui", json=body, headers={"X-Participant-Id": self.who})

    async def run(self, **fields):
        """The text of the run's last message."""
        lines = (await self.post(**fields)).raise_for_status().text.splitlines()
        self.events = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
        texts = {}
        for event in self.of_type("TEXT_MESSAGE_CONTENT"):
            texts[event["messageId"]] = texts.get(event["messageId"], "") + event["delta"]
        self.messages += [{"id": key, "role": "assistant", "content": text} for key, text in texts.items()]
        self.texts = [*texts.values()]
        return self.texts[-1] if texts else None

    async def say(self, content):
        self.messages.append({"id": uuid4().hex, "role": "user", "content": content})
        return await self.run()

    async def resume(self, interrupt, payload=None, status="resolved"):
        return await self.run(resume=[{"interruptId": interrupt["id"], "status": status, "payload": payload}])

    def of_type(self, kind):
        return [event for event in self.events if event["type"] == kind]

    @property
    def interrupt(self):
        (interrupt,) = self.events[-1]["outcome"]["interrupts"]
        return interrupt
