"""python -m tests.faults [--seed 1] [--tasks 1000] [--kills 30] [--postgres]"""

import argparse
import functools
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import anyio

from tests.faults.deployments import OneProcess, TwoProcesses
from tests.faults.run import run

parser = argparse.ArgumentParser(description="Inject faults into the real process and check its guarantees.")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--tasks", type=int, default=1000)
parser.add_argument("--kills", type=int, default=30)
parser.add_argument("--postgres", action="store_true", help="two processes on PostgreSQL, not one on SQLite")
options = parser.parse_args()
kind = TwoProcesses if options.postgres else OneProcess

folder = Path(tempfile.mkdtemp(prefix="tiny-harness-faults-"))
say = functools.partial(print, file=sys.stderr)
report = anyio.run(run, kind, folder, options.seed, options.tasks, options.kills, say)

waits = report.resumed_after
broken = report.broken | {
    f"resumed after more than {kind.RESUME_SECONDS} s": [s for s in waits if s > kind.RESUME_SECONDS]
}
figures = report.figures | {"tasks interrupted by a restart": len(waits)}
if waits:
    figures["seconds to resume, median"] = f"{statistics.median(waits):.1f}"
    figures["seconds to resume, longest"] = f"{max(waits):.1f}"
for name, figure in (figures | {name: len(cases) for name, cases in broken.items()}).items():
    print(f"{name:<44}{figure:>6}")
for name, cases in broken.items():
    for case in cases[:3]:
        say(f"{name}: {case}")
if any(broken.values()):
    sys.exit(f"A guarantee was broken. The stores, the journal and the log are in {folder}.")
shutil.rmtree(folder)
