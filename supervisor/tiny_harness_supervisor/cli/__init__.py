"""The command line. A command imports its libraries when it runs, so --help and --version answer at once."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NoReturn

from cyclopts import App, Group, Parameter

from tiny_harness.errors import HarnessError, exit_code, root_cause
from tiny_harness.telemetry.redaction import redact
from tiny_harness_supervisor.cli import (
    approvals,
    audit,
    check,
    contract,
    erase,
    evals,
    init,
    run,
    schedules,
    send,
    tasks,
    tui,
)
from tiny_harness_supervisor.cli.terminal import printable

_HELP = """Durable LLM agents from TOML files.

```
tiny-harness init desk
tiny-harness supervise desk
tiny-harness send http://127.0.0.1:8080/agents/ID "What can you do?"
```
"""
_COMMANDS: dict[str, list[App | Callable[..., object]]] = {
    "Run agents": [run.supervise, run.serve, run.worker],
    "Write agents": [init.init, check.check, contract.contract, evals.evals],
    "Talk to agents": [send.send, tui.tui],
    "Operate": [tasks.tasks, approvals.approvals, audit.audit, erase.erase, schedules.schedules],
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    atexit.register(gc.freeze)  # Python's last collections would add a quarter to a short command's time.
    try:
        code = build_app()(_verb_first(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except Exception as error:
        cause = root_cause(error)
        if isinstance(cause, BrokenPipeError):  # The reader, such as `head`, has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        elif isinstance(cause, HarnessError):
            print(printable(redact(str(cause))), file=sys.stderr)
        else:
            raise
        code = exit_code(cause)
    sys.exit(code or 0)


def build_app() -> App:
    app = App(
        name="tiny-harness",
        help=_HELP,
        version=lambda: version("tiny-harness"),
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    for place, (title, commands) in enumerate(_COMMANDS.items()):
        group = Group(title, sort_key=place)
        for order, command in enumerate(commands):
            if isinstance(command, App):
                command.group, command.sort_key = group, order
                app.command(command)
            else:
                app.command(command, group=group, sort_key=order)
    return app


def _verb_first(arguments: Sequence[str]) -> list[str]:
    """Move a --config or --state-dir from before the verb to after it."""
    rest, moved = list(arguments), list[str]()
    while rest and rest[0].partition("=")[0] in ("--config", "--state-dir"):
        length = 1 if "=" in rest[0] else 2
        moved, rest = moved + rest[:length], rest[length:]
    end = rest.index("--") if "--" in rest else len(rest)
    return [*rest[:end], *moved, *rest[end:]]
