"""Checkpoints that point into a text, and what their references answer."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, unavailable
from tests.transformers.checkpoints import save_checkpoint, transformers, write_vocabulary

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "S-X-Y", "NUM"]
STORY = (
    "Marta Kowalczyk left Siemens in 2019, and opened a bakery near Lake Geneva. Her partner, Ibrahim "
    "Diallo, came from Ouagadougou by way of New York.\nThe naïve café sells 東京 buns 🙂 to  "
    "Ajax's players. "
)
_ASKING = """
import json, sys, transformers
ask = transformers.pipeline("question-answering", sys.argv[1], device=-1)
print(json.dumps([ask(**each) for each in json.load(sys.stdin)]))
"""


def named(labels):
    return {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}


def save_bert(folder, auto, **changes):
    """With a tokenizer that marks the later pieces of a word."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 61, "initializer_range": 0.5}
    save_checkpoint(folder, "bert", auto, tokenizer=False, **sizes | changes)
    write_vocabulary(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 96}))
    return folder


def pipeline_entities(folder, texts, strategy, stride):
    find = transformers.pipeline("token-classification", str(folder), device=-1)
    return [
        [[e["entity_group"], e["start"], e["end"], float(e["score"])] for e in found]
        for found in find(texts, aggregation_strategy=strategy, stride=stride)
    ]


def assert_same_entities(ours, theirs):
    assert [[list(e[:3]) for e in found] for found in ours] == [[e[:3] for e in found] for found in theirs]
    scores = [e[3] for found in theirs for e in found]
    assert scores
    assert [e.score for found in ours for e in found] == pytest.approx(scores, abs=2e-4)


def install_transformers_4(folder):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", folder]
    done = subprocess.run([*command, "--group", "transformers-4"], cwd=ROOT, capture_output=True, text=True)
    return unavailable(f"cannot install transformers 4: {done.stderr}") if done.returncode else folder


def pipeline_answers(installed, folder, questions):
    """From transformers 4, the last to have that pipeline. Each question is a dict of its arguments."""
    done = subprocess.run(
        [sys.executable, "-c", _ASKING, folder],
        input=json.dumps(questions),
        env=os.environ | {"PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [[a["answer"], a["start"], a["end"], a["score"]] for a in json.loads(done.stdout.splitlines()[-1])]
