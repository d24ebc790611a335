"""A task as a person would read and edit it: what was said, which calls were made, and what came back."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, JsonValue, model_validator

from tiny_harness.task.people import Participant
from tiny_harness.task.transcript import JsonObject, Outcome


def _says_something(fact: str) -> str:
    if not fact.strip():
        raise ValueError("a fact cannot be empty")
    return fact


def _as_list(value: JsonValue) -> JsonValue:
    return [value] if isinstance(value, str) else value


def _as_person(value: JsonValue) -> JsonValue:
    if isinstance(value, dict) and (unknown := value.keys() - {"id", "roles", "claims"}):
        raise ValueError(f"takes id, roles and claims, and not {min(unknown)}")
    return {"id": value} if isinstance(value, str) else value


Facts = Annotated[list[Annotated[str, AfterValidator(_says_something)]], BeforeValidator(_as_list)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class CaseFile(_Part):
    path: str | None = None
    """From the case's folder."""
    url: str | None = None
    name: str = ""
    media_type: str = ""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.path is None) == (self.url is None):
            raise ValueError("needs either a path or a url")
        return self


class CaseCall(_Part):
    tool: str
    arguments: JsonObject | None = None
    """If given, the call must have exactly these."""
    facts: Facts = []
    """What its arguments must mention."""
    recorded: str = ""
    """Its wording, where that is not compared."""
    optional: bool = False
    outcome: Outcome = "ok"
    note: str = ""
    """What the agent itself told the model, before the result."""
    result: str | None = None
    files: list[CaseFile] = []


class Step(_Part):
    user: str | None = None
    files: list[CaseFile] = []
    agent: str | None = None
    """A reply that did not end the task, because the user wrote meanwhile. It is not compared."""
    calls: list[CaseCall] = []
    """They may be made in any order, after those of the steps before."""

    @model_validator(mode="after")
    def _has_one_speaker(self) -> Self:
        if (self.user is not None or bool(self.files)) == (self.agent is not None or bool(self.calls)):
            raise ValueError('needs either "user" or "calls"')
        return self


class Answer(_Part):
    state: Literal["COMPLETED", "FAILED"] = "COMPLETED"
    facts: Facts = []
    data: JsonValue = None
    """A typed answer must have at least these fields, with these values."""
    recorded: str = ""


class Case(_Part):
    agent: str
    config: str | None = None
    """The agent's file, from the case's folder."""
    user: Annotated[Participant | None, BeforeValidator(_as_person)] = None
    earlier: list[Step] = []
    """The conversation before the task. It is shown to the model, and not compared."""
    steps: list[Step]
    answer: Answer = Answer()

    @property
    def files(self) -> list[CaseFile]:
        steps = [*self.earlier, *self.steps]
        return [file for step in steps for part in (step, *step.calls) for file in part.files]

    @model_validator(mode="after")
    def _begins_with_user(self) -> Self:
        if not self.steps or not ((self.steps[0].user or "").strip() or self.steps[0].files):
            raise ValueError('the first of its steps must be what the "user" says')
        return self
