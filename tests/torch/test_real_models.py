import collections
import json

import numpy as np
import pytest

import fbmodel
from tests.support import hub_folder, optional

torch = optional("torch")
onnx = optional("onnx")
onnxruntime = optional("onnxruntime")
optional("onnxscript")
optional("transformers")
torch_models = optional("tools.bench.torch_models")

RUN_WITHOUT_TORCH = """
    import json, sys
    import numpy as np
    import fbmodel

    run = fbmodel.load(sys.argv[1]).graph_compile(method=sys.argv[2], threads=1)
    np.savez("outputs.npz", **run.run(dict(np.load("inputs.npz"))))
    print(json.dumps("torch" in sys.modules))
"""


def captured(name, folder):
    recipe = torch_models.RECIPES[name]
    module = recipe.load(hub_folder(recipe.repo, *torch_models.FILES))
    inputs = recipe.inputs(*recipe.example)
    fbmodel.save(fbmodel.torch.capture(module, (), inputs, recipe.dynamic_shapes), folder / "model.fbm")
    return recipe, module, folder / "model.fbm"


@pytest.fixture
def check_without_torch(python, tmp_path):
    def check(path, method, inputs, expected):
        np.savez(tmp_path / "inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
        assert json.loads(python(RUN_WITHOUT_TORCH, path, method)) is False
        outputs = np.load(tmp_path / "outputs.npz")
        assert list(outputs) == list(expected)
        for name, tensor in expected.items():
            np.testing.assert_allclose(outputs[name], tensor.numpy(), rtol=2e-6, atol=1e-4, strict=True)

    return check


@pytest.fixture
def check_model(check_without_torch, tmp_path):
    """Check what holds for every model, and return the operators that the engine would run."""

    def check(recipe, module, path):
        assert list(fbmodel.torch.state_dict(path)) == list(module.state_dict())
        inputs = recipe.inputs(*recipe.second)
        with torch.no_grad():
            check_without_torch(path, "forward", inputs, module(**inputs))

        exported, optimized = tmp_path / "model.onnx", tmp_path / "optimized.onnx"
        fbmodel.convert(path, exported, allow_loss=True, external_data=True)
        onnx.checker.check_model(exported, full_check=True)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        onnxruntime.InferenceSession(exported, options)
        return collections.Counter(
            n.op_type for n in onnx.load(optimized, load_external_data=False).graph.node
        )

    yield check
    for file in tmp_path.iterdir():
        file.unlink()


def test_resnet(check_model, tmp_path):
    operators = check_model(*captured("resnet-50", tmp_path))
    assert operators["Conv"] + operators["FusedConv"] == 53
    assert operators["BatchNormalization"] == 0


def test_distilgpt2(check_model, tmp_path):
    recipe, module, path = captured("distilgpt2", tmp_path)
    operators = check_model(recipe, module, path)
    assert (operators["FastGelu"], operators["Split"], operators["Gemm"]) == (6, 6, 24)
    tensors = fbmodel.load(path).tensors
    assert np.shares_memory(tensors["lm_head.weight"], tensors["transformer.wte.weight"])


def test_minilm_and_one_of_its_layers(check_model, check_without_torch, tmp_path):
    recipe, module, path = captured("minilm", tmp_path)
    operators = check_model(recipe, module, path)
    assert (operators["BiasGelu"], operators["SkipLayerNormalization"]) == (6, 12)

    layer = fbmodel.load(path).module["encoder.layer.3.forward"]
    assert [value.name for value in layer.arguments] == ["hidden_states", "attention_mask"]
    mask = recipe.inputs(4, 11)["attention_mask"].bool()[:, None, None, :].expand(4, 1, 11, 11)
    inputs = {"hidden_states": torch.randn(4, 11, 384), "attention_mask": mask}
    with torch.no_grad():
        expected = {"output": module.encoder.layer[3](**inputs)}
    check_without_torch(path, "encoder.layer.3.forward", inputs, expected)
