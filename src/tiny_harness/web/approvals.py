"""The routes of an approver: their inbox, and their decision."""

from pydantic import ValidationError
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tiny_harness.agent.screens.screen import Refused
from tiny_harness.approval_service import UnknownApproval, file_of
from tiny_harness.task.approvals import Decision
from tiny_harness.task.decisions import AlreadyDecided
from tiny_harness.task.edits import BadEdit
from tiny_harness.web.downloads import as_download
from tiny_harness.web.intake import no_participant
from tiny_harness.web.limits import Refusal
from tiny_harness.web.state import CONTEXT, RequestContext

_SHAPE = 'Send {"approved": true or false}, and if you like "arguments" and "text".'


def approval_routes() -> list[Route]:
    return [
        Route("/approvals", _approvals),
        Route("/approvals/{id}", _decide, methods=["POST"]),
        Route("/approvals/{id}/files/{file}", _approval_file),
    ]


async def _approvals(request: Request) -> Response:
    caller: RequestContext = request.scope[CONTEXT]
    if caller.has_bad_token:  # An empty inbox would hide that a token has expired.
        raise Refusal(401, no_participant(caller))
    async with caller.share.reads:
        page = await caller.agent.tasks.approvals(caller.participant, request.query_params.get("after"))
    more = {"next": page.approvals[-1].id} if page.has_more else {}
    body = to_json({"approvals": page.approvals, **more})
    caller.share.hold(len(body))
    return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})


async def _approval_file(request: Request) -> Response:
    caller: RequestContext = request.scope[CONTEXT]
    store, path = caller.agent.store, request.path_params
    try:
        stored = await file_of(store, path["id"], path["file"], caller.participant)
    except UnknownApproval:
        raise Refusal(404, "No open request of yours names this file.") from None
    return as_download(stored.file, store.files.pieces(stored))


async def _decide(request: Request) -> Response:
    caller: RequestContext = request.scope[CONTEXT]
    approval_id = request.path_params["id"]
    try:
        decision = Decision.model_validate_json(await request.body())
        task = await caller.agent.tasks.decide(caller.participant, approval_id, decision)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "body"
        raise Refusal(400, f"The decision's {place:.100} is wrong: {first['msg']}. {_SHAPE}") from None
    except (BadEdit, Refused) as error:
        raise Refusal(400, f"{error} Nothing was decided.") from None
    except UnknownApproval:
        raise Refusal(
            404, "There is no such request for you to decide. GET /approvals lists yours."
        ) from None
    except AlreadyDecided as error:
        raise Refusal(409, str(error)) from None
    return JSONResponse({"id": approval_id, "task_id": task.id, "approved": decision.approved})
