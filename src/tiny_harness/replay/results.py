"""How a case did, over one run or many."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tiny_harness.replay.run import Run
from tiny_harness.task.requests import spelled_out
from tiny_harness.task.transcript import Usage


@dataclass(frozen=True)
class Replayed:
    """As text, it lists each difference."""

    path: Path
    runs: Sequence[Run]

    @property
    def passes(self) -> int:
        return sum(not run.differences for run in self.runs)

    @property
    def pass_rate(self) -> float:
        return self.passes / len(self.runs)

    @property
    def passed(self) -> bool:
        return self.passes == len(self.runs)

    @property
    def differences(self) -> dict[str, int]:
        """Each with the number of runs that had it."""
        return Counter(each for run in self.runs for each in dict.fromkeys(run.differences))

    @property
    def usage(self) -> Usage:
        return sum((run.usage for run in self.runs), Usage())

    def __str__(self) -> str:
        many = len(self.runs) > 1
        rate = f"  {self.passes} of {len(self.runs)} runs passed ({self.pass_rate:.0%})" if many else ""
        lines = [f"{'pass' if self.passed else 'FAIL'}  {self.path}{rate}"]
        lines += [f"      {f'{count}x ' if many else ''}{each}" for each, count in self.differences.items()]
        return "\n".join(map(spelled_out, lines))
