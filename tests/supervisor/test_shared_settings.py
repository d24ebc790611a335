"""Bases and variables, through the commands."""

import json
import socket
from uuid import uuid4

import pytest

from tests.support.desk import ORDERS_SERVER, REFUND_TOOL, call, write_agent
from tests.support.process import Process, run_command, state_of, text_of
from tiny_harness.errors import ConfigError
from tiny_harness_supervisor.access import access_warnings
from tiny_harness_supervisor.bases import sharing_warnings
from tiny_harness_supervisor.plan import load_files, load_for_operator

CODE = "4fJ8sK2mN9pQ7rT1vW3x"


def write_child(folder, name, more="", base="base.toml"):
    path = folder / f"{name}.toml"
    path.write_text(f'extends = "{base}"\n[agent]\nid = "{name}"\n{more}')
    return path


def ids(agents):
    return [settings.agent.id for settings in agents]


def problems_of(*paths):
    with pytest.raises(ConfigError) as raised:
        load_files(paths)
    return raised.value.problems


def test_a_file_that_another_extends_is_no_agent(tmp_path):
    base = write_agent(tmp_path, "base")
    write_child(tmp_path, "prod")
    a, b = write_child(tmp_path, "a", base="prod.toml"), write_child(tmp_path, "b", base="./base.toml")
    assert ids(load_files([tmp_path])) == ids(load_files(sorted(tmp_path.glob("*.toml")))) == ["a", "b"]
    assert ids(load_for_operator(tmp_path, {})) == ids(load_files([a, b])) == ["a", "b"]
    assert ids(load_files([base, a])) == ["a"]
    assert ids(load_files([base])) == ["base"]


def test_a_bases_mistake_is_told_once(tmp_path):
    base = write_agent(tmp_path, "base", '[budget]\nmax_steps = 0\n[temporal]\nnamespace = "${NO_SUCH}"')
    write_child(tmp_path, "a"), write_child(tmp_path, "b")
    assert [line.partition("] ")[0] for line in problems_of(tmp_path)] == [
        f"{base}: [budget",
        f"{base}: [temporal",
    ]


def test_a_cycle_does_not_pass_for_two_bases(tmp_path):
    write_agent(tmp_path, "sound")
    write_child(tmp_path, "a", base="b.toml"), write_child(tmp_path, "b", base="a.toml")
    assert ["That is a cycle" in problem for problem in problems_of(tmp_path)] == [True, True]


def test_a_disagreement_and_a_missing_sibling_name_the_base(tmp_path):
    base = write_agent(tmp_path, "base", '[o11y]\nlog_level = "DEBUG"\n[[agents]]\nid = "gone"')
    write_child(tmp_path, "a")
    b = write_child(tmp_path, "b", '[o11y]\nlog_level = "ERROR"')
    sibling, disagreement = problems_of(tmp_path)
    assert sibling.startswith(f'{base}: [[agents]] "gone" has no url')
    assert disagreement.startswith(f"{base} and {b} disagree on [o11y] log_level")


@pytest.mark.long
def test_check_and_contract_use_a_base_in_another_folder(tmp_path):
    rules = 'approve = ["refund", "get_order"]\n[tools.verify]\nrefund = "brain.py:appears"\n'
    write_agent(tmp_path / "shared", "base", ORDERS_SERVER + REFUND_TOOL + rules)
    write_child(tmp_path, "a", base="shared/base.toml")
    write_child(tmp_path, "b", '[tools]\napprove = ["get_*"]', base="shared/base.toml")

    checked = run_command("check", ".", "shared", cwd=tmp_path)
    assert checked.stdout.splitlines() == [
        "b.toml: warning: [tools] approve in b.toml replaces that of shared/base.toml, "
        'whose rule for "refund" is lost. Repeat the rule if it should hold.',
        "a.toml: ok (a)",
        "b.toml: ok (b), with 1 warning",
        "shared/base.toml: not an agent, but the base of a.toml and 1 more",
    ]
    a, b = json.loads(run_command("contract", ".", "shared", cwd=tmp_path).stdout)["workers"]
    assert a["tools"] == b["tools"] == ["orders.get_order", "refund"]
    assert a["verify"] == {"refund": "shared/brain.py:appears"}


