"""`verify` refuses a checkpoint that could run code in another reader. No test here unpickles one."""

import argparse
import collections
import datetime
import io
import json
import pathlib
import re
import zipfile

import numpy as np
import pytest

import fbmodel
from fbmodel import CorruptFileError, SerializationError
from fbmodel.formats.pytorch.hazards import hazards
from tests.formats.pickled import archive, legacy, tensor, text
from tests.support import optional
from tests.tuning import key_pair

COMMAND = text("true")
CALL = b"cos\nsystem\n" + COMMAND + b"\x85R"


def beside_a_weight(opcodes):
    return b"}(" + text("w") + tensor() + text("x") + opcodes + b"u"


@pytest.mark.parametrize("form", [archive, legacy])
@pytest.mark.parametrize(
    ("opcodes", "name"),
    [
        (CALL, "os.system"),
        (CALL + b"0N", "os.system"),
        (b"(" + COMMAND + b"ios\nsystem\n", "os.system"),
        (text("posix") + text("system") + b"\x93" + COMMAND + b"\x85R", "posix.system"),
        (b"c__builtin__\neval\n" + COMMAND + b"\x85R", "builtins.eval"),
        (b"ccollections\ndefaultdict\ncos\nabort\n\x85R", "os.abort"),
        (b"ctorch.nn.modules.module\ntorch.os.system\n", "torch.nn.modules.module.torch.os.system"),
        (b"ctorch.storage\n_load_from_bytes\n", "torch.storage._load_from_bytes"),
        (b"ctheirs\nNet\n)\x81", "theirs.Net"),
    ],
    ids=["called", "dropped", "INST", "STACK_GLOBAL", "eval", "passed", "through torch", "nested", "class"],
)
def test_verify_names_the_call_and_the_weights_still_convert(form, opcodes, name, tmp_path):
    checkpoint = form(beside_a_weight(opcodes))
    with pytest.raises(SerializationError, match=f"could run code.* names {re.escape(name)};"):
        fbmodel.verify(checkpoint)
    fbmodel.convert(checkpoint, tmp_path / "m.fbm")
    fbmodel.verify(tmp_path / "m.fbm")
    assert fbmodel.load(tmp_path / "m.fbm").tensors["w"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_call_among_the_facts_of_a_legacy_file_counts():
    with pytest.raises(SerializationError, match=r"os\.system"):
        fbmodel.verify(legacy(tensor()).replace(b".}.", b"." + CALL + b".", 1))


def test_a_second_pickle_cannot_hide_behind_the_first():
    with zipfile.ZipFile(file := io.BytesIO(archive(tensor())), "a") as members:
        members.writestr("m/DATA.pkl", CALL + b".")
    with pytest.raises(CorruptFileError, match=r"more than one data\.pkl"):
        fbmodel.verify(file.getvalue())


@pytest.mark.parametrize("layout", ["shards", "pipeline"])
def test_every_file_of_a_folder_counts(tmp_path, layout):
    if layout == "shards":
        name, index = "part.bin", {"pytorch_model.bin.index.json": {"weight_map": {"w": "part.bin"}}}
    else:
        name, index = "unet/model.bin", {"model_index.json": {"unet": ["diffusers", "Net"]}}
        (tmp_path / "unet").mkdir()
    (tmp_path / name).write_bytes(archive(beside_a_weight(CALL)))
    for file, content in index.items():
        (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(SerializationError, match=r"os\.system"):
        fbmodel.verify(tmp_path)


def test_it_is_not_signed(tmp_path):
    (path := tmp_path / "m.pt").write_bytes(archive(beside_a_weight(CALL)))
    with pytest.raises(SerializationError, match=r"os\.system"):
        fbmodel.sign(path, key_pair(tmp_path)[0])
    assert not (tmp_path / "m.pt.sig").exists()


def test_all_that_the_weights_only_loader_allows_is_harmless():
    optional("torch")
    assert hazards(optional("torch._weights_only_unpickler")._get_allowed_globals()) == []


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_an_ordinary_checkpoint_passes(tmp_path, protocol, zipped):
    torch = optional("torch")
    nn = torch.nn
    net = nn.Sequential(
        nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.LSTM(2, 2), nn.TransformerEncoderLayer(2, 1)
    )
    optimizer = torch.optim.AdamW(net.parameters())
    checkpoint = {
        "whole": [net, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3)],
        "states": [net.state_dict(), optimizer.state_dict(), np.random.RandomState(0).get_state()],
        "args": argparse.Namespace(out=pathlib.Path("out"), day=datetime.date(2020, 1, 1), steps=range(3)),
        "best": np.float64(0.5),
        "seen": collections.defaultdict(list),
        "version": torch.__version__,
    }
    torch.save(checkpoint, tmp_path / "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert fbmodel.verify(tmp_path / "m.pt") is None


def test_the_weights_of_a_stage_count_in_a_folder_and_as_an_asset(tmp_path):
    (stage := tmp_path / "m/2_Dense").mkdir(parents=True)
    (stage / "pytorch_model.bin").write_bytes(archive(beside_a_weight(CALL)))
    fbmodel.save({"w": np.ones(1)}, tmp_path / "m/model.safetensors")
    fbmodel.convert(tmp_path / "m", tmp_path / "m.fbm")
    for model in ("m", "m.fbm"):
        with pytest.raises(SerializationError, match=r"os\.system"):
            fbmodel.verify(tmp_path / model)
