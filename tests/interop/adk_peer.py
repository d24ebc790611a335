"""An agent on Google's ADK, served over A2A. Its arguments are a ledger, "old" or "new", and a socket.

It refunds each number in the request, after a confirmation, and adds the number to the ledger file.
ADK has two executors, which put the same events into different messages.
"""

import re
import socket
import sys

import uvicorn
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool
from google.genai.types import Content, Part

ledger, executor, descriptor = sys.argv[1:]


def refund(amount: int) -> str:
    """Pay money back."""
    with open(ledger, "a") as file:
        print(int(amount), file=file)
    return f"Refunded {int(amount)}."


class Scripted(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts
        if results := [part.function_response.response for part in last if part.function_response]:
            parts = [Part(text=" ".join(str(*result.values()) for result in results))]
        elif amounts := re.findall(r"\d+", last[0].text):
            parts = [Part.from_function_call(name="refund", args={"amount": int(n)}) for n in amounts]
        else:
            parts = [Part(text="Hello from ADK.")]
        thought = Part(text="Let me think.", thought=True)
        yield LlmResponse(content=Content(role="model", parts=[thought, *parts]))


listener = socket.socket(fileno=int(descriptor))
tools = [FunctionTool(refund, require_confirmation=True)]
app = to_a2a(
    LlmAgent(name="payouts", model=Scripted(model="scripted"), tools=tools),
    host="127.0.0.1",
    port=listener.getsockname()[1],
    agent_executor_factory=lambda runner: A2aAgentExecutor(
        runner=runner, force_new_version=executor == "new"
    ),
)
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
