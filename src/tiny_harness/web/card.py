"""The agent card."""

from a2a import types as a2a

from tiny_harness import wire
from tiny_harness.config import Settings

MEDIA_TYPES = ["text/plain", "application/json"]
VERSIONS = ("1.0", "0.3")


def build_card(settings: Settings, url: str) -> a2a.AgentCard:
    skills = [
        a2a.AgentSkill(
            id=s.id, name=s.name, description=s.description, tags=s.tags or [s.id], examples=s.examples
        )
        for s in settings.card.skills
    ]
    general = a2a.AgentSkill(
        id=settings.agent.id, name=settings.name, description=settings.description, tags=["chat"]
    )
    extension = a2a.AgentExtension(
        uri=wire.TASK_EXTENSION,
        description="A task's goal, participants, sub-tasks, plan, tool calls and usage.",
    )
    return a2a.AgentCard(
        name=settings.name,
        description=settings.description,
        version=settings.card.version,
        supported_interfaces=[
            a2a.AgentInterface(url=address, protocol_binding=binding, protocol_version=version)
            for version in VERSIONS
            # A host's Mount redirects the bare prefix, while HTTP+JSON clients append their own slash.
            for binding, address in (("JSONRPC", f"{url}/"), ("HTTP+JSON", url))
        ],
        capabilities=a2a.AgentCapabilities(streaming=True, push_notifications=True, extensions=[extension]),
        default_input_modes=[*dict.fromkeys([*MEDIA_TYPES, *settings.agent.accepts])],
        default_output_modes=["application/json" if settings.agent.output else "text/plain"],
        skills=skills or [general],
    )
