"""`${NAME}` in a file."""

from pathlib import Path

import pytest

from tiny_harness import ConfigError, Settings
from tiny_harness.config.document import leaves

MODEL = '\n[openai]\nmodel = "m"\nbase_url = "http://localhost:1"\n'
CODE = "4fJ8sK2mN9pQ7rT1vW3x"
EVERY_PLACE = """
    openai.model = "${M}"
    openai.models = ["${M}-mini"]
    openai.prices = { "${M}-mini" = { input = 1, output = 1 } }
    openai.base_url = "${URL}/v1"
    fallback = [{ anthropic = { model = "${M}", base_url = "${URL}" } }, { model.name = "bedrock:${M}" }]
    mcp.a.url = "${URL}/mcp"
    agents = [{ id = "b", url = "${URL}/agents/b", token_env = "SECRET" }]
    approvals = { webhook = "${URL}/hook", secret_env = "SECRET" }
    server = { base_url = "${URL}", cors_origins = ["${URL}"] }
    temporal.address = "${HOST}:${PORT}"
    temporal.namespace = "shop-${STAGE}"
    temporal.tls = false
    temporal.api_key_env = "SECRET"
    o11y.otlp_endpoint = "${URL}"
"""
VALUES = {"M": "m", "URL": "https://h.example", "HOST": "localhost", "PORT": "1", "STAGE": "prod"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text, env=(), **options):
    Path("a.toml").write_text(text)
    return Settings.load("a.toml", dict(env, SECRET="s"), **options)


def problems(text, env=()):
    with pytest.raises(ConfigError) as raised:
        load(text, env)
    return list(raised.value.problems)


def test_variables_expand_in_model_names_urls_address_and_namespace():
    by_hand = EVERY_PLACE
    for name, value in VALUES.items():
        by_hand = by_hand.replace(f"${{{name}}}", value)
    assert load(EVERY_PLACE, VALUES).model_dump() == load(by_hand).model_dump()


def test_they_expand_nowhere_else():
    text = """
        state_dir = "${M}"
        agent = { name = "${M}", instructions = "Costs ${M}, or ${unclosed" }
        mcp.a = { command = "${M}", args = ["${M}"], env.A = "${M}" }
        openai = { model = "$M", headers.A = "${M}", query.a = "${M}", extra_body.model_url = "${M}" }
    """
    assert load(text, VALUES, require_secrets=False) == load(text, require_secrets=False)
    values = [value for _, value in leaves(load(text, VALUES, require_secrets=False).model_dump())]
    assert (values.count("${M}"), values.count("$M")) == (7, 1)
    assert load(MODEL, VALUES, overrides={"openai": {"model": "${M}"}}).openai.model == "${M}"


@pytest.mark.parametrize(
    ("env", "model"),
    [
        ({}, "qwen3:8b"),
        ({"M": ""}, "qwen3:8b"),
        ({"M": " big\r\n"}, "big"),
        ({"M": "${N}", "N": "n"}, "${N}"),
    ],
)
def test_the_default_is_for_a_variable_that_is_unset_or_empty(env, model):
    settings = load(MODEL.replace('"m"', '"${M:-qwen3:8b}"'), env)
    assert settings.openai.model == settings.replace({}).openai.model == model


def test_a_value_that_comes_out_empty_is_left_out():
    text = f'temporal.address = "${{ADDRESS:-}}"\nserver.cors_origins = ["${{APP:-}}"]{MODEL}'
    assert (load(text).embedded, load(text).server.cors_origins) == (True, ())
    assert load(text, {"ADDRESS": "t.example:7233"}).temporal.remote_address == "t.example:7233"


def test_a_credential_file_stands_in_for_a_variable(tmp_path):
    Path("URL").write_text("https://h.example\n")
    settings = load('mcp.a.url = "${URL}"' + MODEL, {"CREDENTIALS_DIRECTORY": str(tmp_path)})
    assert settings.mcp["a"].url == "https://h.example"


