"""Reads and checks the files of `[temporal] tls_ca`, `tls_cert` and `tls_key`."""

import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from tiny_harness.config.origin import read_text
from tiny_harness.config.problems import NO_VARIABLES_HERE
from tiny_harness.errors import ConfigError

if TYPE_CHECKING:
    from tiny_harness.config.settings import Settings

_MISMATCHES = ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
_NO_CERTIFICATE = "holds no certificate in PEM form, which begins with -----BEGIN CERTIFICATE-----."


@dataclass(frozen=True, repr=False)
class Certificates:
    """As PEM. It has no `repr`, which would show the key."""

    tls_ca: bytes | None = None
    tls_cert: bytes | None = None
    tls_key: bytes | None = None


def read_certificates(settings: "Settings") -> Certificates:
    """None are read for the embedded server. Raises ConfigError, which never quotes a file."""
    files = {} if settings.embedded else settings.temporal.tls_files
    found: dict[str, bytes] = {}
    causes: dict[str, str] = {}
    for key, path in files.items():
        try:
            found[key] = _read_pem(path, is_key=key == "tls_key")
            if key == "tls_cert":
                _check_expiry(found[key])
        except ValueError as error:
            causes[key] = f"{error} {NO_VARIABLES_HERE}" if "${" in str(path) else str(error)
    if "tls_cert" in found and "tls_key" in found:
        try:
            _check_pair(files["tls_cert"], files["tls_key"])
        except ValueError as error:
            causes["tls_key"] = str(error)
    if problems := [
        f"{settings.label_of('temporal', key)}: [temporal] {key} {files[key]} {cause}"
        for key, cause in causes.items()
    ]:
        raise ConfigError(*problems)
    return Certificates(**found)


def certificate_problems(settings: "Settings") -> tuple[str, ...]:
    try:
        read_certificates(settings)
    except ConfigError as error:
        return error.problems
    return ()


def _read_pem(path: Path, *, is_key: bool) -> bytes:
    text = read_text(path, otherwise="is not a PEM file. If it is DER or PKCS#12, convert it with openssl.")
    if is_key and "PRIVATE KEY-----" not in text:
        raise ValueError("holds no private key in PEM form, which begins with -----BEGIN PRIVATE KEY-----.")
    pem = text.encode("ascii", "ignore")  # Comments around the blocks may hold any character.
    if not is_key:
        try:
            _context().load_verify_locations(cadata=pem.decode())
        except (ssl.SSLError, ValueError):
            raise ValueError(_NO_CERTIFICATE) from None
    return pem


def _check_expiry(pem: bytes) -> None:
    """Temporal would refuse it only after a reload had stopped the agents."""
    from cryptography import x509  # Few deployments have a client certificate, and it is slow to load.

    try:
        expiry = x509.load_pem_x509_certificate(pem).not_valid_after_utc
    except (ValueError, x509.InvalidVersion):
        raise ValueError(_NO_CERTIFICATE) from None
    if expiry < datetime.now(UTC):
        raise ValueError(f"expired on {expiry:%Y-%m-%d at %H:%M} UTC. Replace it with a renewed one.")


def _check_pair(certificate: Path, key: Path) -> None:
    def no_password() -> NoReturn:
        raise ValueError("is encrypted. Take its password off with: openssl pkey -in KEY -out NEW_KEY")

    try:
        _context().load_cert_chain(certificate, key, no_password)
    except OSError as error:
        if isinstance(error, ssl.SSLError) and error.reason in _MISMATCHES:
            cause = f"is not the key of the first certificate in {certificate}. Name a matching pair."
        else:
            cause = f"or {certificate} is damaged, or too weak. Copy both again as they were issued."
        raise ValueError(cause) from None


def _context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
