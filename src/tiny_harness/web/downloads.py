"""Downloading a task's file. Whatever it holds, a browser saves it and does not run it."""

from collections.abc import AsyncIterator
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tiny_harness.store.files import UnknownFile
from tiny_harness.store.rows import UnknownTask
from tiny_harness.task.files import UNKNOWN_TYPE, Attachment
from tiny_harness.web.limits import Refusal
from tiny_harness.web.state import CONTEXT, RequestContext

# A page could load any other type as a script or a style sheet.
_INERT_TYPES = (
    "image/jpeg",
    "image/png",
    "image/gif",
    "image/webp",
    "application/pdf",
    "text/csv",
    "text/plain",
)


async def download(request: Request) -> Response:
    caller: RequestContext = request.scope[CONTEXT]
    try:
        file, pieces = await caller.agent.tasks.file(
            caller.participant, request.path_params["id"], request.path_params["file"]
        )
    except (UnknownTask, UnknownFile):
        raise Refusal(404, "No task of yours has this file.") from None
    return as_download(file, pieces)


def as_download(file: Attachment, pieces: AsyncIterator[bytes]) -> Response:
    headers = {
        "Content-Type": file.media_type if file.media_type in _INERT_TYPES else UNKNOWN_TYPE,
        "Content-Length": str(file.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "private, no-store",
    }
    return StreamingResponse(pieces, headers=headers)
