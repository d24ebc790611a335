"""OpenAI's Chat Completions, where the agent is the model."""

from starlette.routing import Route

from tiny_harness.web.protocols import Protocol
from tiny_harness.web.protocols.openai.routes import addressees, chat_completions, error, model, models

PROTOCOL = Protocol(
    "OpenAI",
    "/v1",
    [
        Route("/v1/models", models),
        Route("/v1/models/{id}", model),
        Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    ],
    error,
    addressees,
)
