import io
import os
import pickle
import shutil

import numpy as np
import pytest

import fbmodel
from fbmodel import ChecksumError, CorruptFileError, SerializationError
from fbmodel.storage import InputFile
from tests.hostile import resealed
from tests.models import full_model, plain, saved
from tests.serving.models import cache_files, replace
from tests.support import optional
from tests.tuning import WIDTH, X, assert_answers, borrowed, forged, random, save_pair, tuned

SHARED = ["table", "body", "bias"]
VOCABULARY = random(7, 20_000).tobytes()


@pytest.fixture(params=[False, True], ids=["plain", "prepared"])
def prepare(request):
    if request.param:
        optional("onnxruntime")
    return request.param


def test_an_overlay_holds_only_what_changed_and_is_the_same_model(tmp_path, prepare):
    base, overlay = save_pair(tmp_path, prepare=prepare)
    fbmodel.verify(overlay)
    assert borrowed(overlay) == SHARED
    assert overlay.stat().st_size < 4 * WIDTH * WIDTH + 8000 < base.stat().st_size / 2
    assert plain(fbmodel.load(overlay).model) == plain(tuned(1))
    assert not fbmodel.diff(overlay, tuned(1), tensors_only=True)
    assert fbmodel.diff(overlay, base)


def test_converting_without_a_base_gives_the_whole_file_back(tmp_path, prepare):
    base, overlay = save_pair(tmp_path, prepare=prepare)
    fbmodel.convert(overlay, tmp_path / "whole.fbm")
    fbmodel.convert(overlay, overlay)
    base.unlink()
    assert (tmp_path / "whole.fbm").read_bytes() == overlay.read_bytes() == saved(tuned(1))


@pytest.mark.parametrize("base_is_prepared", [False, True])
def test_outputs_equal_those_of_the_whole_model(tmp_path, prepare, base_is_prepared):
    onnxruntime = optional("onnxruntime")
    fbmodel.save(tuned(), tmp_path / "base.fbm", prepare=base_is_prepared)
    for seed in (1, 2):
        fbmodel.save(tuned(seed), tmp_path / "tuned.fbm", prepare=prepare, base=tmp_path / "base.fbm")
        loaded = fbmodel.load(tmp_path / "tuned.fbm")
        whole = fbmodel.compile(saved(tuned(seed), prepare=prepare)).run(X)["y"]
        np.testing.assert_array_equal(loaded.graph_compile().run(X)["y"], whole)
        assert not cache_files()
    assert loaded.graph_compile_ahead()
    assert_answers(loaded.graph_compile(), 2)
    exported = onnxruntime.InferenceSession(fbmodel.export_onnx(loaded).SerializeToString())
    np.testing.assert_allclose(exported.run(None, X)[0], whole, atol=1e-3)


@pytest.mark.usefixtures("writes_unnoticed")
def test_the_engine_gets_the_one_mapping_of_the_base(tmp_path):
    optional("onnxruntime")
    base, first = save_pair(tmp_path, prepare=True)
    fbmodel.save(tuned(2), second := tmp_path / "second.fbm", prepare=True, base=base)
    executables = [fbmodel.compile(path) for path in (first, second)]
    with open("/proc/self/maps") as maps:
        assert maps.read().count(str(base)) == 2  # The other is the one page that notices a truncation.
    # Both see a change to the base's pages, so neither has a copy.
    with base.open("r+b") as file:
        file.write(bytes(base.stat().st_size))
    for seed, executable in enumerate(executables, start=1):
        of_the_bias = np.tanh(random(102, WIDTH)) @ random(seed)  # Being small, that is in the plan.
        np.testing.assert_allclose(executable.run(X)["y"][0], of_the_bias, atol=1e-3)