STAFF = '{ tool = "refund", when = "brain.py:appears", by = ["sam"] }'


@pytest.mark.parametrize(
    ("rules", "is_lost"),
    [
        ('[]\napprove = ["refund"]', True),
        ('[{ tool = "refund", when = "brain.py:obey", by = ["sam"] }]', True),
        ('[{ tool = "*" }]', True),
        (f'[{{ tool = "refund", when = "brain.py:obey" }}, {STAFF}]', True),
        (f'[{{ tool = "orders.refund" }}, {STAFF}]', True),
        (f'[{STAFF}, {{ tool = "refund" }}]', False),
        ('[{ tool = "ref*", by = ["sam"] }]', False),
    ],
)
def test_a_staff_rule_that_a_file_drops_or_weakens_is_a_warning(tmp_path, rules, is_lost):
    write_agent(tmp_path, "base", f"{REFUND_TOOL}approval = [{STAFF}]")
    [settings] = load_files([write_child(tmp_path, "a", f"[tools]\napproval = {rules}")])
    assert ['whose rule for "refund" is lost' in each for each in sharing_warnings(settings)] == [
        True
    ] * is_lost


LOWER = 'tool = "refund", by = ["sam", "sue"], editable = ["amount"], only_lower = ["amount"], expires = "2h"'


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        (', only_lower = ["amount"]', "", "amount may now be raised"),
        ('editable = ["amount"', 'editable = ["amount", "iban"', "iban may now be edited"),
        ('"sam", "sue"', '"*"', '"*" may now decide'),
        ('"sue"', '"role:intern"', '"role:intern" may now decide'),
        (', expires = "2h"', "", "a request now stays open longer"),
        ('"2h"', '"3h"', "a request now stays open longer"),
        ('"2h"', '"1h"', None),
        (', "sue"', "", None),
        (', editable = ["amount"], only_lower = ["amount"]', "", None),
    ],
)
@pytest.mark.parametrize("is_put_first", [False, True])
def test_a_rule_that_allows_more_than_its_bases_is_a_warning(tmp_path, old, new, allowed, is_put_first):
    write_agent(tmp_path, "base", f"{REFUND_TOOL}approval = [{{ {LOWER} }}]")
    rules = f"{{ {LOWER.replace(old, new)} }}"
    if is_put_first:
        rules = f'{{ when = "brain.py:obey", {LOWER.replace(old, new)} }}, {{ {LOWER} }}'
    [settings] = load_files([write_child(tmp_path, "a", f"[tools]\napproval = [{rules}]")])
    found = [each.partition('"refund" is weakened: ')[2] for each in sharing_warnings(settings)]
    assert found == ([f"{allowed}. Make sure that this is meant."] if allowed else [])


@pytest.mark.parametrize(
    "first",
    [
        'tool = "refund", by = ["dora"], when = "brain.py:appears"',
        'tool = "ref*", when = "brain.py:obey"',
        'tool = "orders.refund", by = ["dora"]',
    ],
)
def test_tiers_that_are_repeated_from_a_base_in_another_folder_are_no_warning(tmp_path, first):
    tiers = f"approval = [{{ {first} }}, {{ {LOWER} }}]"
    write_agent(tmp_path / "shared", "base", REFUND_TOOL + tiers)
    own = "[tools]\n" + tiers.replace("brain.py", "shared/brain.py")
    [settings] = load_files([write_child(tmp_path, "a", own, base="shared/base.toml")])
    assert [*sharing_warnings(settings)] == []


PAY_ALL = '{ tool = "pay*", by = ["sam"] }'


