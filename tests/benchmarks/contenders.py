"""Starts our service and the peers that it is compared with."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.benchmarks.rig import ROOT, child, shop
from tests.benchmarks.sampling import family
from tests.support.process import until

OURS = "ours"
PEERS = {"langgraph": "LangGraph", "dbos": "Pydantic AI on DBOS", "temporal": "Pydantic AI on Temporal"}
PEERS_PYTHON = Path(os.environ.get("PEERS_VENV", ".venv-peers"), "bin/python").absolute()
# None of the user's keys, proxies or tracing settings reach a peer, and it calls nothing but the model.
ENVIRONMENT = {
    **{name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ},
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "TEMPORAL_VERSION_CHECK_DISABLED": "1",
}


@dataclass
class Contender:
    url: str
    processes: list[psutil.Process]


@contextmanager
def contenders(folder, model_url, peers):
    """Each contender by name. A peer's first request waits until it has started."""
    with shop(folder, model_url) as (service, url), ExitStack() as stack:
        started = {OURS: Contender(url, family(service.pid))}
        for name in peers:
            log = stack.enter_context(_log(folder / f"{name}.log"))
            storage, servers = folder / f"{name}.sqlite3", []
            if name == "temporal":
                storage, server = stack.enter_context(_temporal_like(service, storage, log))
                servers.append(psutil.Process(server.pid))
            # We keep no copy of the socket, so a peer that dies resets its connections.
            with socket.create_server(("127.0.0.1", 0)) as sock:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                command = [PEERS_PYTHON, "-m", "tests.benchmarks.peers", name, str(sock.fileno())]
                peer = stack.enter_context(
                    _logged([*command, model_url, storage], log, pass_fds=[sock.fileno()])
                )
                address = f"http://127.0.0.1:{sock.getsockname()[1]}"
            started[name] = Contender(address, [psutil.Process(peer.pid), *servers])
        yield started


@contextmanager
def _temporal_like(service, database, log):
    """A second Temporal server, run by the very command line of ours but for its port and its file."""
    [ours] = [command for process in service.descendants() if "start-dev" in (command := process.cmdline())]
    shared = [word for word in ours if not word.startswith(("--port=", "--db-filename="))]
    assert len(shared) == len(ours) - 2, ours
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listening():
        assert server.poll() is None, "the peer's Temporal server ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with _logged([*shared, f"--port={port}", f"--db-filename={database}"], log) as server:
        until(listening, "the peer's Temporal server")
        yield f"127.0.0.1:{port}", server


def _logged(command, log, **options):
    return child(command, cwd=ROOT, env=ENVIRONMENT, stdout=log, stderr=subprocess.STDOUT, **options)


@contextmanager
def _log(path):
    try:
        with path.open("w") as log:
            yield log
    finally:
        print(f"{path.name}:\n{path.read_text()[-3000:]}")