def test_every_kind_of_tensor_is_borrowed_under_any_name_and_ties_stay_as_they_are(tmp_path):
    model, zeros = full_model(fbmodel.DType), np.zeros(5)
    extra = {"z1": zeros, "tied": zeros, "z2": zeros.copy(), "z3": zeros.copy()}
    held = {f"other {name}": tensor for name, tensor in model.tensors.entries()}
    fbmodel.save(held | {"a": zeros, "b": zeros.copy()}, base := tmp_path / "base.fbm")
    model = model.replace(tensors=dict(fbmodel.ir.model.loose_tensors(model).entries()) | extra)
    fbmodel.save(model, overlay := tmp_path / "tuned.fbm", base=base)
    fbmodel.verify(overlay)
    assert plain(fbmodel.load(overlay).model) == plain(fbmodel.load(saved(model)).model)
    stored = [name for name in model.tensors if name not in borrowed(overlay)]
    assert [name for name in stored if model.tensors.info(name).nbytes] == ["z3"]


def test_equal_bytes_of_another_dtype_or_shape_are_another_tensor(tmp_path):
    data = np.arange(12, dtype="i4")
    fbmodel.save({"w": data}, base := tmp_path / "base.fbm")
    for view in (lambda w: w.view("f4"), lambda w: w.reshape(3, 4), lambda w: w.view(">i4"), lambda w: w[:6]):
        loaded = fbmodel.load(base)
        fbmodel.save(
            loaded.model.replace(tensors={"w": view(loaded.tensors["w"])}), tmp_path / "o.fbm", base=base
        )
        assert not borrowed(tmp_path / "o.fbm")
        np.testing.assert_array_equal(fbmodel.load(tmp_path / "o.fbm").tensors["w"], view(data))


def test_a_tensor_whose_claimed_checksum_matches_and_whose_bytes_do_not_is_never_borrowed(tmp_path, prepare):
    base, overlay = save_pair(tmp_path, prepare=prepare)
    replace(base, forged(base, "body"))
    fbmodel.save(tuned(1), overlay, base=base, prepare=prepare)
    assert borrowed(overlay) == ["table", "bias"]
    fbmodel.verify(overlay)


@pytest.mark.parametrize("size", [10, 200_000])
def test_a_base_whose_damage_happens_to_equal_the_model_is_refused(tmp_path, size):
    fbmodel.save({"w": np.ones(size, "f4")}, base := tmp_path / "base.fbm")
    base.write_bytes(base.read_bytes()[: -4 * size] + bytes(4 * size))
    with pytest.raises(ChecksumError, match=r"base\.fbm: tensor 'w'"):
        fbmodel.save({"w": np.zeros(size, "f4")}, tmp_path / "tuned.fbm", base=base)


def test_a_tensor_that_was_changed_in_place_is_stored(tmp_path):
    base, overlay = save_pair(tmp_path)
    for source in (base, overlay):
        loaded = fbmodel.load(source, mode="cow")
        loaded.tensors["bias"][0] = 9
        fbmodel.save(loaded, tmp_path / "new.fbm", base=base)
        assert fbmodel.load(tmp_path / "new.fbm").tensors["bias"][0] == 9
    assert fbmodel.load(overlay, mode="cow").tensors["bias"][0] == fbmodel.load(base).tensors["bias"][0] != 9


@pytest.mark.parametrize(
    "write",
    [
        lambda base, target: fbmodel.edit(base, metadata={"t": "new"}, output=target, base=base),
        lambda base, target: fbmodel.convert(base, target, metadata={"t": "new"}, base=base),
        lambda base, target: fbmodel.save(fbmodel.load(base), target, metadata={"t": "new"}, base=base),
    ],
    ids=["edit", "convert", "save"],
)
def test_an_overlay_of_the_base_itself_reads_no_weights(tmp_path, prepare, write):
    base, overlay = tmp_path / "base.fbm", tmp_path / "tuned.fbm"
    fbmodel.save(tuned(), base, prepare=prepare, assets={"vocabulary": VOCABULARY})
    sound = base.read_bytes()
    # Any read would notice this, and then fail or store the tensor.
    replace(base, forged(base, "body"))
    write(base, overlay)
    replace(base, sound)
    assert overlay.stat().st_size < 8000
    loaded = fbmodel.load(overlay, verify=True)
    assert (loaded.metadata["t"], loaded.assets["vocabulary"]) == ("new", VOCABULARY)
    fbmodel.verify(overlay)


