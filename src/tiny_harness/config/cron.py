"""Reading a cron line. Temporal is given the numbers, because it reads some lines unlike cron."""

import calendar
import re
from dataclasses import dataclass

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_LEAP_YEAR = 2000
_PART = re.compile(r"(?:\*|(?P<first>\w{1,9})(?:-(?P<last>\w{1,9}))?)(?:/(?P<step>\d{1,9}))?", re.ASCII)


@dataclass(frozen=True)
class _Field:
    name: str
    low: int
    high: int
    words: str = ""

    def read(self, text: str) -> frozenset[int]:
        return frozenset(number for part in text.split(",") for number in self._range(part))

    def _range(self, part: str) -> range:
        if not (found := _PART.fullmatch(part)):
            raise self._unreadable()
        first, last, step = self.low, self.high, int(found["step"] or 1)
        if found["first"]:
            first, last = self._number(found["first"]), self._number(found["last"] or found["first"])
        if self is _WEEKDAY and first > last == 0:
            last = 7  # As in "fri-sun".
        if first > last:
            raise ValueError(
                f"has a range that runs backwards in its {self.name}. "
                f'Write two, such as "{first}-{self.high},{self.low}-{last}".'
            )
        if found["step"] and found["first"] and not found["last"]:
            raise ValueError(
                f"has a step after a single {self.name}. "
                f'Give it a range, such as "{first}-{self.high}/{step}".'
            )
        size = self.high - self.low + 1
        if not 1 <= step <= size:
            raise ValueError(
                f"has a step of {step} in its {self.name}. A step counts within that field alone, "
                f"so use one from 1 to {size}."
            )
        return range(first, last + 1, step)

    def _number(self, word: str) -> int:
        for number, name in enumerate(self.words.split(), self.low):
            if word in (name, name[:3]):
                return number
        if not (word.isdigit() and self.low <= int(word) <= self.high):
            raise self._unreadable()
        return int(word)

    def _unreadable(self) -> ValueError:
        names = f' or names such as "{self.words[:3]}"' if self.words else ""
        return ValueError(
            f'has a mistake in its {self.name}. Use "*", or numbers from {self.low} to {self.high}{names}, '
            'with "," for a list, "-" for a range and "/" for a step.'
        )


_WEEKDAY = _Field("day of the week", 0, 7, "sunday monday tuesday wednesday thursday friday saturday")
_MONTHS = "january february march april may june july august september october november december"
_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, _MONTHS),
    _WEEKDAY,
)
EVERY_DAY, EVERY_WEEKDAY = frozenset(range(1, 32)), frozenset(range(7))


@dataclass(frozen=True)
class Cron:
    minutes: frozenset[int]
    hours: frozenset[int]
    months: frozenset[int]
    days: tuple[tuple[frozenset[int], frozenset[int]], ...]
    """Pairs of days of the month and of the week (Sunday is 0). A day must be in both halves of one."""

    @property
    def is_hourly(self) -> bool:
        return len(self.hours) == 24

    @property
    def is_daily(self) -> bool:
        return len(self.months) == 12 and (EVERY_DAY, EVERY_WEEKDAY) in self.days


def read_cron(line: str) -> Cron:
    """Raises ValueError, with words that follow the key's name."""
    line = line.strip().lower()
    texts = _SHORTHANDS.get(line, line).split()
    if len(texts) != len(_FIELDS):
        raise ValueError(
            "must have five fields: minute, hour, day of the month, month and day of the week, such as "
            f'"0 2 * * *". Or use one of {", ".join(_SHORTHANDS)}.'
        )
    minutes, hours, days, months, weekdays = map(_Field.read, _FIELDS, texts)
    weekdays = frozenset(day % 7 for day in weekdays)
    if all(min(days) > calendar.monthrange(_LEAP_YEAR, month)[1] for month in months):
        raise ValueError(f"names day {min(days)}, which none of its months has. Choose an earlier day.")
    if "*" in (texts[2], texts[4]):
        return Cron(minutes, hours, months, ((days, weekdays),))
    if "*" in texts[2] + texts[4]:
        raise ValueError(
            'names days of the month and of the week, and has "*" in one of them. Versions of cron disagree '
            'on what that means. Make one a plain "*", or write a range, such as "1-31/2", to run on either.'
        )
    return Cron(minutes, hours, months, ((days, EVERY_WEEKDAY), (EVERY_DAY, weekdays)))
