"""Who calls, for whom a task works, and whether they are among the people that a setting lists."""

from collections.abc import Collection, Iterable
from dataclasses import field
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field, GetPydanticSchema
from pydantic.dataclasses import dataclass
from pydantic_core import to_json

from tiny_harness.config.values import ParticipantId
from tiny_harness.json_size import depth, punctuation
from tiny_harness.task.transcript import JsonObject

USER_KEY = "tiny-harness/user"
EVERYONE = "*"
MAX_ROLES = 200
MAX_CLAIMS_BYTES = 16 * 1024
MAX_CLAIMS_NESTING = 8

_ROLES = Annotated[tuple[ParticipantId, ...], Field(max_length=MAX_ROLES)]
_AS_TUPLE = GetPydanticSchema(lambda _, schema_of: schema_of(_ROLES))


def _small(claims: JsonObject) -> JsonObject:
    text = to_json(claims) if claims else b""
    if text and (len(text) > MAX_CLAIMS_BYTES or depth(punctuation(text)) > MAX_CLAIMS_NESTING):
        raise ValueError(
            f"must be at most {MAX_CLAIMS_BYTES} bytes of JSON, {MAX_CLAIMS_NESTING} levels deep"
        )
    return claims


@dataclass(frozen=True, config=ConfigDict(allow_inf_nan=False, hide_input_in_errors=True))
class Participant:
    """A person or an agent. It is stored with the task and told to peers, so put no credential in it."""

    id: ParticipantId
    roles: Annotated[Collection[str], _AS_TUPLE] = ()
    claims: Annotated[JsonObject, AfterValidator(_small)] = field(default_factory=JsonObject)


def is_among(participant: Participant | None, people: Iterable[str]) -> bool:
    return not names_of(participant).isdisjoint(people)


def names_of(participant: Participant | None) -> set[str]:
    """Each entry of a list of people that stands for this participant."""
    if participant is None:
        return {EVERYONE}
    own = [] if participant.id.startswith("role:") else [participant.id]  # An id must not pass for a role.
    return {EVERYONE, *own, *(f"role:{role}" for role in participant.roles)}
