"""Looks for a call in the bank's journal. Now and then it cannot tell."""

import os
import random
from collections import Counter
from pathlib import Path

tries = Counter()


def find(use):
    order = use.arguments["order"]
    tries[order] += 1
    if random.Random(f"{os.environ['FAULTS_SEED']} check {order} {tries[order]}").random() < 0.2:
        raise ConnectionError("The bank's journal is closed.")
    return "done" if f'"{use.idempotency_key}"' in Path(os.environ["FAULTS_JOURNAL"]).read_text() else None
