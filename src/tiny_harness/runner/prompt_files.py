"""Loading the files that a step's model is to see."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tiny_harness.agent.attempt import Attempt
from tiny_harness.agent.models.files import MAX_TEXT_BYTES, files_of, is_readable
from tiny_harness.store.files import StoredFile, UnknownFile
from tiny_harness.task.files import Attachment
from tiny_harness.task.transcript import Message, Reply

MAX_PROMPT_FILES = 20
MAX_PROMPT_BYTES = 20 * 1024 * 1024
"""As base64, this still fits the smallest limit of the providers, which is 32 MB for a request."""
MAX_PROMPT_TEXT = 4 * MAX_TEXT_BYTES


async def with_files(attempt: Attempt, messages: Sequence[Message]) -> Sequence[Message]:
    """The newest files that a model can read get their bytes, up to the limits."""
    wanted = [file for message in reversed(messages) for file in files_of(message) if is_readable(file)]
    if not wanted:
        return messages
    task, store = attempt.task, attempt.agent.store.files
    known = {s.file.id: s for s in await attempt.insist(lambda: store.of_conversation(task, task.call_count))}
    loaded: dict[int, bytes] = {}
    room = {"text": MAX_PROMPT_TEXT, "other": MAX_PROMPT_BYTES}

    async def read(stored: StoredFile) -> bytes:
        return await attempt.insist(lambda: store.read(stored))

    for file in wanted:
        kind, size = ("text", min(file.size, MAX_TEXT_BYTES)) if file.is_text else ("other", file.size)
        if file.id in known and size <= room[kind] and len(loaded) < MAX_PROMPT_FILES:
            with suppress(UnknownFile):
                loaded[id(file)] = await read(known[file.id])
                room[kind] -= size

    def filled(file: Attachment) -> Attachment:
        return replace(file, data=loaded.get(id(file)))

    return [
        each
        if isinstance(each, Reply) or not each.files
        else replace(each, files=tuple(map(filled, each.files)))
        for each in messages
    ]
