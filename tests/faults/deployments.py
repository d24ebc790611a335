"""One process on SQLite, or two on PostgreSQL, and their faults. Each fault returns once all is up again."""

import random
import resource
import shutil
import signal
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import psycopg

from tests.faults.customer import ENDED
from tests.faults.servers import Balancer, TemporalServer, free_address
from tests.support.desk import remote
from tests.support.postgres import new_database
from tests.support.process import Process, is_alive, until

AGENTS = ("desk", "ledger")
FILES = Path(__file__).with_name("agents")
OUTAGE_SECONDS = 6  # Longer than a write waits for a lock.
FREEZE_SECONDS = 15  # Longer than the others wait for a silent owner.
RESUME_PATIENCE = 60


def query(state, agent, statement):
    with closing(sqlite3.connect(state / f"{agent}.sqlite3", timeout=30)) as store:
        return store.execute(statement).fetchall()


class Deployment:
    def __init__(self, folder: Path, seed: int, env):
        self._folder, self._dice, self._env = folder, random.Random(seed), env
        self._stack, self._services, self._earlier_logs = ExitStack(), [], []
        self.resumed_after = []
        """For each interrupted task, the seconds from a fault to the task's next write."""

    def close(self):
        for service in self._services:
            service.close()
        self._stack.close()

    def logs(self):
        return self._earlier_logs + [record for service in self._services for record in service.logs()]

    def busy_tasks(self):
        return set(self.rows("SELECT task, version FROM harness_tasks WHERE busy"))

    def unfinished_tasks(self):
        return self.rows(f"SELECT task FROM harness_tasks WHERE busy OR state NOT IN {ENDED}")

    def kill_mcp_server(self):
        _child(self._dice.choice(self._services), "bank.py").kill()

    def _launch(self, service):
        self._earlier_logs += service.logs()
        service.start()

    def _time_to_resume(self, waiting, since):
        while waiting:
            time.sleep(0.1)
            seconds = time.monotonic() - since
            moved = waiting - self.busy_tasks() if seconds < RESUME_PATIENCE else waiting
            self.resumed_after += [seconds] * len(moved)
            waiting = waiting - moved


class OneProcess(Deployment):
    """With the embedded Temporal server. The time to resume counts from the launch of the next process."""

    RESUME_SECONDS = 15

    def start(self):
        self._state = self._folder / "state"
        self._services = [service] = [Process("supervise", FILES, state_dir=self._state, env=self._env)]
        self._service, self.url = service, service.start().url
        self.kills = (
            self.kill_supervisor,
            self.kill_mcp_server,
            self.kill_and_delete_temporal_database,
            self.kill_temporal,
            self.kill_again_while_recovering,
        )
        self.other_faults = (self.lock_store, self.fill_store)

    def rows(self, statement):
        return [row for agent in AGENTS for row in query(self._state, agent, statement)]

    def kill_supervisor(self):
        self._service.kill()
        self._restart()

    def kill_temporal(self):
        children = self._service.descendants()
        _child(self._service, "start-dev").kill()
        assert self._service.wait() == 1
        until(lambda: not any(map(is_alive, children)), "the service's children to end")
        self._restart()

    def kill_and_delete_temporal_database(self):
        self._service.kill()
        _delete(self._state / "temporal.db")
        self._restart()

    def kill_again_while_recovering(self):
        self._service.kill()
        self._launch(self._service)
        time.sleep(self._dice.uniform(0, 1))
        self.kill_supervisor()

    def lock_store(self):
        path = self._state / f"{self._dice.choice(AGENTS)}.sqlite3"
        with closing(sqlite3.connect(path, timeout=30)) as store:
            store.execute("BEGIN IMMEDIATE")
            time.sleep(OUTAGE_SECONDS)

    def fill_store(self):
        """Every write of the process to a file fails, as on a full disk."""
        pid = self._service.pid
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, before[1]))
        time.sleep(OUTAGE_SECONDS / 2)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)

    def _restart(self):
        waiting, launched = self.busy_tasks(), time.monotonic()
        self._launch(self._service)
        self._time_to_resume(waiting, launched)


class TwoProcesses(Deployment):
    """Behind a load balancer, with one Temporal server. The time to resume counts from the kill."""

    RESUME_SECONDS = 30

    def start(self):
        self._database = new_database()
        self._temporal = self._stack.enter_context(TemporalServer(self._folder / "temporal.db"))
        balancer = self._stack.enter_context(Balancer(self._services))
        files = shutil.copytree(FILES, self._folder / "agents")
        for agent in AGENTS:
            with (files / f"{agent}.toml").open("a") as file:
                file.write(f'[store]\nurl_env = "STORE_URL"\n{remote(self._temporal.address)}')
        self.url, env = balancer.url, self._env | {"STORE_URL": self._database}
        for name in ("left", "right"):
            options = {"state_dir": self._folder / name, "env": env, "bind": free_address()}
            self._services.append(Process("supervise", files, "--base-url", self.url, **options))
            self._services[-1].start()
        self.kills = (
            self.kill_one_and_leave_it_down,
            self.kill_mcp_server,
            self.kill_and_delete_temporal_database,
            self.kill_temporal,
            self.kill_both,
        )
        self.other_faults = (self.lock_store, self.cut_store_connections, self.freeze_one)

    def rows(self, statement):
        with psycopg.connect(self._database) as store:
            return store.execute(statement).fetchall()

    def kill_one_and_leave_it_down(self):
        """Until the other has taken up all its tasks."""
        (victim := self._dice.choice(self._services)).kill()
        self._time_to_resume(self.busy_tasks(), time.monotonic())
        self._launch(victim)

    def kill_both(self):
        for service in self._services:
            service.kill()
        waiting, killed = self.busy_tasks(), time.monotonic()
        for service in self._services:
            self._launch(service)
        self._time_to_resume(waiting, killed)

    def kill_temporal(self):
        self._temporal.kill()
        time.sleep(OUTAGE_SECONDS)
        self._temporal.start()

    def kill_and_delete_temporal_database(self):
        self._temporal.kill()
        _delete(self._temporal.database)
        self._temporal.start()

    def freeze_one(self):
        (victim := self._dice.choice(self._services)).signal(signal.SIGSTOP)
        time.sleep(FREEZE_SECONDS)
        victim.signal(signal.SIGCONT)

    def lock_store(self):
        with psycopg.connect(self._database) as store:
            store.execute("LOCK TABLE harness_tasks IN EXCLUSIVE MODE")
            time.sleep(OUTAGE_SECONDS)

    def cut_store_connections(self):
        """Each process then looks dead to the other, until it has connected again."""
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        for _ in range(10):
            self.rows(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
            time.sleep(0.2)


def _child(service, argument):
    def find():
        for child in service.descendants():
            with suppress(psutil.NoSuchProcess):
                if argument in child.cmdline():
                    return child
        return None

    return until(find, f"a child with the argument {argument}")


def _delete(database):
    for suffix in ("", "-wal", "-shm"):
        Path(f"{database}{suffix}").unlink(missing_ok=bool(suffix))
