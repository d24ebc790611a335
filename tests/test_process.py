import asyncio
import subprocess
import sys

import pytest

from tiny_harness.process import ignore_cancelled_connections

PLAIN_AGENT = """
import sys, anyio
from tiny_harness import Settings
from tiny_harness.service import running_harness

async def main():
    model = {"model": "a", "base_url": "http://127.0.0.1:1"}
    async with running_harness(Settings(state_dir=sys.argv[1], openai=model, server={"bind": "127.0.0.1:0"})):
        print(*sys.modules)

anyio.run(main)
"""


def test_a_connection_cut_short_by_the_stop_logs_nothing_but_other_errors_still_do(caplog):
    async def main():
        ignore_cancelled_connections()
        accepted = asyncio.Event()

        async def hold(reader, writer):
            accepted.set()
            writer.close()
            await asyncio.Event().wait()

        async with await asyncio.start_server(hold, "127.0.0.1", 0) as server:
            _, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            asyncio.get_running_loop().call_soon(int, "not a number")
            await accepted.wait()
            writer.close()
            await asyncio.sleep(0)

    asyncio.run(main())
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [ValueError]


@pytest.mark.long
def test_an_agent_loads_no_library_of_a_feature_that_it_lacks(tmp_path):
    unused = {"yaml", "psycopg", "alembic", "sqlalchemy.dialects.postgresql"}
    loaded = subprocess.check_output([sys.executable, "-c", PLAIN_AGENT, tmp_path], text=True).split()
    assert "sqlalchemy" in loaded and unused.isdisjoint(loaded)
