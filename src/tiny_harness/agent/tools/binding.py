"""`[tools.bind]`: parameters that the model can neither see nor set, and that we fill in."""

import re

from pydantic import JsonValue

from tiny_harness.agent.tools.arguments import check_arguments, schema_problems
from tiny_harness.agent.tools.portable import portable_schema
from tiny_harness.agent.tools.tool import Tool, ToolDenied, ToolError
from tiny_harness.task.people import Participant
from tiny_harness.task.transcript import JsonObject
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)


def parameters_of(schema: JsonObject) -> JsonObject:
    properties = portable_schema(schema)["properties"]
    return properties if isinstance(properties, dict) else {}


def shown_schema(tool: Tool) -> JsonObject:
    """The schema that the model gets."""
    schema = portable_schema(tool.parameters)
    if tool.bound:
        schema["properties"] = {k: v for k, v in parameters_of(schema).items() if k not in tool.bound}
        if isinstance(required := schema.get("required"), list):
            schema["required"] = [name for name in required if name not in tool.bound]
    return schema


def with_user(tool: Tool, given: JsonObject, user: Participant | None) -> tuple[JsonObject, JsonObject]:
    """The model's arguments, checked, and those that come from the user. Raises ToolError."""
    if not tool.bound:
        check_arguments(given, tool.parameters)
        return given, {}
    # Some servers read Customer_ID or customerId as customer_id, so an undeclared one goes too.
    declared, hidden = parameters_of(tool.parameters), set(map(folded, tool.bound))
    own = {
        name: value
        for name, value in given.items()
        if name not in tool.bound and (name in declared or folded(name) not in hidden)
    }
    check_arguments(own, shown_schema(tool))
    sources = {name: source for name, source in tool.bound.items() if source.startswith("user.")}
    return own, {name: _value(source, user, declared[name]) for name, source in sources.items()}


def with_call(tool: Tool, arguments: JsonObject, key: str, callback_url: str | None) -> JsonObject:
    """All the arguments, with those that belong to this one call."""
    if not tool.bound:
        return arguments
    values = {"idempotency_key": key, "callback_url": callback_url}
    whole = arguments | {name: values[source] for name, source in tool.bound.items() if source in values}
    if schema_problems(whole, tool.parameters):  # They would quote what the model must not see.
        log.warning("the arguments of %s do not fit its schema with %s filled in", tool.name, [*tool.bound])
        raise ToolError("The tool did not run. Its arguments do not fit it once the user's are filled in.")
    return whole


def _value(source: str, user: Participant | None, schema: JsonValue) -> JsonValue:
    value = user and (
        user.id if source == "user.id" else user.claims.get(source.removeprefix("user.claims."))
    )
    if value is None or value == "":  # A tool may take an empty one for "anybody".
        raise ToolDenied(f"The tool did not run. It needs {source}, which is not known for this user.")
    is_number = isinstance(value, str) and re.fullmatch(r"0|[1-9][0-9]{0,30}", value)
    wants_number = isinstance(schema, dict) and bool(
        schema_problems({"id": value}, {"properties": {"id": schema}})
    )
    return int(str(value)) if is_number and wants_number else value


def folded(name: str) -> str:
    """The same for all spellings of a name, such as customer_id and CustomerId."""
    return re.sub(r"[-_]", "", name).casefold()
