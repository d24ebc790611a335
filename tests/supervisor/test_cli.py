import gc
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.desk import ORDERS_SERVER, write_agent
from tests.support.process import run_command
from tiny_harness_supervisor.cli import flags, main
from tiny_harness_supervisor.plan import load_files

VERBS = ["supervise", "serve", "worker", "init", "check", "contract", "send", "tui", "tasks", "schedules"]
VERBS += ["approvals", "audit"]
HEAVY = {"a2a", "anthropic", "httpx", "mcp", "openai", "sqlalchemy", "starlette", "temporalio", "textual"}


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main(list(arguments))
        return exited.value.code, *capsys.readouterr()

    yield run
    gc.enable()  # A command that runs agents pauses it until they are up.


def test_help_and_version_load_no_heavy_library():
    script = f"""
import contextlib, sys
from tiny_harness_supervisor.cli import main
for arguments in [["--version"], ["--help"], *([verb, "--help"] for verb in {VERBS})]:
    with contextlib.suppress(SystemExit):
        main(arguments)
print(*sys.modules, file=sys.stderr)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.startswith(version("tiny-harness"))
    assert not HEAVY & set(result.stderr.split())


@pytest.mark.parametrize("verb", VERBS)
def test_the_help_of_every_command_has_an_example(cli, verb):
    code, out, _ = cli(verb, "--help")
    assert code == 0 and f"tiny-harness {verb}" in out.partition("\n")[2]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("supervize", "supervise"),
        ("supervise", "No agent files"),
        ("supervise missing.toml", "missing.toml cannot be read"),
        ("supervise . --bind 8080", "--bind must be a host and a port"),
        ("supervise . --base-url example.com", "--base-url must be an http or https URL"),
        ("supervise . --model gpt", "--model must be openai:NAME or anthropic:NAME"),
        ("supervise . --model-url http://localhost:1", "--model-url needs --model"),
        ("supervise . --participant nowhere:who", "--participant: nowhere could not be imported"),
        ("supervise . --participant os:sep", "is not a function"),
        ("serve", "--config"),
        ("--config . serve", "is a folder"),
        ("--config=a.toml worker", "Set [temporal] address"),
        ("worker a.toml --config a.toml", "either"),
        ("tasks list --config a.toml --limit 0", "--limit"),
        ("tasks list --config a.toml --agent b", "It has: a."),
        ("approvals list --config . --agent b", "It has: a."),
        ("approvals approve x --config . --arguments [1]", "--arguments must be a JSON object"),
        ("approvals approve x --config . --arguments {amount:1}", "--arguments must be a JSON object"),
        ('approvals approve x --config . --arguments {"a":NaN}', "--arguments must be a JSON object"),
        ("approvals deny x --config . --participant=", "--participant must be"),
        ("approvals deny \udcff --config .", "id must be"),
        ("approvals deny x --config . --text \udcff", "--text must be"),
        ("audit --config . --since yesterday", "--since must be a duration"),
        ("audit --config . --user \udcff", "--user must be"),
        ("check . --participant os:sep", "is not a function"),
    ],
)
def test_a_usage_mistake_exits_2_with_its_cure(cli, tmp_path, arguments, complaint):
    write_agent(tmp_path, "a")
    code, _, err = cli(*arguments.split())
    assert code == 2 and complaint in err
    assert not (tmp_path / ".tiny-harness").exists()


def test_the_model_flags_replace_every_files_model(tmp_path):
    write_agent(tmp_path, "a")
    (tmp_path / "b.toml").write_text('[anthropic]\nmodel = "other"\n')
    overrides = flags.overrides(model="openai:qwen3:4b", model_url="http://localhost:1/v1/")
    for settings in load_files([tmp_path], overrides):
        assert (settings.openai.model, settings.openai.base_url) == ("qwen3:4b", "http://localhost:1/v1")
        assert settings.model is settings.anthropic is None


def test_check_passes_sound_files_and_leaves_no_state(tmp_path):
    write_agent(tmp_path, "a", ORDERS_SERVER)
    result = run_command("check", "a.toml", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "a.toml: ok (a)\n")
    assert not (tmp_path / ".tiny-harness").exists()


def test_check_reports_every_server_and_model_that_would_not_start(tmp_path):
    write_agent(tmp_path, "a", '[mcp.gone]\ncommand = "no-such-program"\n')
    (tmp_path / "b.toml").write_text('[model]\nfactory = "brain.py:modle"\n')
    result = run_command("check", ".", cwd=tmp_path)
    first, second = result.stderr.splitlines()
    assert result.returncode == 2
    assert first.startswith("a.toml: ") and "no-such-program" in first
    assert second.startswith("b.toml: ") and "modle" in second