def test_editing_the_base_breaks_nothing_but_a_large_value_that_is_borrowed(tmp_path, prepare):
    labels = {"metadata": {"template": "x" * 5000}, "assets": {"config": b"{}", "vocabulary": VOCABULARY}}
    base, overlay = save_pair(tmp_path, prepare=prepare, **labels)
    fbmodel.edit(base, metadata={"template": "y" * 90_000, "new": 1}, remove_assets=["config"])
    if prepare:
        fbmodel.convert(base, base, prepare=True, alignment=4096)
    fbmodel.verify(overlay)
    assert fbmodel.load(overlay).metadata["template"] == "x" * 5000
    fbmodel.edit(base, remove_assets=["vocabulary"], allow_loss=True)
    with pytest.raises(ChecksumError, match=r"tuned\.fbm: borrows asset 'vocabulary' from .*base\.fbm"):
        fbmodel.load(overlay)


def test_an_edited_overlay_stays_one_where_it_can_reach_its_base(tmp_path, prepare):
    _, overlay = save_pair(tmp_path, prepare=prepare)
    (tmp_path / "far").mkdir()
    for output, shared in ((None, SHARED), (tmp_path / "near.fbm", SHARED), (tmp_path / "far/m.fbm", [])):
        fbmodel.edit(overlay, metadata={"k": 1}, output=output)
        assert borrowed(output or overlay) == shared
        assert len(fbmodel.load(output or overlay).origin.contents.plans(None)) == prepare
        fbmodel.verify(output or overlay)


def test_a_missing_or_changed_base_is_named_with_the_tensor(tmp_path):
    base, overlay = save_pair(tmp_path)
    replace(base, forged(base, "body"))
    loaded = fbmodel.load(overlay, verify=True)
    for use in (lambda: fbmodel.verify(overlay), lambda: loaded.tensors["body"], lambda: saved(loaded)):
        with pytest.raises(ChecksumError, match=r"base\.fbm: what .*tuned\.fbm borrows as tensor 'body'"):
            use()
    fbmodel.save(dict(tuned().tensors) | {"body": random(5)}, base, allow_loss=True)
    with pytest.raises(ChecksumError, match=r"tuned\.fbm: borrows tensor 'body' from .*base\.fbm.*changed"):
        fbmodel.load(overlay)
    base.unlink()
    with pytest.raises(
        CorruptFileError, match=r"tuned\.fbm: borrows tensor 'table' from its base 'base\.fbm'"
    ):
        fbmodel.load(overlay)
    with pytest.raises(CorruptFileError, match=r"tensor 'table'.*no file .*typo"):
        fbmodel.load(overlay, base=tmp_path / "typo")


def save_convolved_pair(folder, **options):
    """As `save_pair`, with weights that are padded when interleaved, and which both files have twice."""
    for seed, name in enumerate(("base", "tuned")):
        g = fbmodel.GraphBuilder()
        x = g.Conv(g.input("x", "float32", [1, 20, 3, 3]), g.parameter("first", random(9, 20, 20, 1, 1)))
        x = g.Conv(x, g.parameter("second", random(9, 20, 20, 1, 1)))
        g.output(g.Conv(x, g.parameter("head", random(seed, 20, 20, 1, 1))), "y")
        fbmodel.save(g.model(), folder / f"{name}.fbm", base=folder / "base.fbm" if seed else None, **options)
    return folder / "base.fbm", folder / "tuned.fbm"


