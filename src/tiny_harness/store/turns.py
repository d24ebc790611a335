"""What a chat client was told in each turn, so that the history that it sends leads back to the task."""

from typing import NamedTuple

from sqlalchemy import select

from tiny_harness.store.database import Database
from tiny_harness.store.statement import insert_into
from tiny_harness.store.tables import turns


class ChatTurn(NamedTuple):
    """A message, and a response to it that was delivered."""

    task: str
    context: str
    message: str
    """The message's id."""
    asked: str
    """A digest of the history, up to and including the message."""
    said: str
    """A digest of the response."""
    request: str
    """The id of the request that the response showed, if any."""
    is_final: bool
    """Whether the response showed the task's end."""
    at: int


_ADD = insert_into(turns.name, ", ".join(["agent", "reporter", *ChatTurn._fields]), "ON CONFLICT DO NOTHING")


class Turns:
    def __init__(self, database: Database, agent: str) -> None:
        self._database, self._agent = database, agent

    async def add(self, reporter: str, turn: ChatTurn) -> None:
        row = {"agent": self._agent, "reporter": reporter, **turn._asdict()}
        await self._database.write(None, lambda connection: _ADD.run(connection, [row]))

    async def newest(self, reporter: str, **match: str) -> ChatTurn | None:
        query = select(*(turns.c[name] for name in ChatTurn._fields)).order_by(turns.c.at.desc()).limit(1)
        query = query.filter_by(agent=self._agent, reporter=reporter, **match)
        row = await self._database.read(lambda connection: connection.execute(query).first())
        return ChatTurn(*row) if row else None
