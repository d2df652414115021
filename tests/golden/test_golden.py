"""Files that version 1 wrote, and what each held. Never regenerate them: add new ones for new features."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from tests.models import plain
from tests.support import ROOT, optional, program

FOLDER = Path(__file__).parent
BEFORE_FOREIGN_BASES = "f750504f86c4e68f54c8fecef4f8d7c88287708b"


@pytest.mark.parametrize(
    "name", ["full", "stripped", "weights", "empty", "prepared-16", "prepared-8", "overlay", "overlay-base"]
)
def test_a_released_file_opens_whole(name):
    path = FOLDER / f"v1-{name}.fbm"
    fbmodel.verify(path)
    loaded = fbmodel.load(path)
    expected = json.loads(path.with_suffix(".json").read_text())
    assert {"content_hash": loaded.content_hash} | plain(loaded.model) == expected


@pytest.mark.parametrize("name", ["chat", "embedder", "ranker"])
def test_a_released_build_opens_whole(name):
    """tests/text has their answers."""
    fbmodel.verify(path := FOLDER / f"v1-built-{name}.fbm")
    state = fbmodel.load(path).module["forward"].state
    assert state == {
        f"past_{n}_{k}": f"present_{n}_{k}" for n in range(2) for k in range(2) if name == "chat"
    }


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


@pytest.mark.parametrize("block", [16, 8])
def test_a_released_plan_means_the_same(block):
    loaded = fbmodel.load(FOLDER / f"v1-prepared-{block}.fbm")
    [plan] = loaded.origin.contents.plans(None)
    assert (plan.method, plan.runs_in_place) == ("forward", True)
    assert plan.platform == ("1.32.0", "x86_64", block, 0, False)
    assert [value.name for value in (*plan.inputs, *plan.outputs)] == ["ids", "image", "logits", "features"]
    blockings = {id(weight.tensor): weight.interleaving for weight in plan.weights}
    assert {name: blockings[id(tensor)] for name, tensor in loaded.tensors.entries()} == {
        "embedding": (block, block, 0),
        "head": (block, block, 0),
        "matrix": (block, block, 1),
        "kernel": (block, block, 0),
    }


@pytest.mark.parametrize("block", [16, 8])
def test_a_released_prepared_model_gives_the_right_answer_on_any_machine(block):
    optional("onnxruntime")
    loaded = fbmodel.load(FOLDER / f"v1-prepared-{block}.fbm")
    embedding, matrix, kernel = (loaded.tensors[name] for name in ("embedding", "matrix", "kernel"))
    ids, image = np.array([3, 0, 34]), (np.arange(2 * 16 * 3 * 4, dtype="f4") % 5).reshape(2, 16, 3, 4)
    answer = loaded.graph_compile().run({"ids": ids, "image": image})
    windows = np.lib.stride_tricks.sliding_window_view(image, (2, 2), (2, 3))
    # All are small whole numbers, so every order of summation gives the same.
    np.testing.assert_array_equal(answer["logits"], embedding[ids] @ matrix @ embedding.T)
    np.testing.assert_array_equal(answer["features"], np.einsum("nchwyx,mcyx->nmhw", windows, kernel))


def test_a_released_overlay_borrows_the_same():
    overlay = fbmodel.load(FOLDER / "v1-overlay.fbm")
    base = overlay.origin.contents.base
    assert (base.path, base.names("assets")) == ("v1-overlay-base.fbm", ["vocabulary"])
    assert base.names("names") == ["first", "zeros", "more zeros", "renamed"]
    assert not np.shares_memory(overlay.tensors["zeros"], overlay.tensors["more zeros"])


def test_a_released_overlay_runs_under_its_released_signature():
    optional("onnxruntime"), optional("model_signing")
    x = np.arange(64, dtype="f4").reshape(2, 32) % 3
    for key in (None, FOLDER / "v1-overlay.pub"):
        loaded = fbmodel.load(FOLDER / "v1-overlay.fbm", key=key)
        expected = x @ loaded.tensors["first"] @ loaded.tensors["second"]
        np.testing.assert_array_equal(loaded.graph_compile().run({"x": x})["y"], expected)


FOREIGN = ["safetensors", "shards", "gguf", "chain"]


@pytest.mark.parametrize("name", FOREIGN)
def test_a_released_overlay_on_another_format_opens_whole(name):
    fbmodel.verify(path := FOLDER / f"v1-foreign/{name}.fbm")
    loaded = fbmodel.load(path)
    assert loaded.content_hash == json.loads((FOLDER / "v1-foreign.json").read_text())[name]
    np.testing.assert_array_equal(loaded.tensors["first"], whole_numbers(1, 32, 32))
    assert loaded.origin.contents.base.names("names") == ["first", "zeros", "more zeros"]
    assert not np.shares_memory(loaded.tensors["zeros"], loaded.tensors["more zeros"])
    optional("onnxruntime")
    x = whole_numbers(0, 2, 32)
    y = x @ whole_numbers(1, 32, 32) @ whole_numbers(2 + (name == "chain"), 32, 8)
    np.testing.assert_array_equal(loaded.graph_compile().run({"x": x})["y"], y)


@pytest.mark.slow
def test_the_last_release_refuses_a_foreign_base_by_its_feature_bit(tmp_path, python):
    command = [program("git"), "archive", BEFORE_FOREIGN_BASES, "fbmodel"]
    if (archive := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("needs the project's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as release:
        release.extractall(tmp_path, filter="data")
    script = """
        import sys, fbmodel
        fbmodel.verify(sys.argv[1])
        for path in sys.argv[2:]:
            try:
                fbmodel.load(path)
            except fbmodel.UnsupportedFormatError as error:
                print(str(error).rpartition(": ")[2])
    """
    printed = python(script, FOLDER / "v1-overlay.fbm", *(FOLDER / f"v1-foreign/{n}.fbm" for n in FOREIGN))
    assert printed.splitlines() == ["requires features that this release lacks (0x4); upgrade fbmodel"] * 4


def whole_numbers(seed, *shape):
    """The weights of the v1-blocked and v1-foreign files."""
    return ((np.arange(np.prod(shape)) + seed) ** 2 % 101 % 7 - 3).astype("f4").reshape(shape)


def interleaved(path):
    entries = fbmodel.load(path, verify=True).tensors.entries()
    return {name for name, tensor in entries if tensor.extent.layout.interleaving}


def assert_answers_of_interleaved(path, seed):
    embedding, kernel = whole_numbers(10, 35, 16), whole_numbers(12, 16, 16, 2, 2)
    ids, image = np.array([3, 0, 34]), whole_numbers(0, 2, 16, 3, 4)
    logits = embedding[ids] @ whole_numbers(11, 16, 20) @ whole_numbers(seed, 20, 16) @ embedding.T
    windows = np.lib.stride_tricks.sliding_window_view(image, (2, 2), (2, 3))
    fbmodel.verify(path)
    for runnable in (fbmodel.compile(path), fbmodel.serving.ModelStore(path).get(path.stem)):
        answer = runnable.run({"ids": ids, "image": image})
        np.testing.assert_array_equal(answer["logits"], logits)
        np.testing.assert_array_equal(answer["features"], np.einsum("nchwyx,mcyx->nmhw", windows, kernel))


@pytest.fixture
def interleaved_pair(tmp_path):
    """A base and an overlay that differs in `tuned`, of lowering 0, which interleaves matrices too."""
    optional("onnxruntime")
    return [Path(shutil.copy(FOLDER / f"v1-blocked-{name}.fbm", tmp_path)) for name in ("base", "overlay")]


@pytest.mark.parametrize("prepare", [None, False, True], ids=["as released", "converted", "prepared"])
def test_an_overlay_on_interleaved_matrices_outlives_the_conversion_of_its_base(interleaved_pair, prepare):
    base, overlay = interleaved_pair
    assert interleaved(base) == interleaved(overlay) == {"embedding", "matrix", "tuned", "kernel"}
    if prepare is not None:
        fbmodel.convert(base, base, prepare=prepare)
        assert interleaved(base) <= ({"kernel"} if prepare else set())
    assert fbmodel.load(overlay).origin.contents.base.names("names") == ["embedding", "matrix", "kernel"]
    assert_answers_of_interleaved(base, 0)
    assert_answers_of_interleaved(overlay, 1)
    assert fbmodel.load(overlay).graph_compile_ahead()
    assert_answers_of_interleaved(overlay, 1)


@pytest.mark.parametrize("prepare", [False, True])
def test_a_new_overlay_on_interleaved_matrices_writes_none_itself(interleaved_pair, prepare):
    base, overlay = interleaved_pair
    fbmodel.convert(overlay, new := base.with_name("new.fbm"), base=base, prepare=prepare)
    borrowed = fbmodel.load(new).origin.contents.base
    assert interleaved(new) <= {"kernel", *(borrowed.names("names") if borrowed else ())}
    assert_answers_of_interleaved(new, 1)


def test_a_store_says_that_interleaved_matrices_are_copied():
    optional("onnxruntime")
    assert not fbmodel.serving.ModelStore(FOLDER / "v1-blocked-base.fbm").get("v1-blocked-base").prepared


@pytest.mark.parametrize("name", ["products", "convolution"])
def test_a_released_plan_with_our_operators_is_still_derived_or_passed_over(name):
    """`verify` refuses it if the planner has changed and `LOWERING` has not."""
    fbmodel.verify(path := FOLDER / f"v1-lowered-{name}.fbm")
    optional("onnxruntime")
    loaded = fbmodel.load(path)
    table, ids = loaded.tensors["table"].astype("f4"), np.array([3, 0, 34])
    expected = table[ids] @ table.T
    if name == "convolution":
        expected = expected @ loaded.tensors["kernel"][:, :, 0, 0].T
    np.testing.assert_array_equal(loaded.graph_compile().run({"ids": ids})["y"], expected)
