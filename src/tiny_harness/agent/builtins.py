"""The tools that act on the task itself, as the model sees them."""

from tiny_harness.agent.models.protocol import ToolSpec
from tiny_harness.agent.tools.portable import portable_schema
from tiny_harness.config import Settings
from tiny_harness.task.files import FILE_SCHEMA, MAX_FILES
from tiny_harness.task.transcript import JsonObject, Outcome


def _object(required: list[str], **properties: JsonObject) -> JsonObject:
    return {"type": "object", "properties": {**properties}, "required": [*required]}


ASK_PARTICIPANT = ToolSpec(
    "ask_participant",
    "Ask the user a question and wait for the reply. Only for what you cannot find out yourself.",
    _object(
        ["question"],
        question={"type": "string", "minLength": 1},
        options={"type": "array", "items": {"type": "string"}},
    ),
)

UPDATE_PLAN = ToolSpec(
    "update_plan",
    "Show the user your plan for a task of many steps.",
    _object(
        ["steps"],
        steps={
            "type": "array",
            "items": _object(
                ["name", "state"],
                name={"type": "string"},
                state={"type": "string", "enum": ["pending", "in_progress", "done"]},
            ),
        },
    ),
)

SLEEP = ToolSpec(
    "sleep",
    "Wait, for minutes or for days, and then go on with this task. Give either seconds or until.",
    _object(
        [],
        seconds={"type": "number", "minimum": 0},
        until={
            "type": "string",
            "description": "An ISO 8601 time with its offset, such as 2030-01-31T09:00:00Z.",
        },
        reason={"type": "string", "description": "What you wait for. The user may see it."},
    ),
)

SKILL_TOOLS = ("load_skill", "read_skill_file")

_REQUEST: JsonObject = {
    "type": "string",
    "minLength": 1,
    "description": "The whole request. It cannot see this chat.",
}
ASK_PEER_PARAMETERS = _object(
    ["request"], request=_REQUEST, files={"type": "array", "items": {**FILE_SCHEMA}, "maxItems": MAX_FILES}
)
_SHOWN_WITH_FILES, _SHOWN_WITHOUT = (
    portable_schema(ASK_PEER_PARAMETERS),
    _object(["request"], request=_REQUEST),
)


def ask_peer(name: str, description: str, *, has_files: bool) -> ToolSpec:
    return ToolSpec(name, description, _SHOWN_WITH_FILES if has_files else _SHOWN_WITHOUT)


def builtin_tools(settings: Settings) -> list[ToolSpec]:
    return [ASK_PARTICIPANT, UPDATE_PLAN, *([SLEEP] if SLEEP.name in settings.tools.builtin else [])]


def peer_tool_name(peer_id: str) -> str:
    return f"ask_{peer_id}"[:64]


def has_plain_result(tool: str, outcome: Outcome) -> bool:
    """Whether it is the user's words or our own, and so is not marked as untrusted."""
    return outcome == "ok" and tool in (ASK_PARTICIPANT.name, UPDATE_PLAN.name, SLEEP.name, *SKILL_TOOLS)
