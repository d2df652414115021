"""A built file as a folder, as far as that can be seen without the libraries that load it."""

import json
import sys

import numpy as np
import pytest

import fbmodel
from fbmodel import SerializationError
from tests.support import ROOT, shell

GOLDEN = {name: ROOT / f"tests/golden/v1-built-{name}.fbm" for name in ("chat", "embedder", "ranker")}


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_it_needs_no_pytorch(tmp_path):
    code = f"fbmodel.convert('{GOLDEN['embedder']}', 'out/'); print('torch' in sys.modules)"
    assert shell(f'python -c "import fbmodel, sys; {code}"', tmp_path) == "False\n"


def test_it_holds_the_state_alone_and_where_it_came_from(tmp_path):
    fbmodel.save(fbmodel.load(GOLDEN["chat"]), f"{tmp_path}/", metadata={"owner": "us"})
    stored = fbmodel.load(tmp_path)
    assert set(fbmodel.load(GOLDEN["chat"]).tensors) - set(stored.tensors) == {
        "model.rotary_emb.inv_freq",
        "model.rotary_emb.original_inv_freq",
    }
    assert dict(stored.metadata) == {"source": "chat", "owner": "us", "format": "pt"}


def test_slots_that_are_merely_equal_each_keep_their_name(tmp_path):
    model = fbmodel.load(GOLDEN["ranker"]).model
    names = [f"bert.encoder.layer.{n}.output.dense.weight" for n in (0, 1)]
    model.module[names[1]] = model.module[names[0]]
    fbmodel.save(model, f"{tmp_path}/")
    assert set(names) <= set(fbmodel.load(tmp_path).tensors)


def test_the_config_has_the_dtype_of_the_weights(tmp_path):
    fbmodel.save(fbmodel.passes.cast(fbmodel.load(GOLDEN["chat"]).model, "bfloat16"), f"{tmp_path}/")
    assert read(tmp_path, "config.json")["dtype"] == "bfloat16"
    assert str(fbmodel.load(tmp_path).tensors.info("lm_head.weight").dtype) == "bfloat16"


def test_what_a_folder_has_no_place_for_is_a_loss(tmp_path):
    model = fbmodel.load(GOLDEN["chat"]).model.replace(tensors={"notes": np.ones(3)})
    model.metadata["epochs"] = 3
    with pytest.raises(SerializationError, match=r"'epochs'.*no part of the network \('notes'\)"):
        fbmodel.save(model, f"{tmp_path}/")
    fbmodel.save(model, f"{tmp_path}/", allow_loss=True)
    assert "notes" not in fbmodel.load(tmp_path).tensors


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("embedder", {"outputs": ["embeddings"]}, "no longer show its stage '1_Pooling'.*build it again"),
        ("embedder", {"outputs": ["encoder"]}, "cut down to other outputs"),
        ("chat", {"keep_param_name": False}, "stripped of its tensors' names"),
        ("ranker", {"metadata": {"labels": ["a", "b"]}}, "has 1 classes, and 2 labels"),
        ("ranker", {"metadata": {"text.max_length": "9"}}, "'text.max_length' of type str"),
        ("chat", {"assets": {"config.json": b"[]"}}, "'config.json' that is no JSON object"),
    ],
)
def test_a_folder_that_would_answer_otherwise_is_refused(tmp_path, name, options, message):
    with pytest.raises(SerializationError, match=message):
        fbmodel.save(fbmodel.load(GOLDEN[name]), f"{tmp_path}/out/", allow_loss=True, **options)
    assert not list(tmp_path.iterdir())
