"""`extends`: what a file takes from its bases, and whose fault a mistake is."""

import tomllib
from pathlib import Path

import pytest

from tiny_harness import ConfigError, Settings

MODEL = '\n[openai]\nmodel = "m"\nbase_url = "http://localhost:1"\n'
CHILD = 'extends = "shared/base.toml"\n'
BASE = "shared/base.toml"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def load(base, child="", **options):
    write(BASE, base)
    write("a.toml", CHILD + child)
    return Settings.load("a.toml", {}, **{"require_secrets": False, **options})


def problems(*texts, **options):
    with pytest.raises(ConfigError) as raised:
        load(*texts, **options)
    return list(raised.value.problems)


def test_a_file_is_laid_over_its_base_as_overrides_are():
    base = f"""{MODEL}timeout = 5
        [server]
        callers = ["alice", "bob"]
        operators = ["olga"]
        [[agents]]
        id = "ledger"
        updates = "off"
    """
    child = """
        openai.model = "better"
        server.callers = ["carol"]
        agents = [{ id = "returns" }, { id = "ledger", url = "https://ledger.example" }]
    """
    settings = load(base, child)
    assert (settings.openai.model, settings.openai.timeout) == ("better", 5)
    assert (settings.server.callers, settings.server.operators) == (("carol",), ("olga",))
    assert [(peer.id, peer.updates) for peer in settings.agents] == [("ledger", "off"), ("returns", "auto")]
    assert settings.model_dump() == Settings.load(BASE, {}, tomllib.loads(child)).model_dump()
    assert (settings.label, settings.source) == ("a.toml", Path.cwd() / "a.toml")


def test_the_nearest_file_of_a_chain_wins_and_overrides_win_over_all():
    write("company/all.toml", f"{MODEL}[budget]\nmax_steps = 1\nmax_depth = 1\nmax_tokens = 1\ndeadline = 1")
    base = 'extends = "../company/all.toml"\n[budget]\nmax_depth = 2\nmax_tokens = 2\ndeadline = 2'
    settings = load(base, "[budget]\nmax_tokens = 3\ndeadline = 3", overrides={"budget": {"deadline": 4}})
    expected = {"max_steps": 1, "max_depth": 2, "max_tokens": 3, "deadline": 4}
    assert settings.budget.model_dump(exclude_unset=True) == expected
    labels = [settings.label_of("budget", key) for key in expected]
    assert labels == ["company/all.toml", BASE, "a.toml", "a.toml"]


@pytest.mark.parametrize(
    ("base", "child"),
    [
        ("", 'anthropic.model = "c"'),
        ('agent.instructions_file = "none.md"', 'agent.instructions = "Be brief."'),
        ('store.sqlite_path = "a.db"', 'store.url_env = "DB"'),
        ('mcp.a = { command = "x", args = ["y"], env_from = ["Z"] }', 'mcp.a.url = "https://a.example"'),
        ('mcp.a = { url = "https://a.example", token_env = "Z" }', 'mcp.a.command = "x"'),
    ],
)
def test_a_choice_displaces_the_bases_alternative(base, child):
    write("alone.toml", child + ("" if "anthropic" in child else MODEL))
    alone = Settings.load("alone.toml", {}, require_secrets=False)
    assert load(base + MODEL, child).model_dump() == alone.model_dump()


@pytest.mark.parametrize(
    "names", [("orders.refund", '"orders.refund"'), ('"orders.refund"', "orders.refund")]
)
def test_the_files_check_wins_however_the_tools_name_is_spelt(names):
    base, child = (f'[tools.verify]\n{name} = "{who}:find"' for name, who in zip(names, "ba", strict=True))
    assert load(base + MODEL, child).tools.verify == {"orders.refund": "a:find"}


def test_a_named_model_displaces_a_factory():
    model = load('model = { factory = "pkg:f", timeout = 5 }', 'model.name = "bedrock:x"').model
    assert model.model_dump(exclude_unset=True) == {"name": "bedrock:x", "timeout": 5}


