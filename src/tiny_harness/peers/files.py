"""The files of another agent's task."""

from collections.abc import Iterable
from itertools import chain
from urllib.parse import quote

import httpx
from a2a import types as a2a

from tiny_harness import wire
from tiny_harness.errors import HarnessError
from tiny_harness.peers.answers import AS_IT_IS
from tiny_harness.peers.remote import spoken
from tiny_harness.task.files import MAX_BYTES, File


class FileLost(HarnessError):
    """Asking again would not help."""


def file_parts(task: a2a.Task) -> list[a2a.Part]:
    """Those of its artifacts and of its last message."""
    parts: Iterable[a2a.Part] = chain(*(each.parts for each in task.artifacts), task.status.message.parts)
    return [part for part in spoken(parts) if wire.is_file(part)]


async def file_of(
    http: httpx.AsyncClient, agent_url: str, task_id: str, part: a2a.Part, room: int = MAX_BYTES
) -> File | None:
    """None for a link. The part's own URL is never followed: a stored file is asked for at `agent_url`."""
    if part.HasField("raw"):
        return File(part.filename, part.raw, part.media_type)
    if not (file_id := wire.stored_id(part)):
        return None
    url, data = wire.file_url(agent_url, quote(task_id, safe="").replace(".", "%2E"), file_id), bytearray()
    async with http.stream("GET", url, extensions={AS_IT_IS: True}, follow_redirects=False) as response:
        if response.status_code != 200:
            if response.is_server_error or response.status_code in (408, 429):
                raise httpx.ConnectError(f"it answered {response.status_code}")
            raise FileLost(f"its download was answered with {response.status_code}")
        async for chunk in response.aiter_raw():
            data += chunk
            if len(data) > room:
                raise FileLost(f"the files are over the limit of {MAX_BYTES:,} bytes")
    return File(part.filename, bytes(data), part.media_type)
