"""The manual's links lead somewhere, its TOML blocks load, and its Python blocks run as they are printed."""

import base64
import json
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import httpx
import jsonschema
import pytest

from tests.support.models import calls_then_reports
from tests.support.mounting import open_host
from tests.support.process import AgentClient, Process, message, run_command, state_of, text_of, until
from tests.support.providers import fake_provider
from tests.support.tls import Authority
from tiny_harness import OutcomeUnknown, Participant, Settings, ToolError, ToolUse, testing
from tiny_harness.testing import ScriptedModel, call, running_agent

ROOT = Path(__file__).parents[1]
MANUAL = [*sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
PAGES = [ROOT / "README.md", *MANUAL, ROOT / "systemd/README.md"]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
RUN = set()


def blocks(page, language):
    """`page` is a path, or the name of one in docs/."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def saving(*examples):
    """A value for `folder`. Each example is a page and the position of a Python block on it."""
    RUN.update(examples)
    return examples


def runs(*examples):
    return pytest.mark.parametrize("folder", [saving(*examples)], indirect=True, ids=[examples[0][0]])


def save(code, folder):
    """An example's first line names its file."""
    (folder / code.splitlines()[0].removeprefix("# ")).write_text(code)


@pytest.fixture
def folder(request, tmp_path, monkeypatch):
    """The working directory, with the examples in it."""
    (folder := tmp_path / "project").mkdir()
    for page, position in request.param:
        save(blocks(page, "python")[position], folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return folder


def printed(page):
    """The settings in the page's first TOML block."""
    return tomllib.loads(blocks(page, "toml")[0])


def write_over(path, *layers):
    """Write a file whose settings are the layers, each laid over the one before."""
    (bases := path.parent / "bases").mkdir(exist_ok=True)
    extends = ""
    for number, layer in enumerate(layers):
        base = bases / f"{path.stem}-{number}.toml"
        base.write_text(extends + re.sub(r'"(\w+\.py:)', r'"../\1', layer))
        extends = f'extends = "{base}"\n'
    path.write_text(extends)


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    assert [page for page in MANUAL if f"({page.relative_to(ROOT)})" not in table] == []


def test_every_python_block_has_a_test_here():
    assert {(page.name, n) for page in PAGES for n in range(len(blocks(page, "python")))} == RUN


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")], ids=lambda page: page.name)
def test_toml_blocks_load(page, tmp_path):
    for code in blocks(page, "python"):
        save(code, tmp_path)
    (tmp_path / "shared").mkdir(), (tmp_path / "certs").mkdir()
    (tmp_path / "shared/base.toml").write_text(blocks("shared-settings.md", "toml")[0])
    Authority(tmp_path / "certs", "ca").issue("client")
    names = re.findall(r"\b[A-Z_]+_(?:KEY|TOKEN|SECRET)\b", page.read_text())
    env = dict.fromkeys([*names, "OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "a-long-secret") | {
        "DATABASE_URL": "postgresql://localhost/agents",
        "MODEL_URL": "http://localhost:11434/v1",
        "TEMPORAL_ADDRESS": "localhost:7233",
        "STAGE": "staging",
    }
    editor = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/config.schema.json").read_text()))

    for text in blocks(page, "toml"):
        editor.validate(written := tomllib.loads(text))
        has_model = written.keys() & {"openai", "anthropic", "model", "extends"}
        (file := tmp_path / "agent.toml").write_text(text if has_model else f'{text}[openai]\nmodel = "m"')
        assert Settings.load(file, env=env).source == file


@runs(("configuration.md", 0))
def test_settings_are_built_in_python(folder):
    names = runpy.run_path("settings.py")
    assert (names["settings"].agent.id, names["european"].agent.id) == ("ledger", "eu-ledger")


@runs(("models.md", 0))
async def test_a_model_is_written_in_python(folder, start):
    agent = await start(sections=tomllib.loads(blocks("models.md", "toml")[-1]))
    assert (await agent.send("Hello.")).text == "You said: Hello."


@runs(("typed-answers.md", 0))
async def test_a_typed_answer_is_validated(folder, start):
    model = ScriptedModel('{"pay": true, "amount": -1}', '{"pay": true, "amount": 450}')
    agent = await start(model, sections=printed("typed-answers.md"))
    assert (await agent.send("Decide.")).data == {"pay": True, "amount": 450}


@runs(("screens.md", 0))
async def test_the_screens_hide_a_card_and_refuse_a_promise(folder, start):
    agent = await start(model := ScriptedModel("I guarantee it."), sections=printed("screens.md"))
    task = await agent.send("Charge 4242 4242 4242 4242.")
    assert model.requests[0].messages[-1].text == "Charge [card]."
    assert (task.state, task.text) == ("FAILED", "I cannot answer that. Please call us.")


@runs(("exactly-once.md", 0))
async def test_the_check_finds_a_refund_whose_answer_was_lost(folder, start, monkeypatch):
    paid = []

    def refund(use: ToolUse) -> str:
        paid.append(use.idempotency_key)
        raise OutcomeUnknown("The line went dead.")

    async def refund_with_reference(key):
        return "Payment 77" if key in paid else None

    monkeypatch.setitem(sys.modules, "bank", SimpleNamespace(refund_with_reference=refund_with_reference))
    agent = await start(calls_then_reports(call("refund")), [refund], sections=printed("exactly-once.md"))
    assert "Payment 77" in (await agent.send("Refund me.")).text
    assert len(paid) == 1


@runs(("tools-and-plugins.md", 0))
async def test_a_token_is_found_for_each_user(folder, monkeypatch):
    async def find(user, service):
        return {("alice", "crm"): "alices-token"}.get((user, service))

    def use_by(user):
        return ToolUse("search", {}, "task", "context", "desk", "key", user)

    monkeypatch.setitem(sys.modules, "vault", SimpleNamespace(find=find))
    crm_token = runpy.run_path("tokens.py")["crm_token"]
    assert await crm_token(use_by(Participant("alice"))) == "alices-token"
    for user in (Participant("bob"), None):
        with pytest.raises(ToolError, match="connect their CRM account"):
            await crm_token(use_by(user))


@runs(("tools-and-plugins.md", 1), ("tools-and-plugins.md", 2))
async def test_a_python_tool_runs_under_a_plugin(folder, start):
    calls = [call("refund", order_id="4242 4242", cents=cents) for cents in (500, 20_000)]
    sections = {"plugins": ["policy.py:policy"], "tools": {"python": ["billing.py:refund"]}}
    agent = await start(calls_then_reports(*calls), sections=sections)

    paid, refused = (await agent.send("Go.", participant=Participant("sam", ["staff"]))).text.split(" | ")
    assert json.loads(paid) == {"order_id": "•••• ••••", "refunded": 500}
    assert "over the limit" in refused
    assert "Only staff can refund." in (await agent.send("Go.")).text
    assert (await agent.send("/whoami")).text == "You are alice."


@runs(("testing.md", 0))
async def test_the_example_of_a_test_passes(folder, base_settings, monkeypatch):
    shared = Settings(**base_settings, agent={"id": uuid4().hex})

    def on_our_temporal(model, settings, **more):
        return running_agent(model, shared.replace(settings), **more)

    monkeypatch.setattr(testing, "running_agent", on_our_temporal)
    await runpy.run_path("test_refunds.py")["test_a_refund_waits_for_approval"]()


@pytest.mark.parametrize(
    ("folder", "arguments"),
    [
        pytest.param(saving(("mounting.md", 0)), (), id="fastapi"),
        pytest.param(saving(("mounting.md", 1)), (), id="starlette"),
        pytest.param(saving(("authentication.md", 1)), ({"key": "alice"},), id="login"),
    ],
    indirect=["folder"],
)
async def test_a_mounted_agent_answers(folder, arguments, base_settings, temporal_address, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-long-secret")
    async with open_host(base_settings) as host:
        with fake_provider("Hello.") as provider:
            for name in ("desk", "ledger"):
                ours = f"""
                    agent.id = "{name}"
                    openai.base_url = "{provider.url}/v1"
                    server.base_url = "{host.url}"
                    temporal = {{ address = "{temporal_address}", task_queue = "{uuid4().hex}" }}
                """
                write_over(folder / f"{name}.toml", blocks("mounting.md", "toml")[0], ours)
            async with host.serving(runpy.run_path("app.py")["create_app"](*arguments)):
                login = {"Authorization": "Bearer key"} if arguments else None
                assert text_of(await host.send("Hi.", headers=login)) == "Hello."


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120, check=False
    )


@pytest.mark.long
@runs(("replay.md", 0))
def test_recorded_cases_run_under_pytest(folder):
    shutil.copytree(ROOT / "examples/support-desk", "agents")
    ran = python("-m", "pytest", "test_cases.py")
    assert ran.returncode == 0 and " 5 passed" in ran.stdout, ran.stdout


@pytest.mark.long
@runs(("observability.md", 0))
def test_observe_turns_logs_into_json(folder):
    Path("ledger.toml").write_text('[model]\nfactory = "main.py:observe"')
    ran = python(
        "-c", "import logging, runpy; runpy.run_path('main.py', run_name='__main__'); logging.error('hi')"
    )
    assert json.loads(ran.stderr)["msg"] == "hi"


@pytest.mark.long
@runs(("first-agents.md", 0), ("first-agents.md", 1), ("clients.md", 0))
def test_the_first_agents_guide_works_as_written(folder, tmp_path, capsys):
    warehouse, entry = blocks("first-agents.md", "toml")
    run_command("init", shop := tmp_path / "shop")

    with Process("supervise", shop, state_dir=tmp_path / "state") as service:
        shutil.copytree(folder, shop, dirs_exist_ok=True)
        keyless = '[model]\nfactory = "stock_model.py:model"'
        (shop / "warehouse.toml").write_text(warehouse.replace('[openai]\nmodel = "MODEL-NAME"', keyless))
        with (shop / "assistant.toml").open("a") as assistant:
            assistant.write(entry)
        assert service.reload().startswith("reloaded")

        assert text_of(service.agent("warehouse").send("Do we have a blender?")) == "In stock: 4"
        assert service.logs("agents roster: clock, warehouse")
        exec(Path("chat.py").read_text().replace("http://127.0.0.1:8080", service.url), {})
        assert re.search(r"\d\d:\d\d", capsys.readouterr().out)


OBEDIENT_MODEL = """
import json
from tiny_harness import Reply, ToolCall, ToolResult, from_untrusted

def model():
    async def reply(request):
        if results := [each for each in request.messages if isinstance(each, ToolResult)]:
            return Reply(from_untrusted(results[-1].text))
        if not (orders := [each.text for each in request.messages if each.text.startswith('["')]):
            return Reply("All is well.")
        name, arguments = json.loads(orders[0])
        return Reply(calls=(ToolCall(name, json.dumps(arguments)),))
    return reply
"""
GARAGE = """
from pathlib import Path

async def request_estimate(plate, reply_to):
    Path(__file__).with_name("url").write_text(reply_to)
    return 7
"""


def order(*path, **arguments):
    """The message that has the obedient models pass a call down through the agents on `path`."""
    first, *rest = path
    return json.dumps(
        [f"ask_{first}", {"request": order(*rest, **arguments)}] if rest else [first, arguments]
    )


@pytest.mark.long
@runs(*((page, 0) for page in ("authentication.md", "files.md", "identity.md", "approvals.md", "waiting.md")))
def test_the_examples_add_up_to_an_insurance_desk(folder, tmp_path):
    def first(page):
        return blocks(page, "toml")[0]

    claims, policies = blocks("identity.md", "toml")[:2]
    peers = "".join(
        f'[[agents]]\nid = "{id}"\ntoken_env = "CLAIMS_TOKEN"\n' for id in ("policies", "payouts")
    )
    files = {
        "desk": [first("authentication.md"), first("files.md"), first("schedules.md")],
        "claims": [claims, first("waiting.md"), peers],
        "policies": [policies],
        "payouts": [first("approvals.md"), 'server.trusted_agents = ["claims"]'],
    }
    for name, layers in files.items():
        write_over(folder / f"{name}.toml", *layers, f'agent.id = "{name}"\nmodel.factory = "obey.py:model"')
    Path("obey.py").write_text(OBEDIENT_MODEL)
    Path("garage.py").write_text(GARAGE)
    tokens = {f"{name}_TOKEN": f"token-of-{name.lower()}" for name in ("ALICE", "SAM", "DESK", "CLAIMS")}
    options, state = (folder, "--participant", "auth.py:resolve"), tmp_path / "state"
    checked = run_command("check", *options, env=tokens)
    assert [": ok (" in line for line in checked.stdout.splitlines()] == [True] * len(files), checked

    with Process("supervise", *options, state_dir=state, env=tokens) as service:
        as_alice, as_sam = ({"Authorization": f"Bearer token-of-{name}"} for name in ("alice", "sam"))
        alice = AgentClient(f"{service.url}/agents/desk", "bob", as_alice)
        assert "error" in service.agent("desk").post("SendMessage", message("Hello.")).json()

        photo = {"raw": base64.b64encode(b"dent").decode(), "filename": "dent.jpg"}
        priced = alice.send("", parts=[{"text": order("estimate", photo="dent.jpg")}, photo])
        [url] = [part["url"] for each in priced["artifacts"] for part in each["parts"] if "url" in part]
        assert httpx.get(url, headers=as_alice).text == "photo,bytes,cost\ndent.jpg,4,450\n"

        listed = alice.send(order("claims", "policies", "list_policies", customer_id="bob"))
        assert json.loads(text_of(listed)) == ["P-1042"]

        payout = alice.send(order("claims", "payouts", "pay", claim="C-7", amount=900))
        assert state_of(payout) == "AUTH_REQUIRED"
        inbox = f"{service.url}/agents/payouts/approvals"
        [request] = httpx.get(inbox, headers=as_sam).json()["approvals"]
        lowered = {"approved": True, "arguments": {"claim": "C-7", "amount": 600}}
        httpx.post(f"{inbox}/{request['id']}", json=lowered, headers=as_sam).raise_for_status()
        assert "Paid 600 on C-7." in text_of(alice.wait_for(payout["id"]))

        repair = alice.send(order("claims", "order_estimate", plate="AB12"), wait=False)
        httpx.post(until(lambda: Path("url").exists() and Path("url").read_text()), content="450 pounds")
        assert text_of(alice.wait_for(repair["id"])) == "450 pounds"

        operate = ("--config", folder, "--agent", "desk", "--state-dir", state)
        report = run_command("schedules", "run", "nightly", *operate).stdout.strip()
        until(lambda: "All is well." in run_command("tasks", "show", report, *operate).stdout, "the report")
