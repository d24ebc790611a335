"""The Python tools. Every contender has `look_up`, which ours treats as not idempotent."""

import asyncio
from pathlib import Path
from uuid import uuid4


async def look_up(order: int) -> str:
    """Look the order up."""
    return "shipped"


async def hold(folder: str) -> str:
    """Leave a mark in the folder, and never return."""
    Path(folder, uuid4().hex).touch()  # noqa: ASYNC240
    return await asyncio.Future()
