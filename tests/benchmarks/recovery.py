"""How soon interrupted tasks go on after `kill -9`."""

import asyncio
import shutil
from datetime import datetime
from signal import SIGKILL

from tests.benchmarks import table
from tests.benchmarks.client import Connection
from tests.benchmarks.rig import shop
from tests.support.process import details_of, is_alive, state_of, text_of, until

KILLS, TASKS_OF_A_KIND = 3, 5
IN_MODEL, IN_TOOL, ACCEPTED = "in a model call", "in a tool", "just accepted"


async def resume(folder, model_url):
    delays = {IN_MODEL: [], IN_TOOL: [], ACCEPTED: []}
    with shop(folder, model_url, tool="hold") as (service, url):
        for _ in range(KILLS):
            tasks = await _interrupt(service, url, folder / "marks")
            service.start()
            ready = datetime.fromisoformat(service.wait_for_log("ready ", at_start=True)["time"]).timestamp()
            for kind, ids in tasks.items():
                moments = [await _went_on(url, task_id, kind) for task_id in ids]
                delays[kind].append(max(moments) - ready)
    for kind, seconds in delays.items():
        table.figure(f"Resume after ready, slowest task {kind}", max(seconds), "s", at_most=1)
        table.note(f"By kill: {' '.join(f'{delay:.2f}' for delay in seconds)}")


async def _interrupt(service, url, marks):
    """Kills the service with tasks of each kind under way, and returns their ids."""

    async def submit(order):
        async with Connection(url) as agent:
            return await agent.submit(f"{order} {marks}")

    async def several(order):
        return await asyncio.gather(*(submit(order) for _ in range(TASKS_OF_A_KIND)))

    marks.mkdir()
    tasks = {IN_MODEL: await several("hold"), IN_TOOL: await several("hold-tool")}
    until(lambda: len(list(marks.iterdir())) == 2 * TASKS_OF_A_KIND, "the model and the tool to be called")
    children = service.descendants()
    tasks[ACCEPTED] = await several("hold")
    service.stop(SIGKILL)
    until(lambda: not any(map(is_alive, children)), "the embedded server to end")
    shutil.rmtree(marks)
    return tasks


async def _went_on(url, task_id, kind):
    """When the model was next called for the task, which is what its answer says."""
    async with asyncio.timeout(120), Connection(url) as agent:
        while state_of(task := await agent.call("GetTask", {"id": task_id})) in ("SUBMITTED", "WORKING"):  # noqa: ASYNC110
            await asyncio.sleep(0.25)
    outcomes = [call["outcome"] for call in details_of(task)["tool_calls"]]
    assert (state_of(task), outcomes) == ("COMPLETED", ["unknown"] if kind == IN_TOOL else []), task
    return float(text_of(task))
