"""Temporal behind a TLS front that has a private CA and demands a client certificate."""

import ssl
from functools import partial
from uuid import uuid4

import anyio.to_thread
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.desk import REFUND_TOOL, call, write_agent
from tests.support.process import Process, run_command, text_of
from tests.support.tls import Authority, Front
from tiny_harness import ConfigError, HarnessError, Settings
from tiny_harness.durable import connection
from tiny_harness.durable.connection import attach, connect
from tiny_harness.durable.refusals import explain_refusal
from tiny_harness_supervisor.plan import load_files, load_for_operator

FILES = 'tls_ca = "ca.pem"\ntls_cert = "client.pem"\ntls_key = "client.key"\n'
REMOTE = '[temporal]\naddress = "127.0.0.1:1"\n'


@pytest.fixture
def ca(tmp_path):
    authority = Authority(tmp_path, "ca")
    authority.issue("client")
    return authority


@pytest.fixture
async def front(ca, temporal_address):
    async with Front(temporal_address, ca.issue("server"), trusts=ca).serving() as front:
        yield front


def load(folder, address, files=FILES):
    return Settings.load(write_agent(folder, "a", f'[temporal]\naddress = "{address}"\n{files}'))


def lines_of(key):
    return key.read_text().splitlines()[1:-1]


@pytest.mark.parametrize("form", ["plain", "windows", "one file", "with notes"])
async def test_a_client_certificate_and_a_private_ca_reach_temporal(front, tmp_path, form):
    files = [tmp_path / name for name in ("ca.pem", "client.pem", "client.key")]
    root, certificate, key = (file.read_text() for file in files)
    other = Authority(tmp_path, "other").path.read_text()
    texts = {
        "plain": [root, certificate, key],
        "windows": ["\ufeff" + text.replace("\n", "\r\n").rstrip() for text in (root, certificate, key)],
        "one file": [other + root, key + certificate, key + certificate],
        "with notes": [f"# Főtanúsítvány\n{text}\n" for text in (root, certificate, key)],
    }
    for file, text in zip(files, texts[form], strict=True):
        file.write_bytes(text.encode())
    settings = load(tmp_path, front.address)
    async with connect(settings) as service, attach(settings) as operator:
        for client in (service.client, operator):
            assert (await client.count_workflows("WorkflowId = 'none'")).count == 0
    assert front.clients == ["client", "client"]


async def test_a_private_ca_needs_no_client_certificate(ca, temporal_address, tmp_path):
    async with (
        Front(temporal_address, ca.issue("server"), trusts=None).serving() as front,
        attach(load(tmp_path, front.address, 'tls_ca = "ca.pem"')) as client,
    ):
        assert (await client.count_workflows("WorkflowId = 'none'")).count == 0


REFUSALS = {
    "wrong CA": "its certificate is not from a trusted CA. Name the CA that signed it in [temporal] tls_ca.",
    "other host": "its certificate is for another host.",
    "expired server": "its certificate has expired",
    "rare curve": "its client cannot use the key in [temporal] tls_key.",
    "no TLS": "it does not speak TLS.",
    "no certificate": "If it demands a client certificate, set [temporal] tls_cert and tls_key.",
    "foreign certificate": "may have refused the client certificate. Check that {}/client.pem has not",
}


@pytest.mark.parametrize("fault", REFUSALS)
async def test_a_failed_handshake_names_the_cause_and_the_cure(
    ca, temporal_address, tmp_path, monkeypatch, fault
):
    monkeypatch.setattr(connection, "REMOTE_SECONDS", 1)
    other = Authority(tmp_path, "other")
    if fault == "rare curve":
        ca.issue("client", curve=ec.SECP256K1)
    flaws = {"other host": {"host": x509.DNSName("temporal.example")}, "expired server": {"days": -1}}
    identity = (other if fault == "wrong CA" else ca).issue("server", **flaws.get(fault, {}))
    async with Front(
        temporal_address, identity, other if fault == "foreign certificate" else ca
    ).serving() as front:
        address = temporal_address if fault == "no TLS" else front.address
        settings = load(tmp_path, address, 'tls_ca = "ca.pem"' if fault == "no certificate" else FILES)
        with pytest.raises(
            HarnessError, match=f"^Temporal at {address} could not be reached with TLS"
        ) as raised:
            async with connect(settings):
                pass
    assert REFUSALS[fault].format(tmp_path) in str(raised.value)
    assert front.clients == []


