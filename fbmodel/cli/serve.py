"""`fbmodel serve`."""

import logging
from collections.abc import Callable
from typing import Any

import click

from fbmodel.cli.arguments import byte_count, key_option, limits_option, repeatable
from fbmodel.cli.output import LOCATION, json_option, print_json, print_line
from fbmodel.runtime.cores import usable_cores
from fbmodel.serving.limits import LEAST_RUNS, ServingLimits
from fbmodel.serving.server.access import ApiKeys, Certificate
from fbmodel.serving.server.origins import Origins
from fbmodel.serving.server.settings import Address, Settings
from fbmodel.serving.server.supervisor import allow_more_descriptors, serve
from fbmodel.serving.store import DEFAULT_MAX_MODELS, ModelStore
from fbmodel.storage.system import CAN_FORK
from fbmodel.text.stepping.scheduler import MOST_AT_ONCE
from fbmodel.wording import counted, parse_size

_PORT = click.IntRange(0, 65535)
_DEFAULT = ServingLimits()
_YEAR = 365 * 24 * 3600


def _duration(text: str) -> float:
    if not 0 < (seconds := float(text)) <= _YEAR:
        raise ValueError("it must be a number of seconds above 0, and at most a year")
    return seconds


def _size(name: str, default: int | None, meaning: str) -> Callable[..., Any]:
    shown = default and (f"{default >> 20}MiB" if default % 2**30 else f"{default >> 30}GiB")
    return click.option(name, type=byte_count, metavar="SIZE", default=shown, help=meaning)


def _seconds(name: str, default: float | None, meaning: str) -> Callable[..., Any]:
    return click.option(name, type=_duration, metavar="SECONDS", default=default, help=meaning)


def _count(name: str, default: int | None, meaning: str) -> Callable[..., Any]:
    return click.option(name, type=click.IntRange(min=1), metavar="N", default=default, help=meaning)


