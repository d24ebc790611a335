"""One supervised service, seen by its callers, its monitoring and its operator."""

import json
import shlex
from urllib.parse import urljoin

import httpx
import pytest

from tests.support.desk import REFUND_TOOL, call, write_agent
from tests.support.process import AgentClient, Process, message, run_command, text_of, until

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("my agents")


@pytest.fixture(scope="module")
def service(folder):
    write_agent(folder, "desk", '[[agents]]\nid = "ledger"\n')
    write_agent(folder, "ledger", REFUND_TOOL + '[server]\nbase_url = "https://agents.example/x/b"\n')
    with Process("supervise", folder, state_dir=folder / "state") as service:
        yield service


@pytest.fixture
def operator(service, folder):
    def run(*arguments, code=0):
        result = run_command("--config", folder / "desk.toml", *arguments, "--state-dir", folder / "state")
        assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
        return result.stdout if code == 0 else result.stderr

    return run


def test_the_banner_has_each_url_the_state_folder_and_a_command_that_works(service, folder):
    until(lambda: "Try: " in service.stdout)
    for expected in (f"{service.url}/agents/desk", "https://agents.example/x/b", str(folder / "state")):
        assert expected in service.stdout
    assert f"kill -HUP {service.pid}" in service.stdout
    command = shlex.split(service.stdout.partition("Try: ")[2])[1:]
    assert command[1] == f"{service.url}/agents/desk"
    assert run_command(*command).stdout == "v1: What can you do?\n"


def test_the_printed_url_leads_to_the_card_whether_a_client_resolves_or_appends_its_path(service):
    until(lambda: "Try: " in service.stdout)
    url, card = service.stdout.split()[1], ".well-known/agent-card.json"
    for address in (urljoin(url, card), f"{url}/{card}"):
        assert httpx.get(address).json()["name"] == "Desk"
    assert "end with a slash" in httpx.get(urljoin(url.rstrip("/"), card)).json()["error"]["message"]


def test_the_agents_are_listed_with_their_urls_and_delegations(service):
    desk, ledger = service.get("/agents").json()["agents"]
    assert (desk["url"], desk["delegates_to"]) == (f"{service.url}/agents/desk", ["ledger"])
    assert (ledger["id"], ledger["url"], ledger["path"]) == ("ledger", "https://agents.example/x/b", "/x/b")


def test_an_agent_is_served_at_the_path_of_its_public_url(service):
    card = service.get("/x/b/.well-known/agent-card.json").json()
    assert {face["url"].rstrip("/") for face in card["supportedInterfaces"]} == {"https://agents.example/x/b"}
    assert text_of(AgentClient(f"{service.url}/x/b").send("hello")) == "v1: hello"


def test_a_sibling_with_a_public_url_is_still_called_at_the_listening_address(service):
    assert "v1: hello" in text_of(service.agent("desk").send(call("ask_ledger", request="hello")))


def test_json_rpc_answers_without_the_trailing_slash(service):
    desk = service.agent("desk")
    response = desk.post("SendMessage", message("hello"), url=desk.url)
    assert text_of(response.json()["result"]["task"]) == "v1: hello"


@pytest.mark.parametrize("path", ["/agents/nobody", "/agents/desk2/", "/agents/ledger/"])
def test_a_path_of_no_agent_says_where_the_list_is(service, path):
    response = service.get(path)
    assert response.status_code == 404 and "GET /agents" in response.json()["error"]["message"]


def test_the_root_leads_to_the_console(service):
    assert service.get("/").headers["location"] == "ui/"
    assert "text/html" in service.get("/ui/").headers["content-type"]


def test_metrics_count_each_agents_tasks(service):
    service.agent("desk").send("hello")
    response = service.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain")
    counts = [line for line in response.text.splitlines() if '"desk"' in line and "COMPLETED" in line.upper()]
    assert counts and all(float(line.split()[-1]) >= 0 for line in counts)
    assert any("tasks" in line.partition("{")[0] and float(line.split()[-1]) >= 1 for line in counts)


def test_the_routes_that_need_no_participant_show_no_tasks_id_or_text(service):
    task = service.agent("desk").send("private words")
    for path in ("/health", "/health/live", "/agents", "/metrics", "/agents/desk/_monitor"):
        shown = service.get(path).raise_for_status().text
        assert [each for each in (task["id"], task["contextId"], "private words") if each in shown] == []


def test_the_operator_lists_shows_and_purges_a_task_without_its_control_characters(service, operator):
    desk = service.agent("desk")
    text = "\x1b]0;title\x07caf\u00e9 \x9b2J\nsecond line"
    task_id = desk.send(text)["id"]

    table, shown = operator("tasks", "list", "--limit", "1"), operator("tasks", "show", task_id)
    heading, row = table.splitlines()
    assert heading.split() == ["ID", "STATE", "PARTICIPANT", "UPDATED", "GOAL"]
    assert row.split()[:3] == [task_id, "COMPLETED", "alice"]
    assert "\n    second line" in shown and "café" in shown
    as_json = operator("tasks", "show", task_id, "--json")
    assert json.loads(as_json)["transcript"][0]["text"] == text
    assert not set("\x1b\x07\x9b") & set(table + shown + as_json)

    operator("tasks", "purge", task_id)
    assert "error" in desk.post("GetTask", {"id": task_id}).json()
    assert "no such task" in operator("tasks", "show", task_id, code=1)


def test_the_operator_cancels_a_running_task(service, operator, tmp_path):
    task_id = service.agent("desk").send(f"stall {tmp_path}/never", wait=False)["id"]
    until((tmp_path / "never.began").exists)
    working = json.loads(operator("tasks", "list", "--state", "working", "--json"))
    assert [task["id"] for task in working] == [task_id]
    assert operator("tasks", "cancel", task_id) == f"Canceled {task_id}.\n"
    service.agent("desk").wait_for(task_id, "CANCELED")


def test_the_operator_deletes_the_schedule_of_an_agent_named_in_a_folder(service, folder):
    command = ["schedules", "delete", "--config", folder, "--state-dir", folder / "state"]
    assert "--agent. It has: desk, ledger" in run_command(*command).stderr
    assert run_command(*command, "--agent", "ledger").stdout.startswith("Deleted")
    assert run_command(*command, "--agent", "ledger").stdout == "ledger has no heartbeat schedule.\n"


def test_a_second_process_on_the_same_state_is_told_to_use_another_folder(service, folder):
    result = run_command("supervise", folder, "--bind", "127.0.0.1:0", "--state-dir", folder / "state")
    assert result.returncode == 1 and "--state-dir" in result.stderr
    assert text_of(service.agent("desk").send("still there?")) == "v1: still there?"


def test_health_is_503_while_temporal_is_unreachable_and_then_recovers(service):
    assert service.get("/health").json() == {"status": "ok"}
    [temporal] = [child for child in service.descendants() if child.name() == "temporal"]
    temporal.suspend()
    try:
        response = service.get("/health")
    finally:
        temporal.resume()
    assert response.status_code == 503 and "Temporal" in response.json()["reason"]
    until(lambda: service.get("/health").status_code == 200)
