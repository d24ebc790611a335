"""Checking an A2A message or push config, and handing it to the task service."""

import re
from collections.abc import Mapping
from typing import Literal
from uuid import uuid4

import anyio.to_thread
from a2a import types as a2a
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError, UnsupportedOperationError
from a2a.utils.proto_utils import validate_proto_required_fields
from google.protobuf.json_format import SerializeToJsonError
from google.protobuf.message import Message as Proto

from tiny_harness import wire
from tiny_harness.agent.screens.screen import Refused
from tiny_harness.config.values import MAX_ID_LENGTH, is_valid_id
from tiny_harness.push.addresses import Forbidden, checked_addresses
from tiny_harness.store.webhooks import Webhook
from tiny_harness.task.budget import Lineage
from tiny_harness.task.decisions import AlreadyDecided
from tiny_harness.task.files import MAX_URL, Attachment, File
from tiny_harness.task.messages import MAX_UNREAD, InboxFull
from tiny_harness.task.people import USER_KEY, Participant
from tiny_harness.task.requests import Incoming
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject
from tiny_harness.task_service import (
    Envelope,
    NoParticipant,
    NotACaller,
    NotAccepted,
    TaskEnded,
    WrongContext,
)
from tiny_harness.telemetry.spans import begin_trace
from tiny_harness.web.card import MEDIA_TYPES
from tiny_harness.web.limits import Refusal
from tiny_harness.web.state import AgentState, RequestContext

MAX_PARTS = 100
VERSION = "a2a-version"
NOT_A_CALLER = "This agent takes no tasks from you. Its [server] callers lists who may call."
_LINK = re.compile(r"(?!data:|javascript:)[a-z][a-z0-9+.-]*:\S+", re.IGNORECASE)
_HEADER_VALUE = re.compile(r"(?! )[ -~]{0,8192}(?<! )")


def require_fields(params: Proto) -> None:
    """The SDK's check walks every part and value slowly, though none is required. It gets a bare copy."""
    bare = type(params)()
    bare.CopyFrom(params)
    if isinstance(bare, a2a.SendMessageRequest | a2a.CancelTaskRequest):
        bare.ClearField("metadata")
    if isinstance(bare, a2a.SendMessageRequest) and bare.HasField("message"):
        bare.message.ClearField("metadata")
        del bare.message.parts[1:]
        for part in bare.message.parts:
            part.Clear()
    validate_proto_required_fields(bare)


async def accept(caller: RequestContext, request: a2a.SendMessageRequest, headers: Mapping[str, str]) -> Task:
    message, tasks, webhook = request.message, caller.agent.tasks, None
    await caller.share.give_way()
    incoming = await checked_message(caller, message)
    metadata = found if isinstance(found := incoming.original.get("metadata"), dict) else {}
    task_id = message.task_id or str(uuid4())
    if request.configuration.HasField("task_push_notification_config"):
        config = request.configuration.task_push_notification_config
        webhook = await checked_webhook(caller.agent, task_id, config, headers)
    user = _named_user(caller, metadata)
    envelope = Envelope(caller.participant, task_id, message.message_id, message.context_id, webhook, user)
    try:
        if message.task_id:
            return await tasks.reply(envelope, incoming)
        lineage = wire.parse(wire.LINEAGE, metadata.get(wire.LINEAGE_KEY)) or Lineage()
        caller.count_user(tasks.user_of(envelope))
        return await tasks.open(envelope, incoming, lineage, begin_trace(headers))
    except NoParticipant:
        raise InvalidParamsError(no_participant(caller)) from None
    except NotACaller:
        raise Refusal(403, NOT_A_CALLER) from None
    except NotAccepted as refusal:
        raise ContentTypeNotSupportedError(str(refusal)) from None
    except Refused as refusal:
        raise InvalidParamsError(refusal.reason) from None
    except WrongContext:
        raise InvalidParamsError("The contextId is not that of the task. Leave it out.") from None
    except InboxFull:
        raise InvalidParamsError(f"The task has {MAX_UNREAD} unread messages. Let it catch up.") from None
    except AlreadyDecided as late:
        raise UnsupportedOperationError(str(late)) from None
    except TaskEnded as ended:
        raise UnsupportedOperationError(
            f"The task is {ended.state} and takes no more messages. Send with its contextId and no taskId."
        ) from None
    finally:
        caller.share.release_files()


