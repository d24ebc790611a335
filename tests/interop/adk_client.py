"""Google's ADK as a client. Run with an agent's URL, "stream" or "block", and the messages of one session.

For each message it prints a JSON list: the texts that an app on ADK would show as whole answers.
"""

import asyncio
import json
import sys

import httpx
from a2a.client import ClientConfig, ClientFactory
from google.adk.agents.remote_a2a_agent import AGENT_CARD_WELL_KNOWN_PATH, RemoteA2aAgent
from google.adk.runners import InMemoryRunner
from google.genai.types import Content, FunctionResponse, Part


async def main(url, mode, *messages):
    async with httpx.AsyncClient(headers={"X-Participant-Id": "alice"}, timeout=60, trust_env=False) as http:
        factory = ClientFactory(ClientConfig(streaming=mode == "stream", httpx_client=http))
        card = url.rstrip("/") + AGENT_CARD_WELL_KNOWN_PATH
        runner = InMemoryRunner(RemoteA2aAgent("desk", card, httpx_client=http, a2a_client_factory=factory))
        session = await runner.session_service.create_session(app_name=runner.app_name, user_id="alice")
        question = None
        for text in messages:
            part, shown = Part(text=text), []
            if question:  # ADK shows a task's request as a call, which the app must answer.
                answer = FunctionResponse(id=question.id, name=question.name, response={"result": text})
                part, question = Part(function_response=answer), None
            message = Content(role="user", parts=[part])
            async for event in runner.run_async(user_id="alice", session_id=session.id, new_message=message):
                if event.error_message:
                    sys.exit(event.error_message)
                if event.content and not event.partial:
                    shown += [part.text for part in event.content.parts if part.text and not part.thought]
                for question in event.get_function_calls():
                    shown += question.args.values()
            print(json.dumps(shown))


asyncio.run(main(*sys.argv[1:]))
