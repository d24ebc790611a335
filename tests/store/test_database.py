import os
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import anyio
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text

from tests.support.postgres import LISTENER, backends, cut, sql
from tests.support.programs import postgres_bin
from tests.support.stores import submit, take_reply
from tests.support.waiting import eventually
from tiny_harness import ConfigError, HarnessError, Settings, ToolCall
from tiny_harness.store import schema, tables, watch
from tiny_harness.store.database import StoreUnavailable, open_database
from tiny_harness.store.search import Wanted
from tiny_harness.store.store import open_store
from tiny_harness.task.delegation import SubTask
from tiny_harness.task.progress import begin_step
from tiny_harness.task.states import State
from tiny_harness.task.timeline import TimelineEntry

OPEN_ON_CUE = """
import anyio, sys
from tiny_harness import Settings
from tiny_harness.store.database import open_database

async def main():
    print("ready", flush=True)
    for line in sys.stdin:
        name, _, value = line.strip().partition("=")
        async with open_database(Settings(store={name: value})):
            print("opened", flush=True)

anyio.run(main)
"""


async def refusal(settings, kind=HarnessError):
    with pytest.raises(kind) as raised:
        async with open_store(settings):
            pass
    return str(raised.value)


async def test_the_migrations_build_the_tables_that_the_code_declares(settings):
    def differences(connection):
        options = {"version_table": schema.VERSION_TABLE}
        return compare_metadata(MigrationContext.configure(connection, opts=options), tables.metadata)

    def rebuild(connection):
        tables.metadata.drop_all(connection)
        connection.execute(text(f"DROP TABLE {schema.VERSION_TABLE}"))
        schema.migrate(connection, "head")

    def indexes(connection):
        sqlite = "SELECT sql FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL"
        postgres = "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' AND indexname !~ '_pk'"
        return set(connection.scalars(text(postgres if settings.store.url_env else sqlite)))

    async with open_database(settings) as database:
        of_a_new_store = await database.read(indexes)
        await database.write("", rebuild)
        assert (await database.read(differences), await database.read(indexes)) == ([], of_a_new_store)
    scripts = ScriptDirectory(Path(schema.__file__).with_name("migrations"))
    assert tuple(script.revision for script in scripts.walk_revisions())[::-1] == schema.REVISIONS


async def test_calls_that_were_unknown_before_a_migration_are_counted_and_found_after_it(settings):
    def end_calls(task):
        for call, outcome in zip(task.step_calls, ["unknown", "unknown", "ok"], strict=True):
            call.start(f"refund {call.number}", call.key, repeatable=False)
            task.resolve(call, outcome, "")
        task.call(1).settle("paid", "tool", happened=True)
        task.call(2).sub_task = SubTask(peer="till", task_id="t", state="FAILED")
        task.call(2).entry.children = [TimelineEntry(name="pay", outcome="denied")]

    def go_back(connection):
        for statement in [
            "DROP INDEX harness_tasks_by_timer",
            "DROP INDEX harness_calls_unknown",
            "ALTER TABLE harness_tasks DROP COLUMN wake_at",
            "ALTER TABLE harness_calls DROP COLUMN unknown_at",
            "DROP TABLE harness_settlements",
            "DROP INDEX harness_tasks_by_change",
            "DROP INDEX harness_tasks_by_user",
            "DROP INDEX harness_audit_by_user",
            "CREATE INDEX harness_tasks_by_age ON harness_tasks (agent, created_at)",
            "UPDATE harness_tasks SET body = replace(body, 'unknown_calls', 'ignored')",
            "UPDATE harness_version SET version_num = '0003'",
        ]:
            connection.execute(text(statement))

    async with open_store(settings) as store, open_database(settings) as database:
        task = await submit(store)
        await take_reply(store, task, calls=[ToolCall("refund", "{}")] * 3)
        await store.change(task.id, end_calls)
        await database.write("", go_back)
    async with open_store(settings) as store:

        async def found():
            kinds = ("unknown", "failed", "error", "denied")
            return [kind for kind in kinds if await store.search.places(Wanted(outcome=kind), 1)]

        assert (await store.queries.unknown_count(), await found()) == (1, ["unknown", "failed", "denied"])
        await store.change(task.id, lambda task: task.call(0).settle("", "command", happened=False))
        assert (await store.queries.unknown_count(), await found()) == (0, ["failed", "denied"])


def test_processes_that_start_together_migrate_once(on_postgres, tmp_path):
    command = [sys.executable, "-c", OPEN_ON_CUE]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        starters = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(3)]
        assert [starter.stdout.readline() for starter in starters] == ["ready\n"] * 3
        for store in ["url_env=STORE_URL", *(f"sqlite_path={tmp_path}/{n}.db" for n in range(15))]:
            for starter in starters:
                print(store, file=starter.stdin, flush=True)
            assert [starter.stdout.readline() for starter in starters] == ["opened\n"] * 3
    assert sql("SELECT * FROM harness_version") == [(schema.REVISIONS[-1],)]


