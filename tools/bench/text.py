"""Built files, from process start and at full speed, beside the libraries that people use for the same.

`all-MiniLM-L6-v2` and `SmolLM2-135M-Instruct`, built in float32 with `--prepare`, on two threads and from a
warm page cache. The int8 and int4 files are `convert --quantize --prepare` of those.

Contenders:
- sentence-transformers: `encode` on the downloaded checkpoint, with its defaults.
- ONNX Runtime: `Xenova/all-MiniLM-L6-v2`, as it is or prepacked, with `tokenizers`, pooling in numpy, and
  batches of 32 sorted by length.
- onnxruntime-genai: its own builder's float32 and int4 models. Its int4 leaves the embedding table in
  float32.

The sentences are from Python's language reference, with about 21 tokens on average. "One token" is the mean
of 48 greedy steps after a prompt of that length. The first token answers one chat message. The build is the
whole command, with the checkpoint downloaded. Similarity is to float32, on 100 sentences, and perplexity is
on 512 tokens of the same prose.
"""

import itertools
import json
import os
import pydoc_data.topics
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tools.bench import models, routes
from tools.bench.measure import child_environment, isolated, keep_best
from tools.bench.models import smollm_folder
from tools.bench.text_worker import CONTEXTS, THREADS

WORKER = Path(__file__).with_name("text_worker.py")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ENGINE, PREPACKED = routes.EXTERNAL, routes.PREPACKED
LIBRARY, GENAI = "sentence-transformers", "onnxruntime-genai"
SENTENCES, PERPLEXITY_TOKENS = 400, 512

FIRST_EMBEDDING, EMBEDDING = "process start to first embedding", f"embed {SENTENCES:,} sentences"
FIRST_TOKEN, BUILD = "process start to first token", "build and prepare: SmolLM2"
SIZE, SIMILARITY, PERPLEXITY = "bytes on disk: {}", "least cosine similarity: MiniLM", "perplexity: SmolLM2"
TOKEN = "one token, {}: after {:,}"
PRECISIONS = ("float32", "int8", "int4")


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    place, results = folder / "text", {}
    shutil.rmtree(place / "made", ignore_errors=True)
    (place / "made").mkdir(parents=True)
    os.environ["FBMODEL_CACHE_DIR"] = str(place / "made/cache")
    if not only or "MiniLM" in only:
        _embedding(results, folder, place / "made", rounds)
    if not only or "SmolLM2" in only:
        _generation(results, place, rounds)
    shutil.rmtree(place / "made")
    return results


