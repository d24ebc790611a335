from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import settings as examples
from hypothesis import strategies as st

from tiny_harness.config import Settings
from tiny_harness.config.problems import tables
from tiny_harness.errors import ConfigError

MODEL = '\n[openai]\nmodel = "m"\n'
KEY = "sk-proj-4fJ8sK2mN9pQ7rT1vW3xY5zA"
ENV = {"OPENAI_API_KEY": KEY}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, env=ENV, name="a.toml", **options):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return Settings.load(name, env, **options)

    return load


@pytest.fixture
def problems(load):
    def problems(text, **options):
        with pytest.raises(ConfigError) as raised:
            load(text, **options)
        return list(raised.value.problems)

    return problems


def test_the_smallest_file_gets_working_defaults(load, tmp_path):
    settings = load(MODEL)
    assert (settings.label, settings.source) == ("a.toml", tmp_path / "a.toml")
    assert (settings.task_queue, settings.base_url) == ("tiny-harness", "http://127.0.0.1:8080")
    assert settings.sqlite_path == tmp_path / ".tiny-harness/tiny-harness.sqlite3"
    assert settings.embedded
    assert settings.model_key == KEY


def test_state_goes_to_the_first_systemd_state_directory(load):
    assert load(MODEL, {**ENV, "STATE_DIRECTORY": "/var/lib/a:/var/lib/b"}).state_dir == Path("/var/lib/a")


def test_the_card_name_wins_over_the_agent_name_and_the_id():
    assert Settings(agent={"id": "front-desk"}).name == "Front desk"
    assert Settings(agent={"name": "A"}).name == "A"
    assert Settings(agent={"name": "A"}, card={"name": "C"}).name == "C"


@pytest.mark.parametrize(
    ("bind", "url"),
    [("0.0.0.0:80", "http://127.0.0.1:80"), ("[::]:80", "http://[::1]:80"), ("box:1", "http://box:1")],
)
def test_the_default_base_url_can_be_dialled(bind, url):
    assert Settings(server={"bind": bind}).base_url == url


def test_paths_start_at_the_files_folder(load, tmp_path):
    folder = tmp_path / "mes agents é"
    (folder / "plugin").mkdir(parents=True)
    (folder / "tools.py").touch()
    text = 'plugins = ["plugin"]\n[tools]\npython = ["tools.py:f", "pkg.mod:g"]\n[mcp.a]\ncommand = "x"'
    settings = load(text + MODEL, name="mes agents é/a.toml", overrides={"state_dir": Path("state")})
    assert settings.plugins == (folder / "plugin",)
    assert settings.tools.python == (f"{folder}/tools.py:f", "pkg.mod:g")
    assert settings.mcp["a"].cwd == folder
    assert settings.state_dir == tmp_path / "state"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_loads_the_same_however_it_was_saved(load, tmp_path, encoding, newline):
    (tmp_path / "prompt.md").write_bytes(f"Zoë{newline}café".encode(encoding))
    text = '[agent]\ndescription = """é\nü"""\ninstructions_file = "prompt.md"' + MODEL
    settings = load(text.replace("\n", newline).encode(encoding))
    assert (settings.description, settings.instructions) == ("é\nü", "Zoë\ncafé")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# é".encode("cp1252"), "is not UTF-8 text. Save it as UTF-8."),
        (MODEL.encode("utf-16"), "is not UTF-8 text. Save it as UTF-8."),
        (b"[openai]\nmodel = m", "is not valid TOML: Invalid value (at line 2, column 9)."),
        (b"#" * (2**20 + 1), "is larger than the limit of 1 MiB."),
        (b"a = " + b"[" * 5000, "is nested too deeply"),
        (b"", "has no model."),
    ],
    ids=["cp1252", "utf-16", "syntax", "huge", "deep", "empty"],
)
def test_an_unusable_file_is_one_clear_problem(problems, content, message):
    [problem] = problems(content)
    assert problem.startswith(f"a.toml {message}")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"none\.toml cannot be read: No such file"):
        Settings.load(tmp_path / "none.toml")


