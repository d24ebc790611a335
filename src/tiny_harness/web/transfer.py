"""Moving a request in and its answer out, with a client that may be slow, silent or still sending."""

import codecs
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import anyio.lowlevel
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tiny_harness.concurrency import racing
from tiny_harness.web.limits import Refusal
from tiny_harness.web.shares import Share
from tiny_harness.web.uploads import SMALL_REQUEST, Uploads

BODY_SECONDS = 30
WRITE_SECONDS = 30
_SLOWEST_BYTES_A_SECOND = 50_000
_PIECE_BYTES = 64 * 1024
_LINGER_SECONDS = 1
_TIMED = "tiny_harness.timed"
_CLOSE = {"Connection": "close"}


class Body:
    """A request's body. It is read when it is first wanted, so that a refusal need not wait for it."""

    def __init__(self, request: Request, max_bytes: float, note: str = "") -> None:
        """`note` is added to the refusal of one that is too large."""
        self._request, self._max_bytes, self._note = request, max_bytes, note
        self._content: bytes | None = None
        self._is_begun, self._size = False, 0
        declared = request.headers.get("content-length", "")
        self.declared_size = int(declared) if declared.isdecimal() else 0
        self._check(self.declared_size)

    async def read(self, on_growth: Callable[[int], None] = lambda size: None) -> bytes:
        if not self._is_begun:
            self._content = bytes(await self._receive(on_growth)).removeprefix(codecs.BOM_UTF8)
        self.refuse_if_cut_short()
        return self._content or b""

    async def read_without_files(self, share: Share, uploads: Uploads) -> bytes:
        """A resolver may have read it already."""
        whole = await self.read() if self._is_begun else await self._receive(share.hold, share.pause)
        if uploads.is_large(whole):
            async with share.turn():
                whole = await uploads.lift(whole)
            share.to_convert = len(whole)
        self._content = bytes(whole).removeprefix(codecs.BOM_UTF8)
        return self._content

    async def _receive(
        self, on_growth: Callable[[int], None], pause: Callable[[int], Awaitable[None]] | None = None
    ) -> bytearray:
        self._is_begun, content = True, bytearray()
        with anyio.move_on_after(BODY_SECONDS) as patience:
            async for chunk in self._request.stream():
                megabytes = self._size // SMALL_REQUEST
                content += chunk
                self._size = size = len(content)
                self._check(size)
                on_growth(size)
                if size > SMALL_REQUEST:  # A phone may need minutes for its photos.
                    patience.deadline += len(chunk) / _SLOWEST_BYTES_A_SECOND
                if pause and size // SMALL_REQUEST > megabytes:
                    await pause(SMALL_REQUEST)
            return content
        raise self._too_slow()

    async def replay(self) -> Message:
        return {"type": "http.request", "body": await self.read()}

    def refuse_if_cut_short(self) -> None:
        if self._is_begun and self._content is None:
            self._check(self._size)
            raise self._too_slow()

    def _too_slow(self) -> Refusal:
        return Refusal(408, f"The request's body did not arrive within {BODY_SECONDS} s.", headers=_CLOSE)

    def _check(self, size: int) -> None:
        if size > self._max_bytes:
            message = f"The request is over the limit of {self._max_bytes} bytes. Send less.{self._note}"
            raise Refusal(413, message, headers=_CLOSE)


async def serve_timed(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> bool:
    """Run `app`, and cancel it if the client stops reading. Returns whether an answer was left unfinished."""
    if _TIMED in scope:  # Our own server has done this already.
        await app(scope, receive, send)
        return False
    transfer = _Transfer(receive, send)
    with transfer.patience:
        await app({**scope, _TIMED: True}, transfer.receive, transfer.send)
    return transfer.is_unfinished


class _Transfer:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._has_all = False
        self.is_unfinished = False
        self.patience = anyio.CancelScope()

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_all = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        self.is_unfinished = True
        body: bytes = message.get("body", b"")
        # In pieces, so that the time-out cuts off a client that has stopped, and not one that is slow.
        whole = max(0, len(body) - 1) // _PIECE_BYTES * _PIECE_BYTES
        for start in range(0, whole, _PIECE_BYTES):
            await self._write({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
        if whole:
            message = {**message, "body": body[whole:]}
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        await (self._linger if is_last and not self._has_all else self._write)(message)
        self.is_unfinished = not is_last

    async def _write(self, message: Message) -> None:
        self.patience.deadline = anyio.current_time() + WRITE_SECONDS
        try:
            await self._send(message)
        finally:
            self.patience.deadline = math.inf

    async def _linger(self, last: Message) -> None:
        """Answer at once, then discard the rest of the request for a moment.

        Closing with it unread would reset the connection, and a client that is sending would not see why.
        """
        await self._write({**last, "more_body": True})
        with anyio.move_on_after(_LINGER_SECONDS):
            await self._discard()

        end = {**last, "body": b""}
        if self._has_all:
            await self._write(end)
        else:
            async with racing(self._keep_discarding):
                await self._write(end)

    async def _discard(self) -> None:
        with suppress(ClientDisconnect):
            while (await self.receive()).get("more_body"):
                await anyio.lowlevel.checkpoint()

    async def _keep_discarding(self) -> None:
        """Hypercorn cannot close a connection while its queue of the body's pieces is full."""
        await self._discard()
        await anyio.sleep_forever()
