"""A2A peers that are not ours, built on the SDK's default server."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
from a2a import types as a2a
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
    TaskUpdater,
)
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount

from tiny_harness.concurrency import racing
from tiny_harness.web.server import address_of, listen, serve_http


class Executor(AgentExecutor):
    """Runs `script(context, updater)` as a task, or answers with a plain message if `script` is text."""

    def __init__(self, script):
        self.script = script
        self.contexts = []

    async def execute(self, context, event_queue):
        self.contexts.append(context)
        if isinstance(self.script, str):
            parts = [a2a.Part(text=self.script)]
            await event_queue.enqueue_event(a2a.Message(message_id="m", role="ROLE_AGENT", parts=parts))
            return
        if not context.current_task:
            status = a2a.TaskStatus(state="TASK_STATE_SUBMITTED")
            await event_queue.enqueue_event(
                a2a.Task(
                    id=context.task_id,
                    context_id=context.context_id,
                    status=status,
                    history=[context.message],
                )
            )
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        await updater.start_work()
        await self.script(context, updater)

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def said(updater, text):
    return updater.new_agent_message([a2a.Part(text=text)])


async def greet(context, updater):
    await updater.add_artifact([a2a.Part(text="Hello, ")], artifact_id="a")
    await updater.add_artifact([a2a.Part(text="world!")], artifact_id="a", append=True, last_chunk=True)
    await updater.complete(said(updater, "Hello, world!"))


def methods(peer):
    return [json.loads(request.body)["method"] for request in peer.requests if request.body]


@asynccontextmanager
async def foreign_peer(
    script,
    binding="JSONRPC",
    version="1.0",
    streaming=True,
    push=False,
    description="Foreign.",
    named=None,
    intercept=None,
):
    """`intercept(request)` may answer in the peer's place. `named` is the URL that its card gives."""
    with listen("127.0.0.1:0") as sock:
        url = f"http://{address_of(sock)}/some/path"
        address = (named or url) + ("/" if binding == "JSONRPC" else "")
        card = a2a.AgentCard(
            name="Foreign",
            description=description,
            version="1",
            supported_interfaces=[
                a2a.AgentInterface(url=address, protocol_binding=binding, protocol_version=version)
            ],
            capabilities=a2a.AgentCapabilities(streaming=streaming, push_notifications=push),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[a2a.AgentSkill(id="s", name="s", description=description, tags=["s"])],
        )
        executor, configs, requests = Executor(script), InMemoryPushNotificationConfigStore(), []
        async with httpx.AsyncClient(trust_env=False) as http:
            handler = DefaultRequestHandler(
                agent_executor=executor,
                task_store=InMemoryTaskStore(),
                agent_card=card,
                push_config_store=configs,
                push_sender=BasePushNotificationSender(http, configs),
            )
            routes = [
                *create_agent_card_routes(card),
                *create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True),
                *create_rest_routes(handler, enable_v0_3_compat=True),
            ]
            inner = Starlette(routes=[Mount("/some/path", routes=routes)])

            async def app(scope, receive, send):
                request = Request(scope, receive)
                body, pending = await request.body(), [True]
                requests.append(
                    SimpleNamespace(path=request.url.path, headers=request.headers, body=body.decode())
                )

                async def replay():
                    return (
                        {"type": "http.request", "body": body}
                        if pending and pending.pop()
                        else await receive()
                    )

                async def forward(send):
                    await inner(scope, replay, send)

                requests[-1].forward = forward
                answer = intercept and await intercept(requests[-1])
                await (answer or inner)(scope, replay, send)

            async with racing(lambda: serve_http(app, sock)):
                yield SimpleNamespace(url=url, contexts=executor.contexts, requests=requests)
            await handler.aclose()


def canned_peer(answer, **shape):
    """A peer whose JSON-RPC results are `answer(method, params)`. That may also be a whole response."""

    async def intercept(request):
        if not request.body:
            return None
        call = json.loads(request.body)
        if isinstance(result := answer(call["method"], call["params"]), Response):
            return result
        body = {"jsonrpc": "2.0", "id": call["id"], "result": result}
        if call["method"] in ("SendStreamingMessage", "message/stream"):
            return Response(f"data: {json.dumps(body)}\n\n", media_type="text/event-stream")
        return Response(json.dumps(body), media_type="application/json")

    return foreign_peer(None, intercept=intercept, **{"streaming": False, **shape})


def task_json(state, *parts, **fields):
    """A task on the wire, with `parts` as its status message."""
    message = {"message": {"messageId": "m", "role": "ROLE_AGENT", "parts": list(parts)}} if parts else {}
    return {"id": "t", "contextId": "c", "status": {"state": f"TASK_STATE_{state}", **message}, **fields}


def rpc_error(code, message):
    return JSONResponse({"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message}})


def asking_peer(*parts, **fields):
    """A peer whose task waits with `parts`, until a reply completes it or it is canceled."""
    task = task_json("INPUT_REQUIRED", *parts, **fields)

    def answer(method, params):
        if method == "CancelTask":
            task.update(task_json("CANCELED"))
        elif params.get("message", {}).get("taskId"):
            task.update(task_json("COMPLETED", {"text": "Thanks."}))
        return {"task": task} if method == "SendMessage" else task

    return canned_peer(answer)


def replies(peer):
    """The parts of each message that went to a task that the peer already had."""
    messages = [
        json.loads(request.body)["params"].get("message", {}) for request in peer.requests if request.body
    ]
    return [message["parts"] for message in messages if message.get("taskId")]


def outcomes(task):
    return [each["outcome"] for each in task.details["tool_calls"]]
