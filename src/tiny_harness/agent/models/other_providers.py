"""`[model] name`: any provider that pydantic-ai has, through its direct API. Importing this is slow."""

import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Literal, cast

import anyio
from pydantic_ai import exceptions, messages
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model as Client
from pydantic_ai.models import ModelRequestParameters, infer_model
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings as Options
from pydantic_ai.tools import ToolDefinition

from tiny_harness.agent.models import other_messages
from tiny_harness.agent.models.endings import ending
from tiny_harness.agent.models.failures import Filtered, QuotaSpent, failure, shown
from tiny_harness.agent.models.files import ask_with_readable_files
from tiny_harness.agent.models.history import History
from tiny_harness.agent.models.output import Output, TooMuch
from tiny_harness.agent.models.parameters import PlainParameters
from tiny_harness.agent.models.protocol import ContextTooLong, Model, ModelError, ModelRequest
from tiny_harness.agent.models.provider import CONNECT_SECONDS, LONGEST_CALL, storable
from tiny_harness.agent.models.quirks import Quirk, quirks_named_in
from tiny_harness.agent.models.structured import schema_to_send
from tiny_harness.config.models import ModelSettings
from tiny_harness.errors import ConfigError
from tiny_harness.task.transcript import Reply
from tiny_harness.telemetry.redaction import add_secrets

_AWS_SECRETS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK")
_BEDROCK = "bedrock:"
_LASTING = (exceptions.UserError, exceptions.ModelRequestRejectedError)
_PASSING = (
    exceptions.ModelRateLimitError,
    exceptions.ModelUnavailableError,
    exceptions.ModelServerError,
    exceptions.ModelConnectionError,
)


class OtherProvider:
    """Building one blocks: it imports the provider's SDK, which may look for credentials."""

    def __init__(self, where: str, settings: ModelSettings, headers: Mapping[str, str]) -> None:
        os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
        self._settings, self._headers = settings, headers
        self._clients = {
            name: _client(where, name, settings) for name in (settings.default_model, *settings.models)
        }

    @asynccontextmanager
    async def connected(self) -> AsyncGenerator[Model]:
        async with AsyncExitStack() as stack:
            for client in self._clients.values():
                await stack.enter_async_context(client)
            yield self

    async def __call__(self, request: ModelRequest) -> Reply:
        longest = max(LONGEST_CALL, self._settings.timeout)
        with anyio.move_on_after(longest):
            try:
                return await ask_with_readable_files(self._ask_with_or_without_schema, request)
            except Filtered as error:
                return Reply(str(error), stop="refused")
        raise ModelError(f"The model was still answering after {longest:g} s.", retryable=True)

    async def _ask_with_or_without_schema(self, request: ModelRequest) -> Reply:
        """A provider takes only some schemas. The instructions have it too, and the answer is checked."""
        client = self._clients[request.model or self._settings.default_model]
        schema = schema_to_send(request, Quirk.SCHEMA_BLOCKS_TOOLS)
        if schema and client.profile.get("supports_json_schema_output"):
            try:
                return await self._ask(replace(request, output_schema=schema))
            except ModelError as error:
                if error.retryable or Quirk.NO_OUTPUT_SCHEMA not in quirks_named_in(str(error)):
                    raise
        return await self._ask(replace(request, output_schema=None))

    async def _ask(self, request: ModelRequest) -> Reply:
        name = request.model or self._settings.default_model
        # Claude is among these models, so its rules for names and for earlier reasoning are kept.
        parameters = PlainParameters(request.tools)
        request = parameters.applied(request)
        empty = History(request, api="pydantic_ai", model=name, binds_prefix=True, quirks=Quirk(0))
        history = empty.extended(request.messages)
        output = Output(request.emit, self._settings.max_output_tokens)
        try:
            response = await self._stream(name, request, history, output)
        except TooMuch:
            return output.cut_off()
        except (exceptions.AgentRunError, exceptions.UserError) as error:
            raise _as_our_error(error) from None
        reply = other_messages.read(response, output.finish(), _stop(response))
        reply = parameters.undone(storable(reply))
        return replace(reply, opaque=history.seal(reply.opaque))

    async def _stream(
        self, name: str, request: ModelRequest, history: History, output: Output
    ) -> messages.ModelResponse:
        client, timeout = self._clients[name], self._settings.timeout
        parameters = _parameters(request)
        prompt = client.prepare_messages(other_messages.write(history.turns), parameters)
        with anyio.move_on_after(timeout) as silence:
            async with model_request_stream(
                client,
                prompt,
                model_settings=self._options(name, request.effort),
                model_request_parameters=parameters,
                instrument=False,
            ) as stream:
                async for event in stream:
                    silence.deadline = anyio.current_time() + timeout
                    other_messages.take(event, output)
                return stream.get()
        raise ModelError(f"The model timed out. Its timeout setting is {timeout:g} s.", retryable=True)

    def _options(self, name: str, chosen_effort: str | None) -> Options:
        """The SDK must not retry: the step does, and a fallback is to take over at once."""
        settings, effort = self._settings, chosen_effort or self._settings.reasoning_effort
        body = "bedrock_additional_model_requests_fields" if name.startswith(_BEDROCK) else "extra_body"
        options: dict[str, object] = {
            "max_retries": 0,
            "timeout": settings.timeout,
            "cache": True,
            "max_tokens": settings.max_output_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "thinking": False if effort == "none" else effort,
            "extra_headers": dict(self._headers) or None,
            body: settings.extra_body or None,
        }
        unsupported = self._clients[name].unsupported_settings
        return cast(Options, {k: v for k, v in options.items() if v is not None and k not in unsupported})


