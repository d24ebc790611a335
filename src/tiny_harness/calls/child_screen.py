"""What `on_answer` makes of all that a child shows through its parent."""

from collections.abc import Sequence
from dataclasses import replace

from tiny_harness.agent.screens.screen import WITHHELD, Kind, Refused, Screening
from tiny_harness.calls.context import CallContext
from tiny_harness.task.delegation import ChildSnapshot
from tiny_harness.task.requests import Request
from tiny_harness.task.timeline import MAX_TEXT, TimelineEntry


class ChildScreen:
    """For one check of the child. A text that the child repeats meanwhile is screened once."""

    def __init__(self, call: CallContext) -> None:
        self._call = call
        self._known: dict[tuple[Kind, str], str] = {}
        self.withholds_request = False
        """The child asks something that the user may not be shown, so nobody can answer it."""

    async def shown(self, child: ChildSnapshot, requests: Sequence[Request] = ()) -> ChildSnapshot:
        """`requests` are all that it has open, of which the user is shown one after the other."""
        if not (screen := self._call.agent.on_answer):
            return child
        screening, waiting = Screening(screen, self._call.task.user, self._known), child.waiting
        try:
            shown = [await self._request(screening, request) for request in requests]
        except Refused:
            shown, self.withholds_request = [], True
        if waiting and waiting.note:
            waiting = replace(waiting, note=await screening.or_withheld(waiting.note))
        return child._replace(
            request=shown[0] if shown and child.request else None,
            progress=await screening.or_withheld(child.progress),
            timeline=await _timeline(screening, child.timeline),
            waiting=waiting,
        )

    async def _request(self, screening: Screening, request: Request) -> Request:
        stored = self._call.record.request
        if request.type == "approval":
            whole = [request.asked_by, request.text, *request.options, request.tool, request.arguments]
            if request != stored and not await screening.lets_through([*whole], "approval"):
                raise Refused
            return request
        if stored and (stored.type, stored.request_id) == (request.type, request.request_id):
            return stored  # Other words would make it another request, and its response would be dropped.
        return replace(
            request,
            asked_by=await screening.text(request.asked_by, "field"),
            text=await screening.text(request.text),
            options=tuple([await screening.text(option) for option in request.options]),
        )


async def _timeline(screening: Screening, entries: Sequence[TimelineEntry]) -> list[TimelineEntry]:
    screened: list[TimelineEntry] = []
    for entry in entries:
        # A screen might not recognise what is left of a number that was cut in two.
        request = WITHHELD if len(entry.request or "") >= MAX_TEXT else entry.request
        changes = {
            "name": await screening.or_withheld(entry.name, "field"),
            "request": request and await screening.or_withheld(request),
            "children": await _timeline(screening, entry.children),
        }
        screened.append(entry.model_copy(update=changes))
    return screened
