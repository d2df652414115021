"""A model of several files changes as one, and no stale file hides the new ones."""

import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel import passes
from fbmodel.errors import SerializationError
from tests.serving.models import X, scaling
from tests.support import WINDOWS, optional

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ASSETS = {"config.json": b"{}", "vocab.txt": b"words", "1_Pooling/config.json": b"{}"}
forks = pytest.mark.skipif(WINDOWS, reason="needs fork")


def save(folder, value, count):
    """In `count` shards, or with 0 in a single file."""
    arrays = {name: np.full(4, value, "f4") for name in "abcdef"}
    fbmodel.save(arrays, f"{folder}/{INDEX if count else SINGLE}", max_shard_size=96 // (count or 1))


def names(count):
    return [f"model-0000{n + 1}-of-0000{count}.safetensors" for n in range(count)] + [
        INDEX if count else SINGLE
    ]


def value(source):
    tensors = fbmodel.load(source).tensors
    (only,) = {float(tensor[0]) for tensor in tensors.values()}
    assert len(tensors) == 6
    return only


def save_onnx(folder, factor, external):
    fbmodel.save(scaling(factor), f"{folder}/m.onnx", external_data=external)


def listing(folder):
    return sorted(os.listdir(folder))


def visible(folder):
    """A kill in the instant before a rename may leave a hidden temporary file."""
    return [name for name in listing(folder) if not (name[0] == "." and ".tmp" in name)]


@pytest.fixture
def killed(python, tmp_path):
    """The folder as each kill left it, and last as the whole `work` did."""

    def run(prepare, work):
        script = f"""
            from tests.formats.kills import after_each_kill
            from tests.formats.test_file_sets import *
            print(after_each_kill(lambda folder: {prepare}, lambda folder: {work}))
        """
        folders = [tmp_path / str(step) for step in range(int(python(script)))]
        assert len(folders) > 5
        return folders

    return run


def assert_old_then_new(outcomes, old, new):
    assert outcomes == [old] * outcomes.count(old) + [new] * outcomes.count(new)
    assert (outcomes[0], outcomes[-1]) == (old, new)


@pytest.mark.heavy
@forks
@pytest.mark.parametrize(("old", "new"), [(2, 2), (3, 2), (0, 2), (2, 0)])
def test_a_kill_while_shards_are_replaced(killed, old, new):
    folders = killed(f"save(folder, 1, {old})", f"save(folder, 2, {new})")
    assert_old_then_new(list(map(value, folders)), 1, 2)
    assert listing(folders[-1]) == names(new)
    for folder in folders:
        save(folder, 3, new)
        assert (value(folder), visible(folder)) == (3, names(new))


@forks
@pytest.mark.slow
@pytest.mark.parametrize("old_size", [1000, 10**6])
def test_transformers_loads_the_old_shards_or_the_new_after_a_kill(killed, tmp_path, old_size):
    transformers = optional("transformers")
    config = transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1, vocab_size=8, n_positions=8)
    state = transformers.GPT2Model(config).state_dict()
    for number in (1, 2):
        arrays = {name: np.full(tensor.shape, number, "f4") for name, tensor in state.items()}
        fbmodel.save(
            arrays, tmp_path / f"{number}.fbm", assets={"config.json": config.to_json_string().encode()}
        )
    outcomes = []
    for folder in killed(
        f"fbmodel.convert('1.fbm', folder + '/', max_shard_size={old_size})",
        "fbmodel.convert('2.fbm', f'{folder}/{INDEX}', max_shard_size=1000, allow_loss=True)",
    ):
        weights = transformers.GPT2Model.from_pretrained(folder).state_dict().values()
        outcomes.append({number for weight in weights for number in weight.flatten().tolist()})
    assert_old_then_new(outcomes, {1}, {2})


@forks
@pytest.mark.parametrize(("old", "new"), [(True, True), (True, False), (False, True)])
def test_a_kill_while_onnx_is_replaced(killed, old, new):
    onnx, onnxruntime = optional("onnx"), optional("onnxruntime")

    def factor(folder):
        path = str(folder / "m.onnx")
        first, second = (onnx.numpy_helper.to_array(weight) for weight in onnx.load(path).graph.initializer)
        ours, stock = fbmodel.load(path), onnxruntime.InferenceSession(path).run(["y"], X)[0]
        assert first[0, 0] == -second[0, 0] == ours.tensors["first"][0, 0] == stock[0, 0]
        assert int(ours.metadata["factor"]) == first[0, 0]
        return first[0, 0]

    folders = killed(
        f"fbmodel.save(scaling(2), folder + '/m.onnx', external_data={old}, metadata={{'factor': '2'}})",
        f"fbmodel.save(scaling(3), folder + '/m.onnx', external_data={new}, metadata={{'factor': '3'}})",
    )
    assert_old_then_new(list(map(factor, folders)), 2, 3)
    expected = ["m.onnx", "m.onnx.data"][: 1 + new]
    assert listing(folders[-1]) == expected
    for folder in folders:
        save_onnx(folder, 4, new)
        assert visible(folder) == expected


