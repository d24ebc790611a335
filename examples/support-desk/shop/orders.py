"""An MCP server for an imaginary shop. The agents know about its orders only through these tools.

It knows nothing of tiny-harness, and believes the `customer_id` that it is given, as most servers do.
"""

import os
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

READ_ONLY = ToolAnnotations(read_only_hint=True)


@dataclass(frozen=True)
class Order:
    item: str
    total: float
    status: str
    shipped_on: str
    delivery_on: str
    carrier: str = "Harbour Couriers"
    final_sale: bool = False


ORDERS = {
    "alice": {
        "48213": Order("Nimbus 900 blender", 89.00, "shipped", "October 10, 2026", "October 14, 2026"),
        "48214": Order("Nimbus espresso machine", 649.00, "delivered", "October 2, 2026", "October 6, 2026"),
        "48215": Order(
            "Engraved knife", 45.00, "delivered", "October 1, 2026", "October 5, 2026", final_sale=True
        ),
    },
    "bob": {
        "51001": Order("Nimbus kettle", 59.00, "shipped", "October 11, 2026", "October 15, 2026"),
        "51002": Order("Nimbus stand mixer", 320.00, "delivered", "October 3, 2026", "October 7, 2026"),
    },
}

server = MCPServer("orders", log_level="WARNING")


@server.tool(annotations=READ_ONLY)
def get_order(customer_id: str, order_id: str) -> dict[str, object]:
    """Get an order's status, carrier and dates."""
    order = find(customer_id, order_id)
    return {
        "order_id": order_id,
        "item": order.item,
        "status": order.status,
        "carrier": order.carrier,
        "shipped_on": order.shipped_on,
        "delivered_on" if order.status == "delivered" else "expected_on": order.delivery_on,
    }


@server.tool(annotations=READ_ONLY)
def inspect_order(customer_id: str, order_id: str) -> dict[str, object]:
    """Check whether an order can be refunded, and get its total in dollars."""
    order = find(customer_id, order_id)
    return {
        "order_id": order_id,
        "item": order.item,
        "total": order.total,
        "refundable": not order.final_sale,
    }


@server.tool()
def refund(customer_id: str, order_id: str, amount: float, reference: str) -> dict[str, object]:
    """Refund an amount in dollars, up to the order's total. An order can be refunded only once."""
    order = find(customer_id, order_id)
    if order.final_sale:
        raise ToolError(f"Order {order_id} was a final sale.")
    if not 0.01 <= amount <= order.total:
        raise ToolError(f"The amount must be from $0.01 to the order's total, ${order.total:.2f}.")
    # The order is the primary key, so it is paid once however many tasks ask, and however they overlap.
    with closing(open_record()) as database, database:
        payment = (order_id, round(amount, 2), reference)
        added = database.execute("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)", payment)
        status = "refunded" if added.rowcount else "already refunded"
        [paid] = database.execute("SELECT amount FROM payments WHERE order_id = ?", [order_id]).fetchone()
    return {"order_id": order_id, "status": status, "amount": paid, "refund_id": f"R-{order_id}"}


def open_record() -> sqlite3.Connection:
    database = sqlite3.connect(Path(os.environ["PLUGIN_DATA"], "refunds.sqlite3"))
    database.execute(
        "CREATE TABLE IF NOT EXISTS payments (order_id TEXT PRIMARY KEY, amount REAL, reference TEXT)"
    )
    return database


def find(customer_id: str, order_id: str) -> Order:
    """Another customer's order gets the same answer as one that does not exist."""
    # This flag is for a demo with no login, so that it answers under any name. A real shop has none.
    orders = ORDERS.get(customer_id, ORDERS["alice"] if "--visitors-are-alice" in sys.argv else {})
    if order_id not in orders:
        raise ToolError(f"There is no order {order_id}.")
    return orders[order_id]


if __name__ == "__main__":
    if "PLUGIN_DATA" in os.environ:  # Only the agent that refunds has it. Its check must find a record.
        open_record().close()
    server.run()
