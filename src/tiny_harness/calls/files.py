"""The files that a call names, and those that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from unicodedata import normalize

import anyio.to_thread

from tiny_harness.agent.builtins import ASK_PARTICIPANT
from tiny_harness.agent.screens.files import screened_file
from tiny_harness.agent.screens.screen import Screening
from tiny_harness.agent.tools.arguments import invalid_arguments, named_files
from tiny_harness.agent.tools.returned import Returned
from tiny_harness.agent.tools.tool import Tool
from tiny_harness.calls.context import CallContext, Done
from tiny_harness.store.files import StoredFile, UnknownFile
from tiny_harness.task.files import MAX_BYTES, MAX_FILES, Attachment, File
from tiny_harness.task.transcript import JsonObject

_MOST_LISTED = 5


async def of_tool(call: CallContext, tool: Tool, arguments: JsonObject) -> dict[str, Attachment]:
    return await load(call, named_files(arguments, tool.parameters)) if tool.takes_files else {}


def opened(named: Mapping[str, Attachment]) -> dict[str, File]:
    if links := [name for name, file in named.items() if file.data is None]:
        raise invalid_arguments([f"{links[0]} is only a link, and links are never fetched"])
    return {name: File(file.name, file.data or b"", file.media_type) for name, file in named.items()}


async def load(call: CallContext, names: Sequence[str]) -> dict[str, Attachment]:
    """With their bytes. Raises ToolError for a name that means no file, or more than one."""
    files = call.agent.store.files
    known = await call.attempt.insist(lambda: files.of_conversation(call.task, call.number)) if names else []
    chosen = {name: _named(normalize("NFC", name), known, call.task.id) for name in names}
    if sum(each.file.size for each in chosen.values()) > MAX_BYTES:
        raise invalid_arguments([f"together the files are over the limit of {MAX_BYTES:,} bytes"])
    try:
        return {name: await with_bytes(call, each) for name, each in chosen.items()}
    except UnknownFile:
        raise invalid_arguments(["one of the files has been deleted"]) from None


async def with_bytes(call: CallContext, stored: StoredFile) -> Attachment:
    if stored.file.url:
        return stored.file
    return replace(stored.file, data=await call.attempt.insist(lambda: call.agent.store.files.read(stored)))


async def success(text: str, returned: Returned) -> Done:
    """The effect has happened, so files that are too many or too large do not make it an error."""
    every = [*((file, False) for file in returned.files), *((file, True) for file in returned.private_files)]
    if len(every) > MAX_FILES or sum(len(file.data) for file, _ in every) > MAX_BYTES:
        limit = f"{MAX_FILES} files or {MAX_BYTES:,} bytes"
        return Done("ok", f"{text}\n[Its files are left out, as they are over the limit of {limit}.]")
    if not every:
        return Done("ok", text)
    files: tuple[Attachment, ...] = ()
    with anyio.CancelScope(shield=True):  # A stop must not lose the result.
        files = await anyio.to_thread.run_sync(
            lambda: tuple(Attachment.of(file, is_private=is_private) for file, is_private in every)
        )
    return Done("ok", text, files=files)


async def screened_files(call: CallContext, files: Sequence[Attachment]) -> Sequence[Attachment]:
    """The files of a result become artifacts, unless they are for the model or came from the user."""
    if not (files and (screen := call.agent.on_answer)) or call.record.tool_call.name == ASK_PARTICIPANT.name:
        return files
    screening = Screening(screen, call.task.user)
    return [file if file.is_private else await screened_file(screening.or_withheld, file) for file in files]


def _named(name: str, known: Sequence[StoredFile], task_id: str) -> StoredFile:
    """The task's own file of that name comes before those of earlier tasks."""
    matching = [each for each in known if name in (each.file.name, each.file.short_id, each.file.id)]
    matching = [each for each in matching if each.task_id == task_id] or matching
    if len(ids := {each.file.short_id for each in matching}) == 1:
        return matching[0]
    if ids:
        raise invalid_arguments(
            [f"several files are named {name}, so give one's id: {', '.join(sorted(ids))}"]
        )
    newest = [f"there is {each.file.label}" for each in known[: _MOST_LISTED - 1]]
    raise invalid_arguments([f"this conversation has no file named {name}", *newest])
