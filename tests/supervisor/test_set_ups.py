"""The other ways to run agents: `serve`, a separate `worker`, a resolver, another model."""

import uuid

import pytest

from tests.support.desk import ORDERS_SERVER, call, remote, write_agent
from tests.support.process import Process, details_of, message, state_of, text_of, until

pytestmark = pytest.mark.long
RESOLVER = """
async def who(request):
    tokens = {"Bearer alice-token": "alice", "Bearer desk-token": "desk"}
    if request.headers.get("Authorization") == "explode":
        raise RuntimeError("the directory is down")
    return tokens.get(request.headers.get("Authorization"))
"""


def test_a_stream_flows_from_a_separate_worker_through_serve(tmp_path, temporal_address):
    file = write_agent(tmp_path, f"split-{uuid.uuid4().hex[:8]}", remote(temporal_address))
    with Process("--config", file, "serve", state_dir=tmp_path / "state") as server:
        waiting = server.agent().send("hello", wait=False)
        assert server.get("/health").json() == {"status": "ok"}
        assert state_of(server.agent().get(waiting["id"])) == "SUBMITTED"
        with Process("worker", "--config", file, state_dir=tmp_path / "state", bind=server.bind) as worker:
            assert text_of(server.agent().wait_for(waiting["id"])) == "v1: hello"
            stream = server.agent().stream("SendStreamingMessage", message(f"stall {tmp_path}/go"))
            first = next(event["artifactUpdate"] for event in stream if "artifactUpdate" in event)
            assert first["artifact"]["parts"] == [{"text": "thinking"}]
            (tmp_path / "go").touch()
            assert text_of(list(stream)[-1]["statusUpdate"]) == "thinking, done"
            assert (worker.stop(), server.stop()) == (0, 0)


def test_one_serve_process_delegates_to_another_though_both_have_the_default_id(tmp_path):
    ledger_file = write_agent(tmp_path, "ledger", ORDERS_SERVER, agent_id=None)
    with Process("--config", ledger_file, "serve", state_dir=tmp_path / "ledger") as ledger:
        peer = f'[[agents]]\nid = "ledger"\nurl = "{ledger.url}"\n'
        desk_file = write_agent(tmp_path, "desk", peer, agent_id=None)
        with Process("--config", desk_file, "serve", state_dir=tmp_path / "desk") as desk:
            task = desk.agent().send(call("ask_ledger", request=call("get_order", order="48213")))
            assert desk.logs("agents roster: ledger")
        [sub_task] = details_of(task)["sub_tasks"]
        assert (sub_task["agent"]["id"], sub_task["state"]) == ("ledger", "COMPLETED")
        assert "Order 48213 shipped with Harbour Couriers" in text_of(task)
        delegated = ledger.agent(participant="tiny-harness").get(sub_task["task_id"])
        assert [person["id"] for person in details_of(delegated)["participants"]] == ["tiny-harness"] * 2


def test_a_resolver_replaces_the_header_for_people_and_for_siblings(tmp_path):
    (tmp_path / "auth.py").write_text(RESOLVER)
    write_agent(tmp_path, "desk", '[[agents]]\nid = "ledger"\ntoken_env = "DESK_TOKEN"\n')
    write_agent(tmp_path, "ledger")
    write_agent(tmp_path, "tokenless", '[[agents]]\nid = "ledger"\n')
    arguments = ("supervise", ".", "--participant", "auth:who", "--no-ui")
    with Process(*arguments, state_dir="state", env={"DESK_TOKEN": "desk-token"}, cwd=tmp_path) as service:
        [warning] = until(lambda: service.logs("has no token_env"))
        assert warning["level"] == "WARNING" and warning["msg"].startswith("tokenless.toml")

        alice = service.agent("desk", participant="admin", headers={"Authorization": "Bearer alice-token"})
        task = alice.send(call("ask_ledger", request="hello"))
        assert "v1: hello" in text_of(task)
        assert details_of(task)["participants"][0] == {"id": "alice", "role": "reporter"}

        assert (
            "error" in service.agent("desk", participant="alice").post("GetTask", {"id": task["id"]}).json()
        )
        failing = service.agent("desk", headers={"Authorization": "explode"})
        assert failing.post("GetTask", {"id": task["id"]}).status_code == 500
        assert service.get("/ui/").status_code == 404
