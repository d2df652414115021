"""Only the files that belong to a model go into it."""

import os
import types

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import SerializationError, ValidationError
from tests.formats.test_file_sets import INDEX, names, save, value
from tests.formats.test_folder import ARRAYS, fill
from tests.serving.models import scaling
from tests.support import WINDOWS, optional

OWN = """config.json README.md LICENSE LICENSE-APACHE-2.0.txt NOTICE.txt USE_POLICY.md LICENSES/MIT.txt
    tokenizer.json tokenizer.model tokenizer_config.json vocab.txt merges.txt source.spm chat_template.jinja
    additional_chat_templates/tools.jinja generation_config.json adapter_config.json modules.json
    sentence_bert_config.json 1_Pooling/config.json 2_Dense/pytorch_model.bin modeling_net.py""".split()  # noqa: SIM905
PRIVATE = """credentials.json aws_config.json token id_rsa notes.txt train.py trainer_state.json license.key
    1_Pooling/secrets.json wandb/run-1/files/config.json wandb/debug.log secrets/config.json""".split()  # noqa: SIM905
links = pytest.mark.skipif(WINDOWS, reason="needs symbolic links")


@pytest.mark.parametrize("is_remote", [False, True])
def test_other_files_are_left_out_and_named(tmp_path, caplog, is_remote):
    fill(source := tmp_path / "net", OWN + PRIVATE)
    fbmodel.save(ARRAYS, source / "model.safetensors")
    if is_remote:
        memory = optional("fsspec").filesystem("memory")
        memory.put(str(source), source := f"memory://{tmp_path.name}", recursive=True)
    fbmodel.convert(source, tmp_path / "m.fbm")
    assert sorted(fbmodel.load(tmp_path / "m.fbm").assets) == sorted(OWN)
    for name in [*PRIVATE[:9], "wandb/", "secrets/"]:
        assert repr(name) in caplog.text
    if is_remote:
        memory.rm(source, recursive=True)


def test_code_that_the_settings_name_is_kept(tmp_path):
    fill(tmp_path, ["layers.py", "upload.py"])
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoModel": "net.Net"}}')
    (tmp_path / "net.py").write_text("import os\nfrom .layers import Block\n")
    fbmodel.save(ARRAYS, tmp_path / "model.safetensors")
    assert list(fbmodel.load(tmp_path).assets) == ["config.json", "layers.py", "net.py"]


@links
def test_a_link_to_something_else_is_left_out(tmp_path, caplog):
    fill(tmp_path, ["home/config.json", "net/.env", "net/LICENSE"])
    fbmodel.save(ARRAYS, tmp_path / "net/model.safetensors")
    for name, target in (
        ("config.json", "../home/config.json"),
        ("vocab.txt", ".env"),
        ("NOTICE", "LICENSE"),
    ):
        (tmp_path / "net" / name).symlink_to(target)
    assert list(fbmodel.load(tmp_path / "net").assets) == ["LICENSE", "NOTICE"]
    assert "'config.json' (a link" in caplog.text


@links
@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/00"])
def test_a_snapshot_of_the_hubs_cache(tmp_path, caplog, store):
    fill(snapshot := tmp_path / "models--a--b/snapshots/1", ["config.json", "1_Pooling/config.json"])
    save(snapshot, 1, 2)
    (tmp_path / store).mkdir(parents=True)
    for number, path in enumerate(list(snapshot.rglob("*.*"))):
        blob = path.rename(tmp_path / store / f"{number:064x}")
        path.symlink_to(os.path.relpath(blob, path.parent))
    assert (value(snapshot), len(fbmodel.load(snapshot).assets), caplog.text) == (1, 2, "")


@links
def test_parts_that_are_links_out_of_the_folder_are_refused(tmp_path):
    optional("onnx")
    (folder := tmp_path / "net").mkdir()
    save(folder, 1, 2)
    fbmodel.save(scaling(2), folder / "m.onnx", external_data=True)
    for head, part in ((INDEX, names(2)[0]), ("m.onnx", "m.onnx.data")):
        (folder / part).symlink_to((folder / part).rename(tmp_path / part))
        with pytest.raises(SerializationError, match=f"{part}.*outside its folder"):
            fbmodel.load(folder / head)


