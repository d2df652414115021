"""What int8 and int4 do to a generator's answers, beside llama.cpp's Q4_K_M of the same checkpoint.

What int8 and int4 do to the answers of `SmolLM2-135M-Instruct` and `SmolLM2-1.7B-Instruct`, compared with
their bfloat16 builds. The peers are the Q4_K_M files that llama.cpp makes of the same checkpoint: by default,
and with an importance matrix from 20,000 characters of other chapters of the same book. Our engine runs all
of them, so that only the weights differ. The text is prose from Python's language reference: 11,400
characters, and 4,500 for the larger model. The column fbmodel is int4, and sizes are of whole files.
"""

from collections.abc import Iterator
from pathlib import Path

from tools.bench.generation import BFLOAT16, INT4, LARGE, MODELS, Q4_K_M, SMALL, WEIGHTED, unprepared
from tools.bench.measure import isolated
from tools.bench.models import reference_prose

DIVERGENCE, AGREEMENT, PERPLEXITY = FIGURES = ("KL divergence", "same likeliest token", "perplexity of prose")
SIZE = "file size"
OURS = "fbmodel"
PEERS = {"llama.cpp's Q4_K_M": Q4_K_M, "Q4_K_M with an importance matrix": WEIGHTED}
# Our engine runs all of them, so that only the weights differ.
CONTENDERS = {OURS: INT4, "fbmodel, int8": "int8"} | PEERS
# Chapters of Python's language reference, on which nothing in the quantizer was tuned.
TOPICS = ("objects", "execmodel", "exceptions", "customization")
CHARACTERS = {SMALL: 11_400, LARGE: 4_500}


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    """The figures are the same each time, so there is one round."""
    results, place = {}, folder / "generation"
    place.mkdir(exist_ok=True)
    for model in (model for model in MODELS if not only or model in only):
        reference = unprepared(place, model, BFLOAT16)
        rows = {SIZE: {"fbmodel, bfloat16": reference.stat().st_size}}
        for name, precision in CONTENDERS.items():
            path = unprepared(place, model, precision)
            kl, top1, (before, after) = isolated(_compared, reference, path, CHARACTERS[model])
            size = (path.with_suffix(".gguf") if name in PEERS else path).stat().st_size
            for row, value in ((DIVERGENCE, kl), (AGREEMENT, top1), (PERPLEXITY, after), (SIZE, size)):
                rows.setdefault(row, {})[name] = value
        rows[PERPLEXITY]["fbmodel, bfloat16"] = before
        results |= {f"{row}: {model}": rows[row] for row in (*FIGURES, SIZE)}
    return results


def outcomes(results: dict) -> Iterator[tuple[str, str, bool]]:
    for row in (f"{row}: {model}" for model in MODELS for row in (DIVERGENCE, SIZE)):
        if row in results:
            for peer in PEERS:
                ratio = results[row][OURS] / results[row][peer]
                yield f"{row}, int4, at most 1x {peer}", f"{ratio:.3f}x", ratio <= 1


def _compared(reference: str, other: str, characters: int) -> tuple:
    from fbmodel.text import compare

    loss = compare(reference, other, [reference_prose(TOPICS, characters)])
    return loss.kl, loss.top1, loss.perplexity
