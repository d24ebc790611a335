"""Connections and transactions, off the event loop. What differs between the two databases is here."""

import sqlite3
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    nullcontext,
)
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.from_thread
import anyio.to_thread
from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url, text

from tiny_harness.config import Settings
from tiny_harness.errors import ConfigError, HarnessError
from tiny_harness.private_folder import make_private_folder
from tiny_harness.store import schema
from tiny_harness.store.pool import SLOTS, Pool, shared_pool
from tiny_harness.store.presence import FilePresence, SessionPresence
from tiny_harness.store.statement import Statement

T = TypeVar("T")

_LOCK_SECONDS = 5
_QUEUE_SECONDS = 30
_THREADS = 4
_BEGIN = Statement[None]("BEGIN IMMEDIATE")
_LOCK = Statement[None]("SELECT pg_advisory_xact_lock(hashtextextended(:name, 0))")
_migrating = threading.Lock()  # Alembic keeps its context in module globals.


class StoreUnavailable(HarnessError):
    """The database is locked, full or unreachable. The same work may succeed later."""


class Database:
    """One agent's use of a database. On PostgreSQL, the engine is that of a `pool` which it shares."""

    def __init__(self, engine: Engine, pool: Pool | None = None) -> None:
        self.engine, self._pool = engine, pool
        self.is_sqlite = pool is None
        self.name = "/".join(filter(None, [engine.url.host, engine.url.database]))
        self.presence = SessionPresence(pool.hold) if pool else FilePresence(Path(self.name))
        self._driver_error: type[Exception] = engine.dialect.loaded_dbapi.Error
        self._readers = anyio.CapacityLimiter(_THREADS)
        self._writers = anyio.CapacityLimiter(_THREADS)
        # SQLite has one writer, and a lock is fairer than its sleep-and-retry. The next writers wait in
        # their threads, because on a busy event loop handing over takes longer than writing.
        self._turn = threading.Lock() if self.is_sqlite else nullcontext()

    async def read(self, query: Callable[[Connection], T]) -> T:
        return await self._run(query, writes=False)

    async def write(self, lock: str | None, work: Callable[[Connection], T]) -> T:
        """Run `work` in a durable transaction, one at a time among all that name the same `lock`."""
        return await self._run(partial(self._transact, lock=lock, work=work), writes=True)

    def notify(self, connection: Connection, agent: str, notice: str) -> None:
        """On PostgreSQL, tell those who are `listening` for the agent, when the transaction commits."""
        if self._pool:
            self._pool.listener.notify(connection, agent, notice)

    def listening(self, agent: str, receive: Callable[[str], None]) -> AbstractContextManager[None]:
        return self._pool.listener.subscribed(agent, receive) if self._pool else nullcontext()

    async def migrate(self) -> None:
        def migrate() -> None:
            with _migrating, self.engine.connect() as connection:
                revision = schema.revision_of(connection, self.name)
                connection.rollback()
                if self.is_sqlite:  # Each time, as a backup made with VACUUM INTO has lost it.
                    _use_write_ahead_log(connection)
                if revision != schema.REVISIONS[-1]:
                    if revision:
                        schema.load_alembic()
                    self._transact(connection, "tiny-harness schema", partial(schema.upgrade, name=self.name))

        try:
            async with self._slot(writes=True):
                await anyio.to_thread.run_sync(migrate)
        except (exc.DBAPIError, self._driver_error) as error:
            cure = (
                "If the file is damaged or is not a store, restore a backup or set [store] sqlite_path."
                if self.is_sqlite
                else "Check the server, and the URL that [store] url_env names."
            )
            raise StoreUnavailable(f"Cannot open the store {self.name}: {_cause(error)}. {cure}") from None

    async def scrub(self) -> None:
        """Leave no copy of deleted rows in SQLite's log."""
        if self.is_sqlite and await self.read(lambda db: db.scalar(text("PRAGMA wal_checkpoint(TRUNCATE)"))):
            raise StoreUnavailable(
                f"The rows are deleted, but another program is using {self.name}, so its log still has "
                "copies. They go when the service and that program have both stopped."
            )

    def _transact(self, connection: Connection, lock: str | None, work: Callable[[Connection], T]) -> T:
        if not connection.in_transaction():
            connection.begin()
        if self.is_sqlite:
            _BEGIN.rows(connection, {})
        elif lock is not None:
            _LOCK.rows(connection, {"name": lock})
        result = work(connection)
        connection.commit()
        return result

    def _slot(self, *, writes: bool) -> AbstractAsyncContextManager[None]:
        if not self._pool:
            return nullcontext()
        return (self._pool.writers if writes else self._pool.readers).one_for(self.presence.id)

    async def _run(self, work: Callable[[Connection], T], *, writes: bool) -> T:
        threads, turn = (self._writers, self._turn) if writes else (self._readers, nullcontext())

        def run() -> T:
            with turn:
                anyio.from_thread.check_cancelled()
                with self.engine.connect() as connection:
                    return work(connection)

        try:
            with anyio.move_on_after(_QUEUE_SECONDS):
                async with self._slot(writes=writes):
                    return await anyio.to_thread.run_sync(run, limiter=threads)
        except (exc.DBAPIError, exc.TimeoutError, self._driver_error) as error:
            raise StoreUnavailable(f"The store {self.name} is unavailable: {_cause(error)}") from None
        raise StoreUnavailable(f"The store {self.name} did not answer within {_QUEUE_SECONDS} s.")


