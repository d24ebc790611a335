"""The facts of a text: the ids, amounts and names that any rewording of it must keep."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from unicodedata import normalize

from pydantic import JsonValue
from pydantic_core import from_json

MAX_FACTS = 20
_LONGEST = 60
_NUMBER = re.compile(r"(?<![0-9.])(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?")
_CODE = re.compile(r"[0-9A-Za-z]+(?:[-./:,][0-9A-Za-z]+)*")
_NAME = re.compile(r"\b[A-Z][a-z]+(?: [A-Z][a-z]+)+\b")


def facts_in(text: str, sources: Iterable[str]) -> list[str]:
    """Those that the model took from what it was told, in the order of the text."""
    told = [*sources]
    everything = _Text("\n".join(told))
    codes = [code for code in _CODE.findall(text) if re.search("[0-9]", code)]
    candidates = {each for each in (*codes, *_NAME.findall(text)) if everything.mentions(each)}
    candidates.update(value for source in told for value in _values(source))
    rest, found = _folded(text), dict[str, int]()
    for fact in sorted((c for c in candidates if 1 < len(c) <= _LONGEST), key=lambda c: (-len(c), c)):
        if _folded(fact) in rest and (match := (pattern := _pattern(fact)).search(rest)):
            found[fact] = match.start()
            rest = pattern.sub(lambda match: "\0" * len(match[0]), rest)  # A part of it is no new fact.
    mentioned = _Text(text).mentions
    return [*filter(mentioned, sorted(found, key=found.__getitem__))][:MAX_FACTS]


def missing(facts: Iterable[str], text: str) -> list[str]:
    searched = _Text(text)
    return [fact for fact in facts if not searched.mentions(fact)]


def words_of(value: JsonValue) -> Iterator[str]:
    match value:
        case dict():
            yield from words_of([*value.values()])
        case list():
            yield from (word for item in value for word in words_of(item))
        case None | bool():
            pass
        case _:
            yield str(value)


class _Text:
    def __init__(self, text: str) -> None:
        self._text = _folded(text)
        self._numbers = {_value(number) for number in _NUMBER.findall(self._text)}

    def mentions(self, fact: str) -> bool:
        """Case and spacing make no difference, and 89 is 89.00."""
        if _NUMBER.fullmatch(fact) and not re.match("0[0-9]", fact):
            return _value(fact) in self._numbers
        return bool(_pattern(fact).search(self._text))


def _values(source: str) -> Iterator[str]:
    with suppress(ValueError):
        data: JsonValue = from_json(source)
        if isinstance(data, dict | list):
            yield from (word for word in words_of(data) if word.strip() and not _NUMBER.fullmatch(word))


def _pattern(fact: str) -> re.Pattern[str]:
    """Whole words, in scripts that have spaces between them."""
    text = _folded(fact)
    before = r"(?<![0-9a-z])" if re.match("[0-9a-z]", text) else ""
    after = r"(?![0-9a-z])" if re.search(r"[0-9a-z]\Z", text) else ""
    return re.compile(before + re.escape(text) + after)


def _folded(text: str) -> str:
    return " ".join(normalize("NFKC", text).casefold().split())


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
