"""The token that `[mcp.NAME] token_from` gives for one call, and how it is kept out of all text."""

import copy
import json
import re
import traceback
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

import anyio.to_thread

from tiny_harness.agent.tools.tool import ToolError, ToolUse
from tiny_harness.concurrency import OutOfTime, Threads
from tiny_harness.config.imports import import_function
from tiny_harness.config.settings import Settings
from tiny_harness.errors import ConfigError
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.redaction import REDACTED

logger = get_logger(__name__)

_THREADS = 32
_FIT_FOR_A_HEADER = re.compile(r"[!-~]+")
_SHORTEST_IN_JSON = 8


class Token:
    """It removes itself from text, because the process's set of secrets would keep it for good."""

    def __init__(self, value: str) -> None:
        self.value = value
        escaped = json.dumps(value)[1:-1]
        # PHP escapes a slash in JSON, and .NET a plus sign.
        in_json = (escaped, escaped.replace("/", "\\/"), escaped.replace("+", "\\u002B"))
        spellings = {value, quote(value), quote(value, safe=""), *in_json}
        self._spellings = sorted(spellings, key=len, reverse=True)

    def redact(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, REDACTED)
        return text

    def redact_json(self, text: str) -> str:
        """A very short token is left in, as it may be a part of the message's structure, such as "id"."""
        return self.redact(text) if len(self.value) >= _SHORTEST_IN_JSON else text


class TokenSource:
    def __init__(self, server: str, function: Callable[[ToolUse], object], seconds: float) -> None:
        self._server = server
        self._function = function
        self._threads = Threads(_THREADS, seconds)

    async def token_for(self, use: ToolUse) -> Token:
        """Every failure is a plain `ToolError`, since the call has not been sent."""
        try:
            # A copy, so that what is sent is exactly what was validated and approved.
            value = await self._threads.run(partial(self._function, copy.deepcopy(use)))
        except ToolError as error:
            raise ToolError(f"The tool did not run. {error}") from None
        except OutOfTime:
            problem = f"gave no answer within {self._threads.seconds:g} s, which is [tools] timeout"
        except (Exception, SystemExit) as error:
            # Its text may quote a token that is not known here, so only its type and place are told.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"raised {type(error).__name__} at {frame.filename}, line {frame.lineno}"
        else:
            if isinstance(value, str) and _FIT_FOR_A_HEADER.fullmatch(value):
                return Token(value)
            problem = (
                f"returned a {type(value).__name__} that is not a token. It must return a non-empty "
                'string of printable ASCII, with no "Bearer", space or line break'
            )
        logger.error("[mcp.%s] token_from %s.", self._server, problem)
        raise ToolError(f"The tool did not run: getting a token for MCP server {self._server} failed.")


async def load_token_source(server: str, reference: str, agent: Settings) -> TokenSource:
    try:
        load = partial(import_function, reference, takes="a ToolUse")
        function = await anyio.to_thread.run_sync(load, abandon_on_cancel=True)
    except ConfigError as error:
        label = agent.label_of("mcp", server, "token_from")
        raise ConfigError(f"{label}: [mcp.{server}] token_from: {error}") from error
    return TokenSource(server, function, agent.tools.timeout)
