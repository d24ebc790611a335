"""Pydantic AI on DBOS: a workflow in SQLite, with a step for each model call and tool call."""

import sqlite3
from contextlib import asynccontextmanager, closing

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent
from pydantic_ai.durable_exec.dbos import DBOSDurability

from tests.benchmarks.peers.pydantic_model import StreamedModel
from tests.benchmarks.tools import look_up


@asynccontextmanager
async def running(model_url, database):
    # DBOS leaves SQLite's slower rollback journal on. All the others have the write-ahead log.
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
    DBOS(config={"name": "shop", "system_database_url": f"sqlite:///{database}"})
    agent = Agent(
        StreamedModel(model_url), name="shop", tools=[DBOS.step()(look_up)], capabilities=[DBOSDurability()]
    )

    @DBOS.workflow()
    async def task(text: str) -> str:
        return (await agent.run(text)).output

    async def run(task_id, text):
        with SetWorkflowID(task_id):
            return await task(text)

    DBOS.launch()
    try:
        yield run
    finally:
        DBOS.destroy()