def _client(where: str, name: str, settings: ModelSettings) -> Client:
    try:
        client = _bedrock(name, settings) if name.startswith(_BEDROCK) else infer_model(name)
    except Exception as error:  # Each SDK has errors of its own for a missing package, key or region.
        raise ConfigError(f"{where} cannot use {name}: {shown(str(error))}.") from None
    variables = (*_AWS_SECRETS, *(client.provider.credential_env_vars if client.provider else ()))
    add_secrets(filter(None, map(os.environ.get, variables)))
    if settings.extra_body and "extra_body" in client.unsupported_settings and not name.startswith(_BEDROCK):
        raise ConfigError(f"{where} has extra_body, which cannot be sent to {name}. Remove it.")
    return client


def _bedrock(name: str, settings: ModelSettings) -> Client:
    """Only the client can be told not to retry, and how long to wait."""
    import boto3  # pyright: ignore[reportMissingTypeStubs]
    from botocore.config import Config  # pyright: ignore[reportMissingTypeStubs]
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    config = Config(
        retries={"total_max_attempts": 1},
        read_timeout=settings.timeout,
        connect_timeout=min(CONNECT_SECONDS, settings.timeout),
        max_pool_connections=32,
    )
    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
    provider = BedrockProvider(bedrock_client=session.client("bedrock-runtime", config=config))  # pyright: ignore[reportUnknownMemberType, reportUnknownArgumentType]
    return BedrockConverseModel(name.removeprefix(_BEDROCK), provider=provider)


def _parameters(request: ModelRequest) -> ModelRequestParameters:
    instructions, schema = request.instructions.strip(), request.output_schema
    return ModelRequestParameters(
        output_mode="native" if schema else "text",
        output_object=OutputObjectDefinition(schema, name="answer") if schema else None,
        instruction_parts=[messages.InstructionPart(instructions)] if instructions else [],
        function_tools=[
            # Strict mode would make every optional parameter required.
            ToolDefinition(
                name=tool.name,
                description=tool.description,
                parameters_json_schema=tool.parameters,
                strict=False,
            )
            for tool in request.tools
        ],
    )


def _stop(response: messages.ModelResponse) -> Literal["done", "cut_off", "refused"]:
    """Not every provider's stream notices that it broke off, but then it has no reason for ending."""
    if (response.provider_details or {}).get("finish_reason") == "model_context_window_exceeded":
        return ending("model_context_window_exceeded", has_calls=False)
    reason = response.finish_reason if response.state == "complete" else None
    return ending(reason or "", has_calls=bool(response.tool_calls))


def _as_our_error(error: exceptions.AgentRunError | exceptions.UserError) -> ModelError:
    message = f"The model provider failed: {shown(error.message)}."
    if isinstance(error, exceptions.ContentFilterError):
        return Filtered(message)
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        return ContextTooLong(message)
    if isinstance(error, exceptions.ModelQuotaExceededError):
        return QuotaSpent(message)
    if isinstance(error, _PASSING):
        return ModelError(message, retryable=True, retry_after=min(error.retry_after or 0, 3600) or None)
    if isinstance(error, exceptions.ModelHTTPError) and error.status_code in (400, 402, 413, 422):
        return failure(str(error.body), error.status_code)
    is_lasting = isinstance(error, _LASTING) or (
        isinstance(error, exceptions.ModelHTTPError) and error.status_code < 500
    )
    return ModelError(message, retryable=not is_lasting)
