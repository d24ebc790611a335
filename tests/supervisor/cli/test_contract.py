import json

import pytest

from tiny_harness_supervisor.cli import main

TOOLS = "def look(use=None): ...\ndef pay(): ...\ndef note(): ...\n"


@pytest.fixture
def contract(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    (tmp_path / "tools.py").write_text(TOOLS)
    declare("desk", ["note"], '[[agents]]\nid = "till"')
    declare("lookup", ["look"])
    declare("till", ["pay", "note"])

    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as exit:
            main(["contract", ".", *arguments])
        output = capsys.readouterr()
        assert exit.value.code == code, output.err
        return output

    return run


def declare(agent_id, allow, more="", file=None):
    with open(file or f"{agent_id}.toml", "w") as toml:
        toml.write(f'[agent]\nid = "{agent_id}"\nname = "The {agent_id}"\n[openai]\nmodel = "m"\n[tools]\n')
        toml.write(f'python = ["tools.py:look", "tools.py:pay", "tools.py:note"]\nallow = {allow}\n{more}\n')


def span(agent_id, tool=None, peer=None):
    attributes = {"gen_ai.agent.id": agent_id, "gen_ai.operation.name": "execute_tool" if tool else "chat"}
    names = {"gen_ai.tool.name": tool, "tiny_harness.peer.id": peer}
    return (
        json.dumps({"attributes": attributes | {key: value for key, value in names.items() if value}}) + "\n"
    )


def test_it_lists_workers_and_their_tools_with_no_key_and_no_state(contract, tmp_path):
    printed = json.loads(contract().out)
    assert printed.keys() == {"tools", "workers"}
    assert printed["tools"] == ["look", "note", "pay"]
    assert printed["workers"][0] == {
        "id": "desk",
        "name": "The desk",
        "framework_ref": "desk.toml",
        "tools": ["note"],
        "binding": "shared",
        "delegates_to": ["till"],
    }
    assert [worker["binding"] for worker in printed["workers"]] == ["shared", "separate", "shared"]
    assert not (tmp_path / ".tiny-harness").exists()


def test_duplicate_ids_are_refused(contract):
    declare("till", [], file="copy.toml")
    assert 'both have the agent id "till"' in contract(code=2).err


def test_every_files_unmatched_entries_are_reported(contract):
    declare("lookup", ["lok"])
    declare("till", ["refund"])
    first, second = contract(code=2).err.splitlines()
    assert (
        'lookup.toml: [tools] allow has "lok"' in first and 'till.toml: [tools] allow has "refund"' in second
    )


def test_a_servers_missing_secret_is_named(contract):
    declare("till", [], '[mcp.bank]\ncommand = "python"\nenv_from = ["UNSET_BANK_KEY"]')
    assert "till.toml: set UNSET_BANK_KEY" in contract(code=2).err


def test_spans_are_set_beside_the_declaration(contract, tmp_path):
    spans = [
        span("desk", "ask_till", peer="till"),
        span("desk", "ask_lookup", peer="lookup"),
        span("desk", "update_plan"),
        span("till", "pay"),
        span("till", "look"),
        span("stranger"),
        json.dumps({"attributes": {"gen_ai.agent.id": "lookup"}}) + "\n",
        span("lookup")[:20],
    ]
    (tmp_path / "spans.jsonl").write_text("".join(spans))
    output = contract("--observed", "spans.jsonl")
    observed = json.loads(output.out)["observed"]
    desk, till = observed["ran"]
    assert (desk["tools"], desk["undeclared_delegations"]) == ([], ["lookup"])
    assert (till["tools"], till["undeclared_tools"]) == (["look", "pay"], ["look"])
    assert (observed["never_ran"], observed["undeclared_workers"]) == (["lookup"], ["stranger"])
    assert "1 of 8 lines are not spans" in output.err

    _, lookup, till, strangers = contract("--brief", "--observed", "spans.jsonl").out.split("\n\n")
    assert lookup.startswith("lookup: The lookup (lookup.toml)") and "never ran" in lookup
    assert "NOT DECLARED  look" in till and "stranger" in strangers


@pytest.mark.parametrize(("file", "cause"), [("absent", "cannot be read"), ("tools.py", "holds no spans")])
def test_a_file_that_is_no_trace_is_refused(contract, file, cause):
    assert cause in contract("--observed", file, code=2).err


def test_approval_rules_and_bound_parameters_are_shown(contract, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS.replace("pay()", "pay(account: str, amount: int)"))
    rule = 'tool = "pay"\nwhen = "tools.py:look"\nby = ["role:boss", "sam"]\neditable = ["amount"]\n'
    rule += 'only_lower = ["amount"]\n'
    more = f'approve = ["note"]\nbind.account = "user.id"\n[[tools.approval]]\n{rule}expires = "36h"'
    declare("till", ["pay", "note"], more)

    till = json.loads(contract().out)["workers"][2]
    assert till["bind"] == {"account": "user.id"}
    assert till["approvals"] == [
        {
            "tool": "pay",
            "when": "tools.py:look",
            "by": ["role:boss", "sam"],
            "editable": ["amount"],
            "only_lower": ["amount"],
            "expires_seconds": 129600,
        },
        {"tool": "note", "editable": []},
    ]
    assert contract("--brief").out.splitlines()[-3:] == [
        "  fills in      account = user.id",
        "  approval      pay when tools.py:look; by role:boss or sam; may edit amount; "
        "may only lower amount; expires after 36h",
        "  approval      note; by the user",
    ]


def test_checks_deferred_tools_and_sleep_are_shown(contract):
    declare(
        "till", ["pay", "note"], 'verify.pay = "tools.py:look"\ndeferred.note = "7d"\nbuiltin = ["sleep"]'
    )

    till = json.loads(contract().out)["workers"][2]
    assert till["verify"] == {"pay": "tools.py:look"}
    assert (till["deferred_seconds"], till["builtin"]) == ({"note": 604800}, ["sleep"])
    brief = " ".join(contract("--brief").out.split())
    assert "checks pay with tools.py:look deferred note for 7d built in sleep" in brief