def fill(folder):
    arrays = {name: np.full(4, 2, "f4") for name in "abcdef"}
    fbmodel.save(arrays, f"{folder}/", assets=ASSETS, max_shard_size=48)


@pytest.mark.heavy
@forks
@pytest.mark.slow
@pytest.mark.parametrize("inside", ["", "/new"])
def test_a_kill_while_a_folder_is_filled(killed, inside):
    outcomes = []
    for parent in killed("None", f"fill(folder + {inside!r})"):
        try:
            outcomes.append(dict(fbmodel.load(folder := f"{parent}{inside}").assets))
        except (SerializationError, FileNotFoundError):
            outcomes.append(None)
            fill(folder)
            assert listing(folder) == ["1_Pooling", "config.json", *names(2), "vocab.txt"]
        assert value(folder) == 2
    assert_old_then_new(outcomes, None, ASSETS)


@forks
@pytest.mark.parametrize("inside", ["", "/new"])
def test_a_killed_extract_can_be_run_again(killed, tmp_path, inside):
    fbmodel.save({}, tmp_path / "m.fbm", assets=ASSETS)
    for parent in killed("None", f"fbmodel.extract('m.fbm', folder + {inside!r})"):
        folder = Path(f"{parent}{inside}")
        if not all((folder / name).exists() for name in ASSETS):
            assert not (inside and folder.exists())
            fbmodel.extract(tmp_path / "m.fbm", folder)
            assert listing(folder) == ["1_Pooling", "config.json", "vocab.txt"]
        assert {name: (folder / name).read_bytes() for name in ASSETS} == ASSETS


@forks
def test_savers_take_turns_and_a_reader_sees_whole_models(python):
    script = """
        from tests.formats.kills import start
        from tests.formats.test_file_sets import *
        os.fsync = lambda descriptor: None
        save(".", 1, 3)
        waits = [start(lambda: [save(".", number, 3) for _ in range(15)]) for number in (1, 2)]
        waits.append(start(lambda: [value(INDEX) for _ in range(150)]))
        print([wait() for wait in waits], value(".") in (1, 2), listing(".") == names(3))
    """
    assert python(script) == "[0, 0, 0] True True"


@pytest.mark.skipif(WINDOWS, reason="a mapped file cannot be replaced")
@pytest.mark.parametrize("count", [2, 3])
def test_a_save_between_the_opening_of_two_shards(tmp_path, monkeypatch, count):
    save(tmp_path, 1, 2)
    sibling = fbmodel.InputFile.sibling

    def save_first(source, name):
        if source.siblings:
            monkeypatch.setattr(fbmodel.InputFile, "sibling", sibling)
            save(tmp_path, 2, count)
        return sibling(source, name)

    monkeypatch.setattr(fbmodel.InputFile, "sibling", save_first)
    assert value(tmp_path) == 2


def test_only_the_model_of_that_name_is_replaced(tmp_path):
    others = [
        "config.json",
        "model.fp16.safetensors",
        "other-00001-of-00002.safetensors",
        "pytorch_model.bin",
        "model-00007-of-00009.safetensors",
    ]
    for name in others:
        (tmp_path / name).write_text(name)
    for number, count in enumerate((2, 0, 3, 2, 2, 0)):
        save(tmp_path, number, count)
        assert (value(tmp_path), listing(tmp_path)) == (number, sorted(others + names(count)))


def test_shards_that_another_index_names_stay(tmp_path):
    save(tmp_path, 1, 2)
    shutil.copy(tmp_path / INDEX, backup := tmp_path / "backup.safetensors.index.json")
    with pytest.raises(SerializationError, match="another index's model"):
        save(tmp_path, 2, 2)
    for count in (3, 0):
        save(tmp_path, 2, count)
        assert (value(tmp_path), value(backup)) == (2, 1)