@pytest.mark.parametrize(
    ("base", "own", "fate"),
    [
        ('approval = [{ tool = "pay" }]', 'approval = [{ tool = "pay", by = ["*"] }]', "is weakened"),
        ('approval = [{ tool = "pay" }]', 'approval = [{ tool = "pay", by = ["sam"] }]', None),
        ('approval = [{ tool = "pay" }]', 'approval = []\napprove = ["pay"]', None),
        (f"approval = [{PAY_ALL}]", f'approval = [{{ tool = "*_out" }}, {PAY_ALL}]', "is lost"),
        (f"approval = [{PAY_ALL}]", f'approval = [{{ tool = "get_*" }}, {PAY_ALL}]', None),
        (f'approve = ["refund"]\napproval = [{{ {LOWER} }}]', 'approve = ["refund", "note"]', None),
        (f"approval = [{STAFF}]", f"approval = [{STAFF.replace('brain', 'link')}]", None),
    ],
)
def test_a_warning_goes_by_what_the_rules_do_and_not_by_how_they_are_written(tmp_path, base, own, fate):
    write_agent(tmp_path, "base", REFUND_TOOL + base)
    (tmp_path / "link.py").symlink_to("brain.py")
    [settings] = load_files([write_child(tmp_path, "a", f"[tools]\n{own}")])
    assert [fate in each for each in sharing_warnings(settings)] == ([True] if fate else [])


def test_a_variable_in_a_path_is_a_warning(tmp_path):
    [settings] = load_files([write_agent(tmp_path, "a", '[store]\nsqlite_path = "${DATA}/a.db"')])
    [warning] = sharing_warnings(settings)
    assert "${DATA}/a.db is used as it is written" in warning


def test_a_variable_without_braces_is_a_warning(tmp_path):
    more = 'instructions = "Prices are in $USD."\n[openai]\nmodel = "$MODEL"\nbase_url = "http://localhost:1"'
    write_agent(tmp_path, "base")
    [settings] = load_files([write_child(tmp_path, "a", more)])
    assert [*sharing_warnings(settings)] == [
        "$MODEL is used as it is written. For a variable, write ${MODEL}."
    ]


def test_a_variable_without_braces_in_a_url_is_a_warning_but_part_of_a_key_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "a1$SECRET")
    more = '[mcp.shop]\nurl = "http://localhost:1/$STAGE/${SHOP_KEY}/mcp"'
    [settings] = load_files([write_agent(tmp_path, "a", more)])
    assert [*sharing_warnings(settings)] == [
        "$STAGE is used as it is written. For a variable, write ${STAGE}."
    ]


def test_a_variable_in_a_list_of_people_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"operators.*as it is written\. Variables expand only in"):
        load_files([write_agent(tmp_path, "a", '[server]\noperators = ["${ADMIN}"]')])


def test_an_agent_that_is_extended_is_not_skipped_in_silence(tmp_path, capsys):
    write_agent(tmp_path, "refunds"), write_child(tmp_path, "eu", base="refunds.toml")
    assert ids(load_for_operator(tmp_path, {})) == ["eu"]
    assert 'Skipping the agent "refunds"' in capsys.readouterr().err


def test_an_unset_variable_of_the_process_names_its_base(tmp_path):
    base = write_agent(tmp_path, "base", '[temporal]\naddress = "${NO_SUCH}"')
    write_child(tmp_path, "a")
    assert load_for_operator(tmp_path, {})[0].missing_secrets()[0].startswith(f"{base}: ")


@pytest.mark.long
def test_a_reload_neither_makes_an_agent_a_base_nor_a_base_an_agent(tmp_path):
    folder = tmp_path / "agents"
    write_agent(folder, "base", f"{REFUND_TOOL}approval = [{STAFF}]", agent_id=None)
    child, _ = write_child(folder, "a"), write_agent(folder, "other")
    with Process("supervise", folder, state_dir=tmp_path / "state") as service:
        sibling = write_child(folder, "eu", base="a.toml")
        assert "its agent a would stop" in service.reload()
        sibling.unlink(), child.unlink()
        assert "would start as an agent" in service.reload()
        write_child(folder, "a", "[tools]\napproval = []")
        assert service.reload() == "reloaded: restarted a"
        assert service.logs('whose rule for "refund" is lost')


