"""What a task remembers of the calls that its models answered."""

from typing import Literal

from pydantic import TypeAdapter
from pydantic.dataclasses import dataclass

from tiny_harness.task.transcript import Source, Usage

MAX_KEPT = 25
"""They are written again with each change of the task. The transcript has every reply's source and usage."""


@dataclass(frozen=True)
class ModelCall:
    step: int
    """From 1. A summary has the number of the step that it made room for."""
    purpose: Literal["reply", "summary"]
    source: Source
    usage: Usage
    started_at: float
    ended_at: float

    @property
    def as_json(self) -> str:
        return MODEL_CALL.dump_json(self).decode()


MODEL_CALL = TypeAdapter(ModelCall)
