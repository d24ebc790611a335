"""`tiny-harness tui`."""

import sys
from contextlib import AsyncExitStack
from pathlib import Path

from tiny_harness.errors import ConfigError
from tiny_harness.private_folder import make_private_folder
from tiny_harness_supervisor.cli import flags
from tiny_harness_supervisor.cli.send import Headers, Participant


async def tui(
    *,
    url: str | None = None,
    config: Path | None = None,
    participant: Participant = None,
    header: Headers = (),
    state_dir: flags.StateDir = None,
) -> int:
    """Chat in the terminal.

    ```
    tiny-harness tui
    tiny-harness tui --url https://agents.example/agents/ledger --participant alice
    tiny-harness tui --config ledger.toml
    ```

    Parameters
    ----------
    url
        Any A2A agent, or a supervised service. By default http://127.0.0.1:8080.
    config
        Run this agent for as long as the chat is open. With --url too, the file is not used.
    """
    from tiny_harness_supervisor.chat import client
    from tiny_harness_supervisor.chat.app import ChatApp

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise ConfigError("tui needs a terminal. In a script, use `tiny-harness send`.")
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(client.http_client(participant, header))
        if config and not url:
            url = await _run_agent(stack, config, state_dir)
        url = client.base_url(url or "http://127.0.0.1:8080")
        app = ChatApp(http, url, await client.discover(http, url))
        await app.run_async()
    return app.return_code or 0


async def _run_agent(stack: AsyncExitStack, config: Path, state_dir: Path | None) -> str:
    """Returns its URL. It logs to a file, since the screen is the chat's."""
    from tiny_harness.concurrency import racing
    from tiny_harness.config import Settings
    from tiny_harness.config.addresses import local_url
    from tiny_harness.service import observe, running_harness

    settings = Settings.load(config, overrides=flags.overrides(state_dir))
    log_path = settings.state_dir / f"{settings.agent.id}.log"
    try:
        make_private_folder(settings.state_dir)
        observe(settings, stack.enter_context(log_path.open("a", encoding="utf-8")))
    except OSError as error:
        raise ConfigError(f"Cannot write {log_path}: {error.strerror}. Choose another --state-dir.") from None
    running = await stack.enter_async_context(running_harness(settings))
    await stack.enter_async_context(racing(running.wait))
    return local_url(running.settings.server.bind)
