"""Removes secrets from text that leaves the process.

The set belongs to the process and only grows: one agent can come to hold another's secret (a shared proxy
echoes it), and a secret that was reloaded away may still be valid.
"""

import json
import re
import secrets
import threading
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus

REDACTED = "[redacted]"

TOKEN_PREFIX = "thtok_"
_SHORTEST = 4
_WORD_LIKE = 12
"""A shorter secret ("postgres", "test") is removed only where it stands alone, not from inside words."""

_OUR_TOKEN = re.compile(rf"{TOKEN_PREFIX}[\w-]+")
_BEARER = re.compile(r"(authorization\W{1,8})?bearer ([\w.~+/-]+=*)", re.IGNORECASE)
# pydantic cuts what it quotes, so half a secret would pass.
_QUOTED_INPUT = re.compile(r"(?<=input_value=).{1,200}?(?=, input_type=)")
# A quote ends a URL. In compact JSON, all between a URL and the next email address would go otherwise.
_URL_PASSWORD = re.compile(r'(://[^\s"/:@]*:)[^\s"/@]+@')

_lock = threading.Lock()
_forms: dict[str, re.Pattern[str] | None] = {}
"""Longest first, so that a secret which contains another goes whole. Replaced, never changed in place."""


def add_secrets(values: Iterable[str]) -> None:
    global _forms
    with _lock:
        forms = dict(_forms)
        for value in values:
            for form in _spellings(value.strip()):
                if len(form) >= _WORD_LIKE:
                    forms[form] = None
                elif len(form) >= _SHORTEST:
                    forms[form] = re.compile(rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])")
        _forms = {form: forms[form] for form in sorted(forms, key=len, reverse=True)}


def redact(text: str) -> str:
    """For logs, spans and errors, where removing too much does little harm."""
    return _QUOTED_INPUT.sub(REDACTED, _without_secrets(text, shortest_code=6, longest_word=15))


def redact_result(text: str) -> str:
    """For what a model acts on, where an amount or an order's number must not be taken for a secret."""
    return _without_secrets(text, shortest_code=20, longest_word=34)


def _without_secrets(text: str, shortest_code: int, longest_word: int) -> str:
    def bearer(found: re.Match[str]) -> str:
        # "Bearer" is an English word too. Outside a header, what follows it must look like a token.
        token = found[2]
        mixed = re.search("[a-z]", token) and re.search(r"\d|.[A-Z]", token)
        secret = found[1] or (mixed and len(token) >= shortest_code) or len(token) > longest_word
        return found[0].removesuffix(token) + REDACTED if secret else found[0]

    for form, alone in _forms.items():
        if form in text:
            text = alone.sub(REDACTED, text) if alone else text.replace(form, REDACTED)
    text = _BEARER.sub(bearer, _OUR_TOKEN.sub(REDACTED, text))
    return _URL_PASSWORD.sub(rf"\1{REDACTED}@", text)


def mint_token() -> str:
    """A random token that `redact` knows by its prefix, so the set does not grow with traffic."""
    return TOKEN_PREFIX + secrets.token_urlsafe(32)


def _spellings(secret: str) -> Iterator[str]:
    """The secret as it looks in a URL, a JSON string, a `repr` and base64."""
    raw = secret.encode(errors="surrogateescape")
    escaped = json.dumps(secret)[1:-1]
    yield from (secret, quote(raw), quote(raw, safe=""), quote_plus(raw))
    yield from (escaped, escaped.replace("/", "\\/"), json.dumps(escaped)[1:-1])
    yield from (repr(secret)[1:-1], repr(raw)[2:-1])
    # Inside a longer value, such as "user:secret", it may start at any of three offsets. Characters that
    # also depend on its neighbours are left out.
    for offset, first in enumerate((0, 2, 3)):
        for encode in (b64encode, urlsafe_b64encode):
            core = encode(bytes(offset) + raw)[first : (offset + len(raw)) * 4 // 3]
            if len(core) >= _WORD_LIKE:
                yield core.decode()
