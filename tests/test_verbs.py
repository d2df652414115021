"""`compile`, `diff`, `edit` and `extract` as library calls."""

import io
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from tests.models import blocks_model, linear, saved
from tests.support import optional


@pytest.fixture
def path(tmp_path):
    fbmodel.save(blocks_model(), tmp_path / "m.fbm", metadata={"rev": 1}, assets={"a/b.txt": b"b", "c": b""})
    return tmp_path / "m.fbm"


def test_compile_takes_a_model_in_any_form(path):
    optional("onnxruntime")
    weight = 6 * np.eye(2, dtype="f4")
    for model in (path, str(path), path.read_bytes(), fbmodel.load(path), blocks_model(), linear(weight)):
        assert fbmodel.compile(model).run({"x": [[1, 2]]})["y"].tolist() == [[6, 12]]
    part = fbmodel.compile(blocks_model(), ["y"], "blocks.1.forward", 1, ["CPUExecutionProvider"])
    assert part.run({"x": [[1, 2]]})["y"].tolist() == [[3, 6]]
    with pytest.raises(fbmodel.ValidationError, match="only tensors"):
        fbmodel.compile({"w": weight})


def test_diff_of_files_and_of_models_in_memory(path):
    changed = fbmodel.load(path)
    assert (bool(fbmodel.diff(path, changed)), fbmodel.diff(path, changed).same) == (False, True)
    changed.module["blocks.0.conv.weight"] = 2.5 * np.eye(2, dtype="f4")
    changed.metadata["rev"] = 2
    found = fbmodel.diff(path, changed)
    assert (bool(found), found.equal_tensors, found.largest_difference) == (True, 1, 0.5)
    assert [(c.name, c.differing) for c in found.tensors] == [("blocks.0.conv.weight", 2)]
    assert (found.metadata, found.graph, found.modules, found.assets) == ((("rev", "1", "2"),), (), (), ())
    assert fbmodel.diff(path, dict(changed.tensors), tolerance=0.5, tensors_only=True).same


@pytest.mark.parametrize("tolerance", [-1, float("nan")])
def test_a_tolerance_that_would_hide_or_invent_differences(path, tolerance):
    with pytest.raises(ValueError, match="tolerance"):
        fbmodel.diff(path, path, tolerance=tolerance)


def test_edit(path):
    result = fbmodel.edit(path, metadata={"rev": (2, b"x")}, assets={"d": b"d"}, remove_assets="a/b.txt")
    edited = fbmodel.load(path)
    assert (dict(edited.metadata), dict(edited.assets)) == ({"rev": (2, b"x")}, {"c": b"", "d": b"d"})
    assert (result.content_hash, result.total_bytes) == (edited.content_hash, path.stat().st_size)
    assert [change.action for change in result.changes] == ["replaced", "removed", "added"]


def test_editing_a_buffer_needs_an_output():
    with pytest.raises(fbmodel.SerializationError, match="output="):
        fbmodel.edit(saved({}), metadata={"a": 1})
    fbmodel.edit(saved({}), metadata={"a": 1}, output=(output := io.BytesIO()))
    assert fbmodel.load(output.getvalue()).metadata["a"] == 1


def test_extract(path, tmp_path):
    assert fbmodel.extract(path, tmp_path / "none", []) == {}
    assert fbmodel.extract(path, tmp_path / "one", "c") == {"c": str(tmp_path / "one/c")}
    with pytest.raises(fbmodel.ValidationError, match="force=True"):
        fbmodel.extract(path, tmp_path / "one")
    written = fbmodel.extract(path, tmp_path / "one", force=True)
    assert {name: Path(place).read_bytes() for name, place in written.items()} == {"a/b.txt": b"b", "c": b""}


def test_a_load_and_a_verify_open_the_index_once(path, monkeypatch):
    from fbmodel.formats.fbm import index

    opened, read_header = [], index.read_header
    monkeypatch.setattr(index, "read_header", lambda source: opened.append(source) or read_header(source))
    for use in (fbmodel.load, fbmodel.verify):
        opened.clear()
        use(path)
        assert len(opened) == 1
