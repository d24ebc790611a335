"""The wheel is whole: it works with the checkout out of reach."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.process import Process, run_command

ROOT = Path(__file__).parents[1]


@pytest.mark.long
def test_the_wheel_holds_every_file_and_runs_a_new_project(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    for root in (ROOT / "src", ROOT / "supervisor"):
        files = [path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        assert [path for path in files if not (site / path.relative_to(root)).exists()] == []
    env = {"PYTHONPATH": str(site)}  # It comes before the editable install.

    assert run_command("init", tmp_path / "shop", env=env).returncode == 0
    with Process(
        "supervise", tmp_path / "shop", state_dir=tmp_path / "state", env=env, cwd=tmp_path
    ) as service:
        sent = run_command("send", f"{service.url}/agents/assistant", "What time is it?", env=env)
        assert (sent.returncode, sent.stdout[:6]) == (0, "It is ")
        assert service.get("/ui/main.js").status_code == 200
