"""Turns what a provider says went wrong into a `ModelError`: retry, compact or give up."""

import json
import re

from pydantic import JsonValue

from tiny_harness.agent.models.json_fields import list_at, mended, object_at, object_in, objects_at, text_at
from tiny_harness.agent.models.protocol import ContextTooLong, ModelError
from tiny_harness.retry_after import retry_after_in_words
from tiny_harness.telemetry.redaction import redact

_MAX_SHOWN = 500
_MAX_SEARCHED = 4000


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_TOO_LONG = _any_of(
    r"context.(length|window|size|limit|overflow|too.large)",
    r"\b(prompt|input|conversation)( is)? too (long|large)",
    r"maximum (allowed )?(model|prompt|input) length|reduce the length of the messages",
    r"\b(prompt|input|total) (tokens?|length).{0,40}exceed",
    r"exceed.{0,40}(model|input) token limit",
)
_THROTTLED = _any_of(r"rate.?limit|too.many.requests|throttl|tokens per (min|hour|day)")
_NEVER_FITS = _any_of(r"request too large")
"""More than a whole minute's allowance of tokens, so waiting would not help."""
_SPENT = _any_of(
    r"insufficient.(quota|balance)|exceeded_current_quota",
    r"credit balance is too low|reached your specified.{0,20}usage limits",  # Anthropic
)
_UNREADABLE_CALL = _any_of(
    r"tool_use_failed|output_parse_failed|malformed.function.call|pars(e|ing) (the )?(tool|function).call"
)
_FILTERED = _any_of(
    r"content.(filter|policy|management)|usage polic|(bio|cyber)_policy|was flagged",
    r"data.?inspection.?failed|content exists risk",  # Alibaba, DeepSeek
)
_LASTING = _any_of(r"invalid|bad.?request|authentication|permission|not.found|billing|policy|mismatch")
_NEEDS_RESPONSES = _any_of(r"/responses\b|responses api|tools with reasoning")
_ABOUT_A_FILE = _any_of(r"image|jpeg|\bpng\b|multi.?modal|mmproj|vision|\bpdf\b|\bfile\b|document")
_CURES = {
    401: "Check the key that api_key_env names.",
    403: "Check that the key may use this model.",
    404: "Check model and base_url.",
}


class Filtered(ModelError):
    """A content filter stopped the prompt. That is a refusal, though it came as an error."""


class QuotaSpent(ModelError):
    """The account has no credit left. Trying again is no use, but a fallback may answer."""


class Rejected(ModelError):
    """The server objects to something in the request. Another form of it may pass."""

    def __init__(self, message: str, complaint: str, *, retryable: bool) -> None:
        super().__init__(message, retryable=retryable)
        self.complaint = complaint


def failure(body: JsonValue, status: int = 200) -> ModelError:
    """`status` is 200 for an error that arrived inside the stream."""
    codes, detail = _cause(body)
    if status == 200:
        status = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), status)
    verb = "reported an error" if status == 200 else f"answered {status}"
    reason = shown(detail or " ".join(codes)) or "no reason given"
    message = f"The model provider {verb}: {reason}. {_CURES.get(status, '')}".rstrip()
    said = " ".join([*codes, *detail[:_MAX_SEARCHED].split()])

    if _UNREADABLE_CALL.search(said):  # First, as it may quote the model, which can say anything.
        return ModelError(message, retryable=True)
    if status == 413 or _NEVER_FITS.search(said):
        return ContextTooLong(message)
    if _SPENT.search(said) or status == 402:
        return QuotaSpent(message)
    if status == 401:
        return ModelError(message)
    if status == 429 or _THROTTLED.search(said):
        return ModelError(message, retryable=True, retry_after=retry_after_in_words(said))
    if _TOO_LONG.search(said):
        return ContextTooLong(message)
    if status < 500 and _FILTERED.search(said):
        return Filtered(message)
    # A server that began to stream had accepted the request, so an unknown error there is likely to pass.
    passing = (
        status in (408, 409) or status >= 500 or (status == 200 and not _LASTING.search(" ".join(codes)))
    )
    if status in (200, 400, 415, 422, 500):
        return Rejected(message, said, retryable=passing)
    return ModelError(message, retryable=passing)


def may_be_about_a_file(error: ModelError) -> bool:
    """A server may refuse one for its kind, its size or its content, and often does not say which."""
    is_unexplained = isinstance(error, Rejected) and not error.retryable
    is_named = bool(_ABOUT_A_FILE.search(str(error))) and (isinstance(error, Rejected) or not error.retryable)
    return is_unexplained or is_named or isinstance(error, ContextTooLong)


def asks_for_responses(error: ModelError) -> bool:
    """Whether the server says that only the Responses API can do what was asked."""
    return not error.retryable and bool(_NEEDS_RESPONSES.search(str(error)))


def connection_failure(error: Exception, host: str) -> ModelError:
    reason = shown(str(error)) or type(error).__name__
    return ModelError(f"The connection to the model provider at {host} failed: {reason}.", retryable=True)


def shown(text: str) -> str:
    """A server's words, fit for a message. Redacted before they are cut, or part of a key could be left."""
    return " ".join(redact(mended(text)).split())[:_MAX_SHOWN].rstrip(".")


def _cause(body: JsonValue, depth: int = 0) -> tuple[list[str], str]:
    """An error's codes and its words, from inside however many wrappers gateways have put around it."""
    if isinstance(body, str):
        body = object_in(body.strip().removeprefix("[").removesuffix("]")) or body  # Gemini sends a list
    if not isinstance(body, dict) or depth > 8:
        return [], body if isinstance(body, str) else json.dumps(body) if body else ""
    codes = [str(body[key])[:100] for key in ("code", "status_code", "type", "param") if body.get(key)]
    # A validation error also quotes the request, whose words must not be taken for the server's.
    words = [
        f"{'.'.join(map(str, list_at(problem, 'loc')))}: {text_at(problem, 'msg')}"
        for problem in objects_at(body, "detail")
    ]
    inner = body.get("error") or body.get("message") or (None if words else body.get("detail"))
    also = text_at(body, "message") if isinstance(body.get("error"), str) else ""
    for part in filter(None, (inner, also, object_at(body, "metadata").get("raw"))):  # OpenRouter has `raw`
        more_codes, more_words = _cause(part, depth + 1)
        codes += more_codes
        words.append(more_words)
    if not codes and not words and body:
        return [], json.dumps(body, ensure_ascii=False)
    return codes, ": ".join(filter(None, words))
