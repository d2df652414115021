"""A stored adapter keeps its answer, which is peft's, and shares what it can with its base."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel.runtime import working_memory
from tests.support import optional

FOLDER = Path(__file__).parent
BASE, TUNED = FOLDER / "v1-built-chat.fbm", FOLDER / "v1-built-adapter.fbm"
optional("onnxruntime")


def logits(path, ids):
    run = fbmodel.load(path).graph_compile(threads=1).start().run
    return run({"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)})["logits"][
        0
    ]


@pytest.mark.parametrize("way", ["as it is", "prepared", "whole", "without the kernel"])
def test_it_gives_the_answer_that_peft_gave(way, tmp_path, monkeypatch):
    expected, path = json.loads((FOLDER / "v1-built-adapter.json").read_text()), TUNED
    if way == "without the kernel":
        monkeypatch.setenv("FBMODEL_KERNELS", "none")
    elif way != "as it is":
        base = shutil.copy(BASE, tmp_path) if way == "prepared" else None
        fbmodel.save(fbmodel.load(TUNED).model, path := tmp_path / "m.fbm", prepare=bool(base), base=base)
    fbmodel.verify(path)
    np.testing.assert_allclose(logits(path, expected["ids"])[:32], expected["logits"], atol=1e-4)
    assert np.abs(logits(BASE, expected["ids"])[:32] - expected["logits"]).max() > 0.1


def test_models_with_equal_tokenizers_share_one_until_the_last_is_gone():
    optional("tokenizers")
    from fbmodel.text import tokenizing

    base, tuned = (fbmodel.text.TextModel(path, 1) for path in (BASE, TUNED))
    assert base._tokenizer.backend is tuned._tokenizer.backend
    assert tuned._tokenizer.prompt("<s>", add_special_tokens=False) == [1]

    model = fbmodel.load(BASE).model
    model.assets["tokenizer.json"] += b" " * 7
    other = tokenizing.Tokenizer(fbmodel.text.settings.Settings(model, "other"), truncates=False)
    assert other.backend is not base._tokenizer.backend
    shared = weakref.ref(other._held[0])
    del other
    assert shared() is None


def test_a_shared_tokenizer_is_cut_to_each_models_own_length_and_side():
    optional("tokenizers")
    from fbmodel.text.settings import Settings
    from fbmodel.text.tokenizing import Tokenizer

    def tokenizer(length, side):
        model = fbmodel.load(BASE).model
        model.metadata.update({"text.max_length": length, "text.truncation_side": side})
        return Tokenizer(Settings(model, "m"), truncates=True)

    tokenizers = [tokenizer(*given) for given in ((2, "right"), (3, "right"), (3, "left"))]
    assert [t.backend.decode(t.batch(["abcde"])[0].ids) for t in tokenizers] == ["ab", "abc", "cde"]


def test_tuned_models_work_in_one_arena_which_shrinks_when_one_goes(monkeypatch):
    monkeypatch.setattr(working_memory, "_arena", None)
    monkeypatch.setattr(working_memory, "_common", None)
    made, shrunk = [], []

    class Arena:
        def __init__(self, limit):
            made.append(limit)

        def shrink(self):
            shrunk.append(self)

    gc.collect()
    monkeypatch.setattr(working_memory, "SharedArena", Arena)
    fbmodel.load(BASE).graph_compile()
    assert not made
    executables = [fbmodel.load(TUNED).graph_compile() for _ in range(2)]
    options = executables[1]._session.get_session_options()
    assert (len(made), options.get_session_config_entry("session.use_env_allocators")) == (1, "1")
    del options, executables[1]
    assert len(shrunk) == 1
