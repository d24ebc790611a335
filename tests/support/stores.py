"""Tasks for tests that use a store directly."""

from uuid import uuid4

from tiny_harness.task import progress
from tiny_harness.task.budget import Budget
from tiny_harness.task.messages import receive
from tiny_harness.task.requests import Incoming
from tiny_harness.task.task import Conversation, Task
from tiny_harness.task.transcript import Reply


def incoming(text):
    return Incoming(text, {"messageId": uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}]})


async def submit(store, text="hello", *, agent="desk", by="alice", context=None, message=None, webhook=None):
    """Store a first message as the web layer does, and tell Temporal nothing."""
    key = str(uuid4())
    task = Task(
        id=str(uuid4()),
        agent=agent,
        reporter=by,
        context_id=context or key,
        conversation=Conversation(key=key),
        budget=Budget(max_steps=25, max_depth=5),
    )
    receive(task, incoming(text))
    return await store.create(task, message or uuid4().hex, webhook)


async def take_reply(store, task, text="done", calls=()):
    """One whole step. Without `calls`, it completes the task."""

    def step(task):
        progress.begin_step(task)
        progress.take_reply(task, Reply(text, tuple(calls)))

    return await store.change(task.id, step)
