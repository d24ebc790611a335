"""What a call remembers of an effect whose outcome comes from outside: by a check, or by a callback."""

import hashlib
import secrets
import time

from pydantic import BaseModel, Field

from tiny_harness.telemetry.redaction import TOKEN_PREFIX


class Check(BaseModel):
    """Of a call whose tool has a `[tools.verify]` entry. It begins anew with each try of the call."""

    is_due: bool = False
    """The tool may be idempotent, but it is not to be tried again before the check."""
    failures: int = 0
    first_look_at: float | None = None
    maker_gone_at: float | None = None


class Callback(BaseModel):
    """Of a call of a deferred tool."""

    seed: str = Field(default_factory=secrets.token_hex, repr=False)
    """Each try of the call must get the same URL, and this keeps that URL itself out of the store."""
    expires_at: float
    receipt: str | None = None
    """What the tool returned. Once this is set, the call only waits."""
    is_answered: bool = False
    answer: str = ""

    @property
    def token(self) -> str:
        return TOKEN_PREFIX + hashlib.sha256(self.seed.encode()).hexdigest()

    @property
    def has_expired(self) -> bool:
        return self.expires_at <= time.time()

    @property
    def is_placed(self) -> bool:
        """Whether the request has gone out, so that the tool must not be called again."""
        return self.is_answered or self.receipt is not None
