"""How long a server asks to be left alone."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_LONGEST = 3600
_IN_WORDS = re.compile(
    r"(?:try again|retry) (?:in|after) (?:(\d+)m(?!s))?(\d+(?:\.\d+)?) ?(ms|s)", re.IGNORECASE
)


def retry_after(headers: Mapping[str, str]) -> float | None:
    readings = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for read in readings:
        with suppress(KeyError, ValueError, OverflowError):
            return min(seconds, _LONGEST) if (seconds := read()) > 0 else None
    return None


def retry_after_in_words(message: str) -> float | None:
    """The wait in "Please try again in 1m7.5s". An error inside a stream has no header to carry it."""
    if not (found := _IN_WORDS.search(message)):
        return None
    minutes, number, unit = found.groups("0")
    return min(60 * float(minutes) + float(number) / (1000 if unit.lower() == "ms" else 1), _LONGEST)
