"""The support desk behind the example's JWT resolver, as its README starts it."""

import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import httpx
import jwt
import pytest

from tests.support.process import Process, details_of, message, state_of, text_of

pytestmark = pytest.mark.long
EXAMPLES = Path(__file__).parents[2] / "examples"
LOGIN = EXAMPLES / "jwt-login/login.py"
SECRET = "a secret for the tests, and long enough"


def printed_token(*arguments):
    env = {**os.environ, "JWT_SECRET": SECRET}
    return subprocess.check_output([sys.executable, LOGIN, *arguments], env=env, text=True).strip()


def token(sub="alice", key=SECRET, algorithm="HS256", **more):
    claims = {"sub": sub, "aud": "support-desk", "exp": time.time() + 3600, **more}
    return jwt.encode({name: value for name, value in claims.items() if value}, key, algorithm)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    env = {
        "JWT_SECRET": SECRET,
        "FRONT_DESK_TOKEN": printed_token("front-desk", "--agent"),
        "RETURNS_TOKEN": token("returns", kind="agent"),
    }
    arguments = ("supervise", LOGIN.parent, "--participant", f"{LOGIN}:resolve")
    with Process(*arguments, env=env, state_dir=tmp_path_factory.mktemp("jwt")) as service:
        yield service


def test_the_token_says_who_the_customer_is_and_the_header_does_not(service):
    bob = service.agent("front-desk", participant="alice", headers=bearer(token("bob")))
    assert "There is no order 48213." in text_of(bob.send("Where is order 48213?"))
    task = bob.send("Where is order 51001?")
    assert "kettle" in text_of(task)
    assert "tiny-harness/timeline" not in task["metadata"]
    assert details_of(task).keys() == {"goal", "participants"}


@pytest.mark.parametrize("text", ["Where is order 48213?", "Please refund order 48213."])
def test_a_stranger_with_a_good_token_has_no_orders(service, text):
    mallory = service.agent("front-desk", headers=bearer(token("mallory")))
    assert "There is no order 48213." in text_of(mallory.send(text))


@pytest.mark.parametrize("name", ["ledger", "order-lookup", "refunds"])
def test_the_inner_agents_have_the_support_desks_rules(name):
    own, desks = ((EXAMPLES / each / f"{name}.toml").read_text() for each in ("jwt-login", "support-desk"))
    assert tomllib.loads(own.replace("../support-desk/", ""))["tools"] == tomllib.loads(desks)["tools"]


def test_a_role_in_the_token_makes_a_supervisor(service):
    alice = service.agent("front-desk", headers=bearer(token()))
    parked = alice.send("Please refund order 48214.")
    assert state_of(parked) == "AUTH_REQUIRED"
    inbox, sam = f"{service.url}/agents/refunds/approvals", bearer(token("sam", roles=["supervisor"]))
    assert (
        httpx.get(inbox, headers=bearer(token("bob")) | {"X-Roles": "supervisor"}).json()["approvals"] == []
    )

    [approval] = httpx.get(inbox, headers=sam).json()["approvals"]
    httpx.post(f"{inbox}/{approval['id']}", headers=sam, json={"approved": True}).raise_for_status()

    assert "$649.00" in text_of(alice.wait_for(parked["id"]))


REFUSED = {
    "expired": {"exp": 1},
    "no expiry": {"exp": None},
    "another audience": {"aud": "another-app"},
    "wrong signature": {"key": SECRET[::-1]},
    "alg none": {"key": None, "algorithm": "none"},
    "a customer named as an agent": {"sub": "front-desk"},
    "roles that are no list": {"roles": "supervisor"},
}


@pytest.mark.parametrize("flaw", REFUSED)
def test_a_flawed_token_is_nobody(service, flaw):
    client = service.agent("front-desk", headers=bearer(token(**REFUSED[flaw])))
    assert "names no participant" in client.post("SendMessage", message("Order 48213")).text
