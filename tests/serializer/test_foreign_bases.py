"""Overlays on safetensors and GGUF, and on overlays of that kind."""

import io
import os
import pickle
import shutil
import time
import tracemalloc

import numpy as np
import pytest

import fbmodel
from fbmodel import ChecksumError, CorruptFileError, SerializationError
from fbmodel.cli import main
from fbmodel.formats.fbm import foreign_borrowing
from fbmodel.storage import passed_checks
from fbmodel.storage.checksum_state import ChecksumTable
from tests.foreign import NAMES, borrowed_extents, misaligned, save_base, save_chain, save_overlay, weights
from tests.hostile import inspected
from tests.models import plain, saved
from tests.serving.models import cache_files, flipped, overwrite, replace
from tests.support import WINDOWS, optional
from tests.tuning import X, assert_answers, borrowed, key_pair, random, tuned

SHARED = ["table", "body", "bias"]
forms = pytest.mark.parametrize("form", NAMES)


def damage(overlay, position=1):
    """Change one byte of a tensor that it borrows."""
    source, offset, *_ = borrowed_extents(overlay)[position]
    path = overlay.with_name(os.path.basename(source.path))
    replace(path, flipped(path.read_bytes(), offset + 3))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@forms
@pytest.mark.parametrize("is_folder", [False, True])
def test_an_overlay_holds_only_what_the_checkpoint_lacks(tmp_path, form, is_folder):
    base = save_base(tmp_path, form)
    before = contents(tmp_path)
    for _ in range(2):  # The second time, the folder holds the overlay too.
        fbmodel.save(tuned(1), overlay := tmp_path / "chat.fbm", base=tmp_path if is_folder else base)
    assert contents(tmp_path) == before | {"chat.fbm": overlay.read_bytes()}
    assert (borrowed(overlay), overlay.stat().st_size < random(1).nbytes + 2000) == (SHARED, True)
    fbmodel.verify(overlay)
    assert plain(fbmodel.load(overlay).model) == plain(tuned(1))
    assert set(fbmodel.load(tmp_path).tensors) == set(weights())
    report = inspected(fbmodel.load(overlay))
    assert (report["base"]["path"], report["file_bytes"]) == (base.name, overlay.stat().st_size)
    assert list(pickle.loads(pickle.dumps(fbmodel.load(overlay))).tensors) == [*SHARED, "head"]
    fbmodel.convert(overlay, overlay)
    assert overlay.read_bytes() == saved(tuned(1))


@pytest.mark.skipif(WINDOWS, reason="it needs symbolic links")
def test_a_snapshot_of_links_is_a_base_through_a_link_to_it_or_to_its_index(tmp_path):
    (snapshot := tmp_path / "hub/snapshots/1").mkdir(parents=True)
    (blobs := tmp_path / "hub/blobs").mkdir()
    index = save_base(snapshot, "shards")
    for number, file in enumerate(list(snapshot.iterdir())):
        file.symlink_to(file.rename(blobs / f"{number:040}"))
    (work := tmp_path / "work").mkdir()
    (work / "smol").symlink_to(snapshot)
    (work / index.name).symlink_to(index)
    for overlay, base in (
        (snapshot / "model.fbm", snapshot),
        (work / "first.fbm", work / "smol"),
        (work / "second.fbm", work / index.name),
    ):
        fbmodel.save(tuned(1), overlay, base=base)
        fbmodel.verify(overlay)
        assert borrowed(overlay) == SHARED


