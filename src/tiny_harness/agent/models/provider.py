"""A model behind an HTTP API: one streamed request a call. When to try again is the step's decision."""

import json
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from ssl import SSLContext
from urllib.parse import urlsplit

import anyio
import httpx2
from pydantic_core import to_json

from tiny_harness.agent.models import chat_completions
from tiny_harness.agent.models.dialect import Prompt
from tiny_harness.agent.models.endpoints import endpoint_of
from tiny_harness.agent.models.events import read_events
from tiny_harness.agent.models.failures import Filtered, Rejected, asks_for_responses, connection_failure
from tiny_harness.agent.models.files import ask_with_readable_files
from tiny_harness.agent.models.history import Histories, History
from tiny_harness.agent.models.json_fields import mended
from tiny_harness.agent.models.output import Output, TooMuch
from tiny_harness.agent.models.parameters import PlainParameters
from tiny_harness.agent.models.protocol import ContextTooLong, ModelError, ModelRequest
from tiny_harness.agent.models.quirks import Quirk, quirks_named_in
from tiny_harness.agent.models.structured import schema_to_send
from tiny_harness.config.addresses import is_loopback
from tiny_harness.config.document import Table, is_table
from tiny_harness.config.models import ProviderSettings
from tiny_harness.json_size import depth, punctuation
from tiny_harness.retry_after import retry_after
from tiny_harness.task.transcript import JsonObject, Reply, ToolCall, UserMessage
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

LONGEST_CALL = 1800
CONNECT_SECONDS = 10
_CLOSING_SECONDS = 1
_DEEPEST_KEPT = 100
"""The store could not read back JSON that nests twice as deep."""


@dataclass(frozen=True)
class _Written:
    """A request in the form that a server with these quirks takes."""

    quirks: Quirk
    body: bytes
    history: History
    parameters: PlainParameters


