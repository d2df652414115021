"""The memory and time that a build takes, up to a model of 7B parameters under a cap on private memory.

Each model is built once by the command, and then answers a question from the new file. SmolLM2-1.7B-Instruct
must name the capital of France. The random checkpoint has the sizes of Llama 2 7B and takes 13.8 GB in
bfloat16. Both of its commands run under a cap of 4 GB on private memory (`RLIMIT_DATA`). Memory is the most
anonymous memory seen, in a look every 20 ms. The int4 builds include the report of what quantizing cost.
"""

import contextlib
import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import fbmodel
from tools.bench.measure import ROOT, child_environment
from tools.bench.models import smollm_folder

LARGE, HUGE = MODELS = ("1.7B", "random 7B")
BFLOAT16, INT4, BORROWED = WAYS = ("bfloat16", "int4", "with --base")
MEMORY, TIME, RATE = "private memory of a build: {}, {}", "build: {}, {}", "build, for each GB: {}, {}"
ANSWER_MEMORY = "private memory of its answer: {}, {}"
MOST_BYTES = {LARGE: 2e9, HUGE: 4e9}
QUESTION, ANSWER = "What is the capital of France?", "Paris"
# Llama 2's sizes, with SmolLM2's vocabulary.
_HUGE_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "tie_word_embeddings": False,
}
_SECONDS_BETWEEN_LOOKS = 0.02


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    """Each is built once, whatever `rounds` says, since that takes minutes."""
    results, place = {}, folder / "building"
    if only and not {*MODELS, *WAYS} & set(only):
        return results
    models, ways = ([name for name in axis if name in only] or axis for axis in (MODELS, WAYS))
    for model in models:
        checkpoint, cap = _checkpoint(place / model, model), MOST_BYTES[HUGE] if model == HUGE else None
        gigabytes = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors")) / 1e9
        for way in ways:
            options = {BFLOAT16: [], INT4: ["--quantize", "int4"], BORROWED: ["--base", checkpoint]}[way]
            (file := checkpoint / "model.fbm").unlink(missing_ok=True)
            _, seconds, peak = _watched(cap, "build", checkpoint, file, *options)
            answer, _, answering = _watched(cap, "run", file, "--text", QUESTION, "--max-tokens", 12)
            assert ANSWER in answer if model == LARGE else answer.strip(), f"{model}, {way}: {answer!r}"
            file.unlink()
            results[MEMORY.format(model, way)] = {"fbmodel": peak, "limit": MOST_BYTES[model]}
            results[ANSWER_MEMORY.format(model, way)] = {"fbmodel": answering, "limit": MOST_BYTES[model]}
            results[TIME.format(model, way)] = {"fbmodel": seconds}
            results[RATE.format(model, way)] = {"fbmodel": seconds / gigabytes}
    return results


def _checkpoint(folder: Path, model: str) -> Path:
    """It is kept between runs."""
    if not folder.exists():
        shutil.rmtree(partial := folder.with_name("partial"), ignore_errors=True)
        left_out = shutil.ignore_patterns("onnx", "runs", *["*.safetensors"] * (model == HUGE))
        shutil.copytree(smollm_folder(LARGE), partial, ignore=left_out)
        if model == HUGE:
            config = json.loads((partial / "config.json").read_text()) | _HUGE_SIZES
            (partial / "config.json").write_text(json.dumps(config))
            fbmodel.save(_random_weights(config), partial / "model.safetensors.index.json")
        partial.rename(folder)
    return folder


def _random_weights(config: dict) -> dict:
    """Each matrix is another stretch of the same random numbers, since drawing them all takes minutes."""
    width, inner, tokens = (config[key] for key in ("hidden_size", "intermediate_size", "vocab_size"))
    layer = {f"self_attn.{part}_proj": (width, width) for part in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {"model.embed_tokens": (tokens, width), "model.norm": (width,), "lm_head": (tokens, width)}
    for n in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    bfloat16 = fbmodel.DType.BFLOAT16.numpy
    numbers = np.random.default_rng(0).standard_normal(tokens * width + len(shapes), "f4")
    numbers = (numbers * 0.02).astype(bfloat16)
    return {
        f"{name}.weight": numbers[start:][: np.prod(shape)].reshape(shape)
        if len(shape) == 2
        else np.ones(shape, bfloat16)
        for start, (name, shape) in enumerate(shapes.items())
    }


def _watched(cap: float | None, *arguments: object) -> tuple[str, float, int]:
    """What the command printed, its seconds, and the most private memory that it was seen to hold."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(
        [sys.executable, "-m", "fbmodel", *map(str, arguments)],
        cwd=ROOT,
        env=child_environment(),
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=cap and (lambda: resource.setrlimit(resource.RLIMIT_DATA, (int(cap), int(cap)))),
    )
    while process.poll() is None:
        with contextlib.suppress(KeyError):  # It has just ended.
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            status = dict(line.split(":", 1) for line in lines)
            peak = max(peak, sum(int(status[field].split()[0]) * 1024 for field in ("RssAnon", "RssShmem")))
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    assert process.returncode == 0, f"fbmodel {arguments[0]} ended with {process.returncode}"
    return process.communicate()[0], time.perf_counter() - start, peak