@click.command("serve", context_settings={"show_default": True})
@click.argument("directory", metavar="PATH", type=click.Path(readable=False))
@click.option("--host", default="127.0.0.1", help="The address to listen on, for REST and gRPC.")
@repeatable("--allow-host", "allow_host", "NAME", "Accept this name, or pattern, in Host and Origin.")
@click.option("--http-port", type=_PORT, default=8000, help="0 takes any free port.")
@click.option("--grpc-port", type=_PORT, default=8001, help="0 takes any free port.")
@click.option("--grpc/--no-grpc", default=True, help="Serve gRPC as well as REST.")
@click.option("--api-key-file", type=LOCATION, metavar="FILE", help="An API key on each line.")
@click.option("--tls-cert", type=LOCATION, metavar="FILE", help="A certificate chain in PEM, for both ports.")
@click.option("--tls-key", type=LOCATION, metavar="FILE", help="Its private key, without a password.")
@_count("--workers", 1, "Processes, which share the ports and the weights.")
@_count("--threads", None, "Threads for one run. 1 gives the most throughput.  [default: cores / workers]")
@repeatable("--batch", "batch", "NAME", "Also batch this model, or pattern, whose rows must be independent.")
@_count("--max-batch", _DEFAULT.max_batch, "Rows in a batch. 1 turns batching off, except of generations.")
@_count(
    "--max-runs",
    None,
    f"Runs of one model at once; more wait.  [default: {LEAST_RUNS} or more, and {MOST_AT_ONCE} generations]",
)
@_count("--max-queue", _DEFAULT.max_queue, "Requests that wait for one model (429).")
@_size("--max-queue-bytes", _DEFAULT.max_queue_bytes, "Bytes in the requests of one model (429).")
@_seconds("--timeout", None, "From a request's last byte to its answer (504).  [default: none]")
@_size("--max-request-size", _DEFAULT.max_request_size, "Bytes in a request (413).")
@_size("--max-response-size", None, "Bytes in an answer (413).  [default: min(256MiB, memory / 8)]")
@_size("--working-memory", None, "The engine's memory for all runs (503).  [default: memory / 2]")
@_size(
    "--key-value-memory",
    None,
    "The KV cache (429 if other models hold it, 413 if one text cannot fit).  [default: memory / 2]",
)
@click.option(
    "--prompt-cache",
    type=parse_size,
    metavar="SIZE",
    help="How much of that finished texts keep. 0 is none.  [default: min(2GiB, memory / 8)]",
)
@_count("--max-run-tokens", _DEFAULT.max_run_tokens, "Values of input_ids that must run together (413).")
@_count("--max-texts", _DEFAULT.max_texts, "Texts, times zero-shot labels, or pictures in a request (400).")
@_count(
    "--max-characters", _DEFAULT.max_characters, "In a text to /v1/run with its labels or question (413)."
)
@_seconds("--max-audio-seconds", _DEFAULT.max_audio_seconds, "The length of a recording (413).")
@_size(
    "--max-transfer-size",
    _DEFAULT.max_transfer_size,
    "Bytes in bodies on their way, in each direction. Beyond it uploads pause, and slow clients are dropped.",
)
@_count(
    "--max-connections",
    None,
    "For each port. HTTP then drops the longest idle, and gRPC refuses.  [default: descriptor limit / 3]",
)
@_seconds("--client-timeout", _DEFAULT.client_timeout, "Drop a client that is idle or stalls for this long.")
@_seconds("--grace", 30, "Time for requests to finish after SIGINT or SIGTERM.")
@_size("--memory-budget", None, "Bytes in the files of loaded models, such as 8GB.  [default: no limit]")
@_count("--max-models", DEFAULT_MAX_MODELS, "Loaded models. The least recently used is evicted.")
@click.option("--prepare/--no-prepare", default=True, help="Save plans of convolutions in the cache.")
@key_option
@limits_option
@json_option
def command(
    directory: str,
    host: str,
    allow_host: tuple[str, ...],
    http_port: int,
    grpc_port: int,
    grpc: bool,
    api_key_file: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    threads: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Serve the .fbm file PATH, or all in the folder PATH.

    Every model answers the Open Inference Protocol, over REST and gRPC, and built models answer the routes
    under /v1 too. A model is compiled on its first request, and again when its file is replaced.

    API keys come from --api-key-file and FBMODEL_API_KEY, and are read once. Without one, anyone who reaches
    a port can use every model.

    The limits are for each worker, and a number in parentheses is the HTTP status beyond one. "memory" is the
    machine's or container's, divided by the workers. Headers may have 64 KiB, an inference request 1 MiB of
    JSON beside its data, and a chat 100,000 messages and a million commas and brackets (400). Values may take
    256 MiB once decoded, or four times --max-request-size if that is more (413). String tensors and decoded
    pictures lie outside --working-memory.

    Once it is ready, --json prints http, grpc, models and workers.
    """
    if (tls_cert is None) != (tls_key is None):
        raise click.UsageError("--tls-cert and --tls-key go together")
    if not CAN_FORK:
        raise click.ClickException(
            "the server forks its workers, which Windows cannot; run it on Linux or in WSL"
        )

    def taken(fields: tuple[str, ...]) -> dict[str, Any]:
        return {name: options.pop(name) for name in fields if name in options}

    workers, descriptors = options["workers"], allow_more_descriptors()
    cores = max(usable_cores() // workers, 1)
    options["max_connections"] = options["max_connections"] or descriptors // 3
    limits = ServingLimits(cores=max(cores // (threads or cores), 1), **taken(ServingLimits._fields))
    keys = ApiKeys(api_key_file)
    settings = Settings(
        http=Address(host, http_port),
        grpc=Address(host, grpc_port) if grpc else None,
        limits=limits.sized_for(workers),
        keys=keys,
        origins=Origins(host, allow_host, is_guarded=bool(keys or tls_cert)),
        certificate=None if tls_cert is None or tls_key is None else Certificate(tls_cert, tls_key),
        **taken(("workers", "max_connections", "grace")),
    )
    store = ModelStore(directory, threads=threads or (cores if workers > 1 else None), **options)
    store._divide_among(workers)
    logging.basicConfig(format="%(asctime)s [%(process)d] %(levelname)s %(message)s")
    logging.getLogger("fbmodel").setLevel(logging.INFO)

    def announce(bound: Settings) -> None:
        count, url = len(store.names()), f"http{'s' * bool(bound.certificate)}://{bound.http}"
        if as_json:
            ports = {"http": str(bound.http), "grpc": bound.grpc and str(bound.grpc)}
            print_json(ports | {"models": count, "workers": workers})
            return
        print_line(f"Serving {counted(count, 'model')} with {counted(workers, 'worker')}")
        print_line(f"  REST    {url}/v2")
        print_line(f"  OpenAI  {url}/v1")
        if bound.grpc:
            print_line(f"  gRPC    {bound.grpc}")

    serve(store, settings, announce)
