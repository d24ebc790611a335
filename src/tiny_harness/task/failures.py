"""How a failed task's text begins when the cause lies outside what its model said."""

MODEL_FAILED = "The model call failed"
DEADLINE_REACHED = "The task reached its deadline"
DAILY_LIMIT_REACHED = "The user has reached"
INTERNAL_ERROR = "Internal error"


def is_outside_failure(text: str) -> bool:
    return text.startswith((MODEL_FAILED, DEADLINE_REACHED, DAILY_LIMIT_REACHED, INTERNAL_ERROR))