class Provider:
    """Building one blocks: it loads the certificates."""

    def __init__(self, settings: ProviderSettings, key: str | None, headers: Mapping[str, str]) -> None:
        self._settings = settings
        self._dialect, self._url, self._headers = endpoint_of(settings, key, headers)
        self._timeout = httpx2.Timeout(settings.timeout, connect=min(CONNECT_SECONDS, settings.timeout))
        self._quirks: dict[tuple[str, str | None], Quirk] = {}
        """By model and effort, so that what one conversation chose changes nothing for another."""
        self._histories = Histories()
        self._http = _http_client(self._url)
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p}
        self._options = {k: v for k, v in sampling.items() if v is not None} | settings.extra_body

    async def __call__(self, request: ModelRequest) -> Reply:
        longest = max(LONGEST_CALL, self._settings.timeout)
        with anyio.move_on_after(longest):
            try:
                ask = partial(self._ask, read_tokens=self._settings.max_output_tokens)
                return await ask_with_readable_files(ask, request)
            except Filtered as error:
                return Reply(str(error), stop="refused")
            except ModelError as error:
                if self._dialect is chat_completions and asks_for_responses(error):
                    raise ModelError(f'{error} Set api = "responses" under [openai].') from None
                unexplained = isinstance(error, Rejected) and not error.retryable
                if not unexplained or not await self._conversation_is_at_fault(request):
                    raise
                log.warning("the provider rejects this conversation, so it is compacted: %s", error)
                raise ContextTooLong(str(error)) from None
        raise ModelError(f"The model was still answering after {longest:g} s.", retryable=True)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _conversation_is_at_fault(self, request: ModelRequest) -> bool:
        """Whether the server takes the same request with one short message in place of the conversation.

        If it does, the conversation is too long or holds a turn that the server cannot read, whatever words
        the server used. Compacting cures both.
        """
        if len(request.messages) < 2:
            return False
        try:
            await self._ask(replace(request, messages=[UserMessage("Say OK.")]), read_tokens=0)
        except ModelError as error:
            if error.retryable:
                raise
            return False
        return True

    async def _ask(self, request: ModelRequest, read_tokens: int | None) -> Reply:
        """Allows for each quirk that the server names, and remembers those that led to a reply."""
        model = request.model or self._settings.model
        choice = (model, request.effort)
        known = self._quirks.get(choice, self._dialect.QUIRKS)
        written = self._write(request, model, known)
        just_for_now = Quirk.STALE_REASONING
        while True:
            output = Output(request.emit, read_tokens)
            try:
                reply = await self._post(written.body, output)
                break
            except Rejected as error:
                named = [] if output.has_text else quirks_named_in(error.complaint)
                for quirk in named:  # One that is named again was a wrong guess.
                    just_for_now |= quirk & written.quirks
                forms = (self._write(request, model, written.quirks | quirk) for quirk in named)
                if not (other := next((form for form in forms if form.body != written.body), None)):
                    raise
                written = other
        if learned := written.quirks & ~known & ~just_for_now:
            log.warning("requests for the model %s are adjusted from now on: %s", model, learned.name)
            self._quirks[choice] = self._quirks.get(choice, known) | learned
        _check_room(reply)
        reply = written.parameters.undone(storable(reply))
        return replace(reply, opaque=written.history.seal(reply.opaque))

    def _write(self, request: ModelRequest, model: str, quirks: Quirk) -> _Written:
        dialect, settings = self._dialect, self._settings
        parameters = PlainParameters(request.tools if Quirk.PLAIN_PARAMETER_NAMES in quirks else ())
        request = parameters.applied(request)
        empty = History(
            request, api=dialect.NAME, model=model, binds_prefix=dialect.BINDS_PREFIX, quirks=quirks
        )
        history = self._histories.filled(empty, request.messages)
        prompt = Prompt(
            model=model,
            instructions=request.instructions.strip(),
            turns=history.turns,
            tools=request.tools,
            effort=None if Quirk.NO_EFFORT in quirks else request.effort or settings.reasoning_effort,
            max_output_tokens=settings.max_output_tokens,
            quirks=quirks,
            output_schema=schema_to_send(request, quirks),
        )
        return _Written(quirks, to_json(_merged(dialect.write(prompt), self._options)), history, parameters)

    async def _post(self, body: bytes, output: Output) -> Reply:
        """The timeout is the socket's, so any bytes end a silence: also pings and comments."""
        try:
            async with self._http.stream(
                "POST", self._url, content=body, headers=self._headers, timeout=self._timeout
            ) as response:
                return await self._read(response, output)
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            message = f"The model timed out. Its timeout setting is {self._settings.timeout:g} s."
            raise ModelError(message, retryable=True) from None
        except (httpx2.RequestError, OSError) as error:
            raise connection_failure(error, urlsplit(self._url).netloc) from None

    async def _read(self, response: httpx2.Response, output: Output) -> Reply:
        async with aclosing(read_events(response, output)) as events:
            try:
                reply = await self._dialect.read(events, output)
            except TooMuch:
                return output.cut_off()
            except ModelError as error:
                error.retry_after = retry_after(response.headers) or error.retry_after
                raise
            # The connection is reused only if it was read to its end. Nothing there changes the reply.
            with anyio.move_on_after(_CLOSING_SECONDS), suppress(httpx2.RequestError, ModelError, TooMuch):
                async for _ in events:
                    pass
            return reply


def _merged(body: Table, options: Table) -> Table:
    """Tables merge, so that `reasoning = { summary = "auto" }` keeps the effort beside it."""
    return {**body} | {
        key: _merged(inner, value) if is_table(inner := body.get(key)) and is_table(value) else value
        for key, value in options.items()
    }


def _check_room(reply: Reply) -> None:
    """Some servers take a prompt that fills the window, and then have no room for one token."""
    usage = reply.usage
    if (
        reply.stop == "cut_off"
        and usage.input_tokens
        and not (usage.output_tokens or reply.text or reply.calls)
    ):
        raise ContextTooLong("The prompt filled the model's context window and left no room to answer.")


def storable(reply: Reply) -> Reply:
    """A stream can split a character in two, or end in half of one."""

    def whole(opaque: JsonObject | None) -> JsonObject | None:
        text = mended(json.dumps(opaque, ensure_ascii=False))
        return None if depth(punctuation(text.encode())) > _DEEPEST_KEPT else json.loads(text)

    calls = (
        ToolCall(mended(c.name), mended(c.arguments), mended(c.id), whole(c.opaque)) for c in reply.calls
    )
    return replace(reply, calls=tuple(calls), opaque=whole(reply.opaque))


def _http_client(url: str) -> httpx2.AsyncClient:
    """Each agent has a pool of its own, so that slow calls hold up no other agent."""
    return httpx2.AsyncClient(
        verify=_tls_context(),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=30),
        # A redirect or a proxy could carry the key off this host, unencrypted.
        follow_redirects=False,
        trust_env=not is_loopback(urlsplit(url).hostname or ""),
    )


@cache
def _tls_context() -> SSLContext:
    """Shared, as loading the certificates is most of what a client costs."""
    return httpx2.create_ssl_context()
