"""Where the result of a deferred call is posted. The URL is the only credential."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tiny_harness.store.rows import UnknownTask
from tiny_harness.task.callbacks import LateCallback, RepeatedCallback, UnknownCallback
from tiny_harness.web.limits import Refusal
from tiny_harness.web.state import CONTEXT, RequestContext

MAX_BYTES = 1024 * 1024


async def callback(request: Request) -> Response:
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
