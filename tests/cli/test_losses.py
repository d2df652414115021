"""No command destroys what cannot be made again, unless it is told to."""

import os
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel import passes
from tests.cli.test_main import COMMAND, ENVIRONMENT
from tests.cli.test_targets import files
from tests.formats.test_gguf import finish
from tests.serving.models import scaling
from tests.support import WINDOWS, optional
from tests.tuning import key_pair

posix = pytest.mark.skipif(WINDOWS, reason="needs links, modes or replacing a mapped file")


def weighted(seed=0):
    """y = x @ body @ head, and z = x @ body. Only the head depends on the seed."""
    body, head = (np.random.default_rng(n).random((256, 256), "f4") for n in (99, seed))
    g = fbmodel.GraphBuilder()
    z = g.MatMul(g.input("x", "float32", ["batch", 256]), g.parameter("body", body))
    g.output(g.MatMul(z, g.parameter("head", head)), "y", "float32", ["batch", 256])
    g.output(z, "z", "float32", ["batch", 256])
    return g.model()


@pytest.fixture
def family(cli):
    fbmodel.save(weighted(), "base.fbm", assets={"vocabulary": bytes(70_000), "notes": b"small"})
    for seed, name in enumerate(("legal.fbm", "medical.v2"), start=1):
        assets = {"vocabulary": bytes(70_000), "own": b"1"}
        fbmodel.save(weighted(seed), name, base="base.fbm", assets=assets, metadata={"seed": seed})
    fbmodel.save({"w": np.ones(3)}, "other.fbm")


def refused(cli, command):
    before = files()
    message = cli.error(*command.split(), status=5)
    assert files() == before
    return message


@pytest.mark.parametrize(
    "command",
    [
        "convert other.fbm base.fbm",
        "convert other.fbm base.fbm --format safetensors",
        "convert other.fbm base.fbm --base legal.fbm.whole",
        "convert legal.fbm.whole base.fbm --dtype float16",
        "edit base.fbm --remove-asset vocabulary",
        "edit other.fbm --set a=b -o base.fbm",
    ],
)
def test_a_base_is_kept_for_its_overlays(cli, family, command):
    fbmodel.convert("legal.fbm", "legal.fbm.whole")
    assert "is the base of legal.fbm, medical.v2," in refused(cli, command)
    cli(*command.split(), "--allow-loss")
    with pytest.raises(fbmodel.SerializationError):
        fbmodel.load("legal.fbm")


def test_narrowing_a_base_in_place_names_its_overlays(cli, family):
    assert "legal.fbm, medical.v2" in refused(cli, "convert base.fbm base.fbm --dtype float16")


def test_a_base_is_replaced_when_all_that_is_borrowed_stays(cli, family):
    optional("onnxruntime")
    cli("edit", "base.fbm", "--set", "a=b", "--remove-asset", "notes")
    cli("convert", "base.fbm", "base.fbm", "--prepare")
    fbmodel.save(weighted(7), "base.fbm", assets={"renamed": bytes(70_000)})
    assert np.array_equal(fbmodel.load("legal.fbm", verify=True).tensors["body"], weighted().tensors["body"])


def test_overlays_that_are_broken_already_or_have_another_base_stop_nothing(cli, family):
    fbmodel.convert("base.fbm", "twin.fbm")
    cli("convert", "other.fbm", "twin.fbm")
    cli("convert", "other.fbm", "base.fbm", "--allow-loss")
    fbmodel.save({"v": np.ones(4)}, "base.fbm")
    assert list(fbmodel.load("base.fbm").tensors) == ["v"]


