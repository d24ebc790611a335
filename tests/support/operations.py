"""The operator's commands on one agent, without the cost of a process."""

from pydantic_core import to_jsonable_python

from tiny_harness import Participant
from tiny_harness.operations import approvals, audit, changes, find, schedules, show
from tiny_harness.operations.fleet import Operator, open_fleet
from tiny_harness.store.search import Wanted

OLGA = Operator(Participant("olga"), "command")


async def list_tasks(settings):
    async with open_fleet([settings]) as fleet:
        return to_jsonable_python((await find.find_tasks(fleet, Wanted(), 50)).tasks)


async def show_task(settings, task_id):
    async with open_fleet([settings]) as fleet:
        return to_jsonable_python(await show.show_task(fleet, task_id))


async def settle_call(settings, task_id, call, by, **found):
    async with open_fleet([settings]) as fleet:
        await changes.settle_call(fleet, await fleet.locate(task_id), call, Operator(by, "command"), **found)


async def purge_task(settings, task_id):
    async with open_fleet([settings]) as fleet:
        await changes.purge_task(await fleet.locate(task_id), OLGA)


async def decide_approval(settings, *decision):
    async with open_fleet([settings]) as fleet:
        await approvals.decide_approval(fleet, *decision)


async def audit_entries(settings, **only):
    async with open_fleet([settings]) as fleet:
        return [entry async for entry in audit.audit_entries(fleet, **only)]


async def list_schedules(settings):
    async with open_fleet([settings]) as fleet:
        return await schedules.list_schedules(*fleet.members)


async def run_schedule(settings, schedule_id):
    async with open_fleet([settings]) as fleet:
        return await schedules.run_schedule(fleet, schedule_id, OLGA)
