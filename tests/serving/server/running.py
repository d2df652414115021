"""Start `fbmodel serve` on loopback, and talk to it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support import ROOT, optional

optional("uvloop")
psutil = optional("psutil")
triton = {"http": optional("tritonclient.http"), "grpc": optional("tritonclient.grpc")}
utils = optional("tritonclient.utils")


class Server:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        announcement = ""
        while not announcement.endswith("}\n"):
            announcement += process.stdout.readline() or sys.exit("the server ended before it was ready")
        self.addresses = json.loads(announcement)

    def client(self, protocol):
        options = {"channel_args": [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]}
        return triton[protocol].InferenceServerClient(
            self.addresses[protocol], **options if protocol == "grpc" else {}
        )

    def infer(self, protocol, name, arrays, **options):
        with self.client(protocol) as client:
            return client.infer(name, inputs(protocol, arrays), **options)

    def request(self, path, body=None, headers=()):
        response, text = self.exchange(path, body, headers)
        return response.status, text if path == "/metrics" else json.loads(text)

    def exchange(self, path, body=None, headers=()):
        with contextlib.closing(http.client.HTTPConnection(self.addresses["http"], timeout=60)) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, content, dict(headers))
            response = connection.getresponse()
            return response, response.read().decode()

    def connect(self, protocol="http"):
        host, _, port = self.addresses[protocol].rpartition(":")
        return socket.create_connection((host, int(port)), timeout=60)

    def begin(self, path, body, length=None):
        """A socket on which a request has been sent, or as much of one as `body` is."""
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(content)}\r\n\r\n"
        (connection := self.connect()).sendall(head.encode() + content)
        return connection

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        series = re.findall(rf"^fbmodel_{name}({{.*}})? (\S+)$", self.request("/metrics")[1], re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for found, value in series if all(label in found for label in wanted))

    def accepted_by(self, connection):
        """The worker that holds the other end of a socket, if one does."""
        port = connection.getsockname()[1]
        ends = ((pid, end) for pid in self.workers() for end in psutil.Process(pid).connections())
        return next((pid for pid, end in ends if end.raddr and end.raddr.port == port), None)

    def memory(self, field="RssAnon"):
        [worker] = self.workers()
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{worker}/status").read_text())[1])

    def is_computing(self):
        """Whether the workers use a tenth of a core, which an idle one never does."""

        def used():
            return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self.workers())

        before = used()
        time.sleep(0.3)
        return used() - before > 0.03

    def workers(self):
        pid = self.process.pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def as_json(arrays):
    tensors = [
        {"name": n, "datatype": utils.np_to_triton_dtype(a.dtype), "shape": a.shape, "data": a.tolist()}
        for n, a in arrays.items()
    ]
    return {"inputs": tensors}


def inputs(protocol, arrays, **options):
    return [
        triton[protocol]
        .InferInput(name, list(array.shape), utils.np_to_triton_dtype(array.dtype))
        .set_data_from_numpy(array, **options)
        for name, array in arrays.items()
    ]


def command(folder, *options):
    ports = ["--http-port", "0", "--grpc-port", "0"]
    return [sys.executable, "-m", "fbmodel", "serve", str(folder), "--json", *ports, *options]


@contextlib.contextmanager
def running(served, *options, variables=(), **popen_options):
    folder = served if served.is_dir() else served.parent
    environment = (
        os.environ
        | dict(variables)
        | {
            "PYTHONPATH": str(ROOT),
            "FBMODEL_CACHE_DIR": str(folder / ".cache"),
            "TMPDIR": str(folder),
        }
    )
    with subprocess.Popen(
        command(served, *options), env=environment, stdout=subprocess.PIPE, text=True, **popen_options
    ) as process:
        try:
            yield Server(process, folder)
        finally:
            process.terminate()
