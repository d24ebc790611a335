"""The A2A operations, for both bindings and both versions. Each translates to and from the task service."""

from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, contextmanager

from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.server.routes import DefaultServerCallContextBuilder
from a2a.utils import errors
from a2a.utils import task as paging
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from google.protobuf.message import Message as Proto
from starlette.requests import Request

from tiny_harness import wire
from tiny_harness.config.values import is_valid_id
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.queries import Filter
from tiny_harness.store.rows import UnknownTask
from tiny_harness.store.tables import micros
from tiny_harness.store.webhooks import MAX_WEBHOOKS, TooManyWebhooks, Webhook
from tiny_harness.task.events import FileAdded, TextStreamed, Update
from tiny_harness.task.snapshot import Snapshot
from tiny_harness.task.task import Task
from tiny_harness.task_service import TaskEnded
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.web.card import VERSIONS
from tiny_harness.web.intake import VERSION, accept, checked_webhook, require_fields
from tiny_harness.web.limits import Refusal
from tiny_harness.web.state import CONTEXT, RequestContext

log = get_logger(__name__)

Context = ServerCallContext
PushConfig = a2a.TaskPushNotificationConfig
HistoryWish = a2a.GetTaskRequest | a2a.ListTasksRequest | a2a.SendMessageConfiguration


class ContextBuilder(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> Context:
        headers = dict(request.headers)
        version = headers.get(VERSION) or request.query_params.get("A2A-Version") or "0.3"
        headers[VERSION] = ".".join(version.split(".")[:2])
        return Context(state={"headers": headers, CONTEXT: request.scope[CONTEXT]})


@contextmanager
def _operation(params: Proto, context: Context) -> Generator[RequestContext]:
    """Validate the parameters, and let only the specification's errors out: the SDK would echo others."""
    try:
        if context.state["headers"][VERSION] not in VERSIONS:  # The SDK compares only the major version.
            raise errors.VersionNotSupportedError(f"The A2A-Version must be {' or '.join(VERSIONS)}.")
        require_fields(params)
        yield context.state[CONTEXT]
    except errors.A2AError:
        raise
    except Refusal as refusal:
        context.state[CONTEXT].refusal = refusal
        raise errors.UnsupportedOperationError(refusal.message) from None
    except UnknownTask:
        raise errors.TaskNotFoundError from None
    except TooManyWebhooks:
        raise errors.InvalidParamsError(
            f"A task takes at most {MAX_WEBHOOKS} push configs. Delete one."
        ) from None
    except StoreUnavailable as error:
        log.warning("%s", error)
        raise errors.InternalError from None
    except Exception:
        log.exception("a request met an internal error")
        raise errors.InternalError from None


class Handler(RequestHandler):
    async def on_message_send(self, params: a2a.SendMessageRequest, context: Context) -> a2a.Task:
        with _operation(params, context) as caller:
            length, wait = _history_length(params.configuration), not params.configuration.return_immediately
            flags = params.metadata.fields
            leaves = wire.RETURN_AT_WAIT_KEY in flags and flags[wire.RETURN_AT_WAIT_KEY].bool_value
            task = await accept(caller, params, context.state["headers"])
            outcome = await caller.agent.tasks.outcome(
                caller.participant, task, wait=wait, history=length, leaves_waits=leaves
            )
            return await _receipt(caller, outcome)

    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: Context
    ) -> AsyncGenerator[Event]:
        with _operation(params, context) as caller:
            length = _history_length(params.configuration)
            task = await accept(caller, params, context.state["headers"])
            following = caller.agent.tasks.follow(
                caller.participant, task, lambda status: status.state.settled, history=length
            )
            async with aclosing(following) as events:
                async for event in events:
                    yield (
                        await _receipt(caller, event)
                        if isinstance(event, Snapshot)
                        else _update(caller, task, event)
                    )

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: Context
    ) -> AsyncGenerator[Event]:
        with _operation(params, context) as caller:
            task = await caller.agent.tasks.get(caller.participant, params.id)
            if task.state.terminal:
                raise errors.UnsupportedOperationError(f"The task is {task.state}. Read it with GetTask.")
            following = caller.agent.tasks.follow(
                caller.participant, task, lambda status: status.state.terminal, history=None
            )
            async with aclosing(following) as events:
                async with caller.share.reads:
                    event = await anext(events)
                while event:
                    yield (
                        await _shown(caller, event)
                        if isinstance(event, Snapshot)
                        else _update(caller, task, event)
                    )
                    event = await anext(events, None)

    async def on_get_task(self, params: a2a.GetTaskRequest, context: Context) -> a2a.Task:
        with _operation(params, context) as caller:
            length = _history_length(params)
            async with caller.share.reads:
                task = await caller.agent.tasks.get(caller.participant, params.id)
                snapshot = await caller.agent.tasks.snapshot(caller.participant, task, history=length)
            return await _shown(caller, snapshot)

    async def on_list_tasks(self, params: a2a.ListTasksRequest, context: Context) -> a2a.ListTasksResponse:
        with _operation(params, context) as caller:
            size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
            paging.validate_page_size(size)
            length, only, before = _history_length(params), _filter(params), _cursor(params.page_token)
            async with caller.share.reads:
                found = await caller.agent.tasks.listing(
                    caller.participant, only, size, before, history=length
                )
            tasks = await _converted(caller, found.snapshots, found.weight)
            page = a2a.ListTasksResponse(page_size=size, total_size=found.total, tasks=tasks)
            if found.has_more:
                last = found.snapshots[-1].task
                cursor = paging.ListTasksCursor(micros(last.status.at) * 1000, last.id)
                page.next_page_token = paging.encode_list_tasks_cursor(cursor)
            if not params.include_artifacts:
                for listed in page.tasks:
                    listed.ClearField("artifacts")
            return page

    async def on_cancel_task(self, params: a2a.CancelTaskRequest, context: Context) -> a2a.Task:
        with _operation(params, context) as caller:
            try:
                task = await caller.agent.tasks.cancel(caller.participant, params.id)
            except TaskEnded as ended:
                raise errors.TaskNotCancelableError(f"The task is already {ended.state}.") from None
            snapshot = await caller.agent.tasks.snapshot(caller.participant, task, history=None)
            return await _receipt(caller, snapshot)

    async def on_create_task_push_notification_config(
        self, params: PushConfig, context: Context
    ) -> PushConfig:
        with _operation(params, context) as caller:
            task = await caller.agent.tasks.get(caller.participant, params.task_id)
            webhook = await checked_webhook(caller.agent, task.id, params, context.state["headers"])
            await caller.agent.tasks.add_webhook(caller.participant, task.id, webhook)
            return _push_config(task.id, webhook)

    async def on_get_task_push_notification_config(
        self, params: a2a.GetTaskPushNotificationConfigRequest, context: Context
    ) -> PushConfig:
        with _operation(params, context) as caller:
            for config in await _push_configs(caller, params.task_id):
                if config.id == params.id:
                    return config
            raise errors.TaskNotFoundError("Push notification config not found")

    async def on_list_task_push_notification_configs(
        self, params: a2a.ListTaskPushNotificationConfigsRequest, context: Context
    ) -> a2a.ListTaskPushNotificationConfigsResponse:
        with _operation(params, context) as caller:
            return a2a.ListTaskPushNotificationConfigsResponse(
                configs=await _push_configs(caller, params.task_id)
            )

    async def on_delete_task_push_notification_config(
        self, params: a2a.DeleteTaskPushNotificationConfigRequest, context: Context
    ) -> None:
        with _operation(params, context) as caller:
            await caller.agent.tasks.remove_webhook(caller.participant, params.task_id, params.id)

    async def on_get_extended_agent_card(
        self, params: a2a.GetExtendedAgentCardRequest, context: Context
    ) -> a2a.AgentCard:
        raise errors.UnsupportedOperationError("This agent has no extended card.")