def test_every_unset_variable_is_named_with_its_cure_and_causes_no_other_problem():
    found = problems(EVERY_PLACE + "budget.max_steps = 0")
    assert found[:2] == [
        "a.toml: [budget] max_steps must be at least 1.",
        "a.toml: [openai] models #1 needs M, which is not set. "
        "Export it, or give a default as in ${M:-VALUE}.",
    ]
    assert {line.partition(" needs ")[2].partition(",")[0] for line in found[1:]} == VALUES.keys()
    assert len(found) == EVERY_PLACE.count("${")  # The price's name repeats one, and the budget adds one.
    assert "invalid" not in "".join(found)


def test_a_bases_variable_is_needed_only_if_its_key_is_kept():
    Path("base.toml").write_text(MODEL.replace('"m"', '"${M}"'))
    assert problems('extends = "base.toml"')[0].startswith("base.toml: [openai] model needs M,")
    assert load('extends = "base.toml"\nopenai.model = "own"').openai.model == "own"
    assert load('extends = "base.toml"', overrides={"openai": {"model": "flag"}}).openai.model == "flag"


def test_a_load_without_secrets_needs_no_variable_and_remembers_what_it_lacks():
    settings = load('temporal.namespace = "${STAGE}"' + MODEL, require_secrets=False)
    assert "[temporal] namespace needs STAGE" in settings.replace({}).missing_secrets()[0]
    assert settings.replace({"temporal": {"namespace": "given"}}).missing_secrets() == []


@pytest.mark.parametrize("name", ["${M", "${}", "${M-x}", "${M:?x}", "${ M }", "${1}", "${M:-${N}}"])
def test_another_form_is_refused(name):
    assert problems(MODEL.replace('"m"', f'"{name}"'), {"M": "m"}) == [
        'a.toml: [openai] model has a "${" that is not a variable. Write ${NAME} or ${NAME:-default}.'
    ]


@pytest.mark.parametrize(
    ("line", "value", "ending"),
    [
        ('mcp.a.url = "${V}"', f"h.example/{CODE}", '"https://example.com/path". Its value comes from V.'),
        ('mcp.a.url = "${V}"', f"https://me:{CODE}@h.example", "remove it. Its value comes from V."),
        ('temporal.address = "${V:-localhost}"', "", "V is not set, so its default was taken."),
        ('server.bind = "${V}"', CODE, "only in a file's model names, URLs, address and namespace."),
        ('mcp.a = { url = "${V}", token_env = "SECRET" }', "http://h.example", "or remove token_env."),
    ],
)
def test_a_wrong_value_is_explained_and_not_repeated(line, value, ending):
    [problem] = problems(line + MODEL, {"V": value})
    assert problem.endswith(ending) and CODE not in problem


@pytest.mark.parametrize(
    ("url", "env", "secrets"),
    [
        ("${HOOK}", {"HOOK": f"https://h.example/services/T1/{CODE}"}, {CODE}),
        ("${HOOK}", {"HOOK": "https://h.example/mcp?format=json&api_key=hunter2"}, {"hunter2"}),
        ("https://h.example/${SHOP_KEY}/mcp", {"SHOP_KEY": "hunter2"}, {"hunter2"}),
        ("https://h.example/mcp?token=${T}", {"T": "hunter2"}, {"hunter2"}),
        ("https://${HOST}/${STAGE}/oauth", {"HOST": f"{CODE}.example", "STAGE": "production"}, set()),
        (f"${{AUTH_URL}}/{CODE}", {"AUTH_URL": "https://h.example"}, set()),
    ],
)
def test_only_the_secret_parts_of_an_expanded_url_are_redacted(url, env, secrets):
    assert load(f'mcp.a.url = "{url}"{MODEL}', env).secrets() == secrets


def test_a_key_that_a_file_unsets_is_that_files_mistake():
    Path("base.toml").write_text(MODEL.replace('"m"', '"${M:-m}"'))
    assert problems('extends = "base.toml"\nopenai.model = "${OWN:-}"') == [
        "a.toml: [openai] model is required. OWN is not set, so its default was taken."
    ]
