"""Pictures, speech, spans and summaries from the raw input, beside the library that a checkpoint is for.

Each checkpoint is built in float32 with `--prepare`, and runs on two threads from a warm page cache. Times
run from the raw input, which is a file or a string, to labels, spans or text. A further result is the mean
over the other inputs, one call for each. The run stops unless both sides give the same labels, spans and
texts, with scores within 0.001.

Workloads:
- ViT: `google/vit-base-patch16-224`. Inputs: 33 JPEG files of 640 x 480. The reference: transformers'
  pipeline.
- ResNet-18: `timm/resnet18.a1_in1k`. Inputs: the same. The reference: timm, with its own transform.
- Whisper: `openai/whisper-tiny`. Inputs: 5 sentences from `espeak-ng`, as WAV at 16 kHz. The reference: the
  pipeline, with its five beams.
- entities: `dslim/bert-base-NER`. Inputs: 16 texts of two sentences. The reference: the pipeline, with
  `aggregation_strategy="first"`.
- questions: `distilbert/distilbert-base-cased-distilled-squad`. Inputs: 16 articles of about 170 words. The
  reference: the pipeline of transformers 4, since 5 has none.
- zero-shot: `facebook/bart-large-mnli`. Inputs: 16 texts of two sentences, and 4 labels. The reference: the
  pipeline, with the labels in one batch.
- summary: `facebook/bart-large-cnn`. Inputs: 3 of the articles. The reference: `generate`, with the
  checkpoint's four beams.

faster-whisper runs the same checkpoint, converted by CTranslate2 to float32 and to int8. It has five beams
too, gives no times, and is kept from importing PyTorch. Every contender detects the language.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tools.bench import tasks_inputs as inputs
from tools.bench.measure import child_environment, isolated, keep_best, read_plainly, warm
from tools.bench.tasks_worker import import_torchvision

WORKER = Path(__file__).with_name("tasks_worker.py")
FIRST, FURTHER = "process start to first result: {}", "each further result: {}"
OURS, REFERENCE, WHISPER = "fbmodel", "reference", "Whisper"
FASTER_WHISPER = {"faster-whisper": "float32", "faster-whisper, int8": "int8"}
_SCORE_TOLERANCE = 1e-3


class Workload(NamedTuple):
    """`apart` names the dependency group that its reference needs beside the environment."""

    checkpoint: str
    task: str
    inputs: Callable[[Path], list[str]]
    library: str = "transformers"
    apart: str | None = None


WORKLOADS = {
    "ViT": Workload("google/vit-base-patch16-224", "image-classification", inputs.pictures),
    "ResNet-18": Workload(
        "timm/resnet18.a1_in1k", "image-classification", inputs.pictures, "timm", "timm-reference"
    ),
    WHISPER: Workload("openai/whisper-tiny", "automatic-speech-recognition", inputs.recordings),
    "entities": Workload("dslim/bert-base-NER", "token-classification", inputs.news),
    "questions": Workload(
        "distilbert/distilbert-base-cased-distilled-squad",
        "question-answering",
        inputs.articles,
        apart="transformers-4",
    ),
    "zero-shot": Workload("facebook/bart-large-mnli", "zero-shot-classification", inputs.news),
    "summary": Workload("facebook/bart-large-cnn", "summarization", inputs.few_articles),
}


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    made, results = folder / "tasks", {}
    os.environ["FBMODEL_CACHE_DIR"] = str(made / "cache")
    for name in [name for name in WORKLOADS if name in only or not only]:
        shutil.rmtree(made, ignore_errors=True)
        made.mkdir()
        _measure(results, name, made, rounds)
        shutil.rmtree(made)
    return results


def _measure(results: dict, name: str, made: Path, rounds: int) -> None:
    from huggingface_hub import snapshot_download

    workload, answers = WORKLOADS[name], {}
    checkpoint = snapshot_download(
        workload.checkpoint, allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    models = {OURS: made / "model.fbm", REFERENCE: checkpoint}
    packages = _installed(made.parent, workload.apart) if workload.apart else None
    is_timm = workload.library == "timm"
    isolated(build, checkpoint, models[OURS], is_timm, variables=_variables(packages if is_timm else None))
    for peer, precision in FASTER_WHISPER.items() if name == WHISPER else ():
        models[peer] = isolated(convert_whisper, checkpoint, made / precision, precision)
    given = isolated(make_inputs, name, made)
    os.sync()
    files = {c: [f for f in (Path(m), *Path(m).glob("*")) if f.is_file()] for c, m in models.items()}
    warm(*itertools.chain(*files.values()))
    for turn in range(2 * rounds):
        for contender, model in models.items():
            library, apart = (workload.library, packages) if contender == REFERENCE else (contender, None)
            asked = given if turn < rounds else given[:1]
            # Some systems drop the pages that have been idle during the other's run.
            for file in files[contender]:
                read_plainly(file)
            seconds, report = _work(apart, library, workload.task, model, json.dumps(asked))
            keep_best(results, FIRST.format(name), contender, seconds)
            if turn < rounds:
                keep_best(results, FURTHER.format(name), contender, report["seconds"])
                answers[contender] = report["answers"]
        _check_agree(answers[OURS], answers[REFERENCE])
    for peer in answers.keys() & FASTER_WHISPER:
        same = sum(ours == theirs for ours, theirs in zip(answers[OURS], answers[peer], strict=True))
        print(f"{peer} gives the reference's text for {same} of {len(given)} recordings", file=sys.stderr)


def build(checkpoint: str, target: str, is_timm: bool) -> None:
    from fbmodel.cli import main

    if is_timm:
        import_torchvision()
    assert not main(["build", checkpoint, target, "--prepare"], standalone_mode=False)


def make_inputs(name: str, folder: str) -> list[str]:
    return WORKLOADS[name].inputs(Path(folder))


def convert_whisper(checkpoint: str, folder: str, precision: str) -> str:
    from ctranslate2.converters import TransformersConverter

    converter = TransformersConverter(checkpoint, copy_files=["tokenizer.json", "preprocessor_config.json"])
    return converter.convert(folder, quantization=precision)


def _installed(folder: Path, name: str) -> Path:
    """They are kept between runs."""
    if not (target := folder / name).is_dir():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
        subprocess.run([*install, "--group", f"{WORKER.parents[2]}/pyproject.toml:{name}"], check=True)
    return target


def _variables(packages: Path | None) -> dict[str, str]:
    paths = filter(None, [packages, os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}


def _work(packages: Path | None, *arguments: object) -> tuple[float, dict]:
    """The seconds until its first answer, and its report."""
    command = [sys.executable, "-P", WORKER, *map(str, arguments)]
    environment = child_environment(_variables(packages))
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        seconds, report = time.perf_counter() - start, process.stdout.read()
    assert process.returncode == 0, command
    return seconds, json.loads(report)


def _check_agree(ours: list, theirs: list) -> None:
    for our, their in zip(map(dict, ours), map(dict, theirs), strict=True):
        assert their, "the reference found nothing"
        assert our.keys() == their.keys(), (our, their)
        np.testing.assert_allclose([our[key] for key in their], list(their.values()), 0, _SCORE_TOLERANCE)