@pytest.mark.parametrize(
    ("written", "seconds"),
    [(2, 2), (0.5, 0.5), ("250ms", 0.25), ("5m", 300), ("1h30m", 5400), ("30d", 2592000), ("PT1M30S", 90)],
)
def test_durations_become_seconds(written, seconds):
    assert Settings(budget={"deadline": written}).budget.deadline == seconds


def test_every_mistake_is_reported_in_one_run(problems):
    text = """
        [openai]
        modle = "m"
        bind = "127.0.0.1:1"
        [store]
        url_env = "DATABASE_URL"
        [[agents]]
        id = "ledger"
        [[agents]]
        url = "http://localhost:1"
        [budgte]
    """
    assert problems(text) == [
        'a.toml: [openai] modle is not a setting. Did you mean "model"?',
        "a.toml: [openai] bind is not a setting. It belongs in [tools] or in [server].",
        "a.toml: [[agents]] #2 id is required.",
        'a.toml: budgte is not a setting. Did you mean "budget"?',
        "a.toml: [store] url_env needs DATABASE_URL, which is not set. "
        "Export it, or put it in a file of that name in $CREDENTIALS_DIRECTORY.",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[anthropic]\nmodel = "m"', "[openai] and [anthropic] each name a model."),
        ('[agent]\nid = "Front Desk"', "[agent] id must be 1 to 63 lower-case"),
        ('[agent]\nid = "desk\\n"', "[agent] id must be 1 to 63 lower-case"),
        ('[agent]\nplugins = ["p"]', "[agent] plugins is not a setting. It belongs above the first table."),
        ('[agent]\n"\\u001b[2J" = 1', '[agent] "\\u001b[2J" is not a setting. The settings here are id,'),
        ('[agent]\ninstructions = "a"\ninstructions_file = "b"', "[agent] has both instructions and"),
        ('[agent]\ninstructions_file = "/none"', "[agent] instructions_file /none cannot be read"),
        ('[agents]\nid = "a"', "[[agents]] is a list of tables. Write its header with double brackets."),
        ('[[agents]]\nid = "a"\n[[agents]]\nid = "a"', "[[agents]] lists a more than once."),
        ('[[agents]]\nid = "a"\nurl = "localhost:80"', "[[agents]] #1 url must be an http or https URL"),
        ('[[agents]]\nid = "a"\nheaders = {A = "1\\r\\nB: 2"}', "[[agents]] #1 headers A must be one line"),
        ("[mcp.a]", "[mcp.a] needs a command to launch or a url"),
        ('[mcp.a]\ncommand = "x"\nurl = "http://localhost"', "[mcp.a] has both command and url."),
        ('[mcp.a]\nurl = "http://localhost"\nargs = ["x"]', "[mcp.a] cannot use args with a url."),
        ('[mcp.a]\ncommand = "x"\nargs = "y"', "[mcp.a] args must be a list"),
        ('[tools]\npython = ["/none.py:f"]', "[tools] python #1 names /none.py, which is not a file."),
        ('[tools]\npython = ["tools.py"]', '[tools] python #1 must look like "file.py:name"'),
        ('[store]\nsqlite_path = "a"\nurl_env = "B"', "[store] has both sqlite_path and url_env."),
        ("[budget]\nmax_steps = 0", "[budget] max_steps must be at least 1."),
        ("[budget]\nmax_steps = true", "[budget] max_steps must be a whole number"),
        ('[budget]\ndeadline = "soon"', "[budget] deadline must be a number of seconds, or a duration"),
        ("[budget]\ndeadline = nan", "[budget] deadline must be between"),
        ("[context]\ncompaction_fraction = 75", "[context] compaction_fraction must be at most 1"),
        ('[retries.default]\ninitial_interval = "2m"', "[retries.default] has an initial_interval longer"),
        ('[server]\nbind = "8080"', "[server] bind must be a host and a port"),
        ('[server]\nbind = "localhost:70000"', "[server] bind must be a host and a port"),
        ('[server]\nbase_url = "https://a.example/?x"', "[server] base_url must not have a query"),
        ('[server]\ncors_origins = ["https://a.example/app"]', "[server] cors_origins #1 must be an origin"),
        ('[temporal]\nmode = "remote"', '[temporal] has mode "remote" but no address.'),
        ('[temporal]\nmode = "cloud"', '[temporal] mode must be "embedded" or "remote".'),
    ],
)
def test_a_mistake_is_named_with_its_place(problems, text, message):
    [problem] = problems(text + MODEL)
    assert problem.startswith(f"a.toml: {message}")


