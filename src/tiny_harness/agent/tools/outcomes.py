"""What a failed MCP call says about its effect. Unless it shows that the tool did not run, it is unknown."""

import re

import httpx2
from mcp import types
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from tiny_harness.agent.tools.http import BadStatus
from tiny_harness.agent.tools.tool import OutcomeUnknown, ToolError, ToolUnavailable

_REFUSED_STATUSES = (400, 401, 403, 405, 406, 413, 415, 422)
# Not INVALID_REQUEST: the SDK also reports a 202 or a web page in place of the result with that code.
_REFUSED_CODES = (
    types.METHOD_NOT_FOUND,
    types.INVALID_PARAMS,
    types.HEADER_MISMATCH,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
    types.URL_ELICITATION_REQUIRED,
)
_INTERRUPTED_CODES = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR)
# SDKs and proxies turn their own failures into a tool's error, and then only the words are left to go by.
_MAY_HAVE_RUN = re.compile(
    r"""
    # Relayed from further on.
    MCP\ error\ -32(000|001|603)
    # It stopped waiting. The word alone may also be an argument's name.
    | timed.?out | deadline.exceeded | time-?out(?!\W*(must|should|is|cannot|input|field|parameter)\b)
    # It lost the answer.
    | connection.?(was\ )?(closed|reset|lost|aborted|broken|error) | ECONN(RESET|ABORTED) | disconnected
    | EPIPE | broken.?pipe | socket\ hang\ up | \bEOF\b | fetch\ failed | network\ error
    # A server behind it failed.
    | bad\ gateway | service\ unavailable | internal\ (server\ )?error
    | (http|status|code)\W{0,3}(408|5\d\d)\b
    # It refused its own result.
    | output\ validation | invalid\ (structured\ content|tools/call\ result) | has\ an\ output\ schema
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PREFACE = re.compile(r"Error (executing|calling) tool \S+")
"""All that the Python SDKs tell of a crash."""


def kind_of_failure(error: MCPError, harmless_to_repeat: bool) -> type[ToolError]:
    match error:
        case MCPError(__cause__=BadStatus(status=429)) | SessionNotFoundError():
            return ToolUnavailable
        case MCPError(__cause__=BadStatus(status=status)):
            return ToolError if status in _REFUSED_STATUSES else OutcomeUnknown
        case MCPError(__cause__=httpx2.ConnectError() | httpx2.ConnectTimeout() as cause):
            # A GET is an attempt to resume the answer, so the call itself had arrived.
            return ToolUnavailable if cause.request.method == "POST" else OutcomeUnknown
        case MCPError(code=code) if code in _INTERRUPTED_CODES:
            return OutcomeUnknown
        case MCPError(code=code) if code in _REFUSED_CODES:
            return kind_of_tool_error(error.message, harmless_to_repeat)
        case _:
            # Many servers report "not found" this way, which the model should read without any retries.
            return ToolError if harmless_to_repeat else OutcomeUnknown


def kind_of_tool_error(text: str, harmless_to_repeat: bool) -> type[ToolError]:
    """A tool's own error is believed, unless it gives no reason or one that leaves the effect open."""
    in_doubt = not _PREFACE.sub("", text).strip() or _MAY_HAVE_RUN.search(text, 0, 10_000)
    return OutcomeUnknown if in_doubt and not harmless_to_repeat else ToolError
