"""The operator's routes. Each is one of the operations that the commands make too."""

import io
import zipfile
from collections.abc import Awaitable, Callable

import anyio.to_thread
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tiny_harness.cases.files import as_yaml
from tiny_harness.errors import HarnessError
from tiny_harness.operations import changes
from tiny_harness.operations.erase import erase_user, plan_erasure
from tiny_harness.operations.find import count_tasks, find_tasks
from tiny_harness.operations.fleet import Fleet, NoSuchTask, Operator
from tiny_harness.operations.holdings import Subject
from tiny_harness.operations.record import Recording, record
from tiny_harness.operations.show import show_task
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.web.inputs import from_body, from_query
from tiny_harness.web.limits import Refusal
from tiny_harness.web.operator.access import admit
from tiny_harness.web.operator.inputs import (
    AtAgent,
    Counting,
    Erasing,
    Listing,
    Settlement,
    Showing,
)
from tiny_harness.web.state import CONTEXT, RequestContext

_Operation = Callable[[Request, Fleet, Operator], Awaitable[object]]
_PRIVATE = {"Cache-Control": "no-store"}


def routes() -> list[Route]:
    return [
        _route("GET", "tasks", _find_tasks),
        _route("GET", "counts", _count_tasks),
        _route("GET", "tasks/{id}", _show_task),
        _route("GET", "tasks/{id}/cases", _record_cases),
        _route("POST", "tasks/{id}/cancel", _cancel_task),
        _route("POST", "tasks/{id}/retry", _retry_task),
        _route("POST", "tasks/{id}/purge", _purge_task),
        _route("POST", "tasks/{id}/calls/{call}/settle", _settle_call),
        _route("POST", "erase", _erase_user),
    ]


def _route(method: str, path: str, operation: _Operation) -> Route:
    async def endpoint(request: Request) -> Response:
        caller: RequestContext = request.scope[CONTEXT]
        try:
            async with caller.share.reads:
                answer = await operation(request, *admit(request))
        except StoreUnavailable:
            raise
        except HarnessError as error:
            raise Refusal(404 if isinstance(error, NoSuchTask) else 409, str(error)) from None
        if not isinstance(answer, Response):
            answer = Response(to_json(answer), media_type="application/json", headers=_PRIVATE)
        if method == "GET":  # A change that has been made must not be answered with a refusal.
            caller.share.hold(len(answer.body))
        return answer

    name = operation.__name__.strip("_").replace("_", " ")
    return Route(f"/operator/{path}", endpoint, methods=[method], name=name)


async def _find_tasks(request: Request, fleet: Fleet, by: Operator) -> object:
    query = from_query(Listing, request)
    page = await find_tasks(fleet, query.wanted, query.limit, query.place)
    more = {"next": "_".join(map(str, page.next))} if page.next else {}
    return {"tasks": page.tasks, "unsearched": fleet.unsearched, **more}


async def _count_tasks(request: Request, fleet: Fleet, by: Operator) -> object:
    query = from_query(Counting, request)
    return {**await count_tasks(fleet, query.user, query.since), "unsearched": fleet.unsearched}


async def _show_task(request: Request, fleet: Fleet, by: Operator) -> object:
    return await show_task(fleet, request.path_params["id"], tree=from_query(Showing, request).tree)


async def _record_cases(request: Request, fleet: Fleet, by: Operator) -> Response:
    archive = await anyio.to_thread.run_sync(_zipped, await record(fleet, _task_id(request)))
    headers = {"Content-Disposition": 'attachment; filename="cases.zip"', **_PRIVATE}
    return Response(archive, media_type="application/zip", headers=headers)


async def _cancel_task(request: Request, fleet: Fleet, by: Operator) -> object:
    await changes.cancel_task(found := await fleet.locate(_task_id(request)), by)
    return {"id": found.task.id, "agent": found.member.id}


async def _retry_task(request: Request, fleet: Fleet, by: Operator) -> object:
    return await changes.retry_task(await fleet.locate(_task_id(request)), by)


async def _purge_task(request: Request, fleet: Fleet, by: Operator) -> object:
    await changes.purge_task(found := await fleet.locate(_task_id(request)), by)
    return {"id": found.task.id, "agent": found.member.id}


async def _settle_call(request: Request, fleet: Fleet, by: Operator) -> object:
    said, found = await from_body(Settlement, request), await fleet.locate(_task_id(request))
    call = request.path_params["call"]
    await changes.settle_call(fleet, found, call, by, happened=said.happened, result=said.result)
    return {"id": found.task.id, "agent": found.member.id, "happened": said.happened}


async def _erase_user(request: Request, fleet: Fleet, by: Operator) -> object:
    from_query(AtAgent, request)
    said = await from_body(Erasing, request)
    subject = await Subject.of(fleet, said.user, said.tasks)
    return await (erase_user(fleet, subject, by) if said.yes else plan_erasure(fleet, subject))


def _task_id(request: Request) -> str:
    from_query(AtAgent, request)
    return request.path_params["id"]


def _zipped(recording: Recording) -> bytes:
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as archive:
            for each in recording.cases:
                for name, content in {f"{each.name}.yaml": as_yaml(each.case), **each.files}.items():
                    archive.writestr(name, content)
            if recording.notes:
                archive.writestr("notes.txt", "".join(f"{line}\n" for line in recording.notes))
        return buffer.getvalue()
