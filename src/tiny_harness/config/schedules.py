"""The table that says when an agent starts a task by itself."""

from datetime import UTC, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from pydantic import field_validator

from tiny_harness.config.section import Section
from tiny_harness.config.spelling import closest
from tiny_harness.config.values import ParticipantId, ServerName, Text


class ScheduleSettings(Section):
    id: ServerName
    """The schedule's name within the agent."""
    cron: Text
    """When it fires: minute, hour, day of the month, month and day of the week."""
    timezone: Text = "UTC"
    """The time zone of `cron`, such as `Europe/London`."""
    message: Text
    """The first message of each task."""
    participant: ParticipantId | None = None
    """Who owns its tasks, and is their user. By default it is `schedule:<id>`."""

    @property
    def context_id(self) -> str:
        return f"schedule:{self.id}"

    @property
    def owner(self) -> str:
        return self.participant or self.context_id

    @property
    def zone(self) -> tzinfo:
        return UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)

    @field_validator("cron")
    @classmethod
    def _readable(cls, line: str) -> str:
        from tiny_harness.config.cron import read_cron

        read_cron(line)
        return line

    @field_validator("timezone")
    @classmethod
    def _known(cls, name: str) -> str:
        if name == "UTC" or name in _zones():
            return name
        if not _zones():
            raise ValueError("needs the time zone database, which this machine lacks. Install tzdata.")
        cities = {zone.rpartition("/")[2].lower(): zone for zone in _zones()}
        spellings = cities | {zone.lower(): zone for zone in _zones()}
        if meant := closest(name.lower().replace(" ", "_"), spellings):
            raise ValueError(f'is not a time zone. Did you mean "{spellings[meant]}"?')
        raise ValueError('is not a time zone. Use a name such as "Europe/London" or "America/New_York".')

    @field_validator("message")
    @classmethod
    def _not_blank(cls, message: str) -> str:
        if message.isspace():
            raise ValueError("must not be empty.")
        return message


@cache
def _zones() -> list[str]:
    # "localtime" would be another zone on Temporal's machine.
    return sorted(available_timezones() - {"localtime", "Factory"})
