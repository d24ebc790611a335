import json
import sys

import pytest

from tests.support.desk import REFUND_TOOL, write_agent
from tests.support.process import run_command
from tests.support.tools import plain_server, write_plugin
from tiny_harness_supervisor.cli import main

MODEL = '[openai]\nmodel = "m"\nbase_url = "http://127.0.0.1:1/v1"\n'


def test_check_shows_what_each_agent_would_skip(tmp_path):
    desktop_entry = {"command": "npx", "args": ["shop"]}
    write_plugin(tmp_path / "pasted", {"mcp.json": json.dumps({"mcpServers": {"shop": desktop_entry}})})
    write_plugin(tmp_path / "fenced", {"mcp.json": "```json\n{}\n```"}, name="fenced")
    odd = plain_server(tools=[{"name": "lookup", "inputSchema": {"type": "string"}}])
    odd = {"type": "stdio", "command": "python", "args": odd["args"]}
    write_plugin(tmp_path / "mixed", servers={"shop": desktop_entry, "odd": odd})
    for name, plugins in {"a": ["pasted", "fenced"], "b": ["mixed"], "c": []}.items():
        (tmp_path / f"{name}.toml").write_text(f'plugins = {plugins}\n[agent]\nid = "{name}"\n{MODEL}')

    result = run_command("check", "a.toml", "b.toml", "c.toml", cwd=tmp_path)

    pasted, fenced, entry, tool, *verdicts = result.stdout.splitlines()
    assert pasted.startswith('a.toml: warning: plugin kit: mcp.json is skipped: it has no "$schema"')
    assert "under [mcp]" in pasted
    assert "Markdown fence" in fenced
    assert entry == 'b.toml: warning: plugin kit: the MCP server shop is skipped: it needs "type": "stdio"'
    assert tool.startswith("b.toml: warning: MCP server odd: the tool lookup is skipped")
    assert verdicts == [
        "a.toml: ok (a), with 2 warnings",
        "b.toml: ok (b), with 2 warnings",
        "c.toml: ok (c)",
    ]
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture
def warnings(tmp_path, monkeypatch, capsys):
    """Checks a desk and a till with these additions to their files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def check(desk, till="", *, resolver=False, code=0):
        write_agent(tmp_path, "desk", REFUND_TOOL + desk)
        write_agent(tmp_path, "till", f"[server]\n{till}")
        with pytest.raises(SystemExit) as exit:
            main(["check", ".", *(["--participant", "brain.py:obey"] if resolver else [])])
        out, err = capsys.readouterr()
        assert exit.value.code == code, err
        return err if code else [line for line in out.splitlines() if ": warning: " in line]

    return check


def rule(tool="refund", more=""):
    return f'[[tools.approval]]\ntool = "{tool}"\n{more}\n'


BY_ROLE, BY_SAM = rule(more='by = ["role:boss"]'), rule(more='by = ["sam"]')
ASKS = '[[agents]]\nid = "till"\n'
TRUSTS, ROLES = 'trusted_agents = ["desk"]\n', 'roles_header = "X-Roles"\n'
BINDS, UNTOLD = REFUND_TOOL + 'bind.path = "user.id"\n', ASKS + "share_user = false\n"
LASTS_A_DAY, ENDS_IN_AN_HOUR = rule(more='expires = "1d"'), '[budget]\ndeadline = "1h"\n'


@pytest.mark.parametrize(
    ("desk", "till", "warning", "also_with_a_resolver"),
    [
        (rule(more="by = []"), "", 'rule 1, for "refund", has an empty `by`', True),
        (BY_ROLE, "", "Set [server] roles_header", False),
        (BY_SAM + '[server]\ndefault_participant = "sam"', "", "also [server] default_participant", False),
        (BY_SAM + '[server]\ncallers = ["sam"]', "", "the only one in [server] callers", True),
        (rule("ref*") + BY_SAM, "", 'rule 2, for "refund", never applies', True),
        (rule("*") + rule("ask_till") + ASKS, TRUSTS, 'rule 2, for "ask_till", never applies', True),
        (ASKS, "", 'Add "desk" to [server] trusted_agents in till.toml', True),
        (ASKS, ROLES + 'trusted_agents = ["role:agent"]', "trusted_agents in till.toml", False),
        (ASKS, TRUSTS + 'callers = ["alice"]', 'Add "desk" to [server] callers in till.toml', True),
        (ASKS, ROLES + TRUSTS + 'callers = ["role:agent"]', "callers in till.toml", False),
        ("", 'operators = ["*"]', "any caller can read and erase", True),
        ("", 'operators = ["guest"]\ndefault_participant = "guest"', "no caller can read and erase", False),
        (ASKS, 'trusted_agents = ["*"]', "any caller can act as any user", True),
        (UNTOLD, TRUSTS + REFUND_TOOL + BY_SAM, "own request in till.toml. Remove share_user.", True),
        (UNTOLD, BINDS, 'every customer. Remove share_user, and add "desk"', True),
        ("", TRUSTS + 'default_participant = "desk"', "names no caller can act as any user", False),
        ("", 'default_participant = "me"\nbase_url = "https://agents.example"', "beyond loopback", False),
        ("", 'default_participant = "me"\nbind = "0.0.0.0:8080"', "beyond loopback", False),
        (LASTS_A_DAY + ENDS_IN_AN_HOUR, "", "later than the [budget] deadline in desk.toml", True),
        (ASKS + ENDS_IN_AN_HOUR, TRUSTS + REFUND_TOOL + LASTS_A_DAY, "deadline in desk.toml", True),
        (rule(more='by = ["role:a,b"]') + "[server]\n" + ROLES, "", "read as one name", True),
        *(
            ("", f'{key} = ["role:a"]', f'{key} has "role:a", and no caller has a role', False)
            for key in ("callers", "details_for", "operators", "trusted_agents")
        ),
    ],
)
def test_a_setting_that_cannot_work_is_a_warning(warnings, desk, till, warning, also_with_a_resolver):
    [line] = warnings(desk, till)
    assert warning in line
    found = warnings(desk, till, resolver=True)
    assert [each for each in found if "has no token_env" not in each] == [line] * also_with_a_resolver
    assert any("has no token_env" in each for each in found) == (ASKS in desk)


@pytest.mark.parametrize(
    ("desk", "till"),
    [
        (BY_ROLE + '[server]\nroles_header = "X-Roles"', ""),
        (rule(more='by = ["role:boss", "sam"]'), ""),
        (rule(more='when = "brain.py:obey"') + BY_SAM, ""),
        (BY_SAM + rule("*") + ASKS, TRUSTS),
        (UNTOLD, ""),
        (LASTS_A_DAY + ASKS, TRUSTS + ENDS_IN_AN_HOUR),
        (ASKS + 'url = "http://127.0.0.1:1/elsewhere"', "callers = []"),
        (ASKS + 'headers.x-roles = "a, b"', 'roles_header = "X-Roles"\ntrusted_agents = ["role:b"]'),
    ],
)
def test_a_setting_that_can_work_is_no_warning(warnings, desk, till):
    assert warnings(desk, till) == []


def test_hiding_the_user_is_no_cure_where_an_agent_further_down_needs_them(warnings, tmp_path):
    assert "share_user = false" in warnings(ASKS)[0]
    write_agent(tmp_path, "vault", '[server]\ntrusted_agents = ["till"]\n' + BINDS)
    [line] = warnings(ASKS, '[[agents]]\nid = "vault"')
    assert "vault.toml" in line and "share_user" not in line


@pytest.mark.parametrize(
    ("desk", "error"),
    [
        ('[server]\nroles_header = "x-participant-id"', "a header of their own"),
        ('verify.refund = "brain.py:model"', "cannot be called with one argument"),
        ('[mcp.a]\nurl = "http://127.0.0.1:1"\ntoken_from = "brain.py:model"', "called with one argument"),
    ],
)
def test_a_setting_that_can_never_work_is_an_error(warnings, desk, error):
    assert error in warnings(desk, code=2)
