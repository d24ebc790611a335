"""The manual's incident and its replay, run as they are printed."""

import re
import shlex
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from tests.examples.test_support_desk import CRASHING, EXAMPLE, RECORD
from tests.support.process import Process, run_command, text_of
from tiny_harness.testing import cases, replay

pytestmark = pytest.mark.long
DOCS = Path(__file__).parents[2] / "docs"
VARYING = r"\d{4}-\d\d-\d\dT[\d:.]+(Z|\+00:00)|\d+\.\d s"


@pytest.fixture
def desk(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "examples/support-desk")


def transcript(page, before=None):
    """Each command of the page's console blocks, with the lines that it is shown to print."""
    text = (DOCS / page).read_text().partition(before or "\0")[0]
    shown = "".join(re.findall(r"^```console\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    return [(command, lines) for command, *lines in map(str.splitlines, shown.split("$ tiny-harness ")[1:])]


def run_as_shown(command, lines, folder, ids={}):  # noqa: B006
    """An ellipsis stands for any text. Lines may be left out."""

    def plain(text):
        for short, whole in ids.items():
            text = text.replace(short, whole)
        return " ".join(re.sub(VARYING, "T", text).split())

    ran = run_command(
        *shlex.split(plain(command)), cwd=folder, env={"STATE_DIRECTORY": str(folder / "state")}
    )
    printed = map(plain, (ran.stdout + ran.stderr).splitlines())
    for line in filter(None, map(plain, lines)):
        pattern = ".*".join(map(re.escape, line.split("…")))
        assert any(re.fullmatch(pattern, each) for each in printed), f"{line}\n{ran.stdout}{ran.stderr}"
    return ran.returncode


def test_the_incident_goes_from_alert_to_settlement(desk, tmp_path):
    shop, check = desk / "shop/orders.py", desk / "checks.py"
    shop.write_text(shop.read_text().replace("if __name__", CRASHING))
    (desk / "shop/crash").write_text("after")
    check.write_text(check.read_text().replace("refunds.sqlite3", "out-of-reach.sqlite3"))
    for file in desk.glob("*.toml"):
        quick = "[retries.default]\ninitial_interval = 0.01\n" if file.stem == "refunds" else ""
        file.write_text(file.read_text().replace("operators = [", 'operators = ["olga", ') + quick)

    def alerts():
        lines = service.get("/metrics").text.splitlines()
        return [line for line in lines if re.match(r"tiny_harness_unknown_calls.* [1-9]", line)]

    with Process("supervise", desk, state_dir=tmp_path / "state") as service:
        assert "could not be confirmed" in text_of(
            service.agent("front-desk").send("Please refund order 48213.")
        )
        [alert] = alerts()
        assert '"refunds"' in alert
        found = httpx.get(
            f"{service.url}/operator/tasks?outcome=unknown", headers={"X-Participant-Id": "olga"}
        )
        ids = dict(
            zip(["9f4c…", "8cdf…", "d081…"], (task["id"] for task in found.json()["tasks"]), strict=True)
        )
        with closing(sqlite3.connect(tmp_path / RECORD)) as payments:
            assert payments.execute("SELECT reference FROM payments").fetchall() == [(f"{ids['d081…']}.1",)]

        steps = transcript("operating.md", before="## Find")
        assert [run_as_shown(*step, tmp_path, ids) for step in steps] == [0] * 5
        assert alerts() == []
        assert service.get("/operator/tasks").status_code == 403

        recorded = run_command(
            *("eval", "record", ids["8cdf…"], "--config", desk, "--state-dir", tmp_path / "state"),
            *("--to", tmp_path / "new"),
        )
    assert len(recorded.stdout.split()) == 3
    assert "3 of 3 cases passed" in run_command("eval", "run", tmp_path / "new").stdout


@pytest.mark.parametrize("case", cases(EXAMPLE / "cases"), ids=lambda path: path.stem)
async def test_the_examples_cases_pass(case):
    result = await replay(case)
    assert result.passed, str(result)


def test_an_edit_that_skips_the_inspection_is_caught(desk, tmp_path):
    returns = desk / "returns.toml"
    returns.write_text(re.sub(r"First ask order-lookup.*\n", "", returns.read_text()))

    [step] = transcript("replay.md")
    assert run_as_shown(*step, tmp_path) == 1
    assert not (tmp_path / "state").exists()
