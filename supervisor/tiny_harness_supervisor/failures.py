from tiny_harness.errors import HarnessError, exit_code, root_cause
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
    return exit_code(cause)