@posix
@pytest.mark.parametrize(
    ("overlay", "link", "target"),
    [
        ("tuned.fbm", None, "a/b/base.fbm"),
        ("a/b/tunes/tuned.fbm", "a/b/tunes/base.fbm", "a/b/base.fbm"),
        ("a/tunes/tuned.fbm", "a/tunes/base.fbm", "a/b/base.fbm"),
        ("far/away/tuned.fbm", "far/away/current.fbm", "far/away/current.fbm"),
        ("a/b/tuned.fbm", "far/current.fbm", "far/current.fbm"),
    ],
)
def test_overlays_are_found_above_the_base_and_through_links(cli, overlay, link, target):
    for path in filter(None, ("a/b/base.fbm", overlay, link)):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    fbmodel.save(weighted(), "a/b/base.fbm")
    if link:
        os.symlink(os.path.abspath("a/b/base.fbm"), link)
    fbmodel.save(weighted(1), overlay, base=link or "a/b/base.fbm")
    with pytest.raises(fbmodel.SerializationError, match=r"is the base of \S*tuned.fbm, which"):
        fbmodel.save({"w": np.ones(3)}, target)
    fbmodel.verify(overlay)


def test_an_overlay_is_found_among_many_files(cli, family):
    for number in range(300):
        Path(f"{number}.jpg").touch()
    assert "legal.fbm" in refused(cli, "convert other.fbm base.fbm")


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_overlay_without_its_base_gives_what_it_holds(cli, family, caplog, is_replaced):
    os.replace("other.fbm", "base.fbm") if is_replaced else os.remove("base.fbm")
    assert "convert --allow-loss" in cli.error("convert", "legal.fbm", "own.fbm", status=4)
    assert "name a new file" in refused(cli, "convert legal.fbm legal.fbm --allow-loss")
    cli("convert", "legal.fbm", "own.fbm", "--allow-loss")
    assert "the graphs; the tensors ['body']; the assets ['vocabulary']" in caplog.text
    own = fbmodel.load("own.fbm", verify=True)
    assert (list(own.tensors), dict(own.metadata), dict(own.assets)) == (["head"], {"seed": 1}, {"own": b"1"})
    assert np.array_equal(own.tensors["head"], weighted(1).tensors["head"])


def test_damage_is_not_salvaged(cli, family, damaged):
    cli.error("convert", damaged, "own.fbm", "--allow-loss", status=4)
    os.remove("base.fbm")
    content, head = Path("legal.fbm").read_bytes(), weighted(1).tensors["head"]
    Path("legal.fbm").write_bytes(content.replace(head.tobytes(), (-head).tobytes()))
    assert "'head' does not match" in cli("convert", "legal.fbm", "own.fbm", "--allow-loss", status=4).stderr
    assert not os.path.exists("own.fbm")


@pytest.mark.parametrize(
    "options",
    ["--quantize int4", "--dtype bfloat16", "--outputs z", "--optimize", "--strip tensor-names"],
)
def test_a_step_that_loses_is_not_made_in_place(cli, options):
    optional("onnxruntime")
    old = fbmodel.save(weighted(), "m.fbm").content_hash
    assert "--allow-loss" in refused(cli, f"convert m.fbm ./m.fbm {options}")
    cli("convert", "m.fbm", "copy.fbm", *options.split())
    cli("convert", "m.fbm", "m.fbm", *options.split(), "--allow-loss")
    assert fbmodel.load("m.fbm").content_hash == fbmodel.load("copy.fbm").content_hash
    assert options == "--optimize" or fbmodel.load("m.fbm").content_hash != old


@pytest.mark.parametrize(
    "step",
    [
        lambda model: passes.quantize(model, "int8"),
        lambda model: passes.cast(model, "float16"),
        lambda model: passes.prune(model, ["z"]),
    ],
)
def test_nor_is_a_pass_that_loses_saved_in_place(cli, step):
    optional("onnxruntime")
    fbmodel.save(weighted(), "m.fbm")
    model, before = step(fbmodel.load("m.fbm", mode="read").model), files()
    with pytest.raises(fbmodel.SerializationError, match="own file would lose"):
        fbmodel.save(model, "m.fbm")
    assert files() == before
    fbmodel.save(model, "m.fbm", allow_loss=True)
    assert files() != before


