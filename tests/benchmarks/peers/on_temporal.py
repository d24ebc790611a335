"""Pydantic AI on Temporal: a workflow, with an activity for each model call and tool call."""

from contextlib import asynccontextmanager

from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from tests.benchmarks.peers.pydantic_model import StreamedModel
from tests.benchmarks.tools import look_up


@workflow.defn
class Task:
    agent: Agent

    @workflow.run
    async def run(self, text: str) -> str:
        return (await self.agent.run(text)).output


@asynccontextmanager
async def running(model_url, address):
    async def run(task_id, text):
        return await client.execute_workflow(
            Task.run, text, id=task_id, task_queue="shop", request_eager_start=True
        )

    Task.agent = Agent(
        StreamedModel(model_url), name="shop", tools=[look_up], capabilities=[TemporalDurability()]
    )
    client = await Client.connect(address, plugins=[PydanticAIPlugin()])
    # Otherwise the sandbox would import this module again for each workflow.
    runner = SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules("tests"))
    async with Worker(
        client, task_queue="shop", workflows=[Task], plugins=[AgentPlugin(Task.agent)], workflow_runner=runner
    ):
        yield run
