"""Other people's programs, each at pinned versions in an environment of its own.

To add one, make a folder under `pins` with a `package.json` or a `requirements.txt`. `make interop` runs this
module, which installs every folder whose pins have changed. Tests find the result with `installed`.
"""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

PINS = Path(__file__).with_name("pins")
ENVIRONMENTS = Path(sys.prefix, "interop")


def installed(name: str) -> Path:
    """The folder that has the counterpart's `bin` (Python) or `node_modules` (Node.js)."""
    if not _is_current(name):
        raise RuntimeError(f"{name} is not installed at its pinned versions. Run `make interop`.")
    return ENVIRONMENTS / name


@contextmanager
def serving(name, script, listener, *arguments):
    """Runs a server of this folder on `listener`, whose descriptor is its last argument. Yields its URL."""
    command = [installed(name) / "bin/python", PINS.with_name(script), *arguments, str(listener.fileno())]
    with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def _pins(name):
    (file,) = (PINS / name).iterdir()
    return file


def _is_current(name):
    stamp = ENVIRONMENTS / name / ".installed"
    return stamp.exists() and stamp.read_bytes() == _pins(name).read_bytes()


def _install(name):
    pins, folder = _pins(name), ENVIRONMENTS / name
    print(f"Installing {name} into {folder}.", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if pins.name == "package.json":
        if not shutil.which("npm"):
            sys.exit(f"{name} needs Node.js and npm. Install them, as with `apt-get install npm`.")
        shutil.copy(pins, folder)
        flags = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
        subprocess.run(["npm", "install", *flags], cwd=folder, check=True)
    else:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", "--python", folder, "--disable-pip-version-check"]
        subprocess.run([*pip, "install", "--quiet", "--requirement", pins], check=True)
    shutil.copy(pins, folder / ".installed")


if __name__ == "__main__":
    stale = sorted(folder.name for folder in PINS.iterdir() if not _is_current(folder.name))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(_install, stale))
