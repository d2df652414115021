import json
import os
from pathlib import Path

import numpy as np
import pytest

import fbmodel


def test_set_and_remove(cli, network):
    Path("vocab").write_bytes(b"\0words")
    sets = ["--set", "note=a=1", "--set-json", 'tags=[1, "x"]', "--set-asset", "sub/vocab.txt=vocab"]
    report = cli.json("edit", network, *sets, "--remove", "rev", "--remove-asset", "config.json")
    edited = fbmodel.load(network)
    assert dict(edited.metadata) == {"note": "a=1", "tags": [1, "x"]}
    assert dict(edited.assets) == {"sub/vocab.txt": b"\0words"}
    assert report["content_hash"] == edited.content_hash
    assert [change["action"] for change in report["changes"]] == [
        "removed",
        "added",
        "added",
        "removed",
        "added",
    ]


def test_all_else_is_kept_to_the_byte(cli, network):
    model = fbmodel.load(network).model
    tied = np.ones(5)
    fbmodel.save(model.replace(tensors={"a": tied, "b": tied}), "e.fbm", alignment=4096)
    before = Path("e.fbm").read_bytes()
    assert "replaced metadata rev" in cli.lines("edit", "e.fbm", "--set", "rev=text")
    cli("edit", "e.fbm", "--set-json", "rev=3")
    assert Path("e.fbm").read_bytes() == before


def test_a_file_keeps_its_format_whatever_its_name(cli):
    fbmodel.save({"w": np.ones(2)}, "blob", format="safetensors")
    cli("edit", "blob", "--set", "a=b")
    edited = fbmodel.load("blob")
    assert (edited.format.value, edited.metadata["a"]) == ("safetensors", "b")


def test_a_model_of_several_files_needs_an_output(cli):
    fbmodel.save({"w": np.ones(2)}, "shard.safetensors")
    index = json.dumps({"weight_map": {"w": "shard.safetensors"}})
    Path("index.json").write_text(index)
    assert "-o" in cli.error("edit", "index.json", "--set", "a=b", status=5)
    cli("edit", "index.json", "--set", "a=b", "-o", "m.fbm")
    assert Path("index.json").read_text() == index
    assert fbmodel.load("m.fbm").metadata["a"] == "b"


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ([], 2, "nothing to do"),
        (["--set", "novalue"], 2, "KEY=TEXT"),
        (["--set-json", "a={"], 2, "a={"),
        (["--set-json", "a=" + "[" * 5000], 2, "--set-json"),
        (["--set-asset", "a=absent"], 3, "absent"),
        (["--set-asset", "../a=m.fbm"], 5, "../a"),
        (["--set", "a=b", "--remove", "rve"], 5, "'rev'"),
    ],
)
def test_a_bad_edit_changes_nothing(cli, network, args, status, words):
    before = Path(network).read_bytes()
    assert words in cli.error("edit", network, *args, status=status)
    assert Path(network).read_bytes() == before


def test_damage_gets_no_fresh_checksum(cli, damaged):
    before = Path(damaged).read_bytes()
    assert "'w'" in cli.error("edit", damaged, "--set", "a=b", status=4)
    assert Path(damaged).read_bytes() == before


@pytest.mark.skipif(os.name == "nt", reason="needs modes")
def test_a_model_is_as_private_as_a_file_that_is_put_into_it(cli):
    fbmodel.save({}, "open.fbm")
    os.close(os.open("secret.txt", os.O_CREAT, 0o600))
    cli("edit", "open.fbm", "-o", "copy.fbm", "--set-asset", "s=secret.txt")
    assert os.stat("copy.fbm").st_mode & 0o077 == 0
