"""The commands that run agents. They differ only in which parts of the one service they ask for."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from tiny_harness.errors import ConfigError
from tiny_harness_supervisor.cli import flags


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Setup:
    bind: flags.Bind = None
    base_url: flags.BaseUrl = None
    state_dir: flags.StateDir = None
    model: flags.Model = None
    model_url: flags.ModelUrl = None


_NO_FLAGS = Setup()


def supervise(
    *files: flags.Files,
    setup: Setup = _NO_FLAGS,
    participant: flags.Participant = None,
    no_worker: bool = False,
    no_ui: bool = False,
    log_format: flags.LogFormat = None,
) -> int:
    """Run one agent for each file, at /agents/ID.

    Ctrl-C or SIGTERM stops the service. SIGHUP reads the files again.

    ```
    tiny-harness supervise *.toml
    tiny-harness supervise agents/ --bind 127.0.0.1:9000 --model openai:NAME
    ```

    Parameters
    ----------
    no_worker
        Leave the work to `tiny-harness worker`. This needs a remote Temporal server.
    no_ui
        Do not serve the web console.
    """
    return _run(files, setup, participant, log_format, worker=not no_worker, ui=not no_ui)


def serve(
    *,
    config: Path,
    with_worker: bool = False,
    setup: Setup = _NO_FLAGS,
    participant: flags.Participant = None,
    log_format: flags.LogFormat = None,
) -> int:
    """Run one agent at the root path.

    ```
    tiny-harness serve --config ledger.toml --with-worker
    ```

    Parameters
    ----------
    config
        The agent's file.
    with_worker
        Run the worker too. With an embedded Temporal server it always runs.
    """
    return _run((config,), setup, participant, log_format, worker=with_worker, at_root=True)


def worker(
    *files: flags.Files,
    config: Path | None = None,
    setup: Setup = _NO_FLAGS,
    log_format: flags.LogFormat = None,
) -> int:
    """Run agents' workers, with no HTTP server.

    Give it the files and flags of the process that serves them. It listens nowhere: --bind and
    --base-url tell it where that process is.

    ```
    tiny-harness worker agents/               # beside: supervise agents/ --no-worker
    tiny-harness worker --config ledger.toml  # beside: serve --config ledger.toml
    ```

    Parameters
    ----------
    config
        The file of an agent that `serve` serves.
    """
    if bool(files) == bool(config):
        raise ConfigError(
            "worker takes either FILE arguments, as supervise does, or --config, as serve does."
        )
    paths = (config,) if config else files
    return _run(paths, setup, None, log_format, http=False, at_root=bool(config))


def _run(
    paths: tuple[Path, ...],
    setup: Setup,
    participant: str | None,
    log_format: flags.LogFormat,
    *,
    http: bool = True,
    worker: bool = True,
    ui: bool = False,
    at_root: bool = False,
) -> int:
    overrides = flags.overrides(setup.state_dir, setup.bind, setup.model, setup.model_url)
    gc.disable()  # Start-up makes many objects and little garbage. The service turns it on again.
    from tiny_harness_supervisor.plan import Plan

    if at_root and paths[0].is_dir():
        raise ConfigError(f"--config takes one file, and {paths[0]} is a folder. For a folder use supervise.")
    base_url = flags.checked_url("--base-url", setup.base_url)
    resolver = flags.resolver(participant) if participant is not None else None
    plan = Plan(paths, overrides, base_url, at_root, worker, ui, resolver, log_format)
    files = plan.load()
    if not http and files[0].embedded:
        raise ConfigError(
            "A separate worker needs a Temporal server that it can share. Set [temporal] address, "
            "or use serve or supervise alone: with an embedded server they run the worker themselves."
        )

    import anyio

    from tiny_harness.web.server import listen
    from tiny_harness_supervisor.systemd import passed_socket

    # Binding comes first: a busy port fails before anything starts, and early callers wait in the backlog.
    with (passed_socket() or listen(files[0].server.bind)) if http else nullcontext() as sock:
        from tiny_harness_supervisor.service import run

        return anyio.run(run, plan, files, sock)