def test_a_servers_alert_is_passed_on(ca, tmp_path):
    error = 'hyper::Error(Io, Custom { kind: InvalidData, error: "received fatal alert: UnknownCA" })'
    explained = explain_refusal(error, load(tmp_path, "127.0.0.1:1").temporal)
    assert explained.startswith("it ended the connection (UnknownCA), so it may have refused the client")


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("ca.pem", "none.pem", "tls_ca {}/none.pem cannot be read: No such file"),
        ("client.key", "folder", "tls_key {}/folder cannot be read: Is a directory"),
        ("ca.pem", "${CA}", "Variables expand only in"),
        ("ca.pem", "ca.der", "tls_ca {}/ca.der is not a PEM file."),
        ("ca.pem", "empty", "tls_ca {}/empty holds no certificate"),
        ("client.pem", "client.key", "tls_cert {}/client.key holds no certificate"),
        ("client.key", "client.pem", "tls_key {}/client.pem holds no private key"),
        ("client.key", "other.key", "other.key is not the key of the first certificate in {}/client.pem."),
        ("client.key", "cut.key", "tls_key {0}/cut.key or {0}/client.pem is damaged"),
        ("client.", "expired.", "tls_cert {}/expired.pem expired on "),
        ("client.", "locked.", "tls_key {}/locked.key is encrypted."),
        ('tls_key = "client.key"', "", "needs both tls_cert and tls_key, or neither."),
        ('tls_cert = "client.pem"', "", "needs both tls_cert and tls_key, or neither."),
        ('tls_ca = "ca.pem"', "tls = false", "has tls = false, so it cannot use tls_cert, tls_key."),
        ('"client.key"', '"""PASTED"""', "tls_key must be the path of a PEM file, and not what is in it."),
    ],
)
def test_an_unusable_file_is_refused_before_anything_starts(ca, tmp_path, old, new, problem):
    ca.issue("other"), ca.issue("locked", password=b"password"), ca.issue("expired", days=-1)
    (tmp_path / "ca.der").write_bytes(ssl.PEM_cert_to_DER_cert(ca.path.read_text()))
    (tmp_path / "empty").touch(), (tmp_path / "folder").mkdir()
    key = tmp_path / "client.key"
    (tmp_path / "cut.key").write_text(key.read_text()[:100])
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, "127.0.0.1:1", FILES.replace(old, new.replace("PASTED", key.read_text())))
    [found] = raised.value.problems
    assert found.startswith(f"{tmp_path}/a.toml: [temporal] ") and problem.format(tmp_path) in found
    assert not any(line in found for line in lines_of(key))


def test_the_files_belong_to_the_process_and_are_read_only_when_they_are_needed(ca, tmp_path):
    write_agent(tmp_path, "a", f"[temporal]\n{FILES}")
    write_agent(tmp_path, "b", REMOTE)
    assert [(each.temporal.use_tls, each.temporal.tls_ca) for each in load_files([tmp_path])] == [
        (True, ca.path)
    ] * 2
    ca.path.unlink()
    with pytest.raises(ConfigError, match=r"a\.toml: \[temporal\] tls_ca .* cannot be read"):
        load_files([tmp_path])
    assert len(load_for_operator(tmp_path, {})) == 2
    assert load_files([tmp_path / "a.toml"])[0].embedded


@pytest.mark.long
async def test_the_service_and_the_operator_use_them_and_a_reload_takes_a_renewal(ca, front, tmp_path):
    desk, state, key = f"desk-{uuid4().hex}", tmp_path / "state", tmp_path / "client.key"
    more = f'{REFUND_TOOL}approve = ["refund"]\n[o11y]\nlog_level = "DEBUG"\n'
    file = write_agent(tmp_path, desk, f'{more}[temporal]\naddress = "{front.address}"\n{FILES}')
    operate = partial(run_command, "--config", file, "--state-dir", state)

    def scenario():
        secret = lines_of(key)
        with Process("supervise", file, state_dir=state) as service:
            parked = service.agent(desk).send(call("refund", path=tmp_path / "refunds"))
            before = len(front.clients)
            canceled = operate("tasks", "cancel", parked["id"])
            assert (canceled.returncode, front.clients[before:]) == (0, ["client"])
            service.agent(desk).wait_for(parked["id"], "CANCELED")

            new_certificate, new_key = ca.issue("renewed")
            new_key.replace(key)
            assert "is not the key of" in service.reload()
            new_certificate.replace(tmp_path / "client.pem")
            assert service.reload() == f"reloaded: restarted {desk}"
            assert front.clients[-1] == "renewed"
            assert text_of(service.agent(desk).send("hi")) == "v1: hi"
            assert service.stop() == 0
        output = service.stdout + service.stderr + canceled.stdout + canceled.stderr
        assert not any(line in output for line in (*secret, *lines_of(key), "PRIVATE KEY"))

    await anyio.to_thread.run_sync(scenario)
