"""What a supervisor of payouts needs: to see the evidence, to lower an amount, and to say why."""

from decimal import Decimal

import httpx
import pytest

from tests.support.files import ACCEPTS, PHOTO, REPORT, obedient, order
from tests.support.hosts import hosting
from tests.support.waiting import reaches
from tiny_harness import ConfigError, File, HarnessError, Settings
from tiny_harness.task.approvals import Approval
from tiny_harness.task.files import Attachment
from tiny_harness_supervisor.cli.approval_views import print_approvals

RULE = {"tool": "pay", "by": ["sam"], "editable": ["amount"], "only_lower": ["amount"]}


def pay(photo: File, amount: float) -> str:
    """Pay a claim."""
    return f"paid {amount}"


@pytest.fixture
async def claim(start):
    """The agent, a task that waits, and its request. The photo came with an earlier task."""
    agent = await start(obedient(), {"approval": [RULE]}, functions=[pay], agent=ACCEPTS)
    first = await agent.send("Look.", files=[PHOTO, REPORT])
    task = await agent.send(order("pay", photo=PHOTO.name, amount=900), context_id=first.context_id)
    [approval] = await agent.approvals(participant="sam")
    return agent, task, approval


async def test_an_amount_can_only_be_lowered_and_the_model_is_told_why(claim):
    agent, task, approval = claim

    def approve(amount, **more):
        arguments = {"photo": PHOTO.name, "amount": amount}
        return agent.decide(approval["id"], True, participant="sam", arguments=arguments, **more)

    for amount in (900.01, -5, "600", True, None):
        with pytest.raises(HarnessError, match="400: amount may only be lowered, to a number from 0 to 900"):
            await approve(amount)
    with pytest.raises(HarnessError, match="from 0 to 900, without quotes"):
        await approve("600")
    await approve(600, text="Less the\nexcess.")

    answer = (await reaches(agent, task.id, "COMPLETED")).text
    assert 'Their reason: "Less the\\nexcess."' in answer and "paid 600" in answer


async def test_the_list_in_a_terminal_names_the_calls_files(claim, capsys):
    print_approvals([Approval.model_validate(claim[2])])
    assert f"    Files      {PHOTO.name}\n" in capsys.readouterr().out


def pay_exactly(amount: Decimal | dict | None = Decimal(25)) -> str:
    """Pay a claim."""
    return f"paid {amount}"


async def edit(start, written, *edits):
    """The refusal of each edit but the last, which must pass, and then the answer."""
    agent = await start(obedient(), {"approval": [RULE | {"tool": "pay_exactly"}]}, functions=[pay_exactly])
    task = await agent.send(order("pay_exactly", **written))
    [approval], refusals = await agent.approvals(participant="sam"), []
    for arguments in edits[:-1]:
        with pytest.raises(HarnessError, match="400") as raised:
            await agent.decide(approval["id"], True, participant="sam", arguments=arguments)
        refusals.append(str(raised.value))
    await agent.decide(approval["id"], True, participant="sam", arguments=edits[-1])
    return refusals, (await reaches(agent, task.id, "COMPLETED")).text


@pytest.mark.parametrize("lower", ["600.00", 600, 99.5, "0"])
async def test_an_amount_that_is_written_as_text_can_be_lowered(start, lower):
    wrong = ["900.01", 901, "1000", "-5", "1e2", "1,0", "1_0", "NaN", "\u0665", " 5", "", None]
    refusals, answer = await edit(
        start, {"amount": "900.00"}, *({"amount": each} for each in [*wrong, lower])
    )
    assert all("to a number from 0 to 900.00" in each for each in refusals)
    assert f"paid {lower}" in answer


@pytest.mark.parametrize("written", [{}, {"amount": None}, {"amount": -50}, {"amount": {"value": 900}}])
async def test_what_is_no_number_to_lower_must_stay_as_it_is(start, written):
    others = [each for each in ({}, {"amount": None}, {"amount": 0}, {"amount": -60}) if each != written]
    refusals, answer = await edit(start, written, *others, written)
    assert all("no number to lower. Leave it as it is, or deny" in each for each in refusals)
    assert f"paid {written.get('amount', 25)}" in answer


def test_only_an_editable_argument_can_be_lowered():
    with pytest.raises(ConfigError, match='"amount" in only_lower, and not in editable'):
        Settings(tools={"approval": [{**RULE, "editable": []}]})


async def test_an_approver_opens_only_the_files_of_the_call_and_only_while_it_waits(claim):
    agent, _, approval = claim
    [photo] = approval["files"]
    report = Attachment.of(REPORT).id

    async def get(file_id, name):
        async with httpx.AsyncClient(headers={"X-Participant-Id": name}) as http:
            return await http.get(f"{agent.url}/approvals/{approval['id']}/files/{file_id}")

    assert (photo["name"], (await get(photo["id"], "sam")).content) == (PHOTO.name, PHOTO.data)
    for file_id, name in ((report, "sam"), (photo["id"], "bob"), (photo["id"], "")):
        assert (await get(file_id, name)).status_code == 404
    await agent.decide(approval["id"], False, participant="sam")
    assert (await get(photo["id"], "sam")).status_code == 404


async def test_a_token_that_has_expired_is_told_so_and_sees_no_empty_inbox(start):
    agent = await start(obedient())
    message = {"message": {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "hi"}]}}
    headers = {"Authorization": "Bearer old", "A2A-Version": "1.0"}
    async with (
        hosting(lambda _: agent.harness.asgi_app(lambda request: None)) as url,
        httpx.AsyncClient(base_url=url, headers=headers) as http,
    ):
        assert (await http.get("/approvals")).status_code == 401
        assert "its token is wrong or has expired" in (await http.post("/message:send", json=message)).text


async def test_a_large_photo_for_an_agent_that_takes_no_files_names_the_cause(start):
    agent = await start(obedient(), server={"max_request_bytes": 2000})
    async with httpx.AsyncClient() as http:
        response = await http.post(f"{agent.url}/", json={"raw": "A" * 3000})
    assert response.status_code == 413 and "no [agent] accepts" in response.text