def test_a_shard_is_kept_from_what_was_derived_from_it(cli):
    fbmodel.save(weighted().tensors, "m.safetensors.index.json")
    shard, before = "m-00001-of-00001.safetensors", files()
    assert "would lose" in refused(cli, f"convert m.safetensors.index.json {shard} --dtype float16")
    with pytest.raises(fbmodel.SerializationError, match="would destroy the model"):
        fbmodel.save(fbmodel.load("m.safetensors.index.json").model, shard, format="npz")
    assert files() == before


@pytest.fixture
def sets(cli, network):
    optional("onnxruntime")
    for folder, size in (("three", 8), ("one", 24)):
        fbmodel.save({name: np.ones(1) for name in "abc"}, f"{folder}/", max_shard_size=size)
    fbmodel.save({"w": np.ones(2)}, "other.fbm")
    fbmodel.save(scaling(2), "x.onnx", external_data=True)


@pytest.mark.parametrize(
    "command",
    [
        "run m.fbm --save three/model.safetensors",
        "run m.fbm --save one/model.safetensors.index.json",
        "convert three/model-00001-of-00003.safetensors three/model.safetensors",
        "convert three/model-00001-of-00003.safetensors three/model.safetensors.index.json",
        "convert three/model-00001-of-00003.safetensors three/model-00001-of-00003.safetensors --format npz",
        "convert other.fbm three/model-00002-of-00003.safetensors",
        "convert other.fbm x.onnx.data --format fbmodel",
    ],
)
@pytest.mark.parametrize("scheme", ["", "local://"])
def test_no_part_of_another_model_is_replaced_or_removed(cli, sets, command, scheme):
    optional("fsspec")
    words = [f"{scheme}{Path.cwd().as_posix()}/{w}" if "." in w else w for w in command.split()]
    assert "would" in refused(cli, " ".join(words))
    if words[0] == "convert" and not WINDOWS:
        cli(*words, "--allow-loss")


def test_a_shard_may_be_edited_and_outputs_may_change_their_form(cli, sets):
    cli("edit", "three/model-00002-of-00003.safetensors", "--set", "a=b")
    assert fbmodel.load("three").metadata["a"] == "b"
    for name in ("out.safetensors", "out.safetensors.index.json", "out.safetensors"):
        cli("run", "m.fbm", "--save", name)
    assert [path.name for path in Path().glob("out*")] == ["out.safetensors"]


def test_a_part_of_a_gguf_model_is_not_replaced(cli):
    writer = optional("gguf").GGUFWriter("m.gguf", "llama", split_max_tensors=1)
    for name in "ab":
        writer.add_tensor(name, np.ones(2, "f4"))
    finish(writer)
    fbmodel.save({"w": np.ones(2, "f4")}, "other.fbm")
    assert "would destroy the model m-00001" in refused(cli, "convert other.fbm m-00002-of-00002.gguf")


@pytest.mark.parametrize(
    ("command", "kept"),
    [("run m.fbm --save", "other.fbm"), ("view m.fbm -o", "x.onnx.data"), ("view m.fbm -o", "notes")],
)
def test_a_url_is_guarded_as_a_path_is(cli, sets, command, kept):
    optional("fsspec")
    optional("netron")
    Path("notes").write_text("mine")
    folder = f"local://{Path.cwd().as_posix()}"
    assert "would" in refused(cli, f"{command} {folder}/{kept}")
    for _ in range(2):
        cli(*command.split(), f"{folder}/new")


def test_an_asset_that_is_a_model_replaces_no_other_model(cli, family):
    fbmodel.save({}, "pack.fbm", assets={"base.fbm": Path("other.fbm").read_bytes()})
    assert "is a model" in refused(cli, "extract pack.fbm . --force")
    for _ in range(2):
        cli("extract", "pack.fbm", "out", "--force")


