"""Callers that use the a2a-sdk client in every dialect, and a model that a test can hold and steer."""

from collections import defaultdict
from contextlib import asynccontextmanager
from uuid import uuid4

import anyio
import httpx
from a2a import types as a2a
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory

from tiny_harness import ModelError, Reply, from_untrusted, wire
from tiny_harness.peers.client import tls_context
from tiny_harness.testing import TaskView, call, running_agent

CURRENT = ["JSONRPC 1.0", "HTTP+JSON 1.0"]
DIALECTS = [*CURRENT, "JSONRPC 0.3", "HTTP+JSON 0.3"]


class Puppet:
    """Obeys the newest message, which is one of these or is answered with all that the participant said.

    "ask"        asks which currency, then repeats the reply
    "tool KEY"   calls the tool `linger`
    "fail TEXT"  raises a ModelError
    "hold KEY"   streams each piece given to `say`, until it is given None
    """

    def __init__(self):
        self._channels = defaultdict(lambda: ([], anyio.Semaphore(0)))
        self.entered, self.left = [], []

    def say(self, key, *pieces):
        queue, ready = self._channels[key]
        for piece in pieces:
            queue.append(piece)
            ready.release()

    async def linger(self, key: str) -> str:
        """Wait."""
        return await self._hold(key, lambda _: None)

    async def __call__(self, request):
        last = request.messages[-1]
        if last.kind == "result":
            return Reply(f"got {from_untrusted(last.text)}")
        match last.text.partition(" "):
            case "ask", _, _:
                return Reply(calls=(call("ask_participant", question="Which?", options=["CAD", "USD"]),))
            case "tool", _, key:
                return Reply(calls=(call("linger", key=key),))
            case "fail", _, text:
                raise ModelError(text)
            case "hold", _, key:
                return Reply(await self._hold(key, request.emit))
        return Reply(" | ".join(m.text for m in request.messages if m.kind == "user"))

    async def _hold(self, key, emit):
        (queue, ready), text = self._channels[key], ""
        self.entered.append(key)
        try:
            while True:
                await ready.acquire()
                if (piece := queue.pop(0)) is None:
                    return text
                emit(piece)
                text += piece
        finally:
            self.left.append(key)


@asynccontextmanager
async def shared_agent(temporal_address, **server):
    """An agent for a whole module. Tests keep apart by being different participants."""
    puppet = Puppet()
    settings = {
        "agent": {"id": "shared"},
        "temporal": {"address": temporal_address, "task_queue": uuid4().hex},
        "heartbeat": {"interval": "30d"},
        "server": {"stop_timeout": 0.1, **server},
    }
    async with running_agent(puppet, settings, tools=[puppet.linger]) as agent:
        agent.puppet = puppet
        yield agent


def http_client(url, participant="alice", version="1.0"):
    headers = {"X-Participant-Id": participant, "A2A-Version": version}
    return httpx.AsyncClient(
        base_url=url,
        headers={name: value for name, value in headers.items() if value},
        timeout=60,
        trust_env=False,
        verify=tls_context(),
    )


@asynccontextmanager
async def calling(agent, dialect=CURRENT[0], participant=...):
    """A caller who, unless named, is a participant that the agent has never met."""
    binding, version = dialect.split()
    participant = uuid4().hex if participant is ... else participant
    async with http_client(agent.url, participant, version=None) as http:
        card = await A2ACardResolver(http, agent.url).get_agent_card()
        wanted = [i for i in card.supported_interfaces if i.protocol_version == version]
        del card.supported_interfaces[:]
        card.supported_interfaces.extend(wanted)
        configs = (ClientConfig(s, httpx_client=http, supported_protocol_bindings=[binding]) for s in (0, 1))
        yield Caller(participant, *(ClientFactory(config).create(card) for config in configs))


class Caller:
    def __init__(self, participant, client, streaming_client):
        self.name, self.client, self._streaming = participant, client, streaming_client

    async def send(self, *parts, wait=True, configuration=None, **fields):
        request = _request(parts, {"return_immediately": not wait, **(configuration or {})}, fields)
        (response,) = [event async for event in self.client.send_message(request)]
        return TaskView(response.task)

    def stream(self, *parts, **fields):
        return self._streaming.send_message(_request(parts, {}, fields))

    def subscribe(self, task_id):
        return self._streaming.subscribe(a2a.SubscribeToTaskRequest(id=task_id))

    async def get(self, task_id, **fields):
        return TaskView(await self.client.get_task(a2a.GetTaskRequest(id=task_id, **fields)))

    async def cancel(self, task_id):
        return TaskView(await self.client.cancel_task(a2a.CancelTaskRequest(id=task_id)))

    async def list(self, **fields):
        return await self.client.list_tasks(a2a.ListTasksRequest(**fields))

    async def add_webhook(self, task_id, url, **fields):
        config = a2a.TaskPushNotificationConfig(task_id=task_id, url=url, **fields)
        return await self.client.create_task_push_notification_config(config)

    async def reaches(self, task_id, state):
        with anyio.fail_after(30):
            while (task := await self.get(task_id)).state != state:  # noqa: ASYNC110
                await anyio.sleep(0.1)
        return task


def _request(parts, configuration, fields):
    parts = [a2a.Part(text=part) if isinstance(part, str) else part for part in parts]
    message = {"message_id": str(uuid4()), "role": a2a.Role.ROLE_USER, "parts": parts, **fields}
    return a2a.SendMessageRequest(message=message, configuration=configuration)


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def message(text="hi", **fields):
    return {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": [{"text": text}], **fields}


def answer_in(events):
    """The text that a client shows after these stream events."""
    text = ""
    for event in events:
        if event.HasField("task"):
            text = "".join(part.text for artifact in event.task.artifacts for part in artifact.parts)
        elif event.HasField("artifact_update"):
            update = event.artifact_update
            text = (text if update.append else "") + "".join(part.text for part in update.artifact.parts)
    return text


def states_in(events):
    return [wire.state_name(e.status_update.status.state) for e in events if e.HasField("status_update")]


async def read_until(stream, events, answer):
    """Add to `events` until they show that answer."""
    with anyio.fail_after(30):
        while answer_in(events) != answer:
            events.append(await anext(stream))


async def rest_of(stream):
    with anyio.fail_after(30):
        return [event async for event in stream]
