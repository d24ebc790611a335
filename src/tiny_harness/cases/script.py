"""Holding what a model does against a case, turn by turn."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from pydantic import JsonValue

from tiny_harness.cases.case import Answer, CaseCall, Step
from tiny_harness.cases.facts import missing, words_of
from tiny_harness.task.edits import same_json
from tiny_harness.task.failures import MODEL_FAILED
from tiny_harness.task.transcript import JsonObject

SameArguments = Callable[[str, JsonObject, JsonObject], bool]
_SHOWN = 300


@dataclass(frozen=True)
class Made:
    tool: str
    arguments: JsonObject

    def __str__(self) -> str:
        return f"{self.tool} {_short(self.arguments)}"


@dataclass
class _Ahead:
    step: Step
    calls: list[CaseCall]
    """Those that have not been made."""

    @property
    def is_reply(self) -> bool:
        return self.step.agent is not None and not self.step.calls


class _Match(NamedTuple):
    step: int
    expected: CaseCall


class Turn(NamedTuple):
    """What the model is given back for the calls of one turn."""

    results: list[CaseCall]
    messages: list[Step]


class Script:
    def __init__(self, steps: Sequence[Step], is_same: SameArguments) -> None:
        self._ahead = [_Ahead(step, [*step.calls]) for step in steps]
        self._is_same = is_same
        self.differences: list[str] = []

    def messages(self) -> list[Step]:
        """What the user says before the next call that has to be made."""
        passed = [*takewhile(lambda each: not (_required(each) or each.is_reply), self._ahead)]
        self._ahead[: len(passed)] = [each for each in passed if each.calls]
        return [each.step for each in passed if not each.step.calls]

    def interruptions(self) -> list[Step]:
        """What the user says while the model writes its next reply."""
        index = len([*takewhile(lambda each: each.calls and not _required(each), self._ahead)])
        if not (self._ahead[index:] and self._ahead[index].is_reply):
            return []
        del self._ahead[index]
        return self.messages()

    def take(self, made: Sequence[Made]) -> Turn | None:
        """None if the case has no result for a call, so that the run cannot go on."""
        found: dict[int, _Match] = {}
        for must_fit in (True, False):  # A call that fits has the first choice.
            for number, call in enumerate(made):
                if number not in found and (match := self._claim(call, must_fit=must_fit)):
                    found[number] = match
        for number, call in enumerate(made):
            if number in found:
                self.differences += self._misfits(call, found[number].expected)
            else:
                self.differences.append(f"It called {call}, for which the case has no result.")
        if len(found) < len(made):
            return None
        passed = self._move_on([*found.values()])
        return Turn([found[number].expected for number in range(len(made))], [*passed, *self.messages()])

    def finish(self, answer: Answer, state: str, text: str) -> None:
        self.differences += [f"It did not call {_named(c)}." for each in self._ahead for c in _required(each)]
        if text.startswith(MODEL_FAILED) and state == "FAILED":
            self.differences.append(_short(text).strip('"'))
            return
        if state != answer.state:
            self.differences.append(f"It ended {state} and not {answer.state}: {_short(text)}")
            return
        if lacking := missing(answer.facts, text):
            self.differences.append(f"The answer lacks {_listed(lacking)}: {_short(text)}")
        if answer.data is not None:
            try:
                self.differences += _unlike(answer.data, json.loads(text), "The answer")
            except ValueError:
                self.differences.append(f"The answer is not data: {_short(text)}")

    def _move_on(self, matches: Sequence[_Match]) -> list[Step]:
        """To the step of the furthest call. Returns what the user says on the way."""
        furthest, last = max(matches, key=lambda match: match.step)
        passed, self._ahead = self._ahead[:furthest], self._ahead[furthest:]
        self.differences += [
            f"It called {last.tool} without waiting for {expected.tool}."
            for step, expected in matches
            if step < furthest and not expected.optional
        ]
        self.differences += [
            f"It did not call {_named(call)} before {last.tool}."
            for each in passed
            for call in _required(each)
        ]
        return [each.step for each in passed if not (each.step.calls or each.is_reply)]

    def _claim(self, call: Made, *, must_fit: bool) -> _Match | None:
        for index, ahead in enumerate(self._ahead):
            for expected in ahead.calls:
                if expected.tool == call.tool and not (
                    (must_fit or expected.optional) and self._misfits(call, expected)
                ):
                    ahead.calls.remove(expected)
                    return _Match(index, expected)
        return None

    def _misfits(self, call: Made, expected: CaseCall) -> list[str]:
        found: list[str] = []
        if expected.arguments is not None and not self._is_same(
            call.tool, call.arguments, expected.arguments
        ):
            found.append(f"It called {call}, and not with {_short(expected.arguments)}.")
        if lacking := missing(expected.facts, "\n".join(words_of(call.arguments))):
            found.append(f"It called {call}, which lacks {_listed(lacking)}.")
        return found


def _required(ahead: _Ahead) -> list[CaseCall]:
    return [call for call in ahead.calls if not call.optional]


def _unlike(expected: JsonValue, given: JsonValue, place: str) -> list[str]:
    if isinstance(expected, dict) and isinstance(given, dict):
        return [
            problem
            for name, value in expected.items()
            for problem in _unlike(value, given.get(name), f"{place}'s {name}")
        ]
    if isinstance(expected, list) and isinstance(given, list) and len(expected) == len(given):
        pairs = enumerate(zip(expected, given, strict=True), 1)
        return [problem for number, pair in pairs for problem in _unlike(*pair, f"{place} #{number}")]
    return [] if same_json(expected, given) else [f"{place} is {_short(given)}, and not {_short(expected)}."]


def _named(call: CaseCall) -> str:
    return call.tool if call.arguments is None else str(Made(call.tool, call.arguments))


def _listed(facts: Sequence[str]) -> str:
    return ", ".join(map(_short, facts))


def _short(value: JsonValue) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}…"
