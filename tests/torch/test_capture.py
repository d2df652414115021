import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import fbmodel
from fbmodel import EntityType, TensorType, ValidationError
from tests.support import optional

torch = optional("torch")
onnx = optional("onnx")
optional("onnxscript")
nn = torch.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.act = nn.ReLU(inplace=True)
        self.register_buffer("offset", torch.randn(4))
        self.register_buffer("cache", torch.randn(4), persistent=False)
        self.gain = torch.randn(4)
        self.stale = torch.randn(3)

    def forward(self, hidden, unused=None, *, mask):
        batch, length, _ = hidden.shape
        flat = self.act(self.linear(hidden)).reshape(batch * length, 4)
        shifted = (flat * self.gain + self.offset + self.cache).reshape(batch, length, 4)
        return shifted * mask + torch.tensor([1.0, 2.0, 3.0, 4.0]) / length


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight
        self.spare = nn.Linear(2, 2)
        self.drop = nn.Dropout(0.5)

    def forward(self, ids, mask, scale=1.0):
        hidden = self.drop(self.embed(ids))
        for block in self.blocks:
            hidden = block(hidden, ids, mask=mask[..., None])
        return {"logits": self.head(hidden) * scale, "none": None, "states": (hidden, mask)}


def net_inputs(batch, length):
    return {"ids": torch.randint(0, 9, (batch, length)), "mask": torch.rand(batch, length)}


def net_outputs(net, inputs):
    result = net(**inputs, scale=0.5)
    return result["logits"], *result["states"]


def capture_net(net):
    inputs = net_inputs(2, 3)
    axes = {0: "batch", 1: "length"}
    return fbmodel.torch.capture(
        net, (inputs["ids"],), {"scale": 0.5, "mask": inputs["mask"]}, {"mask": axes, "ids": axes}
    )


def names(values):
    return [value.name for value in values]


def callees(module, method="forward"):
    nodes = module.methods[method].graph.nodes
    calls = [node.attributes for node in nodes if node.op_type == "CallMethod"]
    return [f"{call['module'].value}.{call['method'].value}" for call in calls]


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def model(net):
    return capture_net(net)


def test_public_names():
    assert fbmodel.torch.__all__ == ["capture", "load_into", "state_dict"]


def test_runs_at_another_shape(net, model, saved, assert_runs_as):
    inputs = net_inputs(5, 7)
    assert_runs_as(saved(model), inputs, *net_outputs(net, inputs))


def test_keeps_every_name_even_tied_and_unused(net, model, saved):
    loaded = saved(model)
    extra = {f"blocks.{index}.{name}" for index in (0, 1) for name in ("cache", "gain")}
    assert set(loaded.tensors) == set(net.state_dict()) | extra
    assert list(fbmodel.torch.state_dict(loaded)) == list(net.state_dict())
    assert np.shares_memory(loaded.tensors["head.weight"], loaded.tensors["embed.weight"])
    assert np.shares_memory(model.tensors["embed.weight"], net.embed.weight.detach().numpy())


def test_linear_on_three_dimensions_keeps_its_weight(net, model):
    weights = {tensor.name: tensor for tensor in fbmodel.export_onnx(model).graph.initializer}
    found = onnx.numpy_helper.to_array(weights["blocks.1.linear.weight"])
    np.testing.assert_array_equal(found, net.blocks[1].linear.weight.detach())


def test_tree_mirrors_the_module(model):
    root = model.module
    assert [root.class_name, root["blocks"].class_name, root["blocks.0"].class_name] == [
        "Net",
        "ModuleList",
        "Block",
    ]
    assert not root["blocks"].methods
    assert not root["spare"].methods
    assert root.slot("embed.weight").entity_type is EntityType.PARAMETER
    assert root.slot("blocks.0.offset").entity_type is EntityType.ATTRIBUTE
    assert [root.slot(f"blocks.0.{name}").persistent for name in ("offset", "cache")] == [True, False]
    assert callees(root) == [f"{name}.forward" for name in ("embed", "drop", "blocks.0", "blocks.1", "head")]
    assert callees(root["blocks.0"]) == ["linear.forward", "act.forward"]


def test_signatures_follow_forward(model):
    root = model.module.methods["forward"]
    assert [(value.name, value.type) for value in root.arguments] == [
        ("ids", TensorType("int64", ("batch", "length"))),
        ("mask", TensorType("float32", ("batch", "length"))),
    ]
    assert root.output_structure == {"logits": "logits", "none": None, "states": ("states_0", "states_1")}
    assert names(root.graph.outputs) == ["logits", "states_0", "states_1"]
    block = model.module["blocks.1.forward"]
    assert names(block.arguments) == ["hidden", "mask"]
    assert block.output_structure == "output"
    assert block.graph.outputs[0].type == TensorType("float32", ("batch", "length", 4))


