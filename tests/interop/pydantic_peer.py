"""An agent on Pydantic AI, served by fasta2a. Its argument is a socket's descriptor.

It answers with all that it has been asked in the conversation. "Fail." makes it raise.
"""

import socket
import sys

import anyio
import uvicorn
from fasta2a.pydantic_ai import agent_to_a2a
from pydantic_ai import Agent, ModelResponse, TextPart, ThinkingPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel


async def answer(messages, info):
    asked = [p.content for message in messages for p in message.parts if isinstance(p, UserPromptPart)]
    if asked[-1] == "Fail.":
        raise RuntimeError("Told to fail.")
    if asked[-1] == "Slowly.":  # Longer than a parent stays on the first stream.
        await anyio.sleep(1.5)
    return ModelResponse([ThinkingPart("Let me think."), TextPart(f"You said: {' '.join(asked)}")])


async def stream(messages, info):
    for character in (await answer(messages, info)).parts[-1].content:
        yield character


listener = socket.socket(fileno=int(sys.argv[1]))
agent = Agent(FunctionModel(answer, stream_function=stream), name="echo")
app = agent_to_a2a(agent, url=f"http://127.0.0.1:{listener.getsockname()[1]}")
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
