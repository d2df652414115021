"""Nothing is computed from a damaged tensor, and none is given a new checksum."""

import copy
import io
import os
import pickle
import time

import numpy as np
import pytest

import fbmodel
from fbmodel.cli import main
from fbmodel.storage import passed_checks
from fbmodel.storage.checksum_state import ChecksumTable
from tests.runtime.plans import needs_lanes
from tests.serving.models import X, factor_of, flipped, replace, save_scaling
from tests.support import WINDOWS, optional

# Two weights of this width are checked by other threads, and are worth remembering.
WIDE = 1280
WIDE_X = {"x": np.ones((1, WIDE), np.float32)}
SOURCES = {
    "mapped": fbmodel.load,
    "copy on write": lambda path: fbmodel.load(path, mode="cow"),
    "read": lambda path: fbmodel.load(path, mode="read"),
    "bytes": lambda path: fbmodel.load(path.read_bytes()),
    "writable bytes": lambda path: fbmodel.load(path.read_bytes(), mode="cow"),
    "array": lambda path: fbmodel.load(np.fromfile(path, np.uint8)),
    "stream": lambda path: fbmodel.load(io.BytesIO(path.read_bytes())),
    "part of a file": lambda path: after_padding(path),
}
USES = {
    "compile": lambda loaded: loaded.graph_compile().run(X),
    "compile the model": lambda loaded: fbmodel.compile(loaded.model).run(X),
    "save": lambda loaded: fbmodel.save(loaded, "out.fbm"),
    "save the model": lambda loaded: fbmodel.save(loaded.model, "out.fbm"),
    "save a dict": lambda loaded: fbmodel.save(dict(loaded.tensors), "out.fbm"),
    "save a view of a view": lambda loaded: fbmodel.save({"w": loaded.tensors["second"].T[1:]}, "out.fbm"),
    "save as metadata": lambda loaded: fbmodel.save({}, "out.fbm", metadata={"w": loaded.tensors["second"]}),
    "prepare": lambda loaded: fbmodel.save(loaded, "out.fbm", prepare=True),
    **{
        suffix: lambda loaded, suffix=suffix: fbmodel.save(loaded, f"out.{suffix}", allow_loss=True)
        for suffix in ("onnx", "safetensors", "gguf", "npz")
    },
    "quantize": lambda loaded: fbmodel.passes.quantize(loaded.model, "int8"),
    "cast": lambda loaded: fbmodel.passes.cast(loaded.model, "float16"),
    "export": fbmodel.export_onnx,
    "export with deferred weights": lambda loaded: fbmodel.export_onnx(loaded, defer_weights=True),
    "deep copy": lambda loaded: copy.deepcopy(loaded.model),
    "copy the module": lambda loaded: copy.deepcopy(loaded.module),
    "pickle": lambda loaded: pickle.dumps(loaded.model),
}


def after_padding(path):
    (padded := path.with_suffix(".padded")).write_bytes(bytes(4096) + path.read_bytes())
    with open(padded, "rb") as stream:
        stream.seek(4096)
        return fbmodel.load(stream)


def wide_factor(executable):
    return executable.run(WIDE_X)["y"][0, 0]


def damage(path, data):
    """Flip a byte in the place of `data`."""
    content = path.read_bytes()
    replace(path, flipped(content, content.rindex(np.asarray(data).tobytes()) + 3))
    return path


def damaged_scaling(path, width=64, **options):
    save_scaling(path, 2, width, **options)
    return damage(path, -2 * np.eye(width, dtype="f4"))


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hashed(monkeypatch):
    """The size of each range that is hashed from now on."""
    sizes, matches = [], ChecksumTable.matches
    monkeypatch.setattr(
        ChecksumTable,
        "matches",
        lambda table, data, position: sizes.append(table.size(position)) or matches(table, data, position),
    )
    return sizes


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("source", SOURCES)
def test_no_use_of_a_damaged_weight_gives_a_result(tmp_path, source, use):
    loaded = SOURCES[source](damaged_scaling(tmp_path / "m.fbm"))
    for _ in range(2):
        with pytest.raises(fbmodel.ChecksumError, match="tensor 'second' does not match"):
            USES[use](loaded)
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("prepare", [False, True])
def test_a_large_model_holds_back_its_answer(tmp_path, prepare):
    executable = fbmodel.compile(damaged_scaling(tmp_path / "m.fbm", WIDE, prepare=prepare))
    out = {"y": np.zeros((1, WIDE), np.float32)}
    for arguments in ((WIDE_X,), (WIDE_X, out), (WIDE_X,)):
        with pytest.raises(fbmodel.ChecksumError, match="second"):
            executable.run(*arguments)
    assert not out["y"].any()


