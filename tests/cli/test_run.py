import numpy as np
import pytest

import fbmodel
from fbmodel import SequenceType, TensorType, Value
from fbmodel.passes.sample_inputs import generate_inputs
from tests.support import hub_folder, optional

X = np.float32([[1, 2, 3], [-1, 0, 1]])
Y = [[4, 10], [4, 4]]


@pytest.fixture
def runnable(network):
    optional("onnxruntime")
    np.save("data.npy", X)
    np.savez("data.npz", x=X)
    return network


@pytest.mark.parametrize("given", ["x=data.npy", "data.npy", "data.npz", "x=data.npz"])
def test_inputs_from_files(cli, runnable, given):
    report = cli.json("run", runnable, "-i", given, "--save", "out.npz", "--threads", 1)
    assert np.load("out.npz")["y"].tolist() == Y
    assert report["inputs"][0]["generated"] is False
    assert [report["outputs"][0][key] for key in ("name", "shape", "min", "max", "mean")] == [
        "y",
        [2, 2],
        4,
        10,
        5.5,
    ]


def test_one_output_to_npy(cli, runnable):
    lines = cli.lines("run", runnable, "-i", "data.npy", "--output", "y", "--save", "y.npy")
    assert {"y float32[2, 2] min 4, max 10, mean 5.5", "[4, 10, 4, 4]"} <= set(lines)
    assert np.load("y.npy").tolist() == Y
    assert ".npz" in cli.error("run", runnable, "--save", "both.npy", status=5)


def test_generated_inputs_follow_sizes_and_seed(cli, runnable):
    first, again, other = (
        cli.json("run", runnable, "--dim", "batch=5", "--seed", n)["outputs"] for n in (1, 1, 2)
    )
    assert first[0]["shape"] == [5, 2]
    assert first == again != other


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["--dim", "bacth=2"], 6, "['batch']"),
        (["--dim", "batch=-1"], 2, "whole number"),
        (["--dim", f"batch={10**19}"], 6, "cannot make up"),
        (["-i", "typo=data.npy"], 6, "typo"),
        (["-i", "x=two.npz"], 6, "no array named 'x'"),
        (["-i", "wide.npy"], 6, "batch, 3"),
        (["-i", "data.npy", "-i", "data.npy"], 6, "more .npy files"),
        (["-i", "absent.npy"], 3, "absent.npy"),
    ],
)
def test_bad_inputs(cli, runnable, args, status, words):
    np.save("wide.npy", np.ones((2, 9), np.float32))
    np.savez("two.npz", a=X, b=X)
    assert words in cli.error("run", runnable, *args, status=status)


def test_sequence_and_string_outputs(cli):
    optional("onnxruntime")
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", [2])
    g.output(g.SequenceConstruct(x, x), "pair", SequenceType(TensorType("float32")))
    g.output(g.input("words", "string", [1]), "echo")
    fbmodel.save(g.model(), "m.fbm")
    outputs = cli.json("run", "m.fbm", "--save", "out.fbm")["outputs"]
    assert [output["name"] for output in outputs] == ["pair.0", "pair.1", "echo"]
    assert fbmodel.load("out.fbm").tensors["echo"].unpack().tolist() == outputs[2]["first_values"] == ["text"]


def test_generated_integers_suit_a_language_model():
    names = ["input_ids", "position_ids", "token_type_ids", "labels"]
    required = [Value(name, TensorType("int64", ("batch", "length"))) for name in names]
    required.append(Value("attention_mask", TensorType("int32", ("batch", "past + length"))))
    made = generate_inputs(required, {"labels": np.zeros((1, 40), int)}, {"past": 2}, seed=0)
    assert set(made["input_ids"].flat) == {0, 1}
    assert made["position_ids"].tolist() == [list(range(40))]
    assert not made["token_type_ids"].any()
    assert (made["attention_mask"].dtype, made["attention_mask"].tolist()) == (np.int32, [[1] * 42])
    with pytest.raises(fbmodel.ExecutionError, match="--input any=FILE"):
        generate_inputs([Value("any")], {}, {}, seed=0)


def test_a_real_model_from_conversion_to_answer(cli):
    optional("onnxruntime")
    source = hub_folder("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx") / "onnx/model_quantized.onnx"
    cli("convert", source, "m.fbm")
    assert cli.json("diff", source, "m.fbm")["equal_tensors"] > 100
    (output,) = cli.json("run", "m.fbm", "--dim", "sequence_length=7")["outputs"]
    assert output["shape"] == [1, 7, 384]
    assert -10 < output["min"] < 0 < output["max"] < 10
