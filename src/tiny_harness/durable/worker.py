"""An agent's Temporal worker."""

import functools
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import anyio
from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from tiny_harness.agent.agent import MAX_RUNNERS, Agent
from tiny_harness.durable.activities import PULSE_SECONDS, Activities, Fire
from tiny_harness.durable.dispatcher import Dispatcher
from tiny_harness.durable.workflows import FiringWorkflow, HeartbeatWorkflow, TaskWorkflow
from tiny_harness.errors import HarnessError
from tiny_harness.runner.runners import Runners

_ACTIVITIES = MAX_RUNNERS + 100
"""One to watch each runner, and some to spare for the tasks that wait for one."""
_CACHED_WORKFLOWS = 200
_LAST_WRITES_SECONDS = 2


@functools.cache
def _workflow_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2, thread_name_prefix="tiny-harness-workflow")


def build_worker(
    client: Client, agent: Agent, runners: Runners, dispatcher: Dispatcher, fire: Fire
) -> Worker:
    activities = Activities(agent, runners, dispatcher, fire)
    return Worker(
        client,
        task_queue=agent.settings.task_queue,
        workflows=[TaskWorkflow, HeartbeatWorkflow, FiringWorkflow],
        activities=[
            activities.glance,
            activities.step,
            activities.call,
            activities.heartbeat,
            activities.fire,
        ],
        # The workflows see only ids and import nothing of ours, so the sandbox would only cost time.
        workflow_runner=UnsandboxedWorkflowRunner(),
        workflow_task_executor=_workflow_threads(),
        build_id="tiny-harness",  # The default hashes every loaded module.
        max_cached_workflows=_CACHED_WORKFLOWS,
        max_concurrent_activities=_ACTIVITIES,
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(4),
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        max_heartbeat_throttle_interval=timedelta(seconds=PULSE_SECONDS),
        graceful_shutdown_timeout=timedelta(
            seconds=agent.settings.server.stop_timeout + _LAST_WRITES_SECONDS
        ),
    )


async def run_worker(worker: Worker, dispatcher: Dispatcher, stopping: anyio.Event) -> None:
    """Work until `stopping`, then let running activities finish. Cancel it only to give up on them."""

    async def drain() -> None:
        await stopping.wait()
        await dispatcher.finish()  # A workflow that is being started is handed straight to this worker.
        await worker.shutdown()

    async with anyio.create_task_group() as group:
        group.start_soon(drain)
        try:
            await worker.run()
        except Exception as error:
            raise HarnessError(f"The Temporal worker failed: {error.__cause__ or error}") from None
