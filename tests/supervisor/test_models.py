"""Options, other providers, fallbacks and cost, through the real command."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import tomlkit

from tests.support.clouds import BEDROCK, fake_cloud
from tests.support.collector import collecting
from tests.support.process import Process, details_of, message, state_of, text_of, until
from tests.support.providers import Fail, Say, fake_provider

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

SECRET = "gateway-secret-0123456789"
PLAN = ("update_plan", {"steps": []})
TEN_CENTS = {"input": 1000, "output": 0}
"""For the 100 tokens of every prompt."""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with ExitStack() as stack:
        first, spare, boss, worker = (stack.enter_context(fake_provider("Hello.")) for _ in range(4))
        cloud, collector = stack.enter_context(fake_cloud()), stack.enter_context(collecting())
        options = {"temperature": 0.2, "headers_env": {"api-key": "GATEWAY_KEY"}, "query": {"v": "1"}}
        agents = {
            "desk": {
                **first.section("responses", price=TEN_CENTS, **options),
                "fallback": [spare.section("responses")],
                "retries": {"model_rest": "1ms"},
            },
            "cloud": {"model": {"name": BEDROCK}, "budget": {"max_cost": 1}},
            "boss": {
                **boss.section("chat_completions", price=TEN_CENTS),
                "agents": [{"id": "worker"}],
                "budget": {"max_cost": 0.5, "daily_cost_per_user": 0.6},
            },
            "worker": {**worker.section("messages", price=TEN_CENTS), "server": {"trusted_agents": ["boss"]}},
        }
        for name, sections in agents.items():
            (folder / f"{name}.toml").write_text(tomlkit.dumps({"agent": {"id": name}, **sections}))
        env = {**cloud.env, "GATEWAY_KEY": SECRET, "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        service = stack.enter_context(Process("supervise", folder, state_dir=folder / "state", env=env))
        yield SimpleNamespace(**locals())


def model_calls(task):
    return task["metadata"]["tiny-harness/model-calls"]


def test_a_fallback_takes_over_in_mid_task_and_the_first_model_comes_back(world):
    world.first.turns = [Say("", [PLAN], think=True), Say("Mistaken start", breaks="error"), "Back."]
    world.spare.turns = ["Your refund is on its way."]
    desk = world.service.agent("desk")

    events = list(desk.stream("SendStreamingMessage", message("Hello")))

    shown = [""]
    for update in (event["artifactUpdate"] for event in events if "artifactUpdate" in event):
        text = "".join(part.get("text", "") for part in update["artifact"]["parts"])
        shown.append(shown[-1] + text if update.get("append") else text)
    assert shown[-1] == "Your refund is on its way."
    assert ("sealed" in json.dumps(world.first.requests[-1].body), world.spare.refusals) == (True, [])
    assert "sealed" not in json.dumps(world.spare.requests[-1].body)
    task = desk.get(events[0]["task"]["id"])
    assert [(call["step"], call["usage"]["cost_usd"]) for call in model_calls(task)] == [(1, 0.1), (2, None)]
    assert details_of(task)["usage"].items() >= {"cost_usd": None, "known_cost_usd": 0.1}.items()
    assert text_of(desk.send("Thanks", contextId=task["contextId"])) == "Back."
    assert "tiny_harness_fallbacks_total{" in world.service.get("/metrics").text


def test_options_are_sent_and_a_secret_header_shows_nowhere(world):
    world.first.turns = [lambda request: Fail(403, f"Not for {request.headers['api-key']}")]

    task = world.service.agent("desk").send("Hello")

    sent = world.first.requests[-1]
    assert (sent.body["temperature"], sent.query, sent.headers["api-key"]) == (0.2, "v=1", SECRET)
    assert "Not for [redacted]" in text_of(task)
    until(lambda: b"Not for" in world.collector.bodies.get("/v1/traces", b""))
    assert SECRET not in world.service.stderr + repr(world.collector.bodies)


def test_another_provider_runs_a_tool_loop_at_its_listed_price(world):
    world.cloud.script(Say("", [PLAN]), "Done.")

    task = world.service.agent("cloud").send("Hello")

    made = [(c["provider"], c["model"]) for c in model_calls(task)]
    assert (text_of(task), made) == ("Done.", [("bedrock", BEDROCK)] * 2)
    usage = {"input_tokens": 200, "output_tokens": 14, "cached_input_tokens": 120, "cost_usd": 0.0005346}
    assert details_of(task)["usage"] == usage


def test_a_chain_shares_its_limit_and_a_users_day_outlasts_a_crash(world):
    world.boss.turns = [Say("", [("ask_worker", {"request": f"Part {n}"}) for n in (1, 2)]), "Hello."]
    world.worker.turns = [Say("", [PLAN])]
    service = world.service

    task = service.agent("boss").send("Go.")

    assert text_of(task) == "The task cost $0.50, which reaches its max_cost ($0.50)."
    costs = [details_of(task)[key]["cost_usd"] for key in ("usage", "own_usage")]
    assert (costs, len(world.worker.requests)) == ([0.5, 0.1], 4)
    [span] = until(lambda: [s for s in world.collector.spans if s.name == "invoke_agent Boss"])
    keys = ("tiny_harness.chain.cost_usd", "tiny_harness.cost_usd", "user.id")
    assert [span.attributes[key] for key in keys] == [0.5, 0.1, "alice"]
    scrape = service.get("/metrics").text
    [line] = [x for x in scrape.splitlines() if x.startswith("tiny_harness_cost_usd_total") and "worker" in x]
    assert (float(line.split()[-1]), "alice" in scrape) == (pytest.approx(0.4), False)

    assert text_of(service.agent("boss").send("Hello")) == "Hello."
    service.kill()
    service.start()
    assert "has reached daily_cost_per_user ($0.60)" in text_of(service.agent("boss").send("Hello"))
    assert state_of(service.agent("boss", participant="bob").send("Hello")) == "COMPLETED"
