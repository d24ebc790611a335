"""A private CA, and a TLS front that demands its client certificates."""

import ssl
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import anyio
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute, TLSStream
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

LOOPBACK = x509.IPAddress(ip_address("127.0.0.1"))


class Authority:
    def __init__(self, folder, name):
        self.folder, self._key = folder, ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        self.path = self._sign(name, self._key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, name, host=LOOPBACK, days=1, password=None, curve=ec.SECP256R1):
        """The paths of a certificate and its key."""
        key = ec.generate_private_key(curve())
        lock = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
        path = self.folder / f"{name}.key"
        path.write_bytes(
            key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)
        )
        return self._sign(name, key, x509.SubjectAlternativeName([host]), days), path

    def _sign(self, name, key, extension, days=1):
        now, subject = datetime.now(UTC), x509.Name.from_rfc4514_string(f"CN={name}")
        builder = x509.CertificateBuilder(
            self._name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(7),
            now + timedelta(days),
        )
        certificate = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        path = self.folder / f"{name}.pem"
        path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return path


class Front:
    """Ends TLS at `address`, and passes the bytes on. `clients` has the name on each accepted certificate."""

    def __init__(self, upstream, identity, trusts):
        self.clients, self.address, self._upstream = [], None, upstream.split(":")
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(*identity)
        self._context.set_alpn_protocols(["h2"])
        if trusts:
            self._context.load_verify_locations(trusts.path)
            self._context.verify_mode = ssl.CERT_REQUIRED

    @asynccontextmanager
    async def serving(self):
        listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
        self.address = f"127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        async with listener, anyio.create_task_group() as group:
            group.start_soon(listener.serve, self._relay)
            yield self
            group.cancel_scope.cancel()

    async def _relay(self, plain):
        async with plain:
            with suppress(OSError, anyio.BrokenResourceError, anyio.EndOfStream):
                client = await TLSStream.wrap(
                    plain, server_side=True, ssl_context=self._context, standard_compatible=False
                )
                if certificate := client.extra(TLSAttribute.peer_certificate):
                    self.clients.append(certificate["subject"][0][0][1])
                host, port = self._upstream
                async with (
                    await anyio.connect_tcp(host, int(port)) as server,
                    anyio.create_task_group() as group,
                ):
                    group.start_soon(_copy, client, server, group.cancel_scope)
                    group.start_soon(_copy, server, client, group.cancel_scope)


async def _copy(source, target, scope):
    with suppress(OSError, anyio.BrokenResourceError):
        async for chunk in source:
            await target.send(chunk)
    scope.cancel()