@pytest.mark.parametrize(
    "text",
    [
        f'{MODEL}api_key = "{KEY}"',
        f'{MODEL}api_key_env = "{KEY}"',
        f'{MODEL}api_key_env = "gsk_4fJ8sK2mN9pQ7rT1vW3xY5zA"',
        f'{MODEL}base_url = "https://me:4fJ8sK2m@a.example"',
        f'{MODEL}[store]\nurl = "postgresql://me:4fJ8sK2m@db/x"',
        f'{MODEL}[store]\nurl_env = "postgresql://me:4fJ8sK2m@db/x"',
        f'{MODEL}[mcp.a]\ncommand = "x"\nenv = {{GITHUB_TOKEN = "4fJ8sK2m"}}',
        f'{MODEL}[mcp.a]\ncommand = "x"\nargs = ["--key={KEY}"]',
        f'{MODEL}[[agents]]\nid = "a"\nheaders = {{Authorization = "Bearer 4fJ8sK2m"}}',
    ],
)
def test_a_pasted_secret_is_refused_and_not_repeated(problems, text):
    [problem] = problems(text)
    assert "secret" in problem.lower()
    assert "4fJ8sK2m" not in problem


@pytest.mark.parametrize(
    "text",
    [
        f'{MODEL}base_url = "http://192.0.2.1/v1"\napi_key_env = "OPENAI_API_KEY"',
        f'{MODEL}[mcp.a]\nurl = "http://localhost.example/mcp"\ntoken_env = "OPENAI_API_KEY"',
        f'{MODEL}[[agents]]\nid = "a"\nurl = "http://192.0.2.1"\ntoken_env = "OPENAI_API_KEY"',
        f'{MODEL}[temporal]\naddress = "192.0.2.1:7233"\ntls = false\napi_key_env = "OPENAI_API_KEY"',
    ],
)
def test_a_named_secret_may_not_cross_a_network_in_the_clear(problems, text):
    [problem] = problems(text)
    assert "would send the secret" in problem


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("http://192.0.2.1:11434/v1", None),
        ("http://localhost:1/v1", KEY),
        ("http://[::1]:1/v1", KEY),
        ("https://a.example/v1", KEY),
    ],
)
def test_the_default_model_key_is_optional_with_a_base_url_and_sent_only_where_it_is_safe(load, url, sent):
    text = f'{MODEL}base_url = "{url}"'
    assert load(text).model_key == sent
    assert load(text).replace({"agent": {"id": "b"}}).model_key == sent
    assert load(text, env={}).model_key is None


@pytest.mark.parametrize(
    ("table", "variable"), [("openai", "OPENAI_API_KEY"), ("anthropic", "ANTHROPIC_API_KEY")]
)
def test_a_fallback_at_another_server_gets_the_default_key_only_if_it_names_it(load, table, variable):
    fallback = f'[[fallback]]\n[fallback.{table}]\nmodel = "m"\nbase_url = "https://other.example"\n'
    env = {"OPENAI_API_KEY": "first", variable: "default"}
    settings = load(f'{MODEL}\n{fallback}{fallback}api_key_env = "{variable}"', env=env)
    assert [settings.key_for(entry.table) for entry in settings.fallback] == [None, "default"]