def no_participant(caller: RequestContext) -> str:
    if caller.has_bad_token:
        return (
            "The request names no participant, as its token is wrong or has expired. Send a valid one. "
            "An agent sends the one that its [[agents]] token_env names."
        )
    return (
        "The request names no participant. Log in, or send the "
        f"{caller.agent.settings.server.participant_header} header where this service has no login."
    )


async def checked_webhook(
    agent: AgentState, task_id: str, config: a2a.TaskPushNotificationConfig, headers: Mapping[str, str]
) -> Webhook:
    login = config.authentication
    values = (config.url, config.token, login.scheme, login.credentials)
    if not (is_valid_id(config.id) and all(map(_HEADER_VALUE.fullmatch, values))):
        raise InvalidParamsError(
            "A push config's id, url, token and authentication must be short, unpadded, printable ASCII."
        )
    try:
        await checked_addresses(config.url, agent.settings.server.push_allow_hosts)
    except Forbidden as refusal:
        raise InvalidParamsError(str(refusal)) from None
    except OSError:
        pass  # The name may resolve later, and every delivery checks it again.
    legacy = headers[VERSION] == "0.3"  # There, a task has one default config, which goes by the task's id.
    return Webhook(config.id or (task_id if legacy else str(uuid4())), *values, legacy=legacy)


def _named_user(caller: RequestContext, metadata: JsonObject) -> Participant | Literal["unnamed"] | None:
    if USER_KEY not in metadata or not caller.agent.tasks.trusts(caller.participant):
        return "unnamed"
    if (user := wire.parse(wire.USER, metadata[USER_KEY])) or metadata[USER_KEY] is None:
        return user
    raise InvalidParamsError(
        f'The metadata "{USER_KEY}" must be null, or have "id", and maybe "roles" and "claims".'
    )


async def checked_message(caller: RequestContext, message: a2a.Message) -> Incoming:
    """Its files are taken out of it."""
    if message.role != a2a.Role.ROLE_USER:
        raise InvalidParamsError("The message's role must be ROLE_USER.")
    if not (is_valid_id(message.message_id) and is_valid_id(message.context_id)):
        raise InvalidParamsError(
            f"messageId and contextId must be at most {MAX_ID_LENGTH} printable characters."
        )
    if len(message.parts) > MAX_PARTS:
        raise InvalidParamsError(f"The message is over the limit of {MAX_PARTS} parts. Join some.")
    for part in message.parts:
        if not part.HasField("content"):
            raise InvalidParamsError(
                "A part has no text or data, and is no file. Fill it in or leave it out."
            )
        media_type = part.media_type.partition(";")[0].strip().lower()
        is_plain = media_type in ("", "text/markdown", *MEDIA_TYPES) or media_type.endswith("+json")
        if not (is_plain or wire.is_file(part)):
            raise ContentTypeNotSupportedError(
                f"A text or data part of type {media_type:.100} is not supported. "
                f"Send one of {', '.join(MEDIA_TYPES)}, or a file."
            )
    files = [await _file(caller, part) for part in message.parts if wire.is_file(part)]
    caller.uploads.require_all_taken()
    for index in reversed(range(len(message.parts))):
        if wire.is_file(message.parts[index]):
            del message.parts[index]
    try:
        incoming = wire.incoming(message, files)
    except (ValueError, SerializeToJsonError):
        raise InvalidParamsError("The message holds a number that JSON cannot express.") from None
    if not (incoming.text.strip() or files):
        raise InvalidParamsError("The message is empty. Send some text or data.")
    return incoming


async def _file(caller: RequestContext, part: a2a.Part) -> Attachment:
    if part.HasField("raw"):
        file = File(part.filename, caller.uploads.take(part.raw), part.media_type)
        return await anyio.to_thread.run_sync(Attachment.of, file)
    if caller.agent.settings.agent.accepts and (len(part.url) > MAX_URL or not _LINK.fullmatch(part.url)):
        raise InvalidParamsError(
            f"A file's url must be a link of at most {MAX_URL} characters, without spaces. "
            "Send a file's bytes as raw."
        )
    return Attachment.link(part.url, part.filename, part.media_type)
