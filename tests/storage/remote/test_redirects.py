"""What follows a redirect, and what happens when its target fails."""

import ssl
import subprocess

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import SerializationError
from tests.support import optional, program
from tests.tuning import key_pair, save_pair

WEIGHT = np.arange(100_000, dtype=np.float32)
KEY = {"X-Api-Key": "secret", "User-Agent": "mine"}


def redirecting(site, target):
    site.route = lambda path: (302, {"Location": target + path})


def configure(monkeypatch, settings):
    monkeypatch.setitem(optional("fsspec").config.conf, "https", settings)


def sent(site, header):
    return {headers.get(header) for headers in site.headers}


@pytest.mark.parametrize("ranges", ["honoured", "ignored"])
@pytest.mark.parametrize("settings", [{"headers": KEY}, {"client_kwargs": {"headers": KEY}}], ids=str)
def test_a_header_goes_to_its_own_origin_alone(site, other_site, monkeypatch, settings, ranges):
    """In ranges and whole downloads, of a file, its base, its signature and its shards."""
    private, public = key_pair(site.folder)
    fbmodel.sign(save_pair(site.folder)[1], private)
    fbmodel.save({"a": WEIGHT, "b": -WEIGHT}, site.folder / "m.safetensors.index.json", max_shard_size=1)
    configure(monkeypatch, settings)
    redirecting(site, other_site.url)
    other_site.ranges = ranges
    fbmodel.verify(f"{site.url}/tuned.fbm", key=public)
    assert fbmodel.load(f"{site.url}/m.safetensors.index.json").tensors["b"][-1] == -WEIGHT[-1]
    fbmodel.load(f"{site.url}/m.safetensors.index.json").prefetch()
    assert len({path for path, _ in other_site.seen}) == 6
    assert (sent(site, "X-Api-Key"), sent(other_site, "X-Api-Key")) == ({"secret"}, {None})
    assert sent(other_site, "User-Agent") == {"mine"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("option", "header"), [("auth", "Authorization"), ("cookies", "Cookie")])
def test_so_do_passwords_and_cookies(site, other_site, monkeypatch, option, header, nested):
    settings = {option: optional("aiohttp").BasicAuth("me", "secret") if option == "auth" else {"a": "b"}}
    configure(monkeypatch, {"client_kwargs": settings} if nested else settings)
    fbmodel.save({"w": WEIGHT}, site.folder / "m.fbm")
    redirecting(site, other_site.url)
    fbmodel.verify(f"{site.url}/m.fbm")
    assert None not in sent(site, header)
    assert sent(other_site, header) == {None}


def test_a_query_and_a_password_stay_behind(site, other_site):
    save_pair(site.folder)
    site.route = lambda path: (302, {"Location": other_site.url + path.partition("?")[0]})
    fbmodel.verify(f"{site.url.replace('://', '://me:pw@')}/tuned.fbm?token=secret")
    assert set(other_site.seen) == {("/tuned.fbm", None), ("/base.fbm", None)}
    assert sent(other_site, "Referer") == {None}


def test_a_redirect_within_the_origin_keeps_the_header(site, monkeypatch):
    configure(monkeypatch, {"headers": KEY})
    fbmodel.save({"w": WEIGHT}, site.folder / "m.fbm")
    site.route = lambda path: (302, {"Location": "/m.fbm"}) if path == "/latest" else None
    fbmodel.verify(f"{site.url.replace('://', '://me:pw@')}/latest")
    assert sent(site, "X-Api-Key") == {"secret"}
    assert None not in sent(site, "Authorization")


def test_from_https_to_http_no_credential_goes_in_the_clear(site, other_site, monkeypatch):
    key, chain = site.folder / "key", site.folder / "chain"
    options = ["-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-keyout", key, "-out", chain]
    subprocess.run([program("openssl"), "req", *options], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(chain, key)

    def accept():
        connection, address = site.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    site.get_request, url = accept, f"{site.url.replace('http', 'https')}/m.fbm"
    configure(monkeypatch, {"headers": KEY, "ssl": False})
    fbmodel.save({"w": WEIGHT}, site.folder / "m.fbm")
    redirecting(site, other_site.url)
    with pytest.raises(SerializationError, match="redirects to plain HTTP"):
        fbmodel.load(f"{url}?token=secret")
    assert not other_site.seen
    fbmodel.verify(url)
    assert (sent(site, "X-Api-Key"), sent(other_site, "X-Api-Key")) == ({"secret"}, {None})


@pytest.mark.parametrize(
    "fault",
    [503, 403, 501, (429, {"Retry-After": "3600"}), b"", b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nno"],
    ids=str,
)
def test_when_the_target_fails_the_first_url_is_asked_again(site, other_site, fault):
    fbmodel.save({"w": WEIGHT}, site.folder / "m.fbm")
    site.route = lambda path: (307, {"Location": f"{other_site.url}/m.fbm?turn={len(site.seen)}"})
    tensors = fbmodel.load(f"{site.url}/m.fbm").tensors
    other_site.route = lambda path: fault if path.endswith("turn=1") else None
    for _ in range(2):
        np.testing.assert_array_equal(tensors["w"], WEIGHT)
    assert len(site.seen) == 2
