"""The model waits for a time. A message from the user wakes it early."""

import time
from datetime import datetime

from tiny_harness.agent.builtins import SLEEP
from tiny_harness.agent.tools.arguments import check_arguments, invalid_arguments
from tiny_harness.calls.context import CallContext, Done, Park
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject
from tiny_harness.task.waiting import Waiting, moment, time_now

MAX_DAYS = 366


def sleep(call: CallContext, given: JsonObject) -> Done | Park:
    # Many models fill in every parameter, with an empty value for the ones that they do not mean.
    arguments: JsonObject = {name: value for name, value in given.items() if value not in (None, "")}
    check_arguments(arguments, SLEEP.parameters)
    ends_at = _end_of(arguments, call.record.entry.started_at)
    if time.time() >= ends_at:
        return Done("ok", f"The sleep is over. {time_now()}", also=_note_time)
    if call.task.inbox:
        return Done("ok", f"A message woke you early. {time_now()}", also=_note_time)
    return Park(Waiting("time", moment(ends_at), str(arguments.get("reason", "")) or None))


def _end_of(arguments: JsonObject, began_at: float) -> float:
    match arguments.get("seconds"), arguments.get("until"):
        case int() | float() as seconds, None:
            pass
        case None | 0, str(until):
            seconds = _time_of(until) - began_at
        case _:
            raise invalid_arguments(["give either seconds or until"])
    if seconds > MAX_DAYS * 86400:
        raise invalid_arguments([f"a sleep lasts {MAX_DAYS} days at most"])
    return began_at + seconds


def _time_of(text: str) -> float:
    try:
        if (until := datetime.fromisoformat(text)).tzinfo:
            return until.timestamp()
    except ValueError:
        pass
    raise invalid_arguments(["until must be a date and time with an offset, such as 2030-01-31T09:00:00Z"])


def _note_time(task: Task) -> None:
    task.told_time_at = time.time()