def test_what_can_be_undone_or_was_assigned_is_saved_in_place(cli):
    fbmodel.save(passes.cast(weighted(), "float16"), "m.fbm")
    for dtype in ("float32", "float16"):
        cli("convert", "m.fbm", "m.fbm", "--dtype", dtype)
    assert np.array_equal(
        fbmodel.load("m.fbm", mode="read").tensors["body"], weighted().tensors["body"].astype("f2")
    )
    model = fbmodel.load("m.fbm", mode="read").model
    model.module["head"] = np.zeros((256, 256), "f2")
    fbmodel.save(model, "m.fbm")
    assert not fbmodel.load("m.fbm").tensors["head"].any()


@pytest.mark.parametrize(
    "command",
    [
        "run m.fbm --save graph.fbm",
        "run m.fbm --save weights.fbm",
        "run m.fbm --save weights.npz",
        "run m.fbm --save x.onnx.data",
        "run m.fbm -i x=x.npy --output y --save x.npy",
        "view m.fbm -o x.onnx.data",
        "view m.fbm graph.fbm -o x.onnx.data",
        "view m.fbm -o config.json",
        "sign m.fbm --key key",
        "extract packed.fbm . weights.fbm --force",
        "extract packed.fbm . x.onnx.data --force",
        "convert m.fbm x.onnx.data",
        "edit m.fbm --set a=b -o x.onnx.data",
    ],
)
def test_another_model_is_not_replaced_by_something_else(cli, network, command):
    optional("onnxruntime")
    optional("netron")
    key_pair(Path())
    fbmodel.save(scaling(2), "graph.fbm")
    fbmodel.save(scaling(2), "x.onnx", external_data=True)
    for name in ("weights.fbm", "weights.npz", "m.fbm.sig"):
        fbmodel.save({"w": np.ones(2)}, name)
    fbmodel.save({}, "packed.fbm", assets={"weights.fbm": b"text", "x.onnx.data": b"text"})
    np.save("x.npy", np.ones((1, 3), "f4"))
    Path("config.json").write_text("{}")
    assert "would" in refused(cli, command)


@pytest.mark.parametrize(
    "command",
    [
        "run m.fbm --save out.npz",
        "run m.fbm --save out",
        "run m.fbm --output y --save out",
        "run m.fbm --output y --save out.npy",
        "view m.fbm -o out",
    ],
)
def test_an_output_replaces_an_earlier_one(cli, network, command):
    optional("onnxruntime")
    optional("netron")
    (output := Path(command.split()[-1])).touch()
    cli(*command.split())
    first = output.stat()
    cli(*command.split())
    assert first.st_size
    assert not os.path.samestat(first, output.stat())


@posix
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("m.fbm", "edit {} --set a=b"),
        ("m.safetensors", "edit {} --set a=b"),
        ("m.onnx", "edit {} --set a=b"),
        ("m.onnx", "convert new.fbm {} --external-data"),
        ("m.fbm", "convert new.fbm {} --base hub/snapshots/one/base.fbm"),
    ],
)
def test_a_blob_of_the_hubs_cache_stays(cli, name, command):
    optional("onnx")
    for folder in ("blobs", "snapshots/one", "snapshots/two"):
        os.makedirs(f"hub/{folder}")
    for link, digest in ((name, "a" * 64), ("base.fbm", "b" * 64)):
        fbmodel.save(weighted(), link, allow_loss=True)
        os.rename(link, f"hub/blobs/{digest}")
        for revision in ("one", "two"):
            os.symlink(f"../../blobs/{digest}", f"hub/snapshots/{revision}/{link}")
    fbmodel.save(weighted(1), "new.fbm", metadata={"a": "b"})
    blobs = {path: path.read_bytes() for path in Path("hub/blobs").iterdir()}
    cli(*command.format(f"hub/snapshots/one/{name}").split())
    assert "blob" in cli.error("edit", "hub/blobs/" + "a" * 64, "--set", "a=b", status=3)
    assert {path: path.read_bytes() for path in Path("hub/blobs").iterdir()} == blobs
    assert fbmodel.load(f"hub/snapshots/one/{name}").metadata["a"] == "b"
    assert "a" not in fbmodel.load(f"hub/snapshots/two/{name}").metadata


