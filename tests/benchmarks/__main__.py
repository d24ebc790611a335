"""Prints the table of docs/performance.md. Name measures to run only those. The last three must be named."""

import argparse
import asyncio
import contextlib
import io
import resource
import tempfile
from functools import partial
from pathlib import Path

from tests.benchmarks import billing, footprint, growth, neighbours, recovery, scale, speed, streaming, table
from tests.benchmarks.contenders import PEERS, PEERS_PYTHON
from tests.benchmarks.rig import ROOT, model_server

COMPARED = [speed.latency, speed.throughput]
USUAL = [
    *COMPARED,
    streaming.streams,
    growth.growth,
    recovery.resume,
    neighbours.mounted,
    neighbours.flood,
    neighbours.large,
    neighbours.uploads,
    footprint.start,
    footprint.memory,
    scale.store,
]
MEASURES = {measure.__name__: measure for measure in [*USUAL, scale.sleepers, scale.soak, billing.actions]}


def chosen():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="measure", help=", ".join(MEASURES))
    sides = parser.add_mutually_exclusive_group()
    sides.add_argument("--peer", action="append", choices=PEERS, help="compare with this peer only")
    sides.add_argument("--alone", action="store_true", help="start no peer, as for a profile")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - set(MEASURES):
        parser.error(f"Unknown: {', '.join(unknown)}. Choose from: {', '.join(MEASURES)}.")
    measures = [MEASURES[name] for name in arguments.names] or USUAL
    peers = [] if arguments.alone else [name for name in PEERS if name in (arguments.peer or PEERS)]
    if peers and set(measures) & set(COMPARED) and not PEERS_PYTHON.exists():
        parser.error(f"{PEERS_PYTHON} is missing. Run `make bench`, set PEERS_VENV, or add --alone.")
    return [partial(measure, peers=peers) if measure in COMPARED else measure for measure in measures]


def main():
    measures = chosen()
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    table.heading()
    with model_server() as model_url:
        for measure in measures:
            logs = io.StringIO()  # The processes', shown only if a measure fails.
            try:
                # Not in /tmp, which may be in memory, where a sync costs nothing.
                with (
                    tempfile.TemporaryDirectory(prefix=".bench-", dir=ROOT) as folder,
                    contextlib.redirect_stdout(logs),
                ):
                    asyncio.run(asyncio.wait_for(measure(Path(folder, "rig"), model_url), 3600))
            except Exception:
                print(logs.getvalue()[-15_000:])
                raise


main()
