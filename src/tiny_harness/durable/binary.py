"""Finds the Temporal CLI, and fetches it once if this machine has none."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import anyio
import anyio.to_thread
import platformdirs

from tiny_harness.config.service import EmbeddedSettings
from tiny_harness.durable.processes import locked, tethered
from tiny_harness.errors import HarnessError
from tiny_harness.telemetry.logs import get_logger

logger = get_logger(__name__)

_FETCH_SECONDS = 900
_HOW_TO_INSTALL = (
    "Install it (https://docs.temporal.io/cli) and put `temporal` on PATH or in [temporal.embedded] "
    "binary_path, or name a running server in [temporal] address."
)
# The SDK downloads only as part of starting a server. In a tethered child, that server cannot be orphaned.
_SDK_DOWNLOAD = """
import asyncio, datetime, sys
from temporalio.testing import WorkflowEnvironment

async def download():
    server = await WorkflowEnvironment.start_local(
        download_dest_dir=sys.argv[1], dev_server_startup_timeout=datetime.timedelta(seconds=120)
    )
    await server.shutdown()

sys.tracebacklimit = 0
asyncio.run(download())
"""


async def temporal_binary(settings: EmbeddedSettings) -> Path:
    """`binary_path`, else `temporal` on PATH, else the cached one."""
    if settings.binary_path:
        if not shutil.which(settings.binary_path):
            raise HarnessError(
                f"[temporal.embedded] binary_path {settings.binary_path} is not an executable file. "
                "Correct it, or remove it to have the Temporal CLI fetched."
            )
        return settings.binary_path
    if on_path := shutil.which("temporal"):
        return Path(on_path)
    cached = (settings.download_dir or _cache_folder()) / "temporal"
    try:
        if not shutil.which(cached):
            with anyio.fail_after(_FETCH_SECONDS):
                await _fetch_once(cached)
    except (OSError, HarnessError) as error:
        cause = f"it took over {_FETCH_SECONDS} s" if isinstance(error, TimeoutError) else error
        raise HarnessError(f"The Temporal CLI could not be fetched: {cause}. {_HOW_TO_INSTALL}") from None
    return cached


def temporal_variables(given: Mapping[str, str], spare_home: Path) -> dict[str, str]:
    """The server needs USER and HOME if its user is not in /etc/passwd, as in a container or our unit."""
    user = {"USER": given.get("USER") or "tiny-harness", "HOME": given.get("HOME") or str(spare_home)}
    return {**given, **user, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}


def _cache_folder() -> Path:
    try:
        return platformdirs.user_cache_path("tiny-harness")
    except RuntimeError:
        raise HarnessError(
            f"The Temporal CLI is missing, and this user has no home to fetch it to. {_HOW_TO_INSTALL}"
        ) from None


async def _fetch_once(target: Path) -> None:
    # A warning, so that the long wait is explained even in a host that has not set up logging.
    logger.warning("Fetching the Temporal CLI to %s. This happens once and can take a few minutes.", target)
    staging = target.with_name("temporal.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    async with locked(target.with_name("temporal.lock"), wait=float("inf")):
        if shutil.which(target):
            return
        await _remove(staging)  # what a killed fetch left
        try:
            staging.mkdir()
            # The rename is atomic, so another process finds either no binary or a whole one.
            (await _download(staging)).replace(target)
        finally:
            await _remove(staging)


async def _download(staging: Path) -> Path:
    if micromamba := shutil.which("micromamba"):
        name, pattern = "micromamba", "env/bin/temporal"
        command = [micromamba, "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
        command += [f"--root-prefix={staging}/root", f"--prefix={staging}/env", "temporalio-cli>=1.7,<2"]
    else:
        name, pattern = "the Temporal SDK's download", "temporal*"
        command = [sys.executable, "-c", _SDK_DOWNLOAD, str(staging)]
    env = temporal_variables({**os.environ, "MAMBA_REGISTER_ENVS": "false"}, staging)
    async with tethered(command, env) as child:
        await child.exited.wait()
    if not child.succeeded:
        raise HarnessError(f"{name} {child.ending}")
    async for binary in anyio.Path(staging).glob(pattern):
        return Path(await binary.resolve())
    raise HarnessError(f"{name} left no program in {staging}")


async def _remove(folder: Path) -> None:
    with anyio.CancelScope(shield=True):
        await anyio.to_thread.run_sync(shutil.rmtree, folder, True)
