"""A built file for each task, and raw inputs for them."""

import io
import wave

import numpy as np

import fbmodel
from tests.support import ROOT, optional

_KINDS = "embedder", "ranker", "entities", "questions", "images", "speech"
GOLDEN = {kind: ROOT / f"tests/golden/v1-built-{kind}.fbm" for kind in _KINDS}
QUESTION, CONTEXT = "Who went?", "Anna went to Köln with Tom, and then they went home."
TOPICS = ["travel", "food", "sport"]


def picture(seed, size=(40, 30)):
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    optional("PIL.Image").fromarray(pixels).resize(size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def recording(seconds, rate=22050):
    moments = np.arange(int(seconds * rate)) / rate
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes((9000 * np.sin(2000 * moments**2 + 900 * moments)).astype("<i2").tobytes())
    return file.getvalue()


def save_entailment(path):
    """The golden ranker's tokenizer, before a network whose three classes depend on every token."""
    ranker, g = fbmodel.load(GOLDEN["ranker"]), fbmodel.GraphBuilder()
    ids, mask = (g.input(name, "int64", ["batch", "length"]) for name in ("input_ids", "attention_mask"))
    table = g.parameter("table", np.random.default_rng(0).normal(0, 0.3, (1000, 3)).astype("f4"))
    weights = g.Unsqueeze(g.Cast(mask, to=1), np.array([2]))
    logits = g.ReduceSum(g.Mul(g.Gather(table, ids), weights), np.array([1]), keepdims=0)
    g.output(logits, "logits", "float32", ["batch", 3])
    told = {"task": "text-classification", "text.activation": "softmax"}
    told["labels"] = ["contradiction", "neutral", "entailment"]
    fbmodel.save(g.model(), path, metadata=dict(ranker.metadata) | told, assets=dict(ranker.assets))