def test_a_submodule_runs_alone_on_its_own_weights(net, model, saved, assert_runs_as):
    inputs = {"hidden": torch.randn(3, 6, 4), "mask": torch.rand(3, 6, 1)}
    assert_runs_as(saved(model), inputs, net.blocks[1](**inputs), method="blocks.1.forward")
    _, weights = fbmodel.export_onnx(model, defer_weights=True, method="blocks.1.forward")
    assert not any(name.startswith(("blocks.0", "embed", "head")) for name in weights)


def test_every_method_exports_as_valid_onnx(model):
    paths = [path for path, slot in model.module.named_slots() if slot.entity_type is EntityType.METHOD]
    assert len(paths) == 10
    for path in paths:
        onnx.checker.check_model(fbmodel.export_onnx(model, method=path), full_check=True)


def test_nodes_have_scopes_and_locations_and_no_bulk(model):
    nodes = fbmodel.passes.substitute_calls(model).graph.nodes
    assert "Net::/Block::blocks.1/Linear::linear" in {node.scope for node in nodes}
    files = {node.source_location.rpartition(":")[0] for node in nodes}
    assert "torch/nn/modules/linear.py" in files
    assert any(file.endswith("test_capture.py") and not file.startswith("/") for file in files)
    assert not any(node.onnx_extra or node.doc_string or node.op_type == "CastLike" for node in nodes)


def test_assigning_one_of_two_tied_slots_changes_only_its_module(net, model, saved, assert_runs_as):
    loaded, inputs = saved(model), net_inputs(2, 2)
    loaded.module["head.weight"] = np.zeros((9, 4), np.float32)
    logits, *states = net_outputs(net, inputs)
    assert_runs_as(loaded, inputs, torch.zeros_like(logits), *states)


def test_training_mode_is_captured_as_eval_and_left_as_it_was(net, model, tmp_path):
    torch.manual_seed(0)
    training = Net()
    training.spare.eval()
    flags = [module.training for module in training.modules()]
    again = capture_net(training)
    assert [module.training for module in training.modules()] == flags
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in training.modules())
    fbmodel.save(model, tmp_path / "first.fbm")
    fbmodel.save(again, tmp_path / "second.fbm")
    assert (tmp_path / "first.fbm").read_bytes() == (tmp_path / "second.fbm").read_bytes()


def test_a_meta_module_is_restored_with_its_non_persistent_buffers(net, model, tmp_path):
    fbmodel.save(model, tmp_path / "net.fbm")
    with torch.device("meta"):
        empty = Net().eval()
    fbmodel.torch.load_into(empty, tmp_path / "net.fbm")
    inputs = net_inputs(2, 5)
    torch.testing.assert_close(empty(**inputs), net(**inputs), rtol=0, atol=0)
    assert empty.head.weight is empty.embed.weight


def test_exported_program(net, saved, assert_runs_as):
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    shapes = {"ids": axes, "mask": axes, "scale": None}
    kwargs = net_inputs(2, 3) | {"scale": 0.5}
    program = torch.export.export(
        net, (), kwargs, dynamic_shapes=shapes, preserve_module_call_signature=("blocks.0",)
    )
    loaded = saved(fbmodel.torch.capture(program, dynamic_shapes=shapes))
    assert set(fbmodel.torch.state_dict(loaded)) == set(net.state_dict())
    assert loaded.graph.inputs[0].type.shape == ("batch", "length")
    assert [loaded.module[path].class_name for path in ("blocks", "blocks.0")] == ["ModuleList", "Block"]
    assert names(loaded.graph.outputs) == ["logits", "states_0", "states_1"]
    inputs = net_inputs(4, 6)
    assert_runs_as(loaded, inputs, *net_outputs(net, inputs))
    hidden, mask = torch.randn(3, 6, 4), torch.rand(3, 6, 1)
    expected = net.blocks[1](hidden, mask=mask)
    assert_runs_as(loaded, {"input": hidden, "input_1": mask}, expected, method="blocks.1.forward")
    expected = net.blocks[0](hidden, mask=mask)
    assert_runs_as(loaded, {"input": hidden, "mask": mask}, expected, method="blocks.0.forward")


class ThroughNumpy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        return {"y": self.linear(torch.from_numpy(np.tanh(x.numpy())))}


