"""Finds out whether the shop paid a refund whose answer was lost."""

import sqlite3
from contextlib import closing

from tiny_harness import ToolUse


def find_refund(use: ToolUse) -> dict[str, object] | None:
    """None has the refund made again, so it looks for this very call, in the place where the shop writes.

    A real check would ask the payment provider. If it cannot tell, it raises, and is tried again.
    """
    # With mode=rw, a record that is missing is an error and not an empty one.
    record = (use.state_dir / "plugins/refunds/shop/refunds.sqlite3").absolute()
    with closing(sqlite3.connect(f"{record.as_uri()}?mode=rw", uri=True)) as database:
        query = "SELECT order_id, amount FROM payments WHERE reference = ?"
        payment = database.execute(query, [use.idempotency_key]).fetchone()
    if payment is None:
        return None
    order_id, amount = payment
    return {"order_id": order_id, "status": "refunded", "amount": amount, "refund_id": f"R-{order_id}"}
