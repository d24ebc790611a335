"""`make reference`: writes the JSON Schema and the manual's tables of keys from the settings model."""

import json
from pathlib import Path
from textwrap import fill

from pydantic.json_schema import GenerateJsonSchema

from tiny_harness.config import Settings
from tiny_harness.config.models import FallbackSettings, ModelOptions, OpenAISettings, Price
from tiny_harness.config.problems import tables
from tiny_harness.config.values import Seconds

SCHEMA = Path(__file__).parents[2] / "docs/config.schema.json"
MANUAL = SCHEMA.with_name("configuration.md")
MARKER = "<!-- `make reference` writes the rest of this page from the settings model. -->\n"


class TomlSchema(GenerateJsonSchema):
    """TOML has no null, and a table's default says nothing that its keys' defaults do not."""

    def nullable_schema(self, schema):
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema):
        described = super().default_schema(schema)
        if described.get("default") is None or isinstance(described["default"], dict):
            described.pop("default", None)
        return described

    def field_title_should_be_set(self, schema):
        return False


def schema_text():
    schema = Settings.model_json_schema(schema_generator=TomlSchema)
    schema |= {"title": "tiny-harness agent", "description": "The settings of one agent."}
    return json.dumps({"$schema": TomlSchema.schema_dialect, **schema}, indent=2) + "\n"


def manual_text():
    sections = dict(tables(Settings))
    page = [MANUAL.read_text().partition(MARKER)[0] + MARKER]
    introductions = {"": "These stand above the first table.\n"}
    for header, model in sections.items():
        rows, shared = [], []
        if model is Price and header != "[openai.price]":
            continue
        for key, field in sorted(model.model_fields.items(), key=_own_keys_first):
            path = f"{header.strip('[]')}.{key}".lstrip(".")
            if header in ("[anthropic]", "[model]") and _is_as_for_openai(key, field):
                shared.append(f"`{key}`")
            elif model is FallbackSettings or (key.startswith("price") and path != "openai.price"):
                like = "[openai.price]" if key.startswith("price") else f"[{key}]"
                rows.append(f"| `{key}` |  | {field.description} It has the keys of `{like}`. |\n")
            elif inner := {f"[{path}]", f"[[{path}]]", f"[{path}.<name>]"} & sections.keys():
                introductions[inner.pop()] = f"{field.description}\n"
            else:
                rows.append(f"| `{key}` | {_default(field)} | {field.description} |\n")
        if rows:
            table = "".join(["| Key | Default | Meaning |\n|---|---|---|\n", *rows])
            page += [f"### `{header}`\n" if header else "### Top level\n", introductions[header], table]
        if shared:
            page.append(fill(f"These keys are as in `[openai]`: {', '.join(shared)}.", 120) + "\n")
    return "\n".join(page)


def _is_as_for_openai(key, field):
    theirs = OpenAISettings.model_fields.get(key)
    return theirs and (theirs.description, theirs.default) == (field.description, field.default)


def _own_keys_first(item):
    """A model table inherits its options, but begins with the keys that say which model it is."""
    return any(item[1].description == shared.description for shared in ModelOptions.model_fields.values())


def _default(field):
    value = field.default
    if field.is_required():
        return "required"
    if value in (None, (), {}):
        return ""
    if Seconds.__metadata__[0] in field.metadata:
        size, unit = next(pair for pair in ((86400, "d"), (60, "m"), (1, "s")) if value % pair[0] == 0)
        value = f"{value // size}{unit}"
    return f"`{json.dumps(value)}`"


if __name__ == "__main__":
    SCHEMA.write_text(schema_text())
    MANUAL.write_text(manual_text())
