"""The folders that hold what users have said."""

from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """A new one is closed to other users, and hidden from git. One that exists is left as it is."""
    is_new = not folder.exists()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if is_new:
        ignore = folder / ".gitignore"
        ignore.touch(0o600)
        ignore.write_text("*\n")
