"""A screen sees a file's name and a link's URL, and not the bytes."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from tiny_harness.agent.screens.screen import WITHHELD, Kind
from tiny_harness.task.files import Attachment, File


async def screened_file(screen: Callable[[str, Kind], Awaitable[str]], file: Attachment) -> Attachment:
    name = File(await screen(file.name, "field"), b"", file.media_type).name  # This makes it safe again.
    return replace(file, name=name, url=file.url and (await screen(file.url, "field") or WITHHELD))