def test_a_check_needs_no_thread(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("_thread.start_new_thread", refuse)
    with pytest.raises(fbmodel.ChecksumError):
        fbmodel.compile(damaged_scaling(tmp_path / "m.fbm", WIDE)).run(WIDE_X)


def test_a_constant_inside_the_graph_is_checked(tmp_path):
    g, shape = fbmodel.GraphBuilder(), np.array([2, 7, 3])
    g.output(g.Reshape(g.input("x", "float32", [42]), g.constant(shape)), "y")
    fbmodel.save(g.model(), path := tmp_path / "m.fbm")
    with pytest.raises(fbmodel.ChecksumError):
        fbmodel.compile(damage(path, shape))
    with pytest.raises(fbmodel.ChecksumError):
        copy.deepcopy(fbmodel.load(path).graph)


def test_what_an_overlay_borrows_is_checked(tmp_path):
    save_scaling(base := tmp_path / "base.fbm", 2)
    fbmodel.save(fbmodel.load(base), "tuned.fbm", base=base, metadata={"tuned": True})
    damage(base, -2 * np.eye(64, dtype="f4"))
    for use in ("compile", "save"):
        with pytest.raises(fbmodel.ChecksumError, match=r"base\.fbm: tensor 'second'"):
            USES[use](fbmodel.load("tuned.fbm"))


@needs_lanes
def test_a_deinterleaved_copy_is_checked(tmp_path):
    save_scaling(path := tmp_path / "m.fbm", 2, convolved=True, prepare=True)
    offset = fbmodel.load(path).tensors.entry("second").extent.offset
    replace(path, flipped(path.read_bytes(), offset))
    tensors = fbmodel.load(path).tensors
    for read in (
        lambda: tensors["second"],
        lambda: tensors.slice("second")[:1],
        lambda: fbmodel.compile(path),
    ):
        with pytest.raises(fbmodel.ChecksumError):
            read()


def test_unpacking_is_checked(tmp_path):
    fbmodel.save({"words": np.array(["first", "second"])}, path := tmp_path / "m.fbm")
    words = fbmodel.load(damage(path, np.frombuffer(b"second", np.uint8))).tensors["words"]
    with pytest.raises(fbmodel.ChecksumError):
        words.unpack()


@pytest.mark.parametrize("order", "<>")
def test_an_archives_checksums_count_too(tmp_path, order):
    np.savez(path := tmp_path / "m.npz", good=np.ones(5), bad=(bad := np.arange(50, dtype=f"{order}f4")))
    loaded = fbmodel.load(damage(path, bad))
    fbmodel.save({"good": loaded.tensors["good"]}, "good.fbm")
    with pytest.raises(fbmodel.ChecksumError, match=r"bad\.npy"):
        fbmodel.save(loaded, "out.fbm")


def test_diff_refuses_a_damaged_file(tmp_path, capsys):
    save_scaling(tmp_path / "good.fbm", 3)
    with pytest.raises(SystemExit):
        main(["diff", "good.fbm", str(damaged_scaling(tmp_path / "m.fbm"))])
    assert "does not match its checksum" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["m.fbm", "m.pt"])
def test_pytorch_gets_no_damaged_weight(tmp_path, name):
    torch = optional("torch")
    module = torch.nn.Linear(8, 8)
    (torch.save if name == "m.pt" else fbmodel.save)(module.state_dict(), path := tmp_path / name)
    before = module.weight.detach().clone()
    damage(path, before.numpy())
    for source in (path, fbmodel.load(path), fbmodel.load(path).model):
        for load in (fbmodel.torch.state_dict, lambda file: fbmodel.torch.load_into(module, file)):
            with pytest.raises(fbmodel.ChecksumError):
                load(source)
    assert torch.equal(module.weight, before)


