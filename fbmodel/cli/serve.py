"""`fbmodel serve`."""

import logging
from collections.abc import Callable
from typing import Any

import click

from fbmodel.cli.arguments import byte_count, key_option, limits_option
from fbmodel.cli.output import LOCATION, json_option, print_json, print_line
from fbmodel.runtime.cores import usable_cores
from fbmodel.serving.scheduling import LEAST_RUNS, Scheduling
from fbmodel.serving.server.access import KEY_VARIABLE, ApiKeys, Certificate
from fbmodel.serving.server.origins import Origins
from fbmodel.serving.server.request_limits import RequestLimits
from fbmodel.serving.server.settings import Address, Settings
from fbmodel.serving.server.supervisor import allow_more_descriptors, serve
from fbmodel.serving.store import DEFAULT_MAX_MODELS, ModelStore
from fbmodel.storage.system import CAN_FORK
from fbmodel.text.stepping.steps import MOST_AT_ONCE
from fbmodel.wording import counted, parse_size

_PORT = click.IntRange(0, 65535)
_COUNT = click.IntRange(min=1)
_DEFAULT, _REQUESTS = Scheduling(), RequestLimits()
_YEAR = 365 * 24 * 3600


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) <= _YEAR:
        raise ValueError("it must be a number of seconds above 0, and at most a year")
    return seconds


def _size_option(name: str, default: str | None, meaning: str) -> Callable[..., Any]:
    return click.option(name, type=byte_count, metavar="SIZE", default=default, help=meaning)


def _seconds_option(name: str, default: float | None, meaning: str) -> Callable[..., Any]:
    return click.option(name, type=_seconds, metavar="SECONDS", default=default, help=meaning)


def _count_option(name: str, default: int | None, meaning: str) -> Callable[..., Any]:
    return click.option(name, type=_COUNT, metavar="N", default=default, help=meaning)


@click.command("serve", context_settings={"show_default": True})
@click.argument("directory", metavar="PATH", type=click.Path(readable=False))
@click.option("--host", default="127.0.0.1", help="The address to listen on, for REST and gRPC.")
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="Accept this name, or pattern, in Host and Origin. Repeatable.",
)
@click.option("--http-port", type=_PORT, default=8000, help="0 takes any free port.")
@click.option("--grpc-port", type=_PORT, default=8001, help="0 takes any free port.")
@click.option("--grpc/--no-grpc", default=True, help="Serve gRPC as well as REST.")
@click.option(
    "--api-key-file", type=LOCATION, metavar="FILE", help=f"A key on each line. Or set {KEY_VARIABLE}."
)
@click.option("--tls-cert", type=LOCATION, metavar="FILE", help="A certificate chain in PEM, for both ports.")
@click.option("--tls-key", type=LOCATION, metavar="FILE", help="Its private key.")
@_count_option("--workers", 1, "Processes, which share the ports and the weights.")
@_count_option("--threads", None, "Threads for one run.  [default: cores / workers]")
@click.option("--batch", multiple=True, metavar="NAME", help="Also batch this model, or pattern. Repeatable.")
@_count_option("--max-batch", _DEFAULT.max_batch, "Most rows in a batch. 1 turns batching off.")
@_count_option(
    "--max-runs",
    None,
    f"Most runs, or generations, of one model at once.  [default: {LEAST_RUNS} or more, and {MOST_AT_ONCE}]",
)
@_count_option("--max-queue", _DEFAULT.max_queue, "Most requests that wait for one model.")
@_size_option(
    "--max-queue-bytes", f"{_DEFAULT.max_queue_bytes >> 30}GiB", "Most bytes in one model's requests."
)
@_seconds_option("--timeout", None, "The deadline of every request.")
@_size_option("--max-request-size", f"{_REQUESTS.max_request_size >> 20}MiB", "Refuse larger ones.")
@_size_option(
    "--max-response-size", None, "Refuse to give larger answers.  [default: 256MiB, or less in little memory]"
)
@_size_option("--working-memory", None, "For the runs of all models.  [default: half the memory / workers]")
@_size_option(
    "--key-value-memory", None, "For the keys and values of all texts.  [default: half the memory / workers]"
)
@click.option(
    "--prompt-cache",
    type=parse_size,
    metavar="SIZE",
    help="How much of that finished texts keep. 0 is none.  [default: 2GiB, or less in little memory]",
)
@_count_option("--max-run-tokens", _DEFAULT.max_run_tokens, "Most input_ids that must run together.")
@_count_option("--max-texts", _REQUESTS.max_texts, "Most texts or pictures in one request.")
@_count_option("--max-characters", _REQUESTS.max_characters, "Most characters in one text to /v1/run.")
@_seconds_option(
    "--max-audio-seconds", _REQUESTS.max_audio_seconds, "Refuse to transcribe a longer recording."
)
@_size_option(
    "--max-transfer-size",
    f"{_REQUESTS.max_transfer_size >> 20}MiB",
    "Room for bodies that are arriving, and as much for leaving.",
)
@_count_option("--max-connections", None, "For each port.  [default: a third of the descriptors]")
@_seconds_option("--client-timeout", _REQUESTS.client_timeout, "Drop a client that keeps the server waiting.")
@_seconds_option("--grace", 30, "Time for requests to finish when the server stops.")
@_size_option("--memory-budget", None, "Most bytes of models in a worker, as 8GB.")
@_count_option("--max-models", DEFAULT_MAX_MODELS, "Most models in a worker.")
@click.option("--prepare/--no-prepare", default=True, help="Share unprepared convolutions by the cache.")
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
    The limits are for each worker.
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
    keys = ApiKeys(api_key_file)
    settings = Settings(
        http=Address(host, http_port),
        grpc=Address(host, grpc_port) if grpc else None,
        scheduling=Scheduling(
            cores=max(cores // (threads or cores), 1), **taken(Scheduling._fields)
        ).sized_for(workers),
        keys=keys,
        origins=Origins(host, allow_host, is_guarded=bool(keys or tls_cert)),
        certificate=None if tls_cert is None or tls_key is None else Certificate(tls_cert, tls_key),
        **taken(Settings._fields),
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
