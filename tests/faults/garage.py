"""Answers each request for an estimate in the journal. It posts until it is heard, and then once more."""

import json
import random
from collections import defaultdict

import anyio
import httpx

LONGEST_DELAY = 6


class Garage:
    def __init__(self, journal, seed, customers):
        self._journal, self._seed = journal, seed
        self._customers = {customer.order: customer for customer in customers}
        self.heard = defaultdict(list)
        """For each order, what the agent said to each post."""
        self.retries = 0
        self._closing = False

    async def serve(self, http):
        """Returns after `close`, once every request is answered."""
        with self._journal.open() as journal:
            async with anyio.create_task_group() as group:
                line = ""
                while (more := journal.readline()) or not self._closing:
                    if not (line := line + more).endswith("\n"):
                        await anyio.sleep(0.05)
                        continue
                    effect, line = json.loads(line), ""
                    if effect["kind"] != "refund":
                        group.start_soon(self._answer, http, effect)

    def close(self):
        self._closing = True

    async def _answer(self, http, request):
        order, url = request["order"], request["reply_to"]
        dice, customer = random.Random(f"{self._seed} garage {order}"), self._customers[order]
        if request["kind"] == "estimate_urgent":
            while not (customer.final or customer.lost):  # noqa: ASYNC110
                await anyio.sleep(0.2)
        elif dice.random() < 0.7:  # The others beat the tool's own return.
            await anyio.sleep(dice.uniform(0, LONGEST_DELAY))
        self.heard[order].append(await self._post(http, url, price_of(order)))
        await anyio.sleep(dice.uniform(0, 1))
        self.heard[order].append(await self._post(http, url, "another price"))

    async def _post(self, http, url, body):
        while True:
            try:
                response = await http.post(url, content=body)
                if not response.is_server_error:
                    return response.json()["status"] if response.is_success else response.status_code
            except httpx.TransportError:
                pass
            self.retries += 1
            await anyio.sleep(0.5)


def price_of(order):
    return f"the price of {order}"
