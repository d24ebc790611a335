"""Finds the Python object that a setting names."""

import hashlib
import importlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from tiny_harness.errors import ConfigError

_executing = threading.RLock()


def import_object(reference: str) -> object:
    """The object at `file.py:name` or `module:name`. It blocks while the user's code runs."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise ConfigError(f'"{reference}" must look like "file.py:name" or "package.module:name".')
    try:
        module = _execute(Path(place).resolve()) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {frame.lineno}" for frame in frames if frame.filename.endswith(place)]
        where = lines[-1] if lines else ""
        raise ConfigError(f"{place} could not be imported{where}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise ConfigError(f'{place} defines no "{name}". Check the part after the colon.')
    return getattr(module, name)


def import_function(reference: str, *, takes: str) -> Callable[[object], object]:
    """Like `import_object`, for a function that is called with one argument, which `takes` describes."""
    if not callable(function := import_object(reference)):
        raise ConfigError(f"{reference} is not a function. Name one that takes {takes}.")
    if not takes_one_argument(function):
        raise ConfigError(f"{reference} cannot be called with one argument. Make it take just {takes}.")
    return function


def takes_one_argument(function: Callable[..., object]) -> bool:
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    return True


def _execute(path: Path) -> ModuleType:
    """Agents that name one file share its module. An edited file is run afresh, so a reload sees the edit."""
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    with _executing:
        if name not in sys.modules:
            # As for a script, the files beside it can be imported; but last, so that they shadow no library.
            if str(path.parent) not in sys.path:
                sys.path.append(str(path.parent))
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = str(path)
            try:
                exec(compile(source, path, "exec"), module.__dict__)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