def test_a_module_that_only_the_strict_tracer_can_follow(saved, assert_runs_as):
    module, x = ThroughNumpy(), torch.randn(3, 2)
    loaded = saved(fbmodel.torch.capture(module, torch.ones(3, 2)))
    assert names(loaded.graph.outputs) == ["y"]
    assert callees(loaded.module) == ["linear.forward"]
    assert_runs_as(loaded, {"x": x}, module(x)["y"])


class Apply(nn.Module):
    def forward(self, layer, x, weight):
        return layer(x) * weight


class Positions(nn.Module):
    def forward(self, length):
        return torch.arange(length)[:, None]


class Scale(nn.Module):
    def forward(self, x):
        x.mul_(2)
        return x.sum(), x.cos()


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(4, 4)
        self.left = nn.Sequential(self.shared, nn.Tanh(), nn.Sigmoid())
        self.right = nn.Sequential(nn.Identity(), self.shared)
        self.apply_to = Apply()
        self.weight = nn.Parameter(torch.randn(4))
        self.positions = Positions()
        self.scale = Scale()
        self.branch = nn.Linear(4, 4)
        self.norm = nn.LayerNorm(4)
        self.calls = 0
        self.log = []

    def forward(self, x, y):
        self.calls += 1
        self.log.append("called")
        x = self.right(self.left[:2](x)) - y
        with torch.no_grad():
            x = self.norm(self.norm(x))
        x = self.apply_to(self.shared, x, self.weight) + self.positions(x.shape[0])
        total, _ = self.scale(x)
        x = torch.cond(y.sum() > 0, self.branch, torch.sin, (x,))
        return self.norm(x[None]), total, x.shape[0], 3


@pytest.fixture(scope="module")
def tangled():
    torch.manual_seed(0)
    module, x = Tangled().eval(), torch.randn(3, 4)
    rows = {0: torch.export.Dim("rows")}
    model = fbmodel.torch.capture(module, (x, x), dynamic_shapes=(rows, rows), opset=21)
    assert (module.calls, module.log) == (0, [])
    return module, model


@pytest.mark.parametrize("sign", [1, -1])
def test_sharing_branches_and_mutation_are_faithful(tangled, saved, assert_runs_as, sign):
    module, model = tangled
    inputs = {"x": torch.randn(5, 4), "y": sign * torch.rand(5, 4)}
    with torch.no_grad():
        expected = [torch.as_tensor(result) for result in module(**inputs)]
    assert_runs_as(saved(model), inputs, *expected)
    assert model.opset_imports == {"": 21}
    onnx.checker.check_model(fbmodel.export_onnx(model), full_check=True)


def test_a_module_has_one_method_for_each_different_call(tangled, saved):
    root = saved(tangled[1]).module
    assert root["left.0"] is root["right.1"] is root["shared"]
    assert list(root["shared"].methods) == ["forward"]
    assert [call for call in callees(root) if call.startswith("norm")] == [
        "norm.forward",
        "norm.forward",
        "norm.forward@1",
    ]


def test_weights_and_sizes_that_are_passed_become_arguments(tangled, saved, assert_runs_as):
    loaded = saved(tangled[1])
    assert names(loaded.module["apply_to.forward"].arguments)[:2] == ["x", "weight"]
    assert_runs_as(loaded, {"length": 7}, torch.arange(7)[:, None], method="positions.forward")


def test_a_result_that_the_parent_ignores_is_still_returned(tangled, saved, assert_runs_as):
    x = torch.randn(2, 4)
    expected = (2 * x).sum(), (2 * x).cos(), 2 * x
    assert_runs_as(saved(tangled[1]), {"x": x}, *expected, method="scale.forward")


class Pair(NamedTuple):
    low: object
    high: object


@dataclasses.dataclass
class Report:
    pair: Pair
    handle: object


class Variadic(nn.Module):
    def forward(self, batch, *rest, **options):
        total = batch["a"] + batch["b"][0] + rest[0] + options["Extra"]
        return Report(Pair(total.min(), total[total > 0]), object())


def test_nested_and_variadic_arguments_and_results(saved, assert_runs_as):
    a, b, rest, extra = torch.randn(4, 3)
    axes = {0: "n"}
    shapes = {"batch": {"a": axes, "b": [axes]}, "rest_0": axes, "Extra": axes}
    with pytest.warns(UserWarning, match="'handle' is left out: its type, object, is no tensor"):
        model = fbmodel.torch.capture(Variadic(), ({"a": a, "b": [b]}, rest), {"Extra": extra}, shapes)
    structure = model.module["forward"].output_structure
    assert structure == {"pair": {"low": "pair_low", "high": "pair_high"}, "handle": None}
    assert {value.type.shape for value in model.graph.inputs} == {("n",)}
    inputs = dict(zip(["batch_a", "batch_b_0", "rest_0", "Extra"], torch.randn(4, 8), strict=True))
    total = sum(inputs.values())
    assert_runs_as(saved(model), inputs, total.min(), total[total > 0])


