"""What a server's reason for stopping means. All APIs share this, as gateways pass on any word."""

import re
from typing import Literal

from tiny_harness.agent.models.failures import shown
from tiny_harness.agent.models.protocol import ContextTooLong, ModelError

_DONE = {"stop", "end_turn", "stop_sequence", "eos", "eos_token", "end", "complete", "completed", "normal"}
_CALLING = {"tool_calls", "tool_call", "tool_use", "function_call"}
_CUT_OFF = {"length", "max_tokens", "max_output_tokens"}
_NONE = {"", "null", "none"}
_BREAKDOWN = re.compile(r"malformed|unexpected|error|abort", re.IGNORECASE)
_WINDOW_FULL = {"model_context_window_exceeded", "model_length"}
_REFUSED = {
    *("refusal", "content_filter"),
    *("safety", "recitation", "blocklist", "prohibited_content", "spii"),  # Gemini
    *("content_filtered", "guardrail_intervened"),  # Bedrock
    "sensitive",  # Z.ai
}


def ending(reason: str, *, has_calls: bool) -> Literal["done", "cut_off", "refused"]:
    """Only a reason that is known to mean so is "done". A reply that ended any other way is tried again."""
    word = _word(reason)
    if word in _DONE or (word in _CALLING and has_calls):
        return "done"
    if word in _CUT_OFF:
        return "cut_off"
    if word in _REFUSED:
        return "refused"
    if word in _WINDOW_FULL:
        raise ContextTooLong("The model's context window filled up while it was answering.")
    if word in _CALLING:
        raise ModelError("The model stopped to call a tool, but its provider sent no call.", retryable=True)
    if word:
        raise ModelError(f"The model's reply was interrupted: {shown(reason)}.", retryable=True)
    raise ModelError("The model provider's stream ended before the reply did.", retryable=True)


def later_reason(first: str, second: str) -> str:
    """Gateways close every stream with a "stop" of their own, which must not hide an earlier reason."""
    may_change = _word(first) in ("", *_DONE) or (_word(first) in _CALLING and _word(second) not in _DONE)
    return second if _word(second) not in _NONE and may_change else first


def is_breakdown(native_reason: str) -> bool:
    """OpenRouter calls some of these "stop". Its providers' good reasons are too many to list."""
    return bool(_BREAKDOWN.search(native_reason))


def _word(reason: str) -> str:
    """Gemini writes "content_filter: SAFETY"."""
    return reason.partition(":")[0].lower()
