"""SQL that goes straight to the driver, for the statements of every commit.

Through SQLAlchemy each of them costs three times what the database spends on it.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Generic, TypeVar

from sqlalchemy import Connection

Row = TypeVar("Row")
Parameters = Mapping[str, object]


class Statement(Generic[Row]):
    """Parameters are written as `:name`. With `locks`, it locks the rows that it selects."""

    def __init__(self, sql: str, *, locks: bool = False) -> None:
        for_psycopg = re.sub(r":(\w+)", r"%(\1)s", sql) + (" FOR UPDATE" if locks else "")
        self._sql = {"sqlite": sql, "postgresql": for_psycopg}

    def rows(self, connection: Connection, parameters: Parameters) -> Sequence[Row]:
        with closing(connection.connection.cursor()) as cursor:
            cursor.execute(self._sql[connection.dialect.name], parameters)
            return cursor.fetchall()

    def run(self, connection: Connection, each: Sequence[Parameters]) -> None:
        """Once for each set of parameters, inside a transaction that `Database.write` has begun."""
        if each:
            with closing(connection.connection.cursor()) as cursor:
                cursor.executemany(self._sql[connection.dialect.name], each)


def insert_into(table: str, columns: str, on_conflict: str = "") -> Statement[None]:
    values = ", ".join(f":{name}" for name in columns.split(", "))
    return Statement(f"INSERT INTO {table} ({columns}) VALUES ({values}) {on_conflict}")
