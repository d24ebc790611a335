import asyncio

from tiny_harness.errors import ConfigError, HarnessError, root_cause
from tiny_harness.telemetry.logs import get_logger
from tiny_harness_supervisor.tree import ComponentFailed

_log = get_logger(__name__)


def log_failure(failure: ComponentFailed) -> int:
    """Log the cause, with a traceback only if nobody foresaw it, and return the exit code for it."""
    cause = root_cause(failure.error)
    if isinstance(cause, HarnessError):
        _log.error("%s failed: %s", failure.name, str(cause).removeprefix(f"{failure.name}: "))
    else:
        _log.error("%s failed: %r", failure.name, cause, exc_info=cause)
    return 2 if isinstance(cause, ConfigError) else 1


def ignore_cancelled_connections() -> None:
    """Some Python releases, such as 3.11.7, log a traceback for each connection that a stop cuts short."""

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        if not isinstance(context.get("exception"), asyncio.CancelledError):
            loop.default_exception_handler(context)

    asyncio.get_running_loop().set_exception_handler(handle)