def test_paths_start_at_the_folder_of_the_file_that_has_them(tmp_path):
    for name in ("shared/code.py", "shared/plugin/plugin.json", "shared/ui/index.html", "code.py"):
        write(name)
    write("shared/prompt.md", "From the base.")
    base = """
        plugins = ["plugin", "code.py:guard", "pkg.mod:guard"]
        state_dir = "state"
        agent = { instructions_file = "prompt.md", output = "answer.json" }
        model.factory = "code.py:model"
        fallback = [{ model.factory = "code.py:spare" }]
        mcp.far = { url = "https://far.example", token_from = "code.py:token" }
        tools.verify = { orders.refund = "code.py:find" }
        tools.approval = [{ tool = "pay", when = "code.py:large" }]
        server.ui_dir = "ui"
        store.sqlite_path = "../a.db"
        temporal.embedded.download_dir = "~/cli"
        o11y.trace_file = "/traces.jsonl"
    """
    settings, shared = load(base, 'tools.python = ["code.py:own"]'), tmp_path / "shared"
    alone = Settings.load(BASE, {}, {"tools": {"python": ["../code.py:own"]}})
    assert settings.model_dump() == alone.model_dump()
    assert settings.plugins == (shared / "plugin", f"{shared}/code.py:guard", "pkg.mod:guard")
    assert (settings.instructions, settings.state_dir) == ("From the base.", shared / "state")
    assert settings.tools.python == (f"{tmp_path}/code.py:own",)
    assert settings.replace({}) == settings


@pytest.mark.parametrize(
    ("base", "child", "command", "cwd"),
    [
        ('command = "python"\nargs = ["orders.py"]', "timeout = 5", "python", "shared"),
        ('command = "python"\nargs = ["orders.py"]', 'command = "pypy"', "pypy", "shared"),
        ('command = "python"\nargs = ["orders.py"]', 'args = ["mine.py"]', "python", "."),
        ('command = "bin/orders"', "", "bin/orders", "shared"),
        ('command = "bin/orders"', 'args = ["mine.db"]', "{}/shared/bin/orders", "."),
        ('command = "python"\ncwd = "work"', 'args = ["mine.py"]', "python", "shared/work"),
    ],
)
def test_a_server_starts_beside_the_file_that_wrote_its_arguments(tmp_path, base, child, command, cwd):
    server = load(f"{MODEL}[mcp.a]\n{base}", f"[mcp.a]\n{child}").mcp["a"]
    assert (server.command, server.cwd) == (command.format(tmp_path), tmp_path / cwd)


