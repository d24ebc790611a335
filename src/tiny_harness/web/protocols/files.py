"""Files in the other protocols: they come as base64 or as links, and go back as links."""

import base64
import re
from urllib.parse import quote

from a2a import types as a2a

from tiny_harness import wire
from tiny_harness.chat_service import Pause
from tiny_harness.task.files import Attachment
from tiny_harness.web.limits import Refusal
from tiny_harness.web.state import RequestContext

_DATA_URL = re.compile(r"data:([^,]*);base64,")
_PUNCTUATION = re.compile(r"[\\\[\]<>&`*_]")
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def from_base64(caller: RequestContext, text: str, name: str = "", media_type: str = "") -> a2a.Part:
    """The text may be a data URL. Call this for every file of a request, as the gate has lifted them out."""
    if start := _DATA_URL.match(text):
        text, media_type = text[start.end() :], start[1] or media_type
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise Refusal(400, "A file is not valid base64. Encode its bytes again.") from None
    return a2a.Part(raw=caller.uploads.take(data), filename=name, media_type=media_type)


def from_url(caller: RequestContext, url: str, media_type: str = "") -> a2a.Part:
    if url.startswith("data:"):
        return from_base64(caller, url, media_type=media_type)
    return a2a.Part(url=url, media_type=media_type)


def artifacts(pause: Pause) -> list[Attachment]:
    """A task hands out its files when it ends."""
    return pause.task.artifacts if pause.status.state.terminal else []


def is_picture(file: Attachment) -> bool:
    """A link is never shown as one, since a client would fetch it without being asked."""
    return file.media_type in _PICTURES and not file.url


def links(caller: RequestContext, pause: Pause) -> str:
    """The task's files in Markdown, or nothing."""

    def link(file: Attachment) -> str:
        url = file.url or wire.file_url(caller.agent.tasks.url, pause.task.id, file.id)
        name = _PUNCTUATION.sub(r"\\\g<0>", file.name)
        return f"{'!' if is_picture(file) else ''}[{name}]({quote(url, safe=':/?#&=%@+,;~')})"

    return "\n\n".join(map(link, artifacts(pause)))