@pytest.mark.parametrize(
    ("temporal", "tls", "sent"),
    [
        ({"address": "a.example:7233"}, True, "t"),
        ({"address": "a.example:7233", "tls": False}, False, None),
        ({"address": "localhost:7233"}, False, "t"),
        ({}, False, None),
    ],
)
def test_the_default_temporal_key_is_sent_only_where_it_is_safe(load, temporal, tls, sent):
    settings = load(MODEL, {**ENV, "TEMPORAL_API_KEY": "t"}, overrides={"temporal": temporal})
    assert (settings.temporal.use_tls, settings.temporal_key) == (tls, sent)


def test_a_missing_secret_stops_a_load_unless_it_is_not_needed(load, problems):
    assert "[openai] needs OPENAI_API_KEY, which is not set" in problems(MODEL, env={})[0]
    assert load(MODEL, env={}, require_secrets=False).model_key is None


def test_a_credential_file_stands_in_for_a_variable_and_is_read_once(load, tmp_path):
    (tmp_path / "OPENAI_API_KEY").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    settings = load(MODEL, {"CREDENTIALS_DIRECTORY": str(tmp_path)})
    (tmp_path / "OPENAI_API_KEY").unlink()
    assert settings.replace({}).model_key == "from-file"


def test_secrets_has_every_value_to_redact(load):
    text = '[store]\nurl_env = "DB"\n[mcp.a]\ncommand = "x"\nenv_from = ["A"]'
    text += '\n[[agents]]\nid = "b"\ntoken_env = "B"'
    url = "postgresql://me:p%40ss@db/x"
    overrides = {"agents": [{"id": "c", "headers": {"X-Api-Key": "c", "X-Team": "blue"}}]}
    settings = load(text + MODEL, {**ENV, "DB": url, "A": "a", "B": "b", "OTHER": "o"}, overrides=overrides)
    assert settings.secrets() == {KEY, url, "p%40ss", "p@ss", "a", "b", "c"}
    assert KEY not in repr(settings)


def test_overrides_merge_tables_by_key_and_peers_by_id(load):
    text = '[agent]\nid = "a"\nname = "A"\n[[agents]]\nid = "b"\nupdates = "off"\n[[agents]]\nid = "c"'
    changes = {"agent": {"id": "eu"}, "agents": [{"id": "b", "url": "https://b.example"}, {"id": "d"}]}
    for settings in (load(text + MODEL, overrides=changes), load(text + MODEL).replace(changes)):
        assert (settings.agent.id, settings.agent.name, settings.label) == ("eu", "A", "a.toml")
        assert [peer.id for peer in settings.agents] == ["b", "c", "d"]
        assert (settings.agents[0].url, settings.agents[0].updates) == ("https://b.example", "off")
        assert settings.server.model_fields_set == set()


def test_an_override_can_unset_a_key_and_switch_the_provider(load):
    changes = {"agent": {"id": None}, "anthropic": {"model": "c"}}
    settings = load('[agent]\nid = "a"' + MODEL, {"ANTHROPIC_API_KEY": "k"}, overrides=changes)
    assert (settings.agent.id, settings.openai, settings.model_key) == ("tiny-harness", None, "k")


def test_settings_differ_when_the_instructions_file_does(load, tmp_path):
    text = '[agent]\ninstructions_file = "prompt.md"' + MODEL
    (tmp_path / "prompt.md").write_text("one")
    before = load(text)
    assert load(text) == before
    (tmp_path / "prompt.md").write_text("two")
    assert load(text) != before


def test_settings_built_in_code_are_checked_the_same_way(monkeypatch):
    with pytest.raises(ConfigError, match=r'Settings: \[agent\] nmae is not a setting. Did you mean "name"'):
        Settings(agent={"nmae": "x"})
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    assert "needs OPENAI_API_KEY" in Settings(openai={"model": "m"}).missing_secrets()[0]


