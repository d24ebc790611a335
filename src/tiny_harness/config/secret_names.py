"""Tells by its name or its looks whether something is a secret."""

import re

SECRET_NAME = re.compile(
    r"(?i)(^|[_-])(authorization|cookie|token|secret|password|(api|access|secret)[_-]?key)$"
)
GATEWAY_SECRET_NAME = re.compile(r"(?i)(^|[_-])(auth|(subscription|virtual|functions)[_-]?key)$")
"""What the gateways in front of models call theirs."""
API_KEY = re.compile(r"\b(sk-|gh[pousr]_|github_pat_|xox[abp]-)(?=[\w-]*[A-Za-z0-9]{20})")

_SECRET_WORD = re.compile(
    r"(?i)auth|bearer|cookie|credential|key(?![a-z])|passw|pwd|secret|token(?!s)|://[^/\s]{1,999}@"
)


def may_hold_a_secret(text: str) -> bool:
    """Errs towards yes: the text has a word such as "key", a URL with a user, or a long code with a digit."""
    return bool(_SECRET_WORD.search(text)) or looks_like_a_code(text)


def looks_like_a_code(text: str) -> bool:
    return any(re.search(r"\d|[A-Za-z]{20}", code) for code in re.findall(r"[\w+=-]{16,}", text))