@posix
@pytest.mark.slow
def test_twelve_edits_at_once_set_every_key(cli):
    fbmodel.save({"w": np.ones(2_000_000)}, "m.fbm")
    # All wait for a pipe to close, so that they overlap however slowly they start.
    script = "import sys, fbmodel.cli.edit; print(flush=True); sys.stdin.read(); fbmodel.cli.main()"
    options = {"env": ENVIRONMENT, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    edits = [
        subprocess.Popen([COMMAND[0], "-c", script, "edit", "m.fbm", f"--set=k{n}=v"], **options)
        for n in range(12)
    ]
    for edit in edits:
        edit.stdout.readline()
    for edit in edits:
        edit.stdin.close()
    for edit in edits:
        with edit:
            edit.stdout.read()
    assert [edit.returncode for edit in edits] == [0] * 12
    assert set(fbmodel.load("m.fbm").metadata) == {f"k{n}" for n in range(12)}
    assert os.listdir() == ["m.fbm"]


def edit_in_another_process(path):
    subprocess.run([*COMMAND, "edit", path, "--set=theirs=1"], env=ENVIRONMENT, check=True)


@posix
@pytest.mark.parametrize("name", ["m.fbm", "m.safetensors"])
def test_a_loaded_model_is_saved_often_but_not_over_the_change_of_another(cli, name):
    fbmodel.save({"w": np.ones(3)}, name)
    loaded = fbmodel.load(name)
    for step, model in enumerate((loaded, loaded.model, loaded.model.replace(), loaded)):
        os.chmod(name, 0o600 + 0o40 * (step % 2))
        fbmodel.save(model, name, metadata={"step": str(step)})
    edit_in_another_process(name)
    for model in (loaded, loaded.model.replace()):
        with pytest.raises(fbmodel.SerializationError, match="was changed after this model was loaded"):
            fbmodel.save(model, name)
    assert dict(fbmodel.load(name).metadata) == {"step": "3", "theirs": "1"}
    fbmodel.save(loaded, name, allow_loss=True)
    assert not fbmodel.load(name).metadata


@posix
@pytest.mark.parametrize("verb", ["convert", "edit"])
def test_a_change_during_a_rewrite_stays_even_with_allow_loss(cli, verb):
    fbmodel.save({"w": np.ones(3)}, "m.fbm")
    once = ["m.fbm"]
    options = {
        "metadata": {"ours": "1"},
        "allow_loss": True,
        "progress": lambda *_: once and edit_in_another_process(once.pop()),
    }
    if verb == "edit":
        fbmodel.edit("m.fbm", **options)
    else:
        with pytest.raises(fbmodel.SerializationError, match="another writer changed it"):
            fbmodel.convert("m.fbm", "m.fbm", **options)
    assert set(fbmodel.load("m.fbm").metadata) == {"theirs"} | ({"ours"} if verb == "edit" else set())
    assert os.listdir() == ["m.fbm"]


WRITING = [
    "convert m.fbm out/deep/m.fbm",
    "convert m.fbm out/m.onnx --external-data --allow-loss",
    "convert m.fbm out/m.safetensors.index.json --allow-loss",
    "convert m.fbm out/m.gguf --allow-loss",
    "convert m.fbm out/ --allow-loss",
    "convert public.fbm out/tuned.fbm --base m.fbm",
    "edit m.fbm --set a=b -o out/m.fbm",
    "extract m.fbm out/assets",
    "run m.fbm --save out/y.npz",
    "run m.fbm --output y --save out/y.npy",
    "view m.fbm -o out/m.html",
]


@pytest.fixture
def writes(cli):
    """Runs a command, and gives the files that it made."""
    optional("onnxruntime")
    optional("netron")
    umask = os.umask(0o022)
    fbmodel.save(weighted(), "m.fbm", assets={"config.json": b"{}", "sub/config.json": b"{}"})
    fbmodel.save(weighted(1), "public.fbm")

    def run(command):
        if command.startswith("run"):
            os.mkdir("out")
        before = files()
        cli(*command.split())
        made = files().keys() - before.keys()
        assert made
        return made

    yield run
    os.umask(umask)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@posix
@pytest.mark.parametrize("command", [*WRITING, "sign m.fbm --key key"])
def test_a_command_syncs_its_files_and_the_folders_that_name_them(writes, monkeypatch, command):
    key_pair(Path())
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), fsync(file)))
    for path in writes(command):
        places = [path, *path.parents][: 2 if command.startswith("run") else None]
        assert [place for place in places if place.stat().st_ino not in synced] == []


