"""Where settings came from: the file that paths start at, and the environment that has the secrets."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationInfo

from tiny_harness.config.layers import Layers
from tiny_harness.errors import ConfigError

MAX_FILE_BYTES = 1024 * 1024


def read_text(path: Path, otherwise: str = "is not UTF-8 text. Save it as UTF-8.") -> str:
    """A file that a person wrote. Raises ValueError, worded to follow the file's name."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("is larger than the limit of 1 MiB.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(otherwise) from None
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}.") from None


@dataclass(frozen=True)
class Origin:
    source: Path | None = None
    label: str | None = field(default=None, compare=False)
    env: Mapping[str, str] = field(default_factory=lambda: os.environ, compare=False, repr=False)
    require_secrets: bool = field(default=False, compare=False)
    layers: Layers = field(default=Layers(), compare=False, repr=False)
    _secrets: dict[str, str] = field(default_factory=dict[str, str], compare=False, repr=False)

    @staticmethod
    def of(info: ValidationInfo) -> "Origin":
        return info.context if isinstance(info.context, Origin) else Origin()

    def resolve(self, path: str | Path) -> Path:
        """Text is relative to the settings file. A Path comes from code, so it means what it does there."""
        folder = self.source.parent if self.source and isinstance(path, str) else ""
        return Path(os.path.abspath(os.path.join(folder, os.path.expanduser(path))))

    def secret(self, name: str) -> str | None:
        if name not in self._secrets and (value := self.env.get(name, "").strip() or self._credential(name)):
            self._secrets[name] = value
        return self._secrets.get(name)

    def _credential(self, name: str) -> str | None:
        folder = self.env.get("CREDENTIALS_DIRECTORY")
        if not folder or not os.path.exists(path := Path(folder, name)):
            return None
        try:
            return read_text(path).strip()
        except ValueError as error:
            raise ConfigError(f"The credential {path} {error}") from None