def test_an_index_outlives_the_saving_of_one_of_its_shards(tmp_path):
    fbmodel.save({"a": np.ones(1)}, tmp_path / "extra.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "extra.safetensors", "b": SINGLE}}))
    fbmodel.save({"b": np.ones(1)}, tmp_path / SINGLE)
    assert list(fbmodel.load(tmp_path / INDEX).tensors) == ["a", "b"]


def test_the_shards_of_a_renamed_index_stay(tmp_path):
    save(tmp_path, 1, 2)
    (tmp_path / INDEX).rename(backup := tmp_path / "index.bak")
    with pytest.raises(SerializationError, match="another index's model"):
        save(tmp_path, 2, 2)
    save(tmp_path, 2, 3)
    assert (value(tmp_path / INDEX), value(backup)) == (2, 1)


@pytest.mark.parametrize("backup", ["backup.onnx", "m.onnx.bak"])
@pytest.mark.parametrize("with_data", [False, True])
def test_data_that_a_copy_of_the_graph_names_stays(tmp_path, backup, with_data):
    optional("onnx")
    save_onnx(tmp_path, 2, True)
    copies = {backup + suffix: "m.onnx" + suffix for suffix in ("", ".data")[: 1 + with_data]}
    for copy, original in copies.items():
        shutil.copy(tmp_path / original, tmp_path / copy)
    for external in (False, True, False):
        save_onnx(tmp_path, 3, external)
        assert fbmodel.load(tmp_path / backup).tensors["first"][0, 0] == 2
    assert listing(tmp_path) == sorted([*copies, "m.onnx", "m.onnx.data"])


@pytest.mark.parametrize("steps", [[SINGLE, INDEX], [INDEX, SINGLE], [INDEX, INDEX], [SINGLE, INDEX, INDEX]])
def test_neither_form_takes_a_rounded_copy_of_its_own_model(tmp_path, steps):
    first, *between, last = (tmp_path / name for name in steps)
    fbmodel.save({"w": np.full((64, 64), 0.1, "f4")}, first)
    model = fbmodel.load(first, mode="read").model
    for path in between:
        fbmodel.save(model, path)
    with pytest.raises(SerializationError, match="would lose the float32 values"):
        fbmodel.save(rounded := passes.cast(model, "float16"), last)
    assert fbmodel.load(tmp_path, mode="read").tensors["w"].dtype == "f4"
    fbmodel.save(rounded, last, allow_loss=True)
    assert fbmodel.load(tmp_path).tensors["w"].dtype == "f2"


@pytest.mark.parametrize("is_during", [False, True])
@pytest.mark.parametrize(
    ("read", "theirs", "ours"), [(0, 0, INDEX), (2, 2, SINGLE), (0, 2, SINGLE), (2, 0, INDEX)]
)
def test_the_change_of_another_writer_stays_in_either_form(tmp_path, read, theirs, ours, is_during):
    save(tmp_path, 1, read)
    loaded, once = fbmodel.load(tmp_path, mode="read"), [tmp_path / "new"]
    once[0].mkdir()
    save(once[0], 2, theirs)

    def change(*_):
        if once:
            for name in names(read):
                (tmp_path / name).unlink()
            for path in list(once.pop().iterdir()):
                path.rename(tmp_path / path.name)

    if not is_during:
        change()
    with pytest.raises(SerializationError, match="was changed after this model was loaded"):
        fbmodel.save(loaded, tmp_path / ours, progress=change)
    assert (value(tmp_path), listing(tmp_path)) == (2, [*names(theirs), "new"])


@pytest.mark.skipif(WINDOWS, reason="a mapped file cannot be replaced")
def test_loaded_shards_are_saved_over_themselves(tmp_path):
    save(tmp_path, 1, 2)
    fbmodel.convert(tmp_path / INDEX, tmp_path / INDEX, max_shard_size=32)
    loaded = fbmodel.load(tmp_path / INDEX)
    for count in (3, 2, 0, 0, 2, 2):
        fbmodel.save(loaded, tmp_path / names(count)[-1], max_shard_size=96 // (count or 1))
        assert (value(tmp_path), listing(tmp_path)) == (1, names(count))


@pytest.mark.skipif(WINDOWS, reason="a mapped file cannot be removed")
def test_a_model_changes_its_form_in_place(tmp_path):
    save(tmp_path, 1, 0)
    (tmp_path / SINGLE).chmod(0o600)
    for source, target, count in ((SINGLE, INDEX, 2), (INDEX, SINGLE, 0)):
        fbmodel.convert(tmp_path / source, tmp_path / target, max_shard_size=48)
        assert (value(tmp_path), listing(tmp_path)) == (1, names(count))
        weights = tmp_path.glob("*.safetensors")
        assert {stat.S_IMODE(path.stat().st_mode) for path in weights} == {0o600}


@pytest.mark.parametrize("new", [2, 3, 0])
def test_a_store_has_a_whole_model_at_every_step(monkeypatch, tmp_path, new):
    memory = optional("fsspec").filesystem("memory")
    save(url := f"memory://{tmp_path.name}", 1, 2)
    outcomes = []

    def watched(step):
        def call(*args, **options):
            outcomes.append(value(url))
            return step(*args, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("put_file", "cp_file", "rm_file"):
            patch.setattr(type(memory), name, watched(getattr(type(memory), name)))
        save(url, 2, new)
    assert_old_then_new(outcomes, 1, 2)
    assert sorted(map(os.path.basename, memory.find(url))) == names(new)
    memory.rm(url, recursive=True)


def test_a_save_stands_if_its_parts_cannot_be_renamed(tmp_path, monkeypatch, caplog):
    save(tmp_path, 1, 2)

    def refuse(*_):
        raise OSError("no room")

    with monkeypatch.context() as patch:
        patch.setattr("fbmodel.storage.file_set.FileSet._duplicate", refuse)
        save(tmp_path, 2, 2)
    assert (value(tmp_path), len(listing(tmp_path)), "interim names" in caplog.text) == (2, 3, True)
    save(tmp_path, 3, 2)
    assert listing(tmp_path) == names(2)
