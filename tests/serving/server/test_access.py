import datetime
import http.client
import ipaddress
import json
import ssl
import subprocess
from types import SimpleNamespace

import pytest

from fbmodel import ValidationError
from fbmodel.serving.server.access import KEY_VARIABLE, ApiKeys
from fbmodel.serving.server.errors import Unauthorized
from fbmodel.serving.server.settings import Address
from fbmodel.serving.server.supervisor import warn_if_exposed
from tests.serving.models import X, save_scaling
from tests.serving.server.running import as_json, command, inputs, running, triton, utils
from tests.support import optional


def certificate(folder, password=None):
    x509 = optional("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem, paths = serialization.Encoding.PEM, (folder / "cert.pem", folder / "key.pem")
    paths[0].write_bytes(builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem))
    lock = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    paths[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock))
    return tuple(map(str, paths))


def test_both_protocols_need_a_key_for_all_but_health(tmp_path):
    save_scaling(tmp_path / "double.fbm", 2)
    (tmp_path / "keys").write_text("old\nnew\n")
    with running(tmp_path, "--api-key-file", tmp_path / "keys", variables={KEY_VARIABLE: "third"}) as server:
        for protocol, status in (("http", "401"), ("grpc", "StatusCode.UNAUTHENTICATED")):
            for key in ("old", "new", "third"):
                result = server.infer(protocol, "double", X, headers={"authorization": f"Bearer {key}"})
                assert result.as_numpy("y")[0, 0] == 2
            for headers in (
                {},
                *({"authorization": a} for a in ("Bearer ol", "Bearer ", "old", "Basic old")),
            ):
                with pytest.raises(utils.InferenceServerException) as caught:
                    server.infer(protocol, "double", X, headers=headers)
                assert caught.value.status() == status
            with server.client(protocol) as client:
                assert (client.is_server_live(), client.is_server_ready()) == (True, True)
                with pytest.raises(utils.InferenceServerException, match="API key"):
                    client.get_model_repository_index()
        paths = ("/metrics", "/v2", "/v2/models", "/v2/health/live/../../models", "/nowhere")
        assert {server.request(path)[0] for path in paths} == {401}
        assert (
            server.request("/v1/models", None, {"Authorization": "Bearer é"})[1]["error"]["code"]
            == "invalid_api_key"
        )


@pytest.mark.parametrize(
    "content", [b"k-1", b"k-1\n", b"\xef\xbb\xbfk-1\r\n", b"\n  k-1 \t\r\r", b"other\rk-1"]
)
def test_a_key_file_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    keys = ApiKeys(str(tmp_path / "keys"))
    keys.check("bearer k-1")
    with pytest.raises(Unauthorized):
        keys.check("Bearer ")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        ("key".encode("utf-16"), "not UTF-8"),
        (b"key\n#old", "line 2"),
        (b"FBMODEL_API_KEY=secret", "an API key alone"),
        (b'"secret"', "an API key alone"),
    ],
)
def test_a_key_file_in_doubt_is_refused_without_showing_it(tmp_path, content, cause):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(ValidationError, match=cause) as caught:
        ApiKeys(str(tmp_path / "keys"))
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


def test_an_empty_variable_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "")
    with pytest.raises(ValidationError, match=f"{KEY_VARIABLE}: is empty"):
        ApiKeys(None)


@pytest.mark.parametrize(
    ("host", "has_key", "warns"),
    [("127.0.0.1", False, False), ("::1", False, False), ("0.0.0.0", False, True), ("::", True, False)],
)
def test_a_wide_host_without_a_key_gets_a_warning(caplog, host, has_key, warns):
    warn_if_exposed(SimpleNamespace(http=Address(host, 0), keys=has_key))
    assert ("no API key" in caplog.text) == warns


def test_tls_on_both_protocols(tmp_path):
    save_scaling(tmp_path / "double.fbm", 2)
    chain, key = certificate(tmp_path)
    with (
        running(tmp_path, "--tls-cert", chain, "--tls-key", key, "--grace", "600") as server,
        server.connect(),
    ):
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            server.request("/v2")
        with pytest.raises(utils.InferenceServerException, match="UNAVAILABLE"):
            server.infer("grpc", "double", X)
        trusting = ssl.create_default_context(cafile=chain)
        connection = http.client.HTTPSConnection(server.addresses["http"], context=trusting, timeout=60)
        connection.request("POST", "/v2/models/double/infer", json.dumps(as_json(X)) + " " * 500_000)
        assert json.load(connection.getresponse())["outputs"][1]["data"][0] == 2
        options = {"ssl": True, "root_certificates": chain, "channel_args": [("grpc.enable_http_proxy", 0)]}
        with triton["grpc"].InferenceServerClient(server.addresses["grpc"], **options) as client:
            assert client.infer("double", inputs("grpc", X)).as_numpy("y")[0, 0] == 2
        # The idle connection does not make it wait out its grace.
        server.process.terminate()
        assert server.process.wait(60) == 0
        connection.close()


def test_a_certificate_that_cannot_be_used_stops_the_start(tmp_path):
    chain, key = certificate(tmp_path, b"password")
    for options, cause in (
        (["--tls-cert", chain], "go together"),
        (["--tls-cert", chain, "--tls-key", key], "is encrypted"),
        (["--tls-cert", key, "--tls-key", chain], "not a certificate and its private key"),
    ):
        done = subprocess.run(command(tmp_path, *options), capture_output=True, text=True, timeout=60)
        assert (done.returncode > 0, cause in done.stderr) == (True, True)