def prose() -> list[str]:
    """Sentences of Python's language reference, which every installation has."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z]* [A-Za-z ,;'()-]{20,400}\.(?= )", text)))


def _run(*command: object) -> tuple[float, str]:
    """The seconds until its first output, and all of its output."""
    start = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=child_environment(), **pipes) as process:
        first = process.stdout.read(1)
        seconds, rest = time.perf_counter() - start, process.stdout.read()
    assert process.returncode == 0, command
    return seconds, (first + rest).decode()


def _worker(*arguments: object) -> tuple[float, dict]:
    seconds, printed = _run(sys.executable, "-P", WORKER, *arguments)
    return seconds, json.loads(printed)


def _fbmodel(*arguments: object) -> float:
    return _run(sys.executable, "-m", "fbmodel", *arguments)[0]


def _smaller(source: Path, precision: str) -> Path:
    target = source.with_stem(f"{source.stem} {precision}")
    _fbmodel("convert", source, target, "--quantize", precision, "--prepare")
    return target


def _embedding(results: dict, folder: Path, made: Path, rounds: int) -> None:
    from huggingface_hub import snapshot_download

    _fbmodel("build", MINILM, ours := made / "minilm.fbm", "--prepare")
    checkpoint, int8 = snapshot_download(MINILM, allow_patterns=["tokenizer.json"]), _smaller(ours, "int8")
    exported = models.served(folder, [models.MINILM])[models.MINILM]
    isolated(routes.write_prepacked, exported, made / "prepacked.onnx")
    shutil.copy(f"{checkpoint}/tokenizer.json", made)
    texts = prose()[:SENTENCES]
    assert len(texts) == SENTENCES
    (made / "sentences.txt").write_text("\n".join(texts))
    os.sync()
    contenders = {"fbmodel": ("fbmodel", ours), "fbmodel, int8": ("fbmodel", int8)}
    contenders |= {LIBRARY: (LIBRARY, checkpoint), ENGINE: (exported / "model.onnx", made)}
    contenders[PREPACKED] = made / "prepacked.onnx", made
    rows = {}
    for turn in range(4 * rounds):
        for name, contender in contenders.items():
            if turn < rounds:
                seconds, report = _worker("embedding", *contender, made / "sentences.txt")
                keep_best(results, EMBEDDING, name, report["seconds"])
                rows[name] = np.array(report["rows"])
            elif name != LIBRARY:  # It takes seconds to start, so the noise is a small share.
                seconds, _ = _worker("embedding", *contender)
            else:
                continue
            keep_best(results, FIRST_EMBEDDING, name, seconds)
    for name in ("fbmodel", ENGINE, PREPACKED):
        np.testing.assert_allclose(rows[name], rows[LIBRARY], atol=1e-4)
    results[SIZE.format("MiniLM")] = {"fbmodel": ours.stat().st_size, "fbmodel, int8": int8.stat().st_size}
    results[SIMILARITY] = {"fbmodel, int8": (rows["fbmodel, int8"] * rows["fbmodel"]).sum(axis=1).min()}


def _generation(results: dict, place: Path, rounds: int) -> None:
    ours = {"float32": place / "made/smol.fbm"}
    for _ in range(rounds):
        ours["float32"].unlink(missing_ok=True)
        seconds = _fbmodel("build", smollm_folder("135M"), ours["float32"], "--dtype", "float32", "--prepare")
        keep_best(results, BUILD, "fbmodel", seconds)
    results[BUILD]["limit"] = 60
    ours |= {precision: _smaller(ours["float32"], precision) for precision in PRECISIONS[1:]}
    genai = _genai_models(place)
    os.sync()
    for _ in range(rounds):
        for precision in PRECISIONS:
            for name, files in (("fbmodel", ours), (GENAI, genai)):
                if precision in files:
                    _, report = _worker("generation", name, files[precision], "timed")
                    for context in CONTEXTS:
                        keep_best(results, TOKEN.format(precision, context), name, report[str(context)])
    for _ in range(2 * rounds):
        for name, files in (("fbmodel", ours), (GENAI, genai)):
            seconds, report = _worker("generation", name, files["float32"])
            assert report["first"] == "The", report
            keep_best(results, FIRST_TOKEN, name, seconds)
    for precision, path in ours.items():
        name = "fbmodel" if precision == "float32" else f"fbmodel, {precision}"
        results.setdefault(SIZE.format("SmolLM2"), {})[name] = path.stat().st_size
        results.setdefault(PERPLEXITY, {})[name] = isolated(perplexity, path)


def _genai_models(place: Path) -> dict[str, Path]:
    """The same checkpoint by precision. They take minutes, so they are kept between runs."""
    genai = {"float32": place / "genai fp32", "int4": place / "genai int4"}
    for folder in (folder for folder in genai.values() if not (folder / "genai_config.json").exists()):
        source, precision = smollm_folder("135M"), folder.name.split()[1]
        options = "-i", source, "-o", folder, "-p", precision, "-e", "cpu", "-c", place / "made/genai"
        _run(sys.executable, "-m", "onnxruntime_genai.models.builder", *options)
        config = json.loads((folder / "genai_config.json").read_text())
        config["model"]["decoder"]["session_options"]["intra_op_num_threads"] = THREADS
        (folder / "genai_config.json").write_text(json.dumps(config))
    return genai


def perplexity(path: str) -> float:
    from fbmodel.text import TextModel
    from fbmodel.text.decoding import DecodingState

    generator = TextModel(path)._generator
    ids = generator.prompt_ids(" ".join(prose()[:100]))[: PERPLEXITY_TOKENS + 1]
    decoding, surprise = DecodingState(generator._decoder, {}, in_place=True), []
    for token, following in itertools.pairwise(ids):
        logits = decoding.feed([token]).astype("f8")
        surprise.append(np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[following])
    assert len(surprise) == PERPLEXITY_TOKENS
    return float(np.exp(np.mean(surprise)))
