import re
import subprocess

import httpx
import pytest

from tests.support.process import PATIENCE, Process, details_of, run_command, state_of, text_of
from tiny_harness.config import Settings
from tiny_harness.errors import ConfigError
from tiny_harness_supervisor.cli import main
from tiny_harness_supervisor.cli.init import init


@pytest.mark.long
def test_the_project_answers_at_once_with_no_key(tmp_path):
    project = tmp_path / "mes agents é"
    written = run_command("init", project)
    assert written.returncode == 0 and f"cd '{project}'" in written.stdout
    with (project / "clock.toml").open("a") as file:  # The first to be written in the state folder.
        file.write('\n[o11y]\ntrace_file = ".tiny-harness/spans.jsonl"\n')
    with Process("supervise", ".", cwd=project, state_dir=project / ".tiny-harness") as service:
        task = service.agent("assistant").send("What time is it in UTC?")
        chat = {"model": "assistant", "messages": [{"role": "user", "content": "What time is it?"}]}
        stock = httpx.post(f"{service.url}/v1/chat/completions", json=chat, timeout=PATIENCE).json()
    assert stock["choices"][0]["message"]["content"].startswith("It is ")
    assert not service.logs("default_participant")
    assert state_of(task) == "COMPLETED"
    assert re.match(r"It is \d\d:\d\d UTC", text_of(task)) and "rule-based" in text_of(task)
    assert details_of(task)["sub_tasks"][0]["agent"]["id"] == "clock"

    subprocess.run(["git", "init", "--quiet"], cwd=project, check=True)
    addable = subprocess.check_output(["git", "status", "--porcelain", "-uall"], cwd=project, text=True)
    assert (project / ".tiny-harness/assistant.sqlite3").exists()
    assert "assistant.toml" in addable and ".tiny-harness" not in addable


def test_each_commented_model_section_works_in_place_of_the_rules(tmp_path):
    init(tmp_path)
    file = tmp_path / "assistant.toml"
    text = file.read_text()
    sections = [block for block in text.split("\n\n") if block.startswith("# [")]
    assert len(sections) == 3
    for section in sections:
        file.write_text(re.sub(r"(?m)^\[model\]\n.*", re.sub(r"(?m)^# ", "", section), text))
        settings = Settings.load(file, env={"OPENAI_API_KEY": "key", "ANTHROPIC_API_KEY": "key"})
        assert settings.provider.model == "MODEL-NAME"


def test_hidden_entries_do_not_count(tmp_path):
    (tmp_path / ".git").mkdir()
    init(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.toml")) == ["assistant.toml", "clock.toml"]


@pytest.mark.parametrize(("target", "cause"), [(".", "is not empty"), ("tools.py", "is not a folder")])
def test_nothing_is_overwritten(tmp_path, target, cause):
    (tmp_path / "tools.py").write_text("mine")
    with pytest.raises(ConfigError, match=cause):
        init(tmp_path / target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_project_passes_check_with_no_warning(tmp_path, capsys):
    init(tmp_path)
    with pytest.raises(SystemExit) as exit:
        main(["check", str(tmp_path)])
    assert exit.value.code == 0 and ": warning:" not in capsys.readouterr().out
