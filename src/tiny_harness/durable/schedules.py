"""An agent's `[[schedules]]` as Temporal's schedules. They hold ids and times, and no message."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleCalendarSpec,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleRange,
    ScheduleSpec,
)

from tiny_harness.config.cron import Cron, read_cron
from tiny_harness.config.schedules import ScheduleSettings
from tiny_harness.durable.workflows import TASK_TIMEOUT, FiringWorkflow

_HOUR = timedelta(hours=1)
# A firing counts however late it is. One that still waits for a worker gives way to the next, so an outage
# leaves only the newest. It is the store that keeps the tasks from overlapping.
_POLICY = SchedulePolicy(overlap=ScheduleOverlapPolicy.TERMINATE_OTHER, catchup_window=timedelta(days=36500))


def as_schedule(entry: ScheduleSettings, workflow_id: str, task_queue: str) -> Schedule:
    cron = read_cron(entry.cron)
    calendars = [
        ScheduleCalendarSpec(
            minute=_ranges(cron.minutes),
            hour=_ranges(cron.hours),
            day_of_month=_ranges(days),
            month=_ranges(cron.months),
            day_of_week=_ranges(weekdays),
        )
        for days, weekdays in cron.days
    ]
    return Schedule(
        action=ScheduleActionStartWorkflow(
            FiringWorkflow.run, entry.id, id=workflow_id, task_queue=task_queue, task_timeout=TASK_TIMEOUT
        ),
        spec=ScheduleSpec(calendars=calendars, time_zone_name=_zone_name(entry, cron)),
        policy=_POLICY,
    )


def time_meant(entry: ScheduleSettings, fired: datetime) -> datetime:
    """The time on the schedule's clock for which Temporal fired.

    East of Greenwich, when the clocks go back, it repeats the hour before the one that comes twice:
    a 01:30 job in Berlin fires at 02:30 too.
    """
    cron = read_cron(entry.cron)
    local, earlier = fired.astimezone(entry.zone), (fired.astimezone(UTC) - _HOUR).astimezone(entry.zone)
    fits, earlier_fits = (
        time.hour in cron.hours and time.minute in cron.minutes for time in (local, earlier)
    )
    return earlier if earlier_fits and not fits else local


def firing_name(entry: ScheduleSettings, meant: datetime) -> str:
    """The same for a time on the clock that comes twice, unless the schedule fires in every hour anyway."""
    time = meant if read_cron(entry.cron).is_hourly else meant.replace(tzinfo=None)
    return f"{entry.context_id} {time.isoformat()} {entry.timezone}"


def next_run(entry: ScheduleSettings, firings: Iterable[datetime]) -> datetime | None:
    """The first of Temporal's coming firings that does not repeat an earlier one."""
    times = (time_meant(entry, fired) for fired in firings)
    return next((meant for meant in times if meant > datetime.now(UTC)), None)


def _zone_name(entry: ScheduleSettings, cron: Cron) -> str:
    """East of Greenwich, Temporal leaves out one of the two hours that the clocks repeat. UTC has both."""
    offsets = [entry.zone.utcoffset(datetime(datetime.now(UTC).year, month, 1)) for month in (1, 7)]
    same_in_utc = (
        cron.is_hourly and cron.is_daily and not any(offset and offset % _HOUR for offset in offsets)
    )
    return "UTC" if same_in_utc else entry.timezone


def _ranges(numbers: Iterable[int]) -> tuple[ScheduleRange, ...]:
    return tuple(ScheduleRange(number) for number in sorted(numbers))
