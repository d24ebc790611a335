"""Clients that do what no HTTP library would: stop in the middle of a request, or never read."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

import anyio


def head(path, *, participant="alice", length=None):
    """The start of a GET or, with the `length` of its body, of a POST."""
    lines = [f"{'POST' if length else 'GET'} {path} HTTP/1.1", "Host: localhost", "A2A-Version: 1.0"]
    lines += [f"X-Participant-Id: {participant}", "Content-Type: application/json"]
    return "\r\n".join([*lines, f"Content-Length: {length or 0}", "", ""]).encode()


def connect(url, sent=b""):
    """A connection whose small window soon makes the server wait for it. The caller closes it."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.connect(("127.0.0.1", urlsplit(url).port))
    sock.sendall(sent)
    return sock


async def read_some(sock):
    with anyio.fail_after(30), suppress(ConnectionResetError):
        await anyio.wait_readable(sock)
        return sock.recv(65536)
    return b""


async def status_of(sock):
    return int((await read_some(sock)).split()[1])


async def read_to_end(sock):
    received = b""
    while chunk := await read_some(sock):
        received += chunk
    return received
