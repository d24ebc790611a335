"""A real PostgreSQL server on loopback: one for each pytest process, started when a test first needs it."""

import atexit
import functools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

import psycopg

from tests.support.process import until
from tests.support.programs import postgres_bin

# With characters that a URL must escape.
_PASSWORD = f"p@ss word/{secrets.token_hex(8)}"

LISTENER = "application_name = 'tiny-harness listener'"


def new_database():
    """The URL of an empty database."""
    server, name = _server(), f"test_{uuid4().hex}"
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server}/{name}"


def sql(statement):
    """Run it on the database of STORE_URL, over a connection of its own."""
    with psycopg.connect(os.environ["STORE_URL"], autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


def backends(condition="true"):
    """The server's processes for that database's other connections."""
    others = "datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
    return [pid for (pid,) in sql(f"SELECT pid FROM pg_stat_activity WHERE {others} AND {condition}")]


def cut(condition="true"):
    for pid in backends(condition):
        sql(f"SELECT pg_terminate_backend({pid}, 10000)")


@functools.cache
def _server():
    # Not under pytest's own folder, which only its owner may enter.
    folder = Path(tempfile.mkdtemp(prefix="tiny-harness-postgres-"))
    atexit.register(shutil.rmtree, folder)
    (folder / "password").write_text(_PASSWORD)
    options = {"cwd": folder, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        for path in (folder, folder / "password"):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
    login = ["--username=harness", "--pwfile=password", "--auth=password"]
    subprocess.run(
        [postgres_bin() / "initdb", *login, "--encoding=UTF8", "--no-locale", "--no-sync", "data"],
        check=True,
        **options,
    )
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = ["-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-c", "fsync=off"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([postgres_bin() / "postgres", *flags], stderr=log, **options)
    atexit.register(process.wait, 30)
    atexit.register(process.send_signal, signal.SIGQUIT)
    url = f"postgresql://harness:{quote(_PASSWORD, safe='')}@127.0.0.1:{port}"

    def answers():
        assert process.poll() is None, (folder / "log").read_text()
        try:
            psycopg.connect(f"{url}/postgres").close()
        except psycopg.OperationalError:
            return False
        return True

    until(answers, "PostgreSQL to start")
    return url