def _cause(error: Exception) -> str:
    return " ".join(str(getattr(error, "orig", error)).split())


def _use_write_ahead_log(connection: Connection) -> None:
    """SQLite does not wait for this statement's lock, so processes that start together must try again."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL").close()
            return
        except exc.OperationalError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


@asynccontextmanager
async def open_database(settings: Settings) -> AsyncGenerator[Database]:
    stack = ExitStack()
    try:
        if settings.store.url_env:
            engine = await anyio.to_thread.run_sync(_postgres, settings)
            pool = stack.enter_context(shared_pool(engine))
            database = Database(pool.engine, pool)
            stack.enter_context(database.presence.held())
        else:
            database = Database(await anyio.to_thread.run_sync(_sqlite, settings))
            stack.callback(database.engine.dispose)
        await database.migrate()
        yield database
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(stack.close)


def _sqlite(settings: Settings) -> Engine:
    path = settings.sqlite_path
    try:
        make_private_folder(path.parent)
        if not path.exists():
            path.touch(mode=0o600)
    except OSError as error:
        raise HarnessError(
            f"Cannot create the store {path}: {error.strerror}. Choose a writable --state-dir."
        ) from None
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"isolation_level": None, "timeout": _LOCK_SECONDS},
        pool_size=_THREADS + 1,
        pool_use_lifo=True,
        hide_parameters=True,
    )

    def configure(connection: sqlite3.Connection, _record: object) -> None:
        connection.executescript("PRAGMA synchronous=FULL; PRAGMA secure_delete=ON; PRAGMA cache_size=-1024")

    event.listen(engine, "connect", configure)
    return engine


def _postgres(settings: Settings) -> Engine:
    where = f"{settings.label_of('store', 'url_env')}: [store] url_env"
    try:
        url = make_url(settings.secret(settings.store.url_env or "") or "")
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "postgres"):
        raise ConfigError(f"{where} must name a URL such as postgresql://user:password@host/database.")
    # A process that is paused inside a transaction loses its locks, so that its successor can go on.
    options = f"-c statement_timeout=60s -c idle_in_transaction_session_timeout={_LOCK_SECONDS}s"
    try:
        return create_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_args={
                "connect_timeout": _LOCK_SECONDS,
                "tcp_user_timeout": _QUEUE_SECONDS * 1000,
                "fallback_application_name": "tiny-harness",
                "options": f"{options} {url.query.get('options', '')}",
            },
            isolation_level="READ COMMITTED",  # Whoever gets a lock must see what its last holder wrote.
            pool_size=SLOTS,
            max_overflow=SLOTS,
            pool_pre_ping=True,
            pool_use_lifo=True,
            hide_parameters=True,
        )
    except ImportError:
        raise ConfigError(
            f"{where} needs the PostgreSQL driver. Install the extra tiny-harness[postgres]."
        ) from None
