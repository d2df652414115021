"""Start `fbmodel serve` on loopback, and talk to it."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, optional

optional("uvloop")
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
        with contextlib.closing(http.client.HTTPConnection(self.addresses["http"], timeout=60)) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, content, dict(headers))
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, text if path == "/metrics" else json.loads(text)

    def workers(self):
        pid = self.process.pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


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
def running(folder, *options):
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "FBMODEL_CACHE_DIR": str(folder / ".cache"),
        "TMPDIR": str(folder),
    }
    with subprocess.Popen(
        command(folder, *options), env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield Server(process, folder)
        finally:
            process.terminate()