@posix
@pytest.mark.parametrize("command", WRITING)
def test_a_derived_file_is_as_private_as_its_source(writes, command):
    os.chmod("m.fbm", 0o600)
    assert {mode(path) for path in writes(command)} == {0o600}


@posix
@pytest.mark.parametrize(("source", "copy"), [(0o640, 0o640), (0o400, 0o600), (0o444, 0o644), (0o777, 0o644)])
def test_a_copy_is_open_to_the_readers_of_its_source(writes, cli, source, copy):
    os.chmod("m.fbm", source)
    for target in ("new.fbm", "public.fbm"):
        cli("convert", "m.fbm", target)
        assert mode(target) == copy
    cli("edit", "m.fbm", "--set", "a=b")
    assert mode("m.fbm") == source


@pytest.mark.skipif(WINDOWS or os.geteuid() != 0, reason="only root can choose any group")
def test_the_rights_of_one_group_do_not_go_to_another(writes):
    os.chown("m.fbm", -1, 5678)
    os.chmod("m.fbm", 0o640)
    assert [mode(path) for path in writes("convert m.fbm new.fbm")] == [0o600]


@posix
@pytest.mark.parametrize("private", ["hub", "hub/model.safetensors", "hub/config.json"])
def test_any_private_part_of_a_folder_counts(writes, cli, private):
    cli("convert", "m.fbm", "hub/", "--allow-loss")
    os.chmod(private, 0o700)
    assert [mode(path) for path in writes("convert hub new.fbm")] == [0o600]
    cli("convert", "new.fbm", "again/")
    assert mode("again") == 0o700


def with_body_of(giver, taker):
    taker.module["body"] = giver.tensors["body"]
    return taker


@posix
@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    "derived",
    [
        lambda loaded: loaded,
        lambda loaded: passes.quantize(loaded.model, "int8"),
        lambda loaded: with_body_of(loaded, fbmodel.load("public.fbm")),
        lambda loaded: loaded.module,
        lambda loaded: loaded.tensors,
        lambda loaded: {"part": loaded.tensors["body"][3:].T, "new": np.ones(2)},
    ],
)
def test_what_python_derives_is_as_private(writes, derived, verify):
    os.chmod("m.fbm", 0o600)
    fbmodel.save(derived(fbmodel.load("m.fbm", verify=verify)), "new.fbm")
    assert mode("new.fbm") == 0o600


@posix
def test_a_whole_copy_of_an_overlay_is_as_private_as_its_base(writes):
    fbmodel.save(weighted(1), "tuned.fbm", base="m.fbm")
    os.chmod("m.fbm", 0o600)
    assert [mode(path) for path in writes("convert tuned.fbm new.fbm")] == [0o600]


@posix
def test_a_cache_entry_is_as_private(writes, cli):
    os.chmod("m.fbm", 0o600)
    assert mode(cli.json("prepare", "m.fbm")[0]["entry"]) == 0o600


@posix
@pytest.mark.slow
def test_a_build_is_as_private_as_its_checkpoint_and_is_synced(writes, monkeypatch):
    optional("transformers")
    from tests.transformers.checkpoints import save_checkpoint

    save_checkpoint(Path("checkpoint"), "bert", "")
    os.chmod("checkpoint/model.safetensors", 0o600)
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), fsync(file)))
    [built] = writes("build checkpoint built.fbm")
    assert mode(built) == 0o600
    assert {built.stat().st_ino, Path().stat().st_ino} <= synced