def _history_length(wish: HistoryWish) -> int | None:
    paging.validate_history_length(wish)
    return wish.history_length if wish.HasField("history_length") else None


async def _converted(caller: RequestContext, snapshots: list[Snapshot], weight: int) -> list[a2a.Task]:
    """Raises Refusal if the caller has too much under way."""
    caller.share.hold(weight)
    await caller.share.give_way()
    tasks = [wire.task_to_wire(snapshot) for snapshot in snapshots]
    await caller.share.give_way()  # The SDK converts them again.
    return tasks


async def _shown(caller: RequestContext, snapshot: Snapshot) -> a2a.Task:
    return (await _converted(caller, [snapshot], snapshot.weight))[0]


async def _receipt(caller: RequestContext, snapshot: Snapshot) -> a2a.Task:
    """For a request that has taken effect, and so cannot be refused. Over a limit, it omits the history."""
    try:
        return await _shown(caller, snapshot)
    except Refusal:
        return wire.task_to_wire(snapshot._replace(history=()))


def _update(caller: RequestContext, task: Task, event: Update) -> Event:
    if isinstance(event, FileAdded):
        return wire.file_to_wire(caller.agent.tasks.url, task, event)
    if isinstance(event, TextStreamed):
        return wire.text_to_wire(task, event)
    return wire.status_to_wire(task.id, task.context_id, event)


def _filter(params: a2a.ListTasksRequest) -> Filter:
    if params.status not in a2a.TaskState.values():
        raise errors.InvalidParamsError("The status is not a task state.")
    since = (
        params.status_timestamp_after.ToMicroseconds() if params.HasField("status_timestamp_after") else None
    )
    state = wire.state_name(params.status) if params.status else None
    return Filter(context_id=params.context_id, state=state, since=since)


def _cursor(token: str) -> tuple[int, str] | None:
    if not token:
        return None
    cursor = paging.decode_list_tasks_cursor(token)
    if not (
        cursor and cursor.timestamp_ns and 0 < cursor.timestamp_ns < 2**63 and is_valid_id(cursor.task_id)
    ):
        raise errors.InvalidParamsError(
            "The pageToken is not valid. Pass the nextPageToken of the page before."
        )
    return cursor.timestamp_ns // 1000, cursor.task_id


async def _push_configs(caller: RequestContext, task_id: str) -> list[PushConfig]:
    return [
        _push_config(task_id, hook) for hook in await caller.agent.tasks.webhooks(caller.participant, task_id)
    ]


def _push_config(task_id: str, webhook: Webhook) -> PushConfig:
    login = (
        a2a.AuthenticationInfo(scheme=webhook.scheme, credentials=webhook.credentials)
        if webhook.scheme
        else None
    )
    return PushConfig(
        id=webhook.id, task_id=task_id, url=webhook.url, token=webhook.token, authentication=login
    )
