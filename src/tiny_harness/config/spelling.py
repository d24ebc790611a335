"""Suggestions for a misspelt name."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

_CLOSE = 0.7


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is a misspelling of. One that merely shares a word with it is not."""
    candidates = get_close_matches(name, list(known), cutoff=_CLOSE)
    return next((each for each in candidates if _differs_by_a_slip(name, each)), None)


def _differs_by_a_slip(first: str, second: str) -> bool:
    ours, theirs = re.split(r"[_.-]", first), re.split(r"[_.-]", second)
    only_ours = "".join(word for word in ours if word not in theirs)
    only_theirs = "".join(word for word in theirs if word not in ours)
    if not only_ours or not only_theirs or sorted(only_ours) == sorted(only_theirs):
        return True
    return SequenceMatcher(None, only_ours, only_theirs).ratio() >= _CLOSE
