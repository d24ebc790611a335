"""LangChain's standard agent on LangGraph, with a checkpoint in SQLite before each next step."""

from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from tests.benchmarks.tools import look_up


@asynccontextmanager
async def running(model_url, database):
    async def run(task_id, text):
        state = await agent.ainvoke(
            {"messages": [{"role": "user", "content": text}]},
            {"configurable": {"thread_id": task_id}},
            durability="sync",
        )
        return state["messages"][-1].text

    model = ChatOpenAI(model="instant", base_url=model_url, api_key="none", streaming=True)
    async with AsyncSqliteSaver.from_conn_string(database) as saver:
        agent = create_agent(model, [look_up], checkpointer=saver)
        yield run
