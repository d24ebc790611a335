"""Says why a connection to Temporal failed. Its client gives only the text of a Rust error."""

import re

from tiny_harness.config.service import TemporalSettings

_IN_GENERAL = "Check that it is running, and [temporal] address, tls and api_key_env."
_KNOWN = {
    r"InvalidCertificate\((UnknownIssuer|BadSignature)": (
        "its certificate is not from a trusted CA. Name the CA that signed it in [temporal] tls_ca."
    ),
    r"InvalidCertificate\(NotValidForName": (
        "its certificate is for another host. Use a name that it has in [temporal] address."
    ),
    r"InvalidCertificate\((Expired|NotValidYet)": (
        "its certificate has expired or is not valid yet. Renew it, or correct this machine's clock."
    ),
    r"failed to parse private key": (
        "its client cannot use the key in [temporal] tls_key. Get a certificate for an RSA or a P-256 key."
    ),
    r"InvalidContentType": (
        "it does not speak TLS. Correct [temporal] address, or set tls = false and name no certificates."
    ),
}


def explain_refusal(error: str, temporal: TemporalSettings) -> str:
    """The cause, and then the cure."""
    if known := next((text for sign, text in _KNOWN.items() if re.search(sign, error)), None):
        return known
    # In TLS 1.3 a client hears of its own refusal only after the handshake, and often as a bare close.
    alert = re.search(r"fatal alert: (\w+)", error)
    if temporal.use_tls and (alert or re.search(r"after connection.*transport::Error", error)):
        cause = f"it ended the connection ({alert[1]})" if alert else "it closed the connection"
        if not temporal.tls_cert:
            return f"{cause}. If it demands a client certificate, set [temporal] tls_cert and tls_key."
        return (
            f"{cause}, so it may have refused the client certificate. "
            f"Check that {temporal.tls_cert} has not expired, and is from a CA that the server trusts."
        )
    # The innermost message is the readable part.
    cause = (re.findall(r'message: "([^"]+)"', error) or [error])[-1]
    return f"{cause}. {_IN_GENERAL}"
