"""Captured messages have the shape that the GenAI conventions give them, at any size."""

import json

from tiny_harness.agent.span_content import as_json
from tiny_harness.task.transcript import Reply, ToolCall, ToolResult, UserMessage
from tiny_harness.telemetry.redaction import add_secrets, redact


def test_messages_are_roles_with_typed_parts():
    calls = (ToolCall("find", '{"id": 7}', "c1"), ToolCall("find", '{"id"', "c2"))
    messages = [
        UserMessage("Where is 7?"),
        Reply(calls=calls, opaque={"messages": "thinking"}),
        ToolResult("c1", "find", "Shipped"),
        Reply("It has", stop="cut_off"),
    ]
    assert json.loads(as_json(messages)) == [
        {"role": "user", "parts": [{"type": "text", "content": "Where is 7?"}]},
        {
            "role": "assistant",
            "parts": [
                {"type": "tool_call", "id": "c1", "name": "find", "arguments": {"id": 7}},
                {"type": "tool_call", "id": "c2", "name": "find", "arguments": '{"id"'},
            ],
            "finish_reason": "tool_call",
        },
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "Shipped"}]},
        {"role": "assistant", "parts": [{"type": "text", "content": "It has"}], "finish_reason": "length"},
    ]


def test_a_long_conversation_keeps_its_newest_messages():
    text = as_json([UserMessage("Forgotten"), UserMessage("x" * 100_000), UserMessage("And now?")])
    cut, newest = (message["parts"][0]["content"] for message in json.loads(text))
    assert cut.endswith("of 100,000 bytes are shown.]")
    assert newest == "And now?"
    assert len(text) < 33_000


def test_redaction_leaves_the_json_whole():
    add_secrets(["captured-secret-0123"])
    arguments = '{"url":"http://shop:80","to":"alice@shop","key":"captured-secret-0123"}'
    [message] = json.loads(redact(as_json([Reply(calls=(ToolCall("mail", arguments),))])))
    assert message["parts"][0]["arguments"] == {
        "url": "http://shop:80",
        "to": "alice@shop",
        "key": "[redacted]",
    }
