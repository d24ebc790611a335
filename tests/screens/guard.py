"""The tests' screens. A card number is masked, "forbidden" is refused, and "crash" breaks the screen."""

import re

from tiny_harness import Command, Plugin, Refused


def mask(said):
    if "forbidden" in said.text:
        raise Refused("We do not discuss that.")
    if "crash" in said.text:
        raise ValueError(said.text)
    return re.sub(r"\b4242( ?\d{4}){3}\b", "[card]", said.text)


def balance() -> str:
    return "12"


inbound, outbound = Plugin("in", on_message=mask), Plugin("out", on_answer=mask)
pii = Plugin(
    "pii",
    tools=[balance],
    commands=[Command("card", "Show the card.", lambda _: "It is " + " ".join(["4242"] * 4))],
    on_message=mask,
    on_answer=mask,
)
two_arguments = Plugin("odd", on_answer=lambda said, more: None)
