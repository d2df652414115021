import contextlib
import http.server
import os
import re
import socket
import subprocess
import threading
import time
import types
import urllib.parse
import zlib

import pytest

from tests.support import optional, program


@contextlib.contextmanager
def rclone(protocol, root, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    command = [program("rclone"), "serve", protocol, root, "--addr", f"127.0.0.1:{address[1]}", *options]
    with subprocess.Popen([*command, "--config", os.devnull, "--dir-cache-time", "0", "--quiet"]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection(address):
                    break
                time.sleep(0.02)
            assert server.poll() is None, "rclone did not start"
            yield f"http://127.0.0.1:{address[1]}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def _s3_server(tmp_path_factory):
    """Not for the whole session, since rclone was seen to keep a core busy long after its last request."""
    optional("s3fs").S3FileSystem.clear_instance_cache()  # One of those would go to the last server.
    root = tmp_path_factory.mktemp("s3")
    with rclone("s3", root, "--auth-key", "dummy,dummy") as endpoint:
        yield endpoint, root


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    optional("fsspec")
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def bucket(_s3_server, monkeypatch):
    """An empty bucket on a real server: its `url`, the `folder` behind it, and the `calls` made."""
    filesystem = optional("s3fs").S3FileSystem
    endpoint, root = _s3_server
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    folder, calls, call = root / os.urandom(6).hex(), [], filesystem._call_s3
    folder.mkdir()

    def recorded(self, method, *args, **kwargs):
        calls.append((method, kwargs.get("Range")))
        return call(self, method, *args, **kwargs)

    monkeypatch.setattr(filesystem, "_call_s3", recorded)
    return types.SimpleNamespace(url=f"s3://{folder.name}", folder=folder, calls=calls)


@pytest.fixture
def real_http(tmp_path):
    """The URL at which a real server offers `tmp_path`."""
    with rclone("http", tmp_path) as url:
        yield url


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.requests.append(self.headers.get("Range"))
        path = site.folder / urllib.parse.unquote(urllib.parse.urlsplit(self.path).path[1:])
        path = path / "index" if path.is_dir() else path
        site.seen.append((self.path, self.headers.get("Authorization")))
        site.headers.append(self.headers)
        fault = site.faults.pop(0) if site.faults else site.route(self.path)
        if isinstance(fault, tuple):
            self.send_response(fault[0])
            for header in (*fault[1].items(), ("Content-Length", "0")):
                self.send_header(*header)
            self.end_headers()
            return
        if isinstance(fault, bytes):
            self.wfile.write(fault)
            return
        if fault == "silent":
            self.rfile.read(1)
            return
        if isinstance(fault, int) or not path.is_file():
            self.send_error(fault or 404)
            return
        whole = body = path.read_bytes()
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        partial = asked and site.ranges != "ignored"
        if partial and int(asked[1]) >= len(whole):
            self.send_error(416)
            return
        self.send_response(206 if partial else 200)
        if partial:
            start = int(asked[1]) // site.range_step * site.range_step
            body = whole[start : start + int(asked[2]) + 1 - int(asked[1])]
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(whole)}")
        if site.tag is not None:
            self.send_header("ETag", site.tag.format(zlib.crc32(whole)))
        if site.dated:
            self.send_header("Last-Modified", self.date_time_string(path.stat().st_mtime))
        if site.sized:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path):
    """An HTTP server for `tmp_path` that records its `requests`, and misbehaves as its attributes say.

    `seen` has each request's path and credentials, and `headers` all its headers. `route` may give a status
    and headers for a path.
    """
    with _site(tmp_path) as server:
        yield server


@pytest.fixture
def other_site(tmp_path):
    with _site(tmp_path) as server:
        yield server


@contextlib.contextmanager
def _site(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(folder=tmp_path, url=f"http://127.0.0.1:{server.server_port}", requests=[])
        vars(server).update(faults=[], ranges="honoured", range_step=1, tag='"{}"', dated=False, sized=True)
        vars(server).update(seen=[], headers=[], route=lambda path: None)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
