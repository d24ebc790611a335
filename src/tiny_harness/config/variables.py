"""`${NAME}` and `${NAME:-default}`."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass

from tiny_harness.config.marks import Mark
from tiny_harness.config.secret_names import SECRET_NAME, looks_like_a_code, may_hold_a_secret

EXPANDING = (Mark.MODEL, Mark.URL, Mark.PUBLIC_URL, Mark.ADDRESS, Mark.NAMESPACE)

_REFERENCE = re.compile(r"\$\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>[^{}]*))?\}")
_PLACEHOLDER = re.compile(r"\b[0-9a-f]{8}\.([\w-]+)\.unset\.invalid\b")
_PLACEHOLDER_FORMS = {Mark.MODEL: "unset:{}", Mark.ADDRESS: "{}:1", Mark.NAMESPACE: "{}"}


@dataclass(frozen=True, repr=False)
class Expansion:
    text: str
    values: dict[str, str]
    """The variables that were set."""
    defaulted: list[str]
    """Those whose default was taken."""
    secrets: set[str]


def expand(template: str, mark: Mark, variable: Callable[[str], str | None]) -> Expansion:
    """Raises ValueError, worded to follow the key's name.

    If a variable is unset, the text is a placeholder that passes validation. So the other mistakes are found
    in the same run, and a command that has no use for the key works without it.
    """
    if "${" in _REFERENCE.sub("", template):
        raise ValueError('has a "${" that is not a variable. Write ${NAME} or ${NAME:-default}.')
    references = list(_REFERENCE.finditer(template))
    values = {each["name"]: value for each in references if (value := variable(each["name"]))}
    lacking = [each for each in references if each["name"] not in values]
    if unset := dict.fromkeys(each["name"] for each in lacking if each["default"] is None):
        # Equal templates get equal placeholders, so that two files still name the same server.
        host = f"{hashlib.sha256(template.encode()).hexdigest()[:8]}.{'-'.join(unset)}.unset.invalid"
        return Expansion(_PLACEHOLDER_FORMS.get(mark, "https://{}").format(host), {}, [], set())
    text = _REFERENCE.sub(lambda each: values.get(each["name"], each["default"]), template)
    secrets = _secrets_in(text, values) if mark is Mark.URL else set[str]()
    return Expansion(text, values, [each["name"] for each in lacking], secrets)


def unset_in(value: object) -> list[str]:
    """The variables that a placeholder stands for. Empty for a real value."""
    found = _PLACEHOLDER.search(value) if isinstance(value, str) else None
    return found[1].split("-") if found else []


def _secrets_in(url: str, values: dict[str, str]) -> set[str]:
    """Not every value is one: redacting "v1" or "production" would garble logs and tool results."""
    named = {value for name, value in values.items() if SECRET_NAME.search(name) or name.endswith("_KEY")}
    after_host = "".join(url.split("/", 3)[3:]) or url.partition("?")[2]
    parts = {part for part in re.split(r"[/?&=#;]", after_host) if looks_like_a_code(part)}
    parts |= {value for name, value in re.findall(r"[?&]([^=&]+)=([^&#]+)", url) if may_hold_a_secret(name)}
    return named | {part for part in parts if any(part in each or each in part for each in values.values())}
