"""What the agent itself says to the model, in the user's role.

A transcript keeps a note as an ordinary user message, so only its wording tells the two apart. Stored tasks
have the wordings below: if you change one, go on recognising the old one.
"""

import re

from tiny_harness.task.transcript import UserMessage
from tiny_harness.task.waiting import TIME_NOW, time_now

GO_ON = "[Your last turn was empty. Go on, or tell the user what was done.]"
WRONG_SHAPE = (
    "[Your answer does not fit the schema. Give the whole of it again, as JSON only. What is wrong:]"
)
RETRY = (
    "[That request failed, and an operator has started it again. It is repeated below. "
    "Go on from where it stopped, and do not repeat a call that has finished.]"
)
_TIME = re.compile(rf"\[{TIME_NOW} \w+, [0-9T:-]+Z\.\]")


def wrong_shape(problem: str) -> UserMessage:
    return UserMessage(f"{WRONG_SHAPE}\n{problem}")


def current_time() -> UserMessage:
    return UserMessage(f"[{time_now()}]")


def is_correction(message: UserMessage) -> bool:
    """Whether it is a note that asks the model to do its last turn again."""
    return message.text == GO_ON or message.text.startswith(f"{WRONG_SHAPE}\n")


def is_note(message: UserMessage) -> bool:
    return is_correction(message) or message.text == RETRY or bool(_TIME.fullmatch(message.text))