async def test_a_store_from_a_newer_version_is_refused_and_untouched(settings, tmp_path):
    def contents():
        if settings.store.url_env:
            return sql("SELECT v.xmin::text, t.xmin::text, * FROM harness_version v, harness_tasks t")
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    async with open_store(settings) as store, open_database(settings) as database:
        await submit(store)
        await database.write(
            "", lambda db: db.execute(text("UPDATE harness_version SET version_num = '9999'"))
        )
    before = contents()
    assert "has format 9999, from a newer tiny-harness" in await refusal(settings)
    assert contents() == before


async def test_a_file_that_is_not_a_database_is_named_and_left_alone(on_sqlite):
    on_sqlite.sqlite_path.write_text("Dear diary,\n" * 100)
    message = await refusal(on_sqlite)
    assert f"{on_sqlite.sqlite_path}: file is not a database" in message
    assert "[store] sqlite_path" in message
    assert on_sqlite.sqlite_path.read_text() == "Dear diary,\n" * 100


async def test_a_backup_taken_while_the_store_is_open_has_its_tasks(on_sqlite, tmp_path):
    async with open_store(on_sqlite) as store:
        task = await submit(store)
        with closing(sqlite3.connect(on_sqlite.sqlite_path)) as live:
            live.execute("VACUUM INTO ?", [str(tmp_path / "backup.db")])
    async with open_store(on_sqlite.replace({"store": {"sqlite_path": tmp_path / "backup.db"}})) as restored:
        assert (await take_reply(restored, task)).state is State.COMPLETED
        assert (tmp_path / "backup.db-wal").exists()


async def test_a_wrong_url_is_explained_without_its_password(monkeypatch):
    monkeypatch.setenv("OTHER_URL", "mysql://me:hunter2@127.0.0.1/shop")
    assert "postgresql://" in await refusal(Settings(store={"url_env": "OTHER_URL"}), ConfigError)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("DEAF_URL", f"postgres://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}/shop")
        message = await refusal(Settings(store={"url_env": "DEAF_URL"}))
    assert "Cannot open the store 127.0.0.1/shop" in message
    assert "url_env" in message
    assert "hunter2" not in message


async def test_notifications_alone_wake_a_reader_also_after_all_connections_are_cut(
    on_postgres, elsewhere, monkeypatch
):
    async def never(*_):
        await anyio.sleep_forever()

    monkeypatch.setattr(watch.Watches, "_poll", never)
    async with open_store(on_postgres) as reader, open_store(elsewhere) as writer:
        for _ in range(2):
            await eventually(lambda: len(backends(f"{LISTENER} AND query <> ''")) == 2)
            task = await submit(writer)
            with anyio.fail_after(30), reader.watches.on(task) as seen:
                await take_reply(writer, task)
                await seen.until(lambda seen=seen: seen.state is State.COMPLETED)
            cut()


async def test_a_writer_that_freezes_inside_a_transaction_loses_its_lock_and_its_change(
    on_postgres, monkeypatch
):
    monkeypatch.setattr("tiny_harness.store.database._LOCK_SECONDS", 2)
    frozen, thaw = threading.Event(), threading.Event()

    def freeze(task):
        frozen.set()
        thaw.wait(60)
        task.cancel()

    async def be_overtaken():
        with pytest.raises(StoreUnavailable):
            await paused.change(task.id, freeze)

    async with open_store(on_postgres) as paused, open_store(on_postgres) as successor:
        task = await submit(paused)
        async with anyio.create_task_group() as group:
            group.start_soon(be_overtaken)
            await eventually(frozen.is_set)
            await successor.change(task.id, begin_step)
            thaw.set()
        assert (await paused.get(task.id)).state is State.WORKING


async def test_a_dump_restored_over_a_later_database_has_the_tasks_of_its_time(on_postgres, tmp_path):
    url, dump = os.environ["STORE_URL"], tmp_path / "harness.dump"
    async with open_store(on_postgres) as store:
        task = await submit(store)
        await anyio.run_process([postgres_bin() / "pg_dump", "--format=custom", f"--file={dump}", url])
        await take_reply(store, task)
        await submit(store)
    flags = ["--clean", "--if-exists", "--single-transaction", f"--dbname={url}"]
    await anyio.run_process([postgres_bin() / "pg_restore", *flags, dump])
    async with open_store(on_postgres) as store:
        assert await store.upkeep.stranded() == [(task.id, 1)]
        assert (await take_reply(store, task)).state is State.COMPLETED


async def test_a_folder_that_exists_is_not_hidden_from_git(tmp_path):
    async with open_store(Settings(state_dir=tmp_path)):
        assert not (tmp_path / ".gitignore").exists()
