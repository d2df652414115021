"""Files that version 1 wrote, and what each held. Never regenerate them: add new ones for new features."""

import json
from pathlib import Path

import pytest

import fbmodel
from tests.models import plain
from tests.support import optional

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("name", ["full", "stripped", "weights", "empty"])
def test_a_released_file_opens_whole(name):
    path = FOLDER / f"v1-{name}.fbm"
    fbmodel.verify(path)
    loaded = fbmodel.load(path)
    expected = json.loads(path.with_suffix(".json").read_text())
    assert {"content_hash": loaded.content_hash} | plain(loaded.model) == expected


def test_released_values_mean_the_same():
    weights, full = (fbmodel.load(FOLDER / f"v1-{name}.fbm") for name in ("weights", "full"))
    assert weights.tensors["b"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert dict(weights.metadata) == {
        "long": list(range(400)),
        "big": 2**70,
        "inf": -float("inf"),
        "tuple": (1, "a"),
    }
    assert full.tensors["int4"].unpack().tolist() == [0, 0, 1]
    assert full.tensors["string"].unpack().tolist() == [["", "naïve"], ["a\0b", "z"]]


@pytest.mark.parametrize("name", ["full", "stripped"])
def test_a_released_model_gives_the_same_answer(name):
    optional("onnxruntime")
    run = fbmodel.load(FOLDER / f"v1-{name}.fbm").graph_compile().run
    assert run({"x": [[1, 2]], "flag": False})["y"].tolist() == [[-4, -80]]