@pytest.mark.parametrize("make", [save_pair, save_convolved_pair])
def test_an_overlay_outlives_the_preparing_and_unpreparing_of_its_base(tmp_path, prepare, make):
    optional("onnxruntime")
    base, overlay = make(tmp_path, prepare=prepare)
    feed, shared = (X, SHARED) if make is save_pair else ({"x": random(3, 1, 20, 3, 3)}, ["first", "second"])
    model, answer = plain(fbmodel.load(overlay).model), fbmodel.compile(overlay).run(feed)["y"]
    for base_is_prepared in (not prepare, prepare):
        fbmodel.convert(base, base, prepare=base_is_prepared)
        fbmodel.verify(overlay)
        assert (borrowed(overlay), plain(fbmodel.load(overlay).model)) == (shared, model)
        np.testing.assert_array_equal(fbmodel.compile(overlay).run(feed)["y"], answer)
        served = fbmodel.serving.ModelStore(tmp_path).get("tuned")
        np.testing.assert_allclose(served.run(feed)["y"], answer, atol=1e-3)


def test_other_values_in_another_order_are_not_taken_for_what_was_borrowed(tmp_path, prepare):
    optional("onnxruntime")
    base, overlay = save_convolved_pair(tmp_path, prepare=prepare)
    model = fbmodel.load(base, mode="read").model
    model.module["second"] = random(8, 20, 20, 1, 1)
    fbmodel.save(model, base, prepare=not prepare, allow_loss=True)
    with pytest.raises(ChecksumError, match=r"borrows tensor 'second' from .*put the original back"):
        fbmodel.load(overlay)


def test_a_truncated_base_is_named(tmp_path, prepare):
    base, overlay = save_pair(tmp_path, prepare=prepare)
    replace(base, base.read_bytes()[:-1])
    with pytest.raises(
        fbmodel.TruncatedFileError, match=r"tuned\.fbm: borrows tensor 'table' from .*base\.fbm"
    ):
        fbmodel.load(overlay)


def test_a_small_asset_of_the_base_is_not_borrowed_as_a_tensor(tmp_path):
    fbmodel.save({}, base := tmp_path / "base.fbm", assets={"note": b"abc"})
    fbmodel.save({"w": np.frombuffer(b"abc", "u1")}, tmp_path / "tuned.fbm", base=base)
    assert not borrowed(tmp_path / "tuned.fbm")


def test_a_moved_base_is_named_by_the_caller(tmp_path, monkeypatch):
    base, overlay = save_pair(tmp_path)
    (tmp_path / "far").mkdir()
    base.rename(tmp_path / "far/old.fbm")
    monkeypatch.chdir(tmp_path / "far")
    loaded = fbmodel.load(overlay, base="old.fbm")
    from_memory = fbmodel.load(overlay.read_bytes(), base=(tmp_path / "far/old.fbm").read_bytes())
    monkeypatch.chdir(tmp_path)
    for model in (loaded, pickle.loads(pickle.dumps(loaded)), from_memory):
        assert not fbmodel.diff(model, tuned(1))


def test_the_pair_works_wherever_it_is_copied_and_through_links(tmp_path, monkeypatch):
    (tmp_path / "a/bases").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/bases")
    fbmodel.save(tuned(), "naïve base.fbm")
    (tmp_path / "door").symlink_to("a")
    fbmodel.save(tuned(1), tmp_path / "door/tuned.fbm", base="naïve base.fbm")
    shutil.move(tmp_path / "a", tmp_path / "b")
    (tmp_path / "current.fbm").symlink_to("b/tuned.fbm")
    for path in ("b/tuned.fbm", "current.fbm"):
        fbmodel.edit(tmp_path / path, metadata={"k": 1})
        assert fbmodel.load(tmp_path / path).origin.contents.base.path == "bases/naïve base.fbm"