PLACES = [(header, key) for header, model in tables(Settings) for key in model.model_fields]
VALUES = st.recursive(
    st.booleans()
    | st.integers()
    | st.floats()
    | st.dates()
    | st.text()
    | st.sampled_from(["P", "http://[", "~x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@examples(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from(PLACES), VALUES)
@example(("[server]", "ui_dir"), "a\u200b")
def test_any_value_anywhere_is_either_accepted_for_good_or_explained(place, value):
    header, key = place
    document = [{key: value}] if header.startswith("[[") else {key: value}
    for part in filter(None, reversed(header.strip("[]").replace("<name>", "a").split("."))):
        document = {part: document}
    try:
        settings = Settings(**document)
    except ConfigError as error:
        assert all(line.endswith((".", "?")) and line.isprintable() for line in error.problems)
    else:
        assert settings.replace({}) == settings


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        (
            'id =\u00a0"desk"',
            'U+00A0 (no-break space). Type a plain one, or remove it. The line is: id =<U+00A0>"desk"',
        ),
        (
            '\u200bid = "desk"',
            "U+200B (zero width space). Type a plain one, or remove it. The line is: <U+200B>id",
        ),
        ("id = \u201cdesk\u201d", "U+201C (left double quotation mark)."),
        ('id = "desk\u201d', "U+201D (right double quotation mark)."),
        (
            "```toml",
            "That is a Markdown fence. Remove it, and the one at the other end. The line is: ```toml",
        ),
        ('name = "Zo\u00eb \u2013 desk" x', 'column 21). The line is: name = "Zo\u00eb \u2013 desk" x'),
        ('name = "\x1b[2J"', "U+001B (a control character). Type a plain one, or remove it."),
        (r'instructions_file = "C:\prompts"', "in 'single quotes'. The line is: instructions_file"),
        ('name = "Desk', 'column 13). The line is: name = "Desk'),
        ("name = [" + '"a", ' * 5000 + "oops]", '"a", oops]'),
    ],
    ids=range(10),
)
def test_a_syntax_error_shows_its_line_and_names_the_odd_character(problems, line, ending):
    [problem] = problems(f"[agent]\n{line}{MODEL}")
    assert ending in problem
    assert problem.isprintable() and len(problem) < 300


@pytest.mark.parametrize(
    "line",
    [f"model = {KEY}", KEY, "password = 4fJ8sK2m", "url = postgresql://me:4fJ8sK2m@db/x"],
    ids=range(4),
)
def test_a_syntax_error_does_not_show_a_line_with_a_secret(problems, line):
    [problem] = problems(f"{line}{MODEL}")
    assert problem.endswith("The line is not shown, because it may hold a secret.")
    assert "4fJ8sK2m" not in problem


@pytest.mark.parametrize(
    "text",
    [
        '[mcpServers.shop]\ncommand = "npx"',
        '[mcp_servers.shop]\nurl = "http://localhost/mcp"',
        '[servers.shop]\ncommand = "npx"',
        '[mcp.servers.shop]\ncommand = "npx"',
        '[[mcp]]\ncommand = "npx"',
        '[mcp]\ncommand = "npx"',
        '{"mcpServers": {"shop": {"command": "npx"}}}',
    ],
)
def test_a_server_written_for_another_program_is_pointed_to_its_table(problems, text):
    [problem] = problems(text + MODEL)
    assert "Each MCP server is a table [mcp.NAME]" in problem


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("max_step", "max_steps"),
        ("maxSteps", "max_steps"),
        ("max_stpes", "max_steps"),
        ("max_total_tokens", "max_tokens"),
        ("max_cents", None),
        ("max_secs", None),
        ("min_steps", None),
    ],
)
def test_a_key_is_suggested_only_for_a_slip(problems, key, meant):
    [problem] = problems(f"[budget]\n{key} = 1{MODEL}")
    assert problem.endswith(f'Did you mean "{meant}"?') if meant else "Did you mean" not in problem


def test_a_placeholder_for_a_local_models_key_is_no_secret(load):
    assert load(f'{MODEL}base_url = "http://localhost:1/v1"', {"OPENAI_API_KEY": "none"}).secrets() == set()
