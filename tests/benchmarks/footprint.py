"""Start-up and memory, beside a process that only imports the libraries."""

import subprocess
import sys
import time
from statistics import median

from tests.benchmarks import table
from tests.benchmarks.rig import Rig
from tests.benchmarks.sampling import megabytes

IMPORTS = (
    "import a2a.client, a2a.server.routes, cyclopts, httpx, hypercorn.asyncio, jsonschema, httpx2, mcp, "
    "opentelemetry.sdk.metrics, opentelemetry.exporter.prometheus, sqlalchemy, starlette.applications, "
    "temporalio.client, temporalio.worker; print(flush=True); input()"
)


def imports_alone():
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", IMPORTS], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        measured = time.perf_counter() - began, megabytes(process.pid)
        process.kill()
    return measured


def started(rig, idle=0):
    began = time.perf_counter()
    with rig.service() as service:
        seconds = time.perf_counter() - began
        time.sleep(idle)
        measured = seconds, megabytes(service.pid)
        service.stop()
    return measured


async def start(folder, model_url):
    rig = Rig(folder, model_url)
    started(rig)  # The first start also creates the databases.
    ours, base = zip(*((started(rig)[0], imports_alone()[0]) for _ in range(7)), strict=True)
    table.ratio("Start of five agents / imports", median(ours), median(base), "s", at_most=1.3)


async def memory(folder, model_url):
    folder.mkdir()
    rigs = [Rig(folder / str(count), model_url, count) for count in (5, 100)]
    for rig in rigs:
        started(rig)
    five, hundred = (started(rig, idle=35)[1] for rig in rigs)  # Past the first heartbeat.
    base = imports_alone()[1]
    table.figure("Memory of five idle agents, above the imports", five - base, "MB", at_most=35)
    table.figure("Memory of each further agent, up to 100", (hundred - five) / 95, "MB", at_most=2.5)
    table.note(f"Imports {base:.0f} MB, five agents {five:.0f} MB, 100 agents {hundred:.0f} MB.")
