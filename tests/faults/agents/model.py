"""A model that obeys "[relay] KIND ORDER", and fails or stalls now and then.

It answers with numbered words, then "=>" and the outcomes of the calls.
"""

import json
import os
import random
from collections import Counter

import anyio

from tiny_harness import ModelError, Reply, ToolCall, from_untrusted

SLEEP_SECONDS = {"sleep": 5, "sleep_long": 86400}

tries = Counter()


def calls_for(text):
    kind, _, rest = text.partition(" ")
    match kind:
        case "tell":
            return []
        case "relay":
            return [call("ask_ledger", request=rest)]
        case "ask":
            return [call("ask_participant", question=f"Which order is {rest}?")]
        case "sleep" | "sleep_long":
            return [call("sleep", seconds=SLEEP_SECONDS[kind], reason=kind), call("refund", order=rest)]
        case _:
            return [call(kind, order=rest)]


def call(name, **arguments):
    return ToolCall(name, json.dumps(arguments))


def outcome(result):
    match result.name, result.outcome:
        case "ask_ledger", "ok":
            return from_untrusted(result.text).partition("=> ")[2]
        case "ask_participant", _:
            return result.text
        case "estimate", "ok":
            return from_untrusted(result.text)
        case "sleep", "ok":
            return "woken" if "early" in result.text else "slept"
        case _:
            return result.outcome


async def obey(request):
    text = next(m.text for m in request.messages if not m.text.startswith("[It is now"))
    results = [message for message in request.messages if message.kind == "result"]
    step = f"{text} {len(results)}"
    tries[step] += 1
    luck = random.Random(f"{os.environ['FAULTS_SEED']} {step} {tries[step]}").random()
    calls = calls_for(text)[len(results) :][:1]
    words = [] if calls else [f"{n} " for n in range(12)] + ["=> ", ",".join(map(outcome, results)) or "told"]
    due = anyio.current_time()
    for word in words[: 6 if luck < 0.07 else None]:
        request.emit(word)
        # By the clock, as a real model does. Or on a busy machine every answer would time out.
        if (due := due + 0.03) > anyio.current_time():
            await anyio.sleep_until(due)
    if luck < 0.05:
        raise ModelError("The model is overloaded.", retryable=True)
    if luck < 0.07:
        await anyio.sleep_forever()
    return Reply("".join(words), tuple(calls))


def model():
    return obey
