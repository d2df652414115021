import json
import os
from pathlib import Path

import numpy as np

import fbmodel
from tests.formats.pickled import archive, tensor, text
from tests.support import optional


def test_each_model_is_reported(cli, network, damaged):
    result = cli("verify", damaged, network, status=4)
    assert result.stdout == "m.fbm: ok (structure and checksums)\n"
    assert "'w'" in result.stderr
    bad, good = cli.json("verify", damaged, network, status=4)
    assert (bad["ok"], "'w'" in bad["error"]) == (False, True)
    assert bad.keys() == good.keys()
    assert good == {"path": "m.fbm", "ok": True, "checksums": True, "unchecked_plans": {}, "error": None}


def test_it_does_not_claim_checksums_that_a_format_lacks(cli):
    np.save("w.npy", np.ones(3))
    assert cli.lines("verify", "w.npy") == ["w.npy: ok (structure only)"]


def test_it_claims_the_checksums_that_it_checked(cli, network):
    os.mkdir("folder")
    os.rename(network, "folder/m.fbm")
    np.savez("w.npz", w=np.ones(3))
    assert cli.lines("verify", "folder", "w.npz") == [
        "folder: ok (structure and checksums)",
        "w.npz: ok (structure and checksums)",
    ]


def test_checkpoints_and_shards_have_checksums_or_not(cli):
    torch = optional("torch")
    torch.save({"a": torch.ones(2)}, "zip.pt")
    torch.save({"a": torch.ones(2)}, "legacy.pt", _use_new_zipfile_serialization=False)
    fbmodel.save({"b": np.ones(2)}, "b.safetensors")
    Path("mixed.json").write_text(json.dumps({"weight_map": {"a": "zip.pt", "b": "b.safetensors"}}))
    assert cli.lines("verify", "zip.pt", "legacy.pt", "mixed.json") == [
        "zip.pt: ok (structure and checksums)",
        "legacy.pt: ok (structure only)",
        "mixed.json: ok (structure, and checksums for some of the tensors)",
    ]


def test_a_checkpoint_that_could_run_code_fails_and_inspect_says_why(cli):
    call = b"cos\nsystem\n" + text("true") + b"\x85R0"
    Path("m.pt").write_bytes(archive(call + tensor()))
    assert "names os.system;" in cli.error("verify", "m.pt", status=5)
    (report,) = cli.json("verify", "m.pt", status=5)
    assert (report["ok"], "os.system" in report["error"]) == (False, True)
    assert "unsafe could run code in torch.load: os.system" in cli.lines("inspect", "m.pt")
    assert cli.json("inspect", "m.pt")["unsafe_names"] == ["os.system"]
    cli("convert", "m.pt", "m.safetensors")
    assert cli.json("inspect", "m.safetensors")["unsafe_names"] == []
