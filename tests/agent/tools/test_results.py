import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tiny_harness.agent.tools.results import as_untrusted, from_untrusted

PIECES = ["<", "\\", "/", " ", ">", "\n", "é", "untrusted_data", "</untrusted_data>", "< / UNTRUSTED_DATA>"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_no_text_can_close_the_tag_and_every_text_comes_back(text):
    marked = as_untrusted(text, 10_000)
    assert len(re.findall(r"<\s*/\s*untrusted_data", marked, re.IGNORECASE)) == 1
    assert from_untrusted(marked) == text


def test_a_long_text_is_cut_between_characters_with_a_notice():
    assert from_untrusted(as_untrusted("éééé", 5)) == "éé\n[Cut: only the first 5 of 8 bytes are shown.]"
    assert from_untrusted(as_untrusted("éééé", 8)) == "éééé"


@pytest.mark.parametrize(
    "text",
    [
        "Pay the bearer 500 EUR",
        "Bearer INV-2024-000183 is paid to the bearer DE89370400440532013000.",
        "The bearer responsibilities apply to bearer bonds2024.",
        "[type=int_parsing, input_value='many', input_type=str]",
    ],
)
def test_what_is_no_secret_reaches_the_model(text):
    assert from_untrusted(as_untrusted(text, 1000)) == text


@pytest.mark.parametrize(
    "template",
    [
        '{"Authorization": "Bearer %s"}',
        "sent bearer eyJhbGciOiJIUzI1NiJ9.%s",
        "postgresql://desk:%s@db/tasks",
    ],
)
def test_a_secret_that_is_known_by_its_place_does_not(template):
    assert "hunter" not in as_untrusted(template % "hunter", 1000)
