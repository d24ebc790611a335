"""The facts of a text: the ids, amounts and names that any rewording of it must keep."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import groupby
from unicodedata import normalize

from pydantic import JsonValue
from pydantic_core import from_json

MAX_FACTS = 20
_SHORTEST_WORD, _LONGEST = 3, 60
_CURRENCY = "[$€£¥₹]"
_SIGN = rf"(?:(?<![0-9A-Za-z-])-(?={_CURRENCY}?[0-9]))"
_NUMBER = re.compile(rf"({_SIGN}{_CURRENCY}?)?([0-9]+(?:[.,][0-9]+)*)")
_AMOUNT = re.compile(rf"-?(?P<before>{_CURRENCY})?-?(?!0[0-9])[0-9]+(?:[.,][0-9]+)* ?(?P<after>{_CURRENCY})?")
_WITH_POINT = re.compile(r"([0-9]{1,3}(,[0-9]{3})+|[0-9]+)(\.[0-9]+)?")
_WITH_COMMA = re.compile(r"([0-9]{1,3}(\.[0-9]{3})+|[0-9]+)(,[0-9]+)?")
_CODE = re.compile(rf"(?:{_SIGN}{_CURRENCY}?)?[0-9A-Za-z]+(?:[-./:,][0-9A-Za-z]+)*")
_LIST_NUMBER = re.compile(r"^ *[0-9]+[.)] ", re.MULTILINE)
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2212", "''\"\"--", "*`")


def facts_in(text: str, sources: Iterable[str]) -> list[str]:
    """Those that the model took from what it was told, in the order of the text."""
    text, told = _LIST_NUMBER.sub("", text), [(source, [*_values(source)]) for source in sources]
    everything = _Text("\n".join("\n".join(values) or source for source, values in told))
    codes = [code for code in _CODE.findall(text) if re.search("[0-9]", code)]
    candidates = {each for each in (*codes, *_names(text)) if everything.mentions(each)}
    words = (value for _, values in told for value in values if len(value.strip()) >= _SHORTEST_WORD)
    candidates.update(word for word in words if word in text and not _AMOUNT.fullmatch(word))
    rest, found = _folded(text), dict[str, int]()
    for fact in sorted(
        (c for c in candidates if _folded(c) and len(c) <= _LONGEST), key=lambda c: (-len(c), c)
    ):
        if match := (pattern := _pattern(fact)).search(rest):
            found[fact] = match.start()
            rest = pattern.sub(lambda match: "\0" * len(match[0]), rest)  # A part of it is no new fact.
    return [*filter(_Text(text).mentions, sorted(found, key=found.__getitem__))][:MAX_FACTS]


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
        self._numbers = set(_numbers(self._text))

    def mentions(self, fact: str) -> bool:
        """Case, spacing and emphasis make no difference, and 89 is 89.00."""
        if (amount := _AMOUNT.fullmatch(fact := _folded(fact))) and (numbers := [*_numbers(fact)]):
            return numbers[0] in self._numbers and (amount["before"] or amount["after"] or "") in self._text
        return bool(_pattern(fact).search(self._text))


def _numbers(text: str) -> Iterator[Decimal]:
    """A comma is the decimal mark only where it cannot part thousands."""
    for sign, digits in _NUMBER.findall(text):
        if _WITH_POINT.fullmatch(digits):
            yield Decimal(sign[:1] + digits.replace(",", ""))
        elif _WITH_COMMA.fullmatch(digits):
            yield Decimal(sign[:1] + digits.replace(".", "").replace(",", "."))


def _names(text: str) -> Iterator[str]:
    """Two or more capitalised words in a row, with and without the first, which may only open a sentence."""
    for phrase in re.split(r"[^\w ]", text):
        for is_name, run in groupby(phrase.split(), str.istitle):
            words = [*run] if is_name else []
            yield from (" ".join(words[start:]) for start in (0, 1) if len(words) - start > 1)


def _values(source: str) -> Iterator[str]:
    with suppress(ValueError):
        data: JsonValue = from_json(source)
        if isinstance(data, dict | list):
            yield from words_of(data)


def _pattern(fact: str) -> re.Pattern[str]:
    """Whole words, in scripts that have spaces between them."""
    text = _folded(fact)
    before = r"(?<![0-9a-z])" if re.match("[0-9a-z]", text) else ""
    after = r"(?![0-9a-z])" if re.search(r"[0-9a-z]\Z", text) else ""
    return re.compile(before + re.escape(text) + after)


def _folded(text: str) -> str:
    return " ".join(normalize("NFKC", text).translate(_TYPOGRAPHY).casefold().split())