def test_a_base_outside_the_folder_is_stored_by_its_name_alone(tmp_path, caplog):
    base, _ = save_pair(tmp_path)
    (tmp_path / "out").mkdir()
    fbmodel.save(tuned(1), overlay := tmp_path / "out/tuned.fbm", base=base)
    assert "outside its folder" in caplog.text
    assert str(tmp_path).encode() not in overlay.read_bytes()
    assert plain(fbmodel.load(overlay, base=base).model) == plain(tuned(1))
    with pytest.raises(SerializationError, match="has the same name"):
        fbmodel.save(tuned(1), tmp_path / "out/base.fbm", base=base)
    shutil.copy(base, overlay.parent)
    fbmodel.verify(overlay)


@pytest.mark.parametrize(
    "path", [b"../e.fbm", b"/ase.fbm", b"..\\e.fbm", b"C:se.fbm", b"a/../../", b"././././"]
)
def test_a_stored_path_cannot_leave_the_folder(tmp_path, path):
    (tmp_path / "in").mkdir()
    base, overlay = save_pair(tmp_path / "in")
    shutil.copy(base, tmp_path / "e.fbm")
    overlay.write_bytes(resealed(overlay.read_bytes().replace(b"base.fbm", path)))
    with pytest.raises(CorruptFileError, match="not a path inside its own folder"):
        fbmodel.load(overlay)


def test_a_base_is_never_written_over(tmp_path):
    base, overlay = save_pair(tmp_path)
    before, link = base.read_bytes(), tmp_path / "link.fbm"
    link.symlink_to(base)
    for write in (
        lambda: fbmodel.save(tuned(1), base, base=base),
        lambda: fbmodel.save(tuned(1), link, base=base),
        lambda: fbmodel.convert(overlay, base, base=link),
        lambda: fbmodel.convert(overlay, base),
        lambda: fbmodel.edit(base, metadata={"k": 1}, base=base),
        lambda: fbmodel.edit(overlay, metadata={"k": 1}, output=base),
    ):
        with pytest.raises(SerializationError, match="would destroy"):
            write()
    assert base.read_bytes() == before


def test_what_cannot_be_a_base_or_have_one_is_refused(tmp_path):
    base, overlay = save_pair(tmp_path)
    fbmodel.save(dict(tuned().tensors), tmp_path / "base.npz")
    for target, given, message in (
        ("new.fbm", overlay, "is an overlay itself"),
        ("new.fbm", tmp_path / "base.npz", r"not an \.fbm file"),
        ("new.fbm", io.BytesIO(base.read_bytes()), "by a path or a URL"),
        ("new.npz", base, r"only an \.fbm file can have a base"),
    ):
        with pytest.raises(SerializationError, match=message):
            fbmodel.save(tuned(2), tmp_path / target, base=given)
        assert not os.path.exists(tmp_path / target)
    with pytest.raises(SerializationError, match="is an overlay itself"):
        fbmodel.load(overlay, base=InputFile(overlay))


def test_a_base_that_helps_little_is_reported(tmp_path, caplog):
    base, overlay = save_pair(tmp_path)
    fbmodel.save({"w": np.ones(3)}, overlay, base=base)
    assert "no tensor in common" in caplog.text
    assert overlay.read_bytes() == saved({"w": np.ones(3)})
    optional("onnxruntime")
    fbmodel.save(tuned(1), overlay, base=base, prepare=True)
    assert (borrowed(overlay), "prepare the base" in caplog.text) == (SHARED, False)
    save_convolved_pair(tmp_path, allow_loss=True)
    fbmodel.convert(overlay, overlay, base=base, prepare=True)
    assert ("prepare the base here first" in caplog.text) == ("first" not in borrowed(overlay))


def test_a_cache_entry_follows_a_replaced_base(tmp_path):
    optional("onnxruntime")
    base, overlay = save_pair(tmp_path)
    assert fbmodel.load(overlay).graph_compile_ahead()
    fbmodel.save(dict(reversed(list(tuned().tensors.items()))), base, alignment=4096)
    assert_answers(fbmodel.compile(overlay), 1)
