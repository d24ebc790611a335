"""What a model is shown of a message's files: the file itself if it can read it, and else a notice."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from tiny_harness.agent.models.failures import may_be_about_a_file
from tiny_harness.agent.models.protocol import Model, ModelError, ModelRequest
from tiny_harness.agent.tools.results import as_untrusted
from tiny_harness.task.files import Attachment
from tiny_harness.task.transcript import Message, Reply, ToolResult, UserMessage
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

PDF = "application/pdf"
IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")
"""The formats that every provider reads."""
MAX_TEXT_BYTES = 64 * 1024

_NOT_SHOWN = "You cannot see what is in it, but you can give it to a tool or an agent that takes files."


def is_readable(file: Attachment) -> bool:
    return file.size > 0 and (file.is_text or file.media_type in (*IMAGES, PDF))


def files_of(message: Message) -> Sequence[Attachment]:
    return () if isinstance(message, Reply) else message.files


def shown(message: UserMessage | ToolResult) -> tuple[str, list[Attachment]]:
    """Its text with a line on each file, and the images and PDFs to send after that, in the same order."""
    if not message.files:
        return message.text, []
    text = "\n".join([message.text, *map(_described, message.files)]).strip()
    return text, [file for file in message.files if _is_binary(file)]


def encoded(file: Attachment) -> str:
    return base64.b64encode(file.data or b"").decode()


def data_url(file: Attachment) -> str:
    return f"data:{file.media_type};base64,{encoded(file)}"


async def ask_with_readable_files(model: Model, request: ModelRequest) -> Reply:
    """A file that the server refuses becomes a notice. It must not hide newer ones, nor ruin the task.

    Nothing is learned from it, as one user's broken photo says nothing of the next user's.
    """
    has_spoken, messages = False, request.messages

    def emit(text: str) -> None:
        nonlocal has_spoken
        has_spoken = True
        request.emit(text)

    fewer = _with_fewer_files(messages)  # It reads no message until a request is refused.
    while True:
        try:
            return await model(replace(request, messages=messages, emit=emit))
        except ModelError as error:
            if has_spoken or not (may_be_about_a_file(error) and (messages := next(fewer, ()))):
                raise
            log.warning("the model is asked again with fewer files: %s", error)


def _with_fewer_files(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """With only the newest message's images and PDFs, then only its images, then only text, then none."""
    by_message = [found for each in messages if (found := [*filter(_is_binary, files_of(each))])]
    every, newest = [file for files in by_message for file in files], by_message[-1] if by_message else []
    texts = [file for each in messages for file in files_of(each) if file.data is not None and file.is_text]
    images = [file for file in newest if file.media_type != PDF]
    choices = [every + texts, newest + texts, images + texts, texts, []]
    for kept, _ in [*groupby({file.id for file in files} for files in choices)][1:]:
        yield [_keeping(message, kept) for message in messages]


def _keeping(message: Message, ids: set[str]) -> Message:
    if isinstance(message, Reply) or not message.files:
        return message
    files = (file if file.id in ids else replace(file, data=None) for file in message.files)
    return replace(message, files=tuple(files))


def _is_binary(file: Attachment) -> bool:
    return file.data is not None and not file.is_text


def _described(file: Attachment) -> str:
    if file.url or _is_binary(file):
        return file.label
    if file.data is None:
        return f"{file.label} {_NOT_SHOWN}"
    try:
        return f"{file.label}\n{as_untrusted(file.data.decode('utf-8-sig'), MAX_TEXT_BYTES)}"
    except UnicodeDecodeError:
        return f"{file.label} It is not UTF-8 text. {_NOT_SHOWN}"