def test_a_last_argument_that_is_a_dict_is_not_taken_for_keywords():
    class Lookup(nn.Module):
        def forward(self, batch):
            return batch["x"] + 1

    assert names(fbmodel.torch.capture(Lookup(), ({"x": torch.ones(2)},)).graph.inputs) == ["batch_x"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_with_an_open_length_can_be_captured_again(saved, assert_runs_as, kind):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = kind(4, 4, batch_first=True)

        def forward(self, x):
            return self.layer(x)[0]

    for module in (Recurrent().eval(), Recurrent().eval()):
        model = fbmodel.torch.capture(module, torch.randn(2, 3, 4), dynamic_shapes={"x": {1: "time"}})
        x = torch.randn(2, 7, 4)
        assert_runs_as(saved(model), {"x": x}, module(x))


def test_recurrent_and_attention_layers_and_bfloat16(saved, assert_runs_as):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 4, batch_first=True)
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.norm = nn.GroupNorm(1, 3)
            self.table = nn.Parameter(torch.randn(4).bfloat16())

        def forward(self, x):
            return self.norm(self.layer(self.lstm(x)[0])) + self.table.float()

    module, x = Mixed().eval(), torch.randn(2, 3, 4)
    loaded = saved(fbmodel.torch.capture(module, x))
    assert_runs_as(loaded, {"x": x}, module(x))
    output, state = module.lstm(x)
    assert_runs_as(loaded, {"input": x}, output, *state, method="lstm.forward")


def test_a_language_model_with_its_cache_on_and_extra_keywords(saved, assert_runs_as):
    transformers = optional("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    module = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    )
    kwargs = {"input_ids": torch.randint(0, 50, (1, 5)), "output_hidden_states": True}
    with pytest.warns(UserWarning, match="left out: its type, DynamicCache"):
        loaded = saved(fbmodel.torch.capture(module, (), kwargs, {"input_ids": {1: "sequence"}}))
    assert list(fbmodel.torch.state_dict(loaded)) == list(module.state_dict())
    assert names(loaded.graph.outputs) == ["logits", "hidden_states_0", "hidden_states_1"]
    assert names(loaded.module["model.rotary_emb.forward"].arguments) == ["position_ids"]
    # The hooks that gather hidden states would be there twice if the trace had left its own.
    ids = torch.randint(0, 50, (1, 9))
    result = module.eval()(ids, output_hidden_states=True)
    assert_runs_as(loaded, {"input_ids": ids}, result.logits, *result.hidden_states)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps.add_(1)
        return x + self.steps


class Branchy(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Silent(nn.Module):
    def forward(self, x):
        return None


class Rotate(nn.Module):
    def __init__(self):
        super().__init__()
        self.phase = nn.Parameter(torch.randn(2, dtype=torch.complex64))

    def forward(self, x):
        return torch.view_as_real(self.phase * self.phase) + x


def test_a_changed_buffer_is_refused_and_not_changed():
    module = Counter()
    with pytest.raises(ValidationError, match="forward changes 'steps'"):
        fbmodel.torch.capture(module, torch.ones(2))
    assert module.steps == 0
    assert module.training


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Branchy, {}, "PyTorch cannot export this Branchy: .*data-dependent"),
        (Silent, {}, "returns no tensor"),
        (Rotate, {}, "'phase' is complex"),
        (lambda: nn.Linear(2, 2, device="meta"), {}, "tensor 'weight': .*meta device"),
        (lambda: nn.LazyLinear(2), {}, "tensor 'weight': .*run the module once"),
        (lambda: torch.relu, {}, "expected an nn.Module"),
        (nn.ReLU, {"opset": 13}, "opset must be from 18"),
        (nn.ReLU, {"kwargs": {"mask": 1}}, "do not fit ReLU.forward"),
        (nn.ReLU, {"dynamic_shapes": {"x": {0: "n"}}}, r"names \['x'\], but the arguments are \['input'\]"),
    ],
)
def test_refusals(make, options, message):
    with pytest.raises(ValidationError, match=message):
        fbmodel.torch.capture(make(), (torch.ones(2),), **options)
