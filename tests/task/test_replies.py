"""What counts as a yes, and what as a no."""

import pytest

from tiny_harness.task.requests import Incoming, Request, read_reply

APPROVAL = Request("approval", "a", "May I?", "r1", tool="refund", arguments={"amount": 900})


@pytest.mark.parametrize(
    ("text", "approved"),
    [
        *[(text, True) for text in ("Yes.", "approve", " YES! ", "y", "Yes, please", "I approve")],
        *[(text, False) for text in ("no", "No, too much.", "n", "Deny: wrong order")],
        *[
            (text, None)
            for text in ("yes?", "yes, but only half", "yesterday", "not now", "no problem", "ok", "")
        ],
    ],
)
def test_only_a_clear_yes_approves(text, approved):
    response = read_reply(APPROVAL, Incoming(text, {}))
    assert (response and response.approved) == approved


@pytest.mark.parametrize(
    ("data", "beside", "approved"),
    [
        ({"approved": True}, "", True),
        ({"approved": True}, "Yes", True),
        ({"text": "yes"}, "", True),
        ({"approved": True, "tool": "refund", "arguments": {"amount": 900}}, "", True),
        ({"approved": True, "request_id": "r0"}, "", None),
        ({"approved": True, "arguments": {"amount": 600}}, "", None),
        ({"approved": True, "amount": 600}, "", None),
        ({"approved": True, "text": "only 600"}, "", None),
        ({"approved": True}, "only 600", None),
        ({"approved": True}, "no", None),
        ({"approved": "true"}, "", None),
        ({"approved": 1}, "", None),
        ({}, "", None),
        ({"approved": False}, "", False),
        ({"approved": False, "text": "yes", "arguments": {}}, "too much", False),
    ],
)
def test_data_approves_only_the_request_that_it_names_and_only_as_it_stands(data, beside, approved):
    response = read_reply(APPROVAL, Incoming("", {}, {"request_id": "r1", **data}, beside))
    assert (response and response.approved) == approved
