"""The ways in which servers depart from the API that they speak, and how each one says so.

When a server rejects a request in words that name a quirk, the request is written again to allow for it.
"""

import re
from enum import Flag, auto


class Quirk(Flag):
    NO_STREAM_OPTIONS = auto()
    """It refuses the option that asks for token counts. Mistral, some Azure deployments."""
    MAX_COMPLETION_TOKENS = auto()
    """It refuses `max_tokens`, the only name that local servers know. OpenAI's reasoning models."""
    NO_EFFORT = auto()
    """The model has no reasoning effort to set. Claude Haiku, OpenAI's models that do not reason."""
    NO_ADAPTIVE_THINKING = auto()
    """Older Claude models."""
    NO_NULL_CONTENT = auto()
    """A turn that has only calls needs an empty string as its text, which other servers refuse."""
    PLAIN_PARAMETER_NAMES = auto()
    """It refuses a tool with a parameter such as `$top`. Claude, also behind a gateway."""
    SHORT_CALL_IDS = auto()
    """Every call id must be nine letters or digits, even one that the server made. Mistral's models."""
    NO_USER_AFTER_TOOL = auto()
    """The model must speak between a tool's result and the user. Mistral, many chat templates."""
    REASONING_IN_EVERY_TURN = auto()
    """It wants `reasoning_content` also in turns that it did not write. DeepSeek, Kimi."""
    SIGNATURE_ON_EVERY_CALL = auto()
    """It wants a thought signature also on calls that it did not make. Gemini."""
    NO_REASONING_BACK = auto()
    """It refuses the fields that carry earlier reasoning. Cerebras, Groq."""
    NO_OUTPUT_SCHEMA = auto()
    """It has no structured output, or none for this schema or beside tools. Older models, Groq, Gemini."""
    SCHEMA_BLOCKS_TOOLS = auto()
    """It may hold every reply to the schema, so that no tool can be called. Ollama, vLLM."""
    STALE_REASONING = auto()
    """It cannot read this conversation's earlier reasoning, as after the key moved to another account."""


WITHOUT_REASONING = Quirk.NO_REASONING_BACK | Quirk.STALE_REASONING

_UNKNOWN = r"(unsupported|not supported|unknown|unrecognized|not permitted|not allowed)"
_REASONING = r"(\breasoning(_content|_details)?\b(?![. ]effort)|encrypted.content)"
_SIGNS = {
    Quirk.NO_STREAM_OPTIONS: r"stream_options|include_usage",
    Quirk.MAX_COMPLETION_TOKENS: r"max_completion_tokens\W+instead",
    Quirk.NO_OUTPUT_SCHEMA: r"response.(format|mime)|json.(schema|mode)|structured.output|grammar"
    r"|(text|output(_config)?).format",
    Quirk.NO_EFFORT: r"not support (the effort parameter|reasoning.effort|thinking)"
    r"|(unsupported parameter|unrecognized request argument supplied)\W+reasoning.effort",
    Quirk.NO_ADAPTIVE_THINKING: r"adaptive",
    Quirk.NO_NULL_CONTENT: r"\bcontent\b.{0,60}(null|none|valid string|be a string)",
    Quirk.PLAIN_PARAMETER_NAMES: r"property keys should match",
    Quirk.SHORT_CALL_IDS: r"call.id.{0,120}length of 9",
    Quirk.NO_USER_AFTER_TOOL: r"role .user. after role .tool|roles must alternate",
    Quirk.REASONING_IN_EVERY_TURN: r"missing\W+reasoning_content"
    r"|reasoning_content.{0,40}(missing|passed back)",
    Quirk.SIGNATURE_ON_EVERY_CALL: r"missing a \W?thought.signature",
    Quirk.NO_REASONING_BACK: rf"{_REASONING}.{{0,40}}{_UNKNOWN}|{_UNKNOWN}.{{0,40}}{_REASONING}",
    Quirk.STALE_REASONING: rf"signature|{_REASONING}",
}


def quirks_named_in(complaint: str) -> list[Quirk]:
    """The likeliest comes first."""
    return [quirk for quirk, sign in _SIGNS.items() if re.search(sign, complaint, re.IGNORECASE)]
