import json
import tomllib

import pytest
from jsonschema import Draft202012Validator

from tests.support.reference import MANUAL, SCHEMA, manual_text, schema_text
from tiny_harness.config import Settings
from tiny_harness.config.problems import tables


def test_the_schema_is_current():
    assert SCHEMA.read_text() == schema_text(), "run `make reference`"


def test_the_manual_is_current():
    assert MANUAL.read_text() == manual_text(), "run `make reference`"


def test_every_key_is_described():
    fields = {(header, key): f for header, model in tables(Settings) for key, f in model.model_fields.items()}
    assert ("[temporal.embedded]", "port") in fields
    assert [place for place, field in fields.items() if not field.description] == []


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ('[openai]\nmodel = "m"\ntimeout = "1h30m"\n[mcp.a]\ncommand = "x"\n[[agents]]\nid = "b"', True),
        ('extends = "base.toml"\n[temporal]\naddress = "${ADDRESS}"\n[card]\nsecurity = "bearer"', True),
        ('[card.security]\ntype = "oauth2"\ntoken_url = "${LOGIN}"', True),
        ('[card]\nsecurity = "jwt"', False),
        ('[openai]\nmodle = "m"', False),
        ('[agent]\nid = "Front Desk"', False),
        ('[budget]\ndeadline = "soon"', False),
        ("[budget]\nmax_steps = 0", False),
    ],
)
def test_an_editor_can_check_a_file_with_the_schema(text, valid):
    schema = json.loads(SCHEMA.read_text())
    Draft202012Validator.check_schema(schema)
    assert Draft202012Validator(schema).is_valid(tomllib.loads(text)) is valid
