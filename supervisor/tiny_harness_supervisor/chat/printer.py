"""Prints a task as it goes: the answer on stdout, everything else on stderr."""

import json
import sys

from tiny_harness import wire
from tiny_harness_supervisor.chat.turn import ChatTurn, describe
from tiny_harness_supervisor.cli.terminal import printable


class Printer:
    """Only a terminal gets the answer as it streams, since a pipe cannot take back retracted text."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._live = sys.stdout.isatty() and not as_json
        self._streamed = ""
        self._mid_line = False
        self._last_note = ""
        self._told: set[tuple[float, str]] = set()

    async def update(self, turn: ChatTurn) -> None:
        if self._live:
            self._stream(printable(turn.answer))
        note = "The agent is away. Reconnecting..." if turn.reconnecting else turn.status_text.strip()
        if turn.running and note and note != self._last_note:
            self._last_note = note
            self.tell(note)
        for depth, step in sorted(turn.steps, key=lambda row: row[1].ended_at or row[1].started_at):
            line = "  " * depth + describe(step)
            if (step.started_at, line) not in self._told:
                self._told.add((step.started_at, line))
                self.tell(line)

    def finish(self, turn: ChatTurn) -> None:
        if self._as_json:
            print(json.dumps(wire.to_json(turn.task), indent=2))
        elif not self._live and turn.state == "COMPLETED":
            self._stream(printable(turn.answer))
        self._end_line()

    def tell(self, text: str) -> None:
        self._end_line()
        print(printable(text), file=sys.stderr, flush=True)

    def _stream(self, answer: str) -> None:
        if not answer.startswith(self._streamed):
            self._end_line()
            # Text that turns out to be interim comes again as progress, and is on the screen already.
            self._last_note, self._streamed = self._streamed.strip(), ""
        if new := answer[len(self._streamed) :]:
            print(new, end="", flush=True)
            self._streamed, self._mid_line = answer, not new.endswith("\n")

    def _end_line(self) -> None:
        if self._mid_line:
            print(flush=True)
        self._mid_line = False