@pytest.mark.parametrize(
    ("base", "child", "problem"),
    [
        ("[budget]\nmax_stpes = 1", "[budget]\nmax_depth = 1", f"{BASE}: [budget] max_stpes is not a"),
        ("[budget]\nmax_steps = 1", "[budget]\nmax_steps = 0", "a.toml: [budget] max_steps must be"),
        ("[budgte]", "", f"{BASE}: budgte is not a setting."),
        ('[anthropic]\nmodel = "c"', "", f"{BASE}: [openai] and [anthropic] each name a model."),
        ('[tools]\npython = ["none.py:f"]', "[tools]\ntimeout = 1", f"{BASE}: [tools] python #1 names"),
        ('[[agents]]\nid = "b"', '[[agents]]\nid = "c"\nurl = "c"', "a.toml: [[agents]] #1 url must be"),
        ('[[agents]]\nid = "b"', "[[agents]]\nupdates = 'off'", "a.toml: [[agents]] #1 id is required."),
        (
            '[[agents]]\nid = "b"\n[[agents]]\nid = "c"\nurl = "c"',
            '[[agents]]\nid = "c"\nupdates = "off"',
            f"{BASE}: [[agents]] #2 url must be",
        ),
        (
            '[[tools.approval]]\ntool = "a"',
            "[[tools.approval]]\nexpires = 1",
            "a.toml: [[tools.approval]] #1 tool is required.",
        ),
        (
            '[retries.default]\ninitial_interval = "9s"',
            '[retries.default]\nmaximum_interval = "1s"',
            f"a.toml with {BASE}: [retries.default] has an initial_interval longer",
        ),
        ('[store]\nurl_env = "DB"', "", f"{BASE}: [store] url_env needs DB, which is not set."),
        ('[mcp.a]\ncommand = "x"\nenv.A_TOKEN = "t"', "", f"{BASE}: [mcp.a] env A_TOKEN looks like a secret"),
        (
            "\nmax_steps = ?",
            "",
            f"{BASE} is not valid TOML: Invalid value (at line 2, column 13). The line is:",
        ),
        ('extends = "gone.toml"', "", f"{BASE}: extends names {{}}/shared/gone.toml, which is not a file."),
        ('extends = "."', "", f"{BASE}: extends names {{}}/shared, which is not a file."),
        ('extends = "${STAGE}.toml"', "", f"{BASE}: extends names {{}}/shared/${{STAGE}}.toml, which is not"),
        ('extends = ["b.toml", "c.toml"]', "", f"{BASE}: extends must be one path"),
        ('extends = "..\\base.toml"', "", f"{BASE}: extends must be one path"),
        ('extend = "b.toml"', "", f'{BASE}: extend is not a setting. Did you mean "extends"?'),
        (
            "",
            '[agent]\nextends = "b"',
            "a.toml: [agent] extends is not a setting. It belongs above the first",
        ),
        ('extends = "base.toml"', "", f"{BASE} extends itself. That is a cycle: remove one extends."),
        ('extends = "../a.toml"', "", f"a.toml extends {BASE}, which extends a.toml. That is a cycle"),
        ("", "a" + ".a" * 990 + " = 1", "a.toml is nested too deeply"),
    ],
    ids=range(23),
)
def test_a_mistake_names_the_file_that_has_it(tmp_path, base, child, problem):
    [found] = problems(base + MODEL, child, require_secrets=True)
    assert found.startswith(problem.replace("{}", str(tmp_path)))


def test_a_cycle_through_a_link_is_refused():
    Path("shared").mkdir()
    Path("shared/link.toml").symlink_to("../a.toml")
    assert "That is a cycle" in problems('extends = "link.toml"')[0]


def test_an_overrides_mistake_is_not_laid_on_the_base():
    base, wrong = f"{MODEL}[budget]\nmax_steps = 1", {"budget": {"max_steps": 0}}
    assert problems(base, overrides=wrong) == ["a.toml: [budget] max_steps must be at least 1."]
    with pytest.raises(ConfigError, match=r"^a\.toml: "):
        load(base).replace(wrong)


def test_a_base_loads_the_same_however_it_was_saved():
    text = f'[agent]\ndescription = """é\nü"""{MODEL}'
    assert load(text.replace("\n", "\r\n").encode("utf-8-sig")).description == "é\nü"
    assert problems(text.encode("utf-16")) == [f"{BASE} is not UTF-8 text. Save it as UTF-8."]


def test_extends_is_not_silently_ignored_in_code():
    with pytest.raises(ConfigError, match=r"extends works only in a file. In Python, use Settings.load"):
        Settings(extends="base.toml")


def test_a_value_that_comes_out_empty_unsets_the_bases():
    assert load(
        f'temporal.address = "prod.example:7233"{MODEL}', 'temporal.address = "${ADDRESS:-}"'
    ).embedded
    peer = '[[agents]]\nid = "far"\nurl = "${FAR:-}"'
    assert load(MODEL, peer).agents[0].url is None


def test_a_table_adds_to_the_short_form_of_a_login():
    security = load(f'card.security = "bearer"{MODEL}', 'card.security.bearer_format = "JWT"').card.security
    assert (security.type, security.bearer_format) == ("bearer", "JWT")


def test_a_base_is_found_through_a_link_to_a_folder():
    for folder, steps in (("release", 5), ("etc", 99)):
        write(f"{folder}/bases/base.toml", f"budget.max_steps = {steps}{MODEL}")
    write("release/agents/a.toml", 'extends = "../bases/base.toml"')
    Path("etc/agents").symlink_to("../release/agents")
    assert Settings.load("etc/agents/a.toml", {}).budget.max_steps == 5
