"""What chat front ends ask a model for by themselves: a title, tags, follow-ups, search queries and so on.

Such a prompt quotes the chat, and an agent that read "refund my order" there might do it again. So it makes
no task, and gets a plain answer from here.
"""

import json
import re
import textwrap

from tiny_harness.web.protocols.openai.request import ChatRequest

_OPEN_WEBUI = re.compile(
    r"### Task:\s++(?!Respond to the user query)(?=.*(<chat_history>|### Previous Summary:))"
    r"|Your task is to reflect the speaker's likely facial expression",
    re.DOTALL,
)
_LIBRECHAT = re.compile(r"Provide a concise, 5-word-or-less title|Analyze this conversation and provide:")
_TOOL_CHOICE = "Your task is to choose and return the correct tool(s)"
_MERGE = "You have been provided with a set of responses from various models to the latest user query"
_USER_LINE = re.compile(r"^user: (.{1,200})", re.IGNORECASE | re.MULTILINE)


def chore_answer(body: ChatRequest) -> str | None:
    """None for a real message."""
    earlier, new = body.split()
    prompt = new[-1].text.lstrip()
    if earlier:
        return None
    if body.messages[0].role == "system" and _TOOL_CHOICE in body.messages[0].text:
        return json.dumps({"tool_calls": []})
    if prompt.startswith(_MERGE):
        return "An agent does not merge responses. Choose an ordinary model for that."
    if not (_OPEN_WEBUI.match(prompt) or _LIBRECHAT.match(prompt)):
        return None
    said = _USER_LINE.search(prompt)
    title = (said and textwrap.shorten(said[1], 50, placeholder="")) or "Chat"
    if _LIBRECHAT.match(prompt):
        return title
    return json.dumps({"title": title, "tags": [], "follow_ups": [], "queries": [], "text": ""})
