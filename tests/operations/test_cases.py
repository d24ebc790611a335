"""Cases as files, and the facts of a text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tiny_harness.cases.case import Case, CaseCall, Step
from tiny_harness.cases.facts import facts_in, missing
from tiny_harness.cases.files import as_yaml, read_case

AWKWARD = st.sampled_from(
    ["no", "007", "1e3", "1_000", "2026-10-14", "12:30", "~", "", "=", "<<", " a\n b \n"]
)
TEXT = AWKWARD | st.text()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
EDITED = """\
agent: desk
steps:
- user: Zoë's order
- user: "\\ud83d\\ude00"
- calls:
  - tool: pay
    arguments: {order: 007, day: 2026-10-14, gift: no, amount: 89.50, rush: true}
    facts:
    result: 1.10
user: alice
answer:
  facts: 4E2
"""


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.dictionaries(TEXT, VALUES, max_size=3), TEXT)
def test_a_case_reads_back_as_it_was_written(tmp_path_factory, arguments, result):
    calls = [CaseCall(tool="pay", arguments=arguments, result=result, facts=[f"{result}!"])]
    case, path = (
        Case(agent="desk", steps=[Step(user="Hi"), Step(calls=calls)]),
        tmp_path_factory.getbasetemp() / "c",
    )
    path.write_bytes(as_yaml(case).encode())
    assert read_case(path).model_dump_json() == case.model_dump_json()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_case_means_what_its_editor_typed(tmp_path, encoding, newline):
    (tmp_path / "case.yaml").write_text(EDITED, encoding, newline=newline)
    said, smiled, called = (case := read_case(tmp_path / "case.yaml")).steps

    assert (case.user.id, said.user, smiled.user) == ("alice", "Zoë's order", "\N{GRINNING FACE}")
    assert (called.calls[0].facts, called.calls[0].result, case.answer.facts) == ([], "1.10", ["4E2"])
    assert called.calls[0].arguments == {
        "order": "007",
        "day": "2026-10-14",
        "gift": "no",
        "amount": 89.5,
        "rush": True,
    }


def test_the_facts_of_an_answer_are_those_that_it_was_told():
    told = [
        "Where is 48213?",
        '{"total": 1289.0, "carrier": "Harbour Couriers", "due": "October 14", "ok": true}',
    ]
    answer = "Good Morning! Order 48213 ($1,289.00) is with Harbour Couriers, due October 14. Call 555-0100."
    assert facts_in(answer, told) == ["48213", "1,289.00", "Harbour Couriers", "October 14"]


@pytest.mark.parametrize(
    ("told", "answer", "facts"),
    [
        ('{"balance":-120.5,"orders":[3,1]}', "1. You have -120.50, and 3 orders.", ["-120.50", "3"]),
        ('{"total": 89.5}', "Das sind 89,50 €.", ["89,50"]),
        ("José García, Иван Петров", "Ask José García or Иван Петров.", ["José García", "Иван Петров"]),
        ('{"country": "IT", "via": "AT", "gift": "no"}', "We sent it at noon, no fee.", []),
    ],
)
def test_signs_digits_and_names_are_facts_and_small_words_are_not(told, answer, facts):
    assert facts_in(answer, [told]) == facts


@pytest.mark.parametrize(
    ("fact", "text", "is_there"),
    [
        ("89.00", "It is $89.", True),
        ("89.00", "It is $189.00 or 89.50 or 0.89.", False),
        ("1289", "1,289.00", True),
        ("007", "7", False),
        ("-120.5", "-$120.50", True),
        ("-120.5", "120.50", False),
        ("$89.00", "$89", True),
        ("$89.00", "89 €", False),
        ("89.5", "89,50 €", True),
        ("89", "89,50 €", False),
        ("48213", "order no.48213, or R-48213", True),
        ("can't be paid", "**Can\u2019t** be paid", True),
        ("R-1", "R-12", False),
        ("refund", "Refunded.", False),
        ("已发货", "订单已发货了", True),
        ("Zoë", "ZOE\u0308!", True),
    ],
)
def test_a_fact_is_a_whole_word_or_number(fact, text, is_there):
    assert missing([fact], text) == ([] if is_there else [fact])
