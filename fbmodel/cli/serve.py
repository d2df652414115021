"""`fbmodel serve`."""

import logging
from typing import Any

import click

from fbmodel.cli.arguments import key_option, limits_option
from fbmodel.cli.output import json_option, print_json, print_line
from fbmodel.inspection.wording import counted
from fbmodel.runtime.cores import usable_cores
from fbmodel.serving.server.settings import Address
from fbmodel.serving.server.supervisor import serve
from fbmodel.serving.store import DEFAULT_MAX_MODELS, ModelStore
from fbmodel.storage.cache import parse_size

_PORT = click.IntRange(0, 65535)
_COUNT = click.IntRange(min=1)


def _size(text: str) -> int:
    if (nbytes := parse_size(text)) < 1:
        raise ValueError("it must be at least one byte")
    return nbytes


@click.command("serve", context_settings={"show_default": True})
@click.argument("directory", type=click.Path(readable=False))
@click.option("--host", default="127.0.0.1", help="The address to listen on, for REST and gRPC.")
@click.option("--http-port", type=_PORT, default=8000, help="0 takes any free port.")
@click.option("--grpc-port", type=_PORT, default=8001, help="0 takes any free port.")
@click.option("--workers", type=_COUNT, default=1, help="Processes, which share the ports and the weights.")
@click.option("--threads", type=_COUNT, help="Threads for one run.  [default: cores / workers]")
@click.option("--memory-budget", type=_size, metavar="SIZE", help="Most bytes of models in a worker, as 8GB.")
@click.option("--max-models", type=_COUNT, default=DEFAULT_MAX_MODELS, help="Most models in a worker.")
@click.option("--max-request-size", type=_size, metavar="SIZE", default="64MiB", help="Refuse larger ones.")
@click.option("--prepare/--no-prepare", default=True, help="Fill the cache on a model's first use.")
@key_option
@limits_option
@json_option
def command(
    directory: str,
    host: str,
    http_port: int,
    grpc_port: int,
    workers: int,
    threads: int | None,
    max_request_size: int,
    as_json: bool,
    **store_options: Any,
) -> None:
    """Serve the .fbm files in DIRECTORY by the Open Inference Protocol, over REST and gRPC.

    A model is compiled on its first request, and again when its file is replaced. There is no
    authentication or TLS, so put a proxy in front before you widen --host.
    """
    if threads is None and workers > 1:
        threads = max(usable_cores() // workers, 1)
    store = ModelStore(directory, threads=threads, **store_options)
    logging.basicConfig(format="%(asctime)s [%(process)d] %(levelname)s %(message)s")
    logging.getLogger("fbmodel").setLevel(logging.INFO)

    def announce(http: Address, grpc: Address) -> None:
        count = len(store.names())
        if as_json:
            print_json({"http": str(http), "grpc": str(grpc), "models": count, "workers": workers})
        else:
            print_line(f"Serving {counted(count, 'model')} with {counted(workers, 'worker')}")
            print_line(f"  REST  http://{http}/v2")
            print_line(f"  gRPC  {grpc}")

    serve(
        store,
        Address(host, http_port),
        Address(host, grpc_port),
        workers=workers,
        max_request_bytes=max_request_size,
        on_ready=announce,
    )
