"""Files on the user's disk: those that they attach, and those that they save."""

from itertools import count
from pathlib import Path

from tiny_harness.errors import ConfigError, HarnessError
from tiny_harness.task.files import MAX_BYTES, File


def read_file(path: Path) -> File:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot attach {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"Cannot attach {path}: it is over the limit of {MAX_BYTES:,} bytes.")
    return File(path.name, data)


def make_folder(folder: Path) -> Path:
    try:
        (folder := folder.expanduser()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot save to {folder}: {error.strerror}. Name a folder.") from None
    return folder


def save_file(file: File, folder: Path) -> Path:
    """It overwrites nothing. A name that is taken gets a number."""
    first = path = folder / file.name
    numbers = count(2)
    while True:
        try:
            with path.open("xb") as new:
                new.write(file.data)
        except FileExistsError:
            path = first.with_stem(f"{first.stem} ({next(numbers)})")
        except OSError as error:
            raise HarnessError(f"Cannot save {path}: {error.strerror}.") from None
        else:
            return path
