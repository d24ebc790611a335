"""Which refunds need a supervisor."""

from tiny_harness import ToolUse


def over_100(use: ToolUse) -> bool:
    """The shop pays one refund for each order, so several small ones cannot add up to a large one."""
    amount = use.arguments["amount"]
    return not (isinstance(amount, int | float) and amount <= 100)