def test_ties_and_equal_tensors_stay_as_they_are_however_many_begin_alike(tmp_path):
    alike = {f"w{n}": np.concatenate([np.zeros(200, "f4"), [np.float32(n // 2)]]) for n in range(8)}
    base = save_base(tmp_path, tensors=alike)
    model = {f"v{n}": alike[f"w{7 - n}"].copy() for n in range(8)}
    model |= {"tied": model["v0"], "a third": model["v0"].copy(), "other": model["v0"] * 2}
    fbmodel.save(model, overlay := tmp_path / "m.fbm", base=base)
    loaded = fbmodel.load(overlay).tensors
    assert borrowed(overlay) == list(model)[:9]
    assert all(np.array_equal(loaded[name], tensor) for name, tensor in model.items())
    assert [name for name in loaded if np.shares_memory(loaded[name], loaded["v0"])] == ["v0", "tied"]


@forms
def test_views_of_the_checkpoint_are_hashed_once_and_never_copied(tmp_path, monkeypatch, form):
    large = {f"w{n}": random(n, 512, 512) for n in range(4)}
    large |= (
        {"blocks": fbmodel.PackedTensor("q8_0", (64, 32), bytes(range(34)) * 64)} if form == "gguf" else {}
    )
    held = fbmodel.load(base := save_base(tmp_path, form, large)).tensors
    model = {f"own.{name}": held[name] for name in held} | {"tied": held["w0"]}
    hashed, checksum_of = [], foreign_borrowing.checksum_of
    monkeypatch.setattr(foreign_borrowing, "checksum_of", lambda e: hashed.append(e.size) or checksum_of(e))
    monkeypatch.delattr(foreign_borrowing, "are_equal")
    reported = []
    tracemalloc.start()
    fbmodel.save(model, tmp_path / "m.fbm", base=base, progress=lambda *state: reported.append(state))
    peak, total = tracemalloc.get_traced_memory()[1], sum(held.info(name).nbytes for name in held)
    tracemalloc.stop()
    assert (borrowed(tmp_path / "m.fbm"), peak < 1 << 20) == (list(model), True)
    assert (total <= sum(hashed) < total + 1000, reported[-1]) == (True, (total, total))
    assert reported == sorted(reported)
    assert len(set(reported)) == len(held)


def test_lazy_and_changed_tensors_go_by_their_bytes(tmp_path):
    held = fbmodel.load(base := save_base(tmp_path), mode="cow").tensors
    held["model.head"][0, 0] += 1
    model = {"lazy": fbmodel.LazyTensor("f4", (96, 96), lambda: random(101)), "changed": held["model.head"]}
    fbmodel.save(model, tmp_path / "m.fbm", base=base)
    assert borrowed(tmp_path / "m.fbm") == ["lazy"]
    assert fbmodel.load(tmp_path / "m.fbm").tensors["changed"][0, 0] == random(0)[0, 0] + 1


def test_an_unchanged_header_is_not_parsed(tmp_path, monkeypatch):
    _, _, top = save_chain(tmp_path, "gguf")
    monkeypatch.delattr("fbmodel.formats.gguf.reader.read")
    assert np.array_equal(fbmodel.load(top, verify=True).tensors["body"], random(101))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("single", {"metadata": {"note": "moves every tensor" * 9}}),
        ("gguf", {"metadata": {"note": "moves every tensor" * 9}}),
        ("shards", {"max_shard_size": 60_000, "allow_loss": True}),
    ],
)
def test_a_base_that_is_written_anew_with_the_same_tensors_still_serves(tmp_path, form, options):
    _, middle, top = save_chain(tmp_path, form)
    places = [extent[:2] for extent in borrowed_extents(middle)]
    save_base(tmp_path, form, dict(reversed(weights().items())), **options)
    assert [offset for _, offset in places] != [extent.offset for extent in borrowed_extents(middle)]
    for seed, overlay in enumerate((middle, top), 1):
        fbmodel.verify(overlay)
        assert plain(fbmodel.load(overlay).model.replace(assets={})) == plain(tuned(seed))


def test_a_moved_base_can_be_named_in_any_form(tmp_path):
    base, overlay = save_overlay(tmp_path)
    base.unlink()
    with pytest.raises(CorruptFileError, match=r"'model\.safetensors', which is not beside it"):
        fbmodel.load(overlay)
    for form in NAMES:
        for moved in (save_base(tmp_path / form, form), tmp_path / form):
            assert np.array_equal(fbmodel.load(overlay, base=moved, verify=True).tensors["body"], random(101))
    other = save_base(tmp_path / "other", tensors=weights() | {"model.body": random(1, 2)})
    with pytest.raises(ChecksumError, match=r"borrows tensor 'body' from .* which does not have it"):
        fbmodel.load(overlay, base=other)


@pytest.mark.parametrize(("form", "mode"), [("single", "mmap"), ("shards", "cow"), ("gguf", "read")])
def test_a_changed_base_gives_no_result_and_no_new_checksum(tmp_path, form, mode):
    optional("onnxruntime")
    base, middle, top = save_chain(tmp_path, form)
    damage(middle)
    for overlay in (middle, top):
        for use in (
            lambda loaded: loaded.graph_compile().run(X),
            lambda loaded: fbmodel.save(loaded.model, io.BytesIO()),
            lambda loaded: fbmodel.verify(loaded._name),
            lambda loaded: fbmodel.verify(fbmodel.save(loaded, new := tmp_path / "n.fbm", base=base) and new),
            lambda loaded: fbmodel.verify(
                fbmodel.edit(loaded._name, output=(new := tmp_path / "n.fbm")) and new
            ),
        ):
            with pytest.raises(ChecksumError, match="body"):
                use(fbmodel.load(overlay, mode=mode))
    fbmodel.save(checkpoint := fbmodel.load(base), io.BytesIO())
    # What the checkpoint holds now is not what the middle one borrowed.
    fbmodel.save({"w": checkpoint.tensors["model.body"]}, tmp_path / "n.fbm", base=base)
    fbmodel.verify(tmp_path / "n.fbm")
    with pytest.raises(ChecksumError):
        fbmodel.save({"w": checkpoint.tensors["model.body"]}, tmp_path / "n.fbm", base=middle)


def test_a_pass_is_remembered_for_those_checksums_and_that_state_alone(tmp_path, monkeypatch):
    optional("onnxruntime")
    padding = {"unused": np.zeros(5 << 20, "u1")}
    base = save_base(tmp_path, tensors=weights() | padding)
    fbmodel.save(tuned(), stale := tmp_path / "stale.fbm", base=base)
    save_base(tmp_path, tensors=weights(1) | padding, allow_loss=True)
    fbmodel.save(tuned(1), fresh := tmp_path / "fresh.fbm", base=base)
    hashed, matches = [], ChecksumTable.matches
    monkeypatch.setattr(ChecksumTable, "matches", lambda *call: hashed.append(1) or matches(*call))
    fbmodel.save(fbmodel.load(base), io.BytesIO())
    assert not hashed
    time.sleep(0.15)
    assert_answers(fbmodel.compile(fresh), 1)
    assert len(hashed) == 4
    assert_answers(alive := fbmodel.compile(fresh), 1)
    assert len(hashed) == 4
    with pytest.raises(ChecksumError, match="head"):
        fbmodel.compile(stale).run(X)
    del alive
    passed_checks.forget_all()
    fbmodel.verify(fresh)
    hashed.clear()
    assert_answers(alive := fbmodel.compile(fresh), 1)
    assert not hashed
    os.utime(base)
    assert_answers(alive, 1)
    if not WINDOWS:
        overwrite(base, random(101), random(5))
        with pytest.raises(SerializationError, match="was written to"):
            alive.run(X)
        with pytest.raises(ChecksumError, match="body"):
            fbmodel.compile(fresh).run(X)


@pytest.mark.parametrize("form", ["single", "shards"])
def test_a_base_that_the_caller_opened_keeps_no_overlays_checksums(tmp_path, form):
    base, stale = save_overlay(tmp_path, form)
    save_base(tmp_path, form, changed := weights() | {"model.body": random(5)}, allow_loss=True)
    fbmodel.save(changed, fresh := tmp_path / "fresh.fbm", base=(opened := fbmodel.InputFile(base)))
    fbmodel.save(fbmodel.load(fresh, base=opened), io.BytesIO())
    with pytest.raises(ChecksumError, match="body"):
        fbmodel.save(fbmodel.load(stale, base=opened), io.BytesIO())
    assert (opened.siblings, opened.watch.checksums) == ((), None)


@pytest.mark.usefixtures("writes_unnoticed")
@pytest.mark.parametrize("route", ["lowered", "prepared", "cached"])
def test_misaligned_matrices_run_in_place(tmp_path, route):
    optional("onnxruntime")
    base = save_base(tmp_path)
    base.write_bytes(misaligned(base.read_bytes()))
    fbmodel.save(tuned(1), middle := tmp_path / "m.fbm", base=base)
    fbmodel.save(tuned(2), top := tmp_path / "top.fbm", base=middle, prepare=route == "prepared")
    assert all(extent.offset % 2 for extent in borrowed_extents(top))
    if route == "cached":
        assert fbmodel.load(top).graph_compile_ahead()
        assert 0 < sum(map(os.path.getsize, cache_files())) < 10_000
    assert_answers(runnable := fbmodel.compile(top), 2)
    for weight in (random(101), random(100, 40, 96)):
        before = runnable.run(X)["y"]
        overwrite(base, weight, weight[::-1])
        assert np.abs(runnable.run(X)["y"] - before).max() > 1


@pytest.mark.slow
def test_the_plan_of_a_chain_is_derived_again(tmp_path, caplog):
    optional("onnxruntime")
    fbmodel.verify(save_chain(tmp_path, "shards", prepare=True)[2])
    assert not caplog.messages


@forms
def test_an_overlay_on_an_overlay_on_a_checkpoint(tmp_path, form):
    base, middle, top = save_chain(tmp_path, form)
    loaded = fbmodel.load(top)
    assert (borrowed(top), inspected(loaded)["base"]["borrowed_assets"]) == (SHARED, ["vocabulary"])
    assert np.shares_memory(loaded.tensors["body"], fbmodel.load(middle).tensors["body"])
    del loaded
    for overlay in (top, middle):
        size = overlay.stat().st_size
        fbmodel.edit(overlay, metadata={"rev": 2})
        assert (borrowed(overlay), overlay.stat().st_size < size + 200) == (SHARED, True)
    with pytest.raises(SerializationError, match="is an overlay itself"):
        fbmodel.save(tuned(3), tmp_path / "third.fbm", base=top)
    with pytest.raises(SerializationError, match=r"is the base of top\.fbm"):
        fbmodel.edit(middle, remove_assets=["vocabulary"])
    fbmodel.convert(middle, middle)
    base.unlink()
    fbmodel.verify(top)


def test_a_gguf_model_in_several_parts_is_a_base(tmp_path):
    gguf = optional("gguf")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "none", split_max_tensors=2)
    for name, tensor in weights().items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    fbmodel.save(tuned(), overlay := tmp_path / "m.fbm", base=tmp_path)
    fbmodel.verify(overlay)
    assert len({extent.source for extent in borrowed_extents(overlay)}) == 2
    assert plain(fbmodel.load(overlay).model) == plain(tuned())
    with pytest.raises(SerializationError, match=r"is the base of m\.fbm|would destroy"):
        fbmodel.save(weights(), tmp_path / "m-00002-of-00002.gguf", metadata={"general.architecture": "none"})


def test_the_commands_take_it_like_any_overlay(tmp_path, monkeypatch, capsys):
    optional("netron")
    monkeypatch.chdir(tmp_path)
    save_base(tmp_path / "smol", "shards")
    fbmodel.save(tuned(1), "whole.fbm")
    for command in (
        "convert whole.fbm smol/model.fbm --base smol",
        "edit smol/model.fbm --set rev=2",
        "verify smol/model.fbm",
        "view smol/model.fbm -o page.html",
        "inspect smol/model.fbm",
    ):
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        assert not ended.value.code, capsys.readouterr().err
    assert (
        "model.safetensors.index.json, from which it borrows 52.6 kB: 3 of 4 tensors"
        in capsys.readouterr().out
    )
    assert "model.safetensors.index.json" in (tmp_path / "page.html").read_text("utf-8")


def test_a_cycle_is_refused(tmp_path):
    base, middle, top = save_chain(tmp_path)
    shutil.copy(middle, base)
    with pytest.raises(fbmodel.UnsupportedFormatError, match="neither safetensors nor GGUF"):
        fbmodel.load(top)
    shutil.copy(top, middle)
    with pytest.raises(SerializationError, match="is an overlay itself"):
        fbmodel.load(top)


@forms
def test_no_save_destroys_a_base(tmp_path, form):
    base, middle, top = save_chain(tmp_path, form)
    shard, before = borrowed_extents(middle)[1].source.path, contents(tmp_path)
    other = weights() | {"model.body": random(5)}
    for target in {base, shard}:
        for save in (
            lambda target: fbmodel.save(tuned(3), target, format="fbmodel", base=middle),
            lambda target: fbmodel.convert(top, target, allow_loss=True),
            lambda target: fbmodel.save(other, target, metadata={"general.architecture": "none"}),
            lambda target: fbmodel.save(other, target, format="npz"),
        ):
            with pytest.raises(SerializationError, match=r"would destroy|is the base of model\.fbm"):
                save(target)
    if form != "gguf":
        with pytest.raises(SerializationError, match=r"is the base of model\.fbm"):
            save_base(tmp_path, "single" if form == "shards" else "shards")
    assert contents(tmp_path) == before
    save_base(tmp_path, form, other, allow_loss=True)


@forms
def test_what_an_overlay_holds_is_salvaged_when_the_checkpoint_is_gone(tmp_path, form):
    _, middle, top = save_chain(tmp_path, form)
    os.unlink(borrowed_extents(middle)[0].source.path)
    for seed, overlay in enumerate((middle, top), 1):
        with pytest.raises(CorruptFileError, match="beside it"):
            fbmodel.load(overlay)
        fbmodel.convert(overlay, rest := tmp_path / f"rest{seed}.fbm", allow_loss=True)
        assert plain(fbmodel.load(rest).model.replace(assets={})) == plain(
            fbmodel.Model({"head": random(seed)})
        )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["shards", "gguf"])
def test_a_signature_covers_the_borrowed_bytes(tmp_path, monkeypatch, form):
    private, public = key_pair(tmp_path)
    _, middle, top = save_chain(tmp_path / "models", form)
    for overlay in (middle, top):
        fbmodel.sign(overlay, private)
    first, second = (fbmodel.load(overlay, key=public).tensors["body"] for overlay in (middle, top))
    assert np.shares_memory(first, second)
    assert not np.shares_memory(first, fbmodel.load(top).tensors["body"])
    damage(middle)
    assert np.array_equal(first, random(101))
    for overlay in (middle, top):
        with pytest.raises(fbmodel.SignatureError, match="'body' is not what was signed"):
            fbmodel.load(overlay, key=public)


def test_what_cannot_be_a_base_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fbmodel.save(weights(), "m.npz")
    for base in ("m.npz", "."):
        with pytest.raises(fbmodel.UnsupportedFormatError, match="convert it to one of those"):
            fbmodel.save(tuned(), "m.fbm", base=base)
    with pytest.raises(FileNotFoundError, match="hf download org/net --local-dir"):
        fbmodel.save(tuned(), "m.fbm", base="org/net")
    with pytest.raises(FileNotFoundError, match="No such file"):
        fbmodel.save(tuned(), "m.fbm", base="org/net.gguf")
    assert os.listdir() == ["m.npz"]


def test_an_overlay_can_borrow_from_no_file_that_is_not_a_model(tmp_path):
    base, overlay = save_overlay(tmp_path)
    replace(base, b"secret" * 20_000)
    with pytest.raises(fbmodel.UnsupportedFormatError, match="neither safetensors nor GGUF"):
        fbmodel.load(overlay)
