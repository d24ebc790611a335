"""Agents on Google's ADK and on Pydantic AI, as the peers of a running agent."""

import socket
from contextlib import contextmanager

import httpx
import pytest

from tests.interop.counterparts import serving
from tests.support.models import last_results
from tests.support.peers import outcomes
from tests.support.process import PATIENCE, run_command
from tiny_harness.testing import ScriptedModel, call


@contextmanager
def peer_at(name, script, *arguments):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        serving(name, script, listener, *arguments) as url,
    ):
        httpx.get(f"{url}/.well-known/agent-card.json", timeout=PATIENCE).raise_for_status()
        yield url


@pytest.fixture(scope="module", params=["fasta2a-2.1", "fasta2a-0.6"])
def fasta2a(request):
    with peer_at(request.param, "pydantic_peer.py") as url:
        yield url


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    return tmp_path_factory.mktemp("adk") / "ledger"


@pytest.fixture(scope="module", params=["old", "new"])
def adk(request, ledger):
    with peer_at("adk", "adk_peer.py", ledger, request.param) as url:
        yield url


async def desk_of(start, url, updates="auto"):
    """An agent that passes each message on, and answers with the result."""
    model = ScriptedModel(lambda r: "".join(last_results(r)) or call("ask_b", request=r.messages[-1].text))
    return await start(model, agents=[{"id": "b", "url": url, "updates": updates}])


@pytest.mark.parametrize("updates", ["auto", "off"])
async def test_fasta2a_answers_and_remembers_the_conversation(start, fasta2a, updates):
    desk = await desk_of(start, fasta2a, updates)
    first = await desk.send("Hello.")
    second = await desk.send("Slowly.", context_id=first.context_id)
    assert (first.text, second.text) == ("You said: Hello.", "You said: Hello. Slowly.")


async def test_a_failure_at_fasta2a_is_a_tool_error(start, fasta2a):
    task = await (await desk_of(start, fasta2a)).send("Fail.")
    assert (outcomes(task), "ended FAILED" in task.text) == (["error"], True)


def test_the_send_command_talks_to_fasta2a(fasta2a):
    assert run_command("send", fasta2a, "Hello.").stdout == "You said: Hello.\n"


@pytest.mark.parametrize("updates", ["auto", "off"])
async def test_adks_answer_comes_without_its_thoughts(start, adk, updates):
    assert (await (await desk_of(start, adk, updates)).send("Hello.")).text == "Hello from ADK."


@pytest.mark.parametrize(("reply", "paid"), [("yes", "7\n"), ("no", "")])
async def test_adks_confirmation_is_an_approval(start, adk, ledger, reply, paid):
    ledger.write_text("")
    desk = await desk_of(start, adk)
    asked = await desk.send("Refund 7.")
    assert (asked.text, ledger.read_text()) == (
        'b asks: Approve the call refund {"amount": 7}? Reply yes or no.',
        "",
    )
    done = await desk.send(reply, task_id=asked.id)
    assert (done.text, ledger.read_text()) == ("Refunded 7." if paid else "This tool call is rejected.", paid)


async def test_each_of_adks_parallel_confirmations_gets_its_own_decision(start, adk, ledger):
    ledger.write_text("")
    desk = await desk_of(start, adk)
    task = await desk.send("Refund 7, 8 and 9.")
    for _ in range(3):
        decision = {
            "request_id": task.request["request_id"],
            "approved": task.request["arguments"]["amount"] != 8,
        }
        task = await desk.send(decision, task_id=task.id)
    assert (task.state, sorted(ledger.read_text().split())) == ("COMPLETED", ["7", "9"])


async def test_adk_is_not_approved_for_a_number_that_it_sends_rounded(start, adk, ledger):
    ledger.write_text("")
    task = await (await desk_of(start, adk)).send(f"Refund {2**53 + 1}.")
    assert ("too large to arrive exactly" in task.text, ledger.read_text()) == (True, "")
