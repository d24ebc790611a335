"""Posts that bring news for a waiting call: a deferred tool's result, or a child's push."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tiny_harness import wire
from tiny_harness.store.rows import UnknownTask
from tiny_harness.task.callbacks import LateCallback, RepeatedCallback, UnknownCallback
from tiny_harness.web.limits import Refusal
from tiny_harness.web.state import CONTEXT, RequestContext

MAX_BYTES = 1024 * 1024


async def callback(request: Request) -> Response:
    """The URL is the only credential."""
    caller: RequestContext = request.scope[CONTEXT]
    if len(body := await request.body()) > MAX_BYTES:
        raise Refusal(413, f"The answer is over the limit of {MAX_BYTES} bytes. Send less.")
    call_id, token = request.path_params["call"], request.path_params["token"]
    try:
        await caller.agent.tasks.take_callback(call_id, token, body.decode(errors="replace"))
    except (UnknownTask, UnknownCallback):
        raise Refusal(404, "No call has this callback URL.") from None
    except LateCallback:
        raise Refusal(
            410, "The answer is too late: the call has expired or ended. It was not used."
        ) from None
    except RepeatedCallback:
        return JSONResponse(
            {"status": "repeated", "message": "An earlier post counts, so this one was not used."}
        )
    return JSONResponse({"status": "accepted"})


async def push(request: Request) -> Response:
    """A push only wakes the delegation, which then asks the peer itself. So the body is never read."""
    caller: RequestContext = request.scope[CONTEXT]
    call_id, token = request.path_params["task_id"], request.headers.get(wire.PUSH_TOKEN_HEADER, "")
    try:
        await caller.agent.tasks.take_push(call_id, token)
    except UnknownTask:
        raise Refusal(401, "The push token is not valid.") from None
    return Response(status_code=204)