@links
def test_a_folder_of_links_to_one_model(tmp_path):
    fill(tmp_path / "v2", ["config.json"])
    save(tmp_path / "v2", 1, 2)
    (live := tmp_path / "live").mkdir()
    for path in (tmp_path / "v2").iterdir():
        (live / path.name).symlink_to(path)
    with pytest.raises(SerializationError, match="link into another folder"):
        fbmodel.save({"w": np.ones(1)}, live / INDEX)
    assert (value(live), list(fbmodel.load(live).assets)) == (1, ["config.json"])


@pytest.fixture
def fetch():
    optional("torch"), optional("transformers")
    return optional("fbmodel.transformers.checkpoint").Checkpoint.fetch


@links
def test_a_build_takes_nothing_from_outside_its_folder(tmp_path, fetch, caplog):
    fill(tmp_path, ["secret", "net/NOTICE", "net/LICENSE.key"])
    (tmp_path / "net/README.md").symlink_to("../secret")
    assert list(fetch(tmp_path / "net", None).kept_files()) == ["NOTICE"]
    assert "'README.md'" in caplog.text
    (tmp_path / "net/chat_template.jinja").symlink_to("../secret")
    with pytest.raises(ValidationError, match=r"chat_template\.jinja' is a link"):
        fetch(tmp_path / "net", None)


def test_a_build_takes_no_partial_snapshot(tmp_path, fetch, monkeypatch):
    hub = optional("huggingface_hub")
    fill(snapshot := tmp_path / "models--a--b/snapshots" / ("1" * 40), ["model.safetensors"])
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SerializationError, match="cannot list its files"):
        fetch("a/b", snapshot.name)
    files = [types.SimpleNamespace(rfilename=name) for name in ("LICENSE", "tf_model.h5")]
    monkeypatch.setattr(hub, "model_info", lambda *_, **__: types.SimpleNamespace(siblings=files))
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, name, revision: fill(snapshot, [name]))
    assert list(fetch("a/b", snapshot.name).kept_files()) == ["LICENSE"]
    assert not (snapshot / "tf_model.h5").exists()


@pytest.mark.skipif(WINDOWS, reason="needs symbolic links")
@pytest.mark.parametrize("private", [".docker/config.json", "other/config.json"])
def test_a_link_is_not_followed_below_the_folder_of_the_weights(tmp_path, private):
    (secret := tmp_path / "home" / private).parent.mkdir(parents=True)
    secret.write_text("{}")
    fbmodel.save(ARRAYS, weights := tmp_path / "home/w.safetensors")
    (folder := tmp_path / "m").mkdir()
    (folder / "model.safetensors").symlink_to(weights)
    (folder / "config.json").symlink_to(secret)
    assert not fbmodel.load(folder).assets


@pytest.mark.parametrize("name", ["license_key.txt", "tokens.txt", "20240101_Run/config.json"])
def test_a_name_that_only_resembles_a_models_is_left_out(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    fbmodel.save(ARRAYS, tmp_path / "model.safetensors")
    assert not fbmodel.load(tmp_path).assets


@pytest.mark.parametrize("journal", ["[1]", '{"../kept": STATE}'])
def test_the_journal_of_a_folder_is_not_trusted(tmp_path, journal):
    (kept := tmp_path / "kept").write_text("")
    (tmp_path / "out/.fbmodel.stage").mkdir(parents=True)
    (tmp_path / "out/.fbmodel.stage/a").write_text("")
    state = [kept.stat().st_ino, 0, kept.stat().st_mtime_ns]
    (tmp_path / "out/.fbmodel.moves").write_text(journal.replace("STATE", str(state)))
    fbmodel.save({}, path := tmp_path / "m.fbm", assets={"b": b"", ".fbmodel.moves": b""})
    with pytest.raises(ValidationError, match="fills a folder"):
        fbmodel.extract(path, tmp_path / "out")
    fbmodel.extract(path, tmp_path / "out", ["b"])
    assert (kept.exists(), os.listdir(tmp_path / "out")) == (True, ["b"])
