"""Twenty LoRA adapters of rank 8 over one SmolLM2-135M: their bytes, their memory, and a token's time.

Twenty random LoRA adapters of rank 8, in float32 as peft saves them, go onto one SmolLM2-135M. Memory is what
each adds to a process in which the base already answers, less the adapter's own bytes. All share one
tokenizer, and the prompt cache is off. A token's time is the processor's, on one thread, as the median of 64
that alternate with the base's.
"""

import gc
import json
import os
import shutil
import statistics
import time
from pathlib import Path

import numpy as np

from tools.bench.measure import isolated, keep_best, memory
from tools.bench.models import smollm_folder

TUNES, RANK, TOKENS = 20, 8, 64
TARGETS = {
    "q and v": ("q_proj", "v_proj"),
    "all linear": tuple(f"{x}_proj" for x in ["q", "k", "v", "o", "gate", "up", "down"]),
}
PRECISIONS = "bfloat16", "int4"
BASE = "fbmodel, the base"
DISK = "bytes on disk: an adapter beyond its own, {}"
MEMORY = "added memory: an adapter beyond its own bytes, {}"
SERVED = "added memory: the same in a ModelStore, {}"
TOKEN = "each token with an adapter: {}"
LIMITS = {DISK: 2e6, MEMORY: 15e6, SERVED: 15e6}
WORKLOADS = [f"{targets}, {precision}" for precision in PRECISIONS for targets in TARGETS]
PROMPT = "Once upon a time"


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results: dict = {}
    place = folder / "adapters"
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir(parents=True)
    variables = {"FBMODEL_CACHE_DIR": str(place / "cache")}
    try:
        for workload in (name for name in WORKLOADS if all(part in name for part in only)):
            own = isolated(write_tunes, place, *workload.split(", "), variables=variables)
            models = place / workload.partition(", ")[2]
            largest = max((models / f"{number}.fbm").stat().st_size for number in range(TUNES))
            results[DISK.format(workload)] = {"fbmodel": largest - own}
            for _ in range(rounds):
                for row in (MEMORY, SERVED):
                    each = isolated(held_by_each, models, row == SERVED, variables=variables)
                    keep_best(results, row.format(workload), "fbmodel", each - own)
                for name, seconds in isolated(token_times, models, variables=variables).items():
                    keep_best(results, TOKEN.format(workload), name, seconds)
            for row, limit in LIMITS.items():
                results[row.format(workload)]["limit"] = limit
    finally:
        shutil.rmtree(place)
    return results


def write_tunes(place: str, targets: str, precision: str) -> int:
    """Returns the size of an adapter's weights, which are float32 as peft saves them."""
    import fbmodel
    from fbmodel.transformers import build

    if not (base := Path(place, precision, "base.fbm")).exists():
        base.parent.mkdir()
        fbmodel.save(
            build(
                smollm_folder("135M"), quantize=None if precision == "bfloat16" else precision, measure=False
            ),
            base,
        )
    config = json.loads(fbmodel.load(base).assets["config.json"])
    wide, inner = config["hidden_size"], config["intermediate_size"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    shapes = {
        "self_attn.q_proj": (wide, wide),
        "self_attn.o_proj": (wide, wide),
        "mlp.down_proj": (inner, wide),
    }
    shapes |= {f"self_attn.{x}_proj": (wide, keys) for x in "kv"}
    shapes |= {f"mlp.{x}_proj": (wide, inner) for x in ("gate", "up")}
    (adapter := Path(place, "adapter")).mkdir(exist_ok=True)
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": TARGETS[targets]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    for number in range(TUNES):
        random = np.random.default_rng(number)
        tensors = {
            f"base_model.model.model.layers.{layer}.{path}.lora_{part}.weight": random.standard_normal(
                shape, "f4"
            )
            / 50
            for layer in range(config["num_hidden_layers"])
            for path, (inputs, outputs) in shapes.items()
            if path.endswith(TARGETS[targets])
            for part, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
        }
        fbmodel.save(tensors, weights := adapter / "adapter_model.safetensors")
        fbmodel.save(build(adapter, base=base), base.with_name(f"{number}.fbm"), base=base)
    return os.path.getsize(weights)


def held_by_each(models: str, is_served: bool) -> float:
    """The growth of the proportional set size, in a process where the base answers already."""
    from fbmodel.serving import ModelStore
    from fbmodel.text import TextModel

    # Remembered prompts have a budget of their own, whatever the number of adapters.
    store, held = ModelStore(models, prompt_cache=0) if is_served else None, []

    def answer(name: object) -> None:
        held.append(
            TextModel(store.get(str(name))) if store else TextModel(f"{models}/{name}.fbm", prompt_cache=0)
        )
        held[-1].generate(PROMPT, 8)

    answer("base")
    gc.collect()
    before = memory("self", "Pss")
    for number in range(TUNES):
        answer(number)
    assert len({id(model._tokenizer.backend) for model in held}) == 1
    return (memory("self", "Pss") - before) / TUNES


def token_times(models: str) -> dict[str, float]:
    """On one thread, by the processor's time. The two take turns, so that both meet the same machine."""
    from fbmodel.text import TextModel
    from fbmodel.text.decoding import DecodingState

    files = {"fbmodel": "0.fbm", BASE: "base.fbm"}
    decoders = {name: TextModel(f"{models}/{file}", 1)._generator._decoder for name, file in files.items()}
    steps = {name: DecodingState(decoder, {}, in_place=True) for name, decoder in decoders.items()}
    first, second = (decoding.feed(range(100, 132)) for decoding in steps.values())
    assert not np.allclose(first, second, atol=0.01)
    times: dict[str, list[float]] = {name: [] for name in files}
    for token in range(TOKENS):
        for name, decoding in steps.items():
            start = time.thread_time()
            decoding.feed([200 + token])
            times[name].append(time.thread_time() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}
