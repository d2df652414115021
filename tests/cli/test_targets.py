"""What a command writes never destroys its model, and never mixes with its report."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from tests.cli.test_main import COMMAND, ENVIRONMENT
from tests.formats.test_gguf import finish
from tests.serving.models import scaling
from tests.support import optional


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def models(cli, network):
    os.mkdir("hub")
    for name in "ab":
        fbmodel.save({name: np.ones(2)}, f"hub/{name}.safetensors")
    shards = {name: f"{name}.safetensors" for name in "ab"}
    Path("hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    Path("hub/config.json").write_text("{}")
    np.save("w.npy", np.ones(2))
    fbmodel.save({"w": np.ones(2)}, "blob", format="safetensors")
    fbmodel.save({}, "packed.fbm", assets={"packed.fbm": b"something else"})
    os.symlink(network, "link.fbm")


@pytest.mark.parametrize(
    "command",
    [
        "convert hub/model.safetensors.index.json hub/model.safetensors.index.json --format npz",
        "convert hub/model.safetensors.index.json hub/a.safetensors",
        "convert hub hub/../hub/b.safetensors --allow-loss",
        "convert hub hub/config.json",
        "convert w.npy w.npy",
        "convert blob blob",
        "edit hub/model.safetensors.index.json --set a=b -o hub/a.safetensors",
        "run m.fbm --save m.fbm",
        "run m.fbm --save link.fbm",
        "extract packed.fbm . --force",
    ],
)
def test_a_model_is_not_replaced_by_something_else(cli, models, command):
    before = files()
    assert "would" in cli.error(*command.split(), status=5)
    assert files() == before


def test_external_data_is_not_replaced(cli):
    optional("onnxruntime")
    fbmodel.save(scaling(2), "m.onnx", external_data=True)
    before = files()
    cli.error("convert", "m.onnx", "m.onnx.data", status=5)
    cli.error("run", "m.onnx", "--save", "m.onnx.data", status=5)
    assert files() == before


def test_the_second_of_two_gguf_parts_is_not_replaced(cli):
    writer = optional("gguf").GGUFWriter("m.gguf", "llama", split_max_tensors=1)
    for name in "ab":
        writer.add_tensor(name, np.ones(2, "f4"))
    finish(writer)
    before = files()
    assert "would" in cli.error("convert", "m-00001-of-00002.gguf", "m-00002-of-00002.gguf", status=5)
    assert files() == before


def test_a_model_is_not_appended_to_itself(network):
    before = files()
    with open(network, "ab") as own:
        command = [*COMMAND, "convert", network, "/dev/stdout"]
        assert subprocess.run(command, env=ENVIRONMENT, stdout=own, check=False).returncode == 5
    assert files() == before


def test_an_edit_that_names_its_own_file_keeps_the_format(models):
    fbmodel.edit("blob", metadata={"a": "b"}, output="blob")
    assert (fbmodel.identify("blob").kind, fbmodel.load("blob").metadata["a"]) == ("safetensors", "b")


def test_a_model_may_replace_itself(cli, models):
    cli("convert", "m.fbm", "link.fbm", "--outputs", "z", "--allow-loss")
    assert fbmodel.load("m.fbm").output_var_list[0].name == "z"
    cli("convert", "blob", "blob", "--format", "fbmodel")
    assert fbmodel.identify("blob").kind == "fbmodel"
    Path("only.json").write_text(
        json.dumps({"weight_map": {"a": "hub/a.safetensors"}, "metadata": {"k": "v"}})
    )
    cli("convert", "only.json", "hub/a.safetensors")
    assert fbmodel.load("hub/a.safetensors").metadata["k"] == "v"


@pytest.mark.parametrize("target", ["/dev/stdout", "/dev/fd/1"])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_stdout_gets_the_model_and_nothing_else(network, target, flags):
    command, model = [*COMMAND, "convert", network, target, *flags], Path(network).read_bytes()
    piped = subprocess.run(command, env=ENVIRONMENT, capture_output=True, check=True)
    assert (piped.stdout, target.encode() in piped.stderr) == (model, True)
    Path("log").write_bytes(b"earlier\n")
    with open("log", "ab") as log:
        subprocess.run(command, env=ENVIRONMENT, stdout=log, stderr=log, check=True)
    assert Path("log").read_bytes() == b"earlier\n" + model


def test_edit_and_run_write_to_stdout_alike(network):
    optional("onnxruntime")
    edited = subprocess.check_output(
        [*COMMAND, "edit", network, "--set=a=b", "-o/dev/stdout"], env=ENVIRONMENT
    )
    outputs = subprocess.check_output([*COMMAND, "run", network, "--save", "/dev/stdout"], env=ENVIRONMENT)
    for content in (edited, outputs):
        fbmodel.verify(content)
    assert (fbmodel.load(edited).metadata["a"], list(fbmodel.load(outputs).tensors)) == ("b", ["y", "z"])


def test_run_checks_the_weights_and_the_inputs(cli, network):
    optional("onnxruntime")
    x = np.full((1, 3), 7, "f4")
    np.savez("x.npz", x=x)
    Path("x.npz").write_bytes(Path("x.npz").read_bytes().replace(x.tobytes(), (x + 1).tobytes()))
    assert "checksum" in cli.error("run", network, "-i", "x.npz", status=4)
    weight = fbmodel.load(network, mode="read").tensors["fc.weight"]
    Path(network).write_bytes(Path(network).read_bytes().replace(weight.tobytes(), (-weight).tobytes()))
    assert "'fc.weight' does not match its checksum" in cli.error("run", network, status=4)