def test_views_stay_lazy_and_sound_tensors_can_be_saved(tmp_path, hashed):
    loaded = fbmodel.load(damaged_scaling(tmp_path / "m.fbm", WIDE))
    tensors = dict(loaded.tensors)
    assert hashed == []
    fbmodel.save({"first": tensors["first"]}, "out.fbm")
    assert hashed == [tensors["first"].nbytes]
    assert wide_factor(loaded.graph_compile(outputs=["y"])) == 2


@pytest.mark.parametrize("source", ["copy on write", "writable bytes"])
def test_a_callers_own_writes_are_no_damage(tmp_path, source):
    save_scaling(path := tmp_path / "m.fbm", 2)
    loaded = SOURCES[source](path)
    for tensor in loaded.tensors.values():
        tensor *= 2
    fbmodel.save(loaded, "out.fbm")
    assert [factor_of(fbmodel.compile(model).run(X)) for model in (loaded, "out.fbm")] == [4, 4]


def test_nothing_is_hashed_twice_or_without_a_checksum(tmp_path, hashed):
    save_scaling(path := tmp_path / "m.fbm", 2, WIDE)
    fbmodel.convert(path, "m.onnx")
    fbmodel.compile("m.onnx").run(WIDE_X)
    assert hashed == []
    loaded = fbmodel.load(path)
    for _ in range(2):
        loaded.graph_compile().run(WIDE_X)
        fbmodel.save(loaded, "out.fbm")
    assert hashed == [4 * WIDE * WIDE] * 2


@pytest.fixture
def settled(tmp_path):
    """A file whose change time is old enough to be remembered."""
    save_scaling(path := tmp_path / "m.fbm", 2, WIDE)
    time.sleep(0.15)
    return path


@pytest.mark.parametrize("first", [fbmodel.verify, lambda path: fbmodel.compile(path).run(WIDE_X)])
def test_a_passed_check_is_remembered_for_answers_alone(settled, hashed, first):
    first(settled)
    hashed.clear()
    assert (wide_factor(fbmodel.compile(settled)), hashed) == (2, [])
    fbmodel.save(fbmodel.load(settled), "out.fbm")
    assert len(hashed) == 2
    with pytest.raises(SystemExit):
        main(["cache", "--clear"])
    fbmodel.compile(settled).run(WIDE_X)
    assert len(hashed) == 4


@pytest.mark.skipif(WINDOWS, reason="Windows has no change time")
def test_a_write_that_restores_the_modification_time_is_not_trusted(settled):
    fbmodel.verify(settled)
    before = os.stat(settled)
    with open(settled, "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x55")
    os.utime(settled, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(fbmodel.ChecksumError):
        fbmodel.compile(settled).run(WIDE_X)


def test_a_file_that_has_just_changed_is_not_remembered(settled, hashed, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: os.stat(settled).st_ctime_ns + 1000)
    for _ in range(2):
        fbmodel.compile(settled).run(WIDE_X)
    assert len(hashed) == 4


def test_verify_withdraws_the_trust_in_a_file_that_the_disk_has_damaged(tmp_path):
    path = damaged_scaling(tmp_path / "m.fbm", WIDE)
    passed_checks.remember(os.stat(path), path.read_bytes()[:72], time.time_ns() + 10**10)
    fbmodel.compile(path).run(WIDE_X)
    with pytest.raises(fbmodel.ChecksumError):
        fbmodel.verify(path)
    with pytest.raises(fbmodel.ChecksumError):
        fbmodel.compile(path).run(WIDE_X)


def test_a_check_needs_no_cache_folder(settled, hashed, monkeypatch):
    monkeypatch.setenv("FBMODEL_CACHE_DIR", str(settled / "no folder"))
    assert [wide_factor(fbmodel.compile(settled)) for _ in range(2)] == [2, 2]
    assert len(hashed) == 4
