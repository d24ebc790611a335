"""A refund tool that keeps a list of what it has paid."""

import anyio

from tiny_harness import ToolUse


def bank(hang_first=False):
    paid = []

    async def refund(amount: int, use: ToolUse) -> str:
        paid.append((amount, use.idempotency_key))
        if hang_first and len(paid) == 1:
            await anyio.sleep_forever()
        return "refunded"

    return refund, paid