@pytest.mark.long
def test_the_commands_keep_a_urls_secret_and_ask_for_an_unset_one(tmp_path):
    write_agent(
        tmp_path, "base", '[mcp.far]\nurl = "${FAR}"\n[o11y]\notlp_endpoint = "${FAR}"', agent_id=None
    )
    write_child(tmp_path, "a")
    assert "base.toml: [mcp.far] url needs FAR" in run_command("contract", tmp_path).stderr
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        env = {"FAR": f"http://127.0.0.1:{dead.getsockname()[1]}/{CODE}"}
        unreachable = run_command("check", tmp_path, env=env)
        write_child(tmp_path, "b", '[o11y]\notlp_endpoint = "${FAR}/other"')
        disagreeing = run_command("contract", tmp_path, env=env)
    assert unreachable.stderr.startswith(f"{tmp_path}/base.toml: ") and "reached" in unreachable.stderr
    assert "[redacted]/other" in disagreeing.stderr
    assert CODE not in unreachable.stdout + unreachable.stderr + disagreeing.stderr


@pytest.mark.long
def test_a_service_follows_its_base_and_is_operated_from_a_bare_shell(tmp_path, temporal_address):
    desk, state, ledger = f"desk-{uuid4().hex}", tmp_path / "state", tmp_path / "refunds"
    shared = f"""{REFUND_TOOL}approve = ["refund"]
        [temporal]
        address = "${{ADDRESS}}"
        namespace = "${{NAMESPACE:-default}}"
        [retries.default]
        maximum_attempts = 1
        [o11y]
        log_level = "DEBUG"
        [[agents]]
        id = "far"
        url = "${{FAR}}"
    """
    write_agent(tmp_path, "base", shared)
    write_child(tmp_path, desk)
    own = write_child(tmp_path, f"own-{desk}", 'instructions = "version one"')

    def operate(*arguments, **env):
        return run_command(*arguments, "--config", tmp_path, "--state-dir", state, env=env)

    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        env = {"ADDRESS": temporal_address, "FAR": f"http://127.0.0.1:{dead.getsockname()[1]}/{CODE}"}
        with Process("supervise", *sorted(tmp_path.glob("*.toml")), state_dir=state, env=env) as service:
            assert [agent["id"] for agent in service.get("/agents").json()["agents"]] == [desk, own.stem]
            write_agent(tmp_path, "base", shared, instructions="version two")
            assert service.reload() == f"reloaded: restarted {desk}"
            assert text_of(service.agent(desk).send("hi")) == "v2: hi"

            asked = service.agent(desk).send(call("ask_far", request="hi"))
            assert "far could not be asked" in text_of(asked)
            shown = operate("tasks", "show", asked["id"], "--json")
            assert asked["id"] in shown.stdout
            assert CODE not in json.dumps(asked) + shown.stdout + service.stderr

            parked = service.agent(desk).send(call("refund", path=ledger))
            refused = operate("tasks", "cancel", parked["id"])
            assert refused.returncode == 2 and "[temporal] address needs ADDRESS" in refused.stderr
            assert state_of(service.agent(desk).get(parked["id"])) == "INPUT_REQUIRED"
            done = operate("tasks", "cancel", parked["id"], ADDRESS=temporal_address)
            assert done.returncode == 0 and "NAMESPACE is not set, so" in done.stderr
            service.agent(desk).wait_for(parked["id"], "CANCELED")

            assert operate("eval", "record", asked["id"], "--to", tmp_path / "cases").returncode == 0
            for config in ([], ["--config", tmp_path]):
                assert "1 of 1 cases passed" in run_command("eval", "run", tmp_path / "cases", *config).stdout

            own.write_text(f'{own.read_text()}\n[temporal]\ntask_queue = "moved-{desk}"')
            assert service.reload() == f"reloaded: restarted {own.stem}"
            assert "NAMESPACE is not set" not in service.stderr

            (tmp_path / "base.toml").unlink()
            assert "extends names" in service.reload()
            assert text_of(service.agent(desk).send("hi")) == "v2: hi"


def test_check_warns_of_a_wait_past_the_deadline_and_of_an_agent_with_no_token(tmp_path):
    write_agent(tmp_path, "base", '[budget]\ndeadline = "3d"', agent_id=None)
    write_child(tmp_path, "a", '[tools]\ndeferred = { estimate = "7d" }\n[[agents]]\nid = "b"')
    write_child(tmp_path, "b", '[server]\ntrusted_agents = ["a"]')
    agents = load_files([tmp_path])
    late, nameless = access_warnings(agents[0], [], agents, has_resolver=True)
    assert 'waits longer for "estimate" than the [budget] deadline' in late
    assert '"b" has no token_env' in nameless
