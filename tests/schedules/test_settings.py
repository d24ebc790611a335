import subprocess
import sys

import pytest

from tiny_harness import ConfigError, Settings

NIGHTLY = {"id": "nightly", "cron": "0 2 * * *", "message": "Report."}


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("cron", "0 2 * *", "must have five fields"),
        ("cron", "0 0 2 * * *", "must have five fields"),
        ("cron", "@reboot", "Or use one of @hourly"),
        ("cron", "@every 5m", "must have five fields"),
        ("cron", "CRON_TZ=Asia/Tokyo 0 2 * * *", "must have five fields"),
        ("cron", "60 2 * * *", 'mistake in its minute. Use "*", or numbers from 0 to 59'),
        ("cron", "0 24 * * *", "mistake in its hour"),
        ("cron", "0 2, * * *", "mistake in its hour"),
        ("cron", "0 \N{SUPERSCRIPT TWO} * * *", "mistake in its hour"),
        ("cron", "0 2 0 * *", "mistake in its day of the month"),
        ("cron", "0 2 L * *", "mistake in its day of the month"),
        (
            "cron",
            "0 2 * mon *",
            'mistake in its month. Use "*", or numbers from 1 to 12 or names such as "jan"',
        ),
        ("cron", "0 2 * * 8", "mistake in its day of the week"),
        ("cron", "0 2 * * 5#3", "mistake in its day of the week"),
        ("cron", "0 22-2 * * *", 'runs backwards in its hour. Write two, such as "22-23,0-2"'),
        ("cron", "*/90 * * * *", "step of 90 in its minute"),
        ("cron", "*/0 * * * *", "step of 0 in its minute"),
        ("cron", "5/15 * * * *", 'Give it a range, such as "5-59/15"'),
        ("cron", "0 2 30 2 *", "names day 30, which none of its months has"),
        ("cron", "0 2 31 apr,jun *", "names day 31, which none of its months has"),
        ("cron", "0 2 */2 * mon", "Versions of cron disagree"),
        ("timezone", "europe/london", 'Did you mean "Europe/London"?'),
        ("timezone", "New York", 'Did you mean "America/New_York"?'),
        ("timezone", "utc", 'Did you mean "UTC"?'),
        ("timezone", "+02:00", "is not a time zone"),
        ("timezone", "localtime", "is not a time zone"),
        ("id", "a/b", "must be 1 to 63 letters"),
        ("message", " \n", "must not be empty"),
        ("participant", "", "printable characters"),
    ],
)
def test_a_mistake_is_named_with_its_cure(key, value, words):
    with pytest.raises(ConfigError) as refusal:
        Settings(schedules=[NIGHTLY | {key: value}])

    (problem,) = refusal.value.problems
    assert f"[[schedules]] #1 {key} " in problem
    assert words in problem


def test_an_id_may_not_be_repeated():
    with pytest.raises(ConfigError, match="lists nightly more than once"):
        Settings(schedules=[NIGHTLY, NIGHTLY])


def test_an_agent_without_schedules_loads_none_of_their_code(temporal_address):
    program = f"""
import sys, uuid, anyio
from tests.support.schedules import once_made
from tiny_harness.testing import ScriptedModel, running_agent

async def main():
    queue = uuid.uuid4().hex
    settings = dict(agent=dict(id="plain"), temporal=dict(address="{temporal_address}", task_queue=queue))
    async with running_agent(ScriptedModel("Hi."), settings) as agent:
        await once_made(agent.harness.client, f"plain/{{queue}}/heartbeat")

anyio.run(main)
assert not [name for name in ("schedules", "durable.schedules", "config.cron")
            if "tiny_harness." + name in sys.modules]
"""
    subprocess.run([sys.executable, "-c", program], timeout=120, check=True)
