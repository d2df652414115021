import numpy as np
import pytest

import fbmodel
from fbmodel import ExecutionError, ValidationError
from fbmodel.interop.engine import engine
from tests.support import optional

torch = optional("torch")
onnx = optional("onnx")
optional("onnxscript")
nn, Dim = torch.nn, torch.export.Dim
pytestmark = pytest.mark.slow
ROWS = {0: "rows"}


class One(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Two(One):
    def forward(self, x, y):
        return self.function(x, y)


def doubled_if(condition):
    return One(lambda x: x * 2 if condition(x.shape[0]) else x)


def rows(count):
    return torch.rand(count, 3) + 1


def captured(module, count=4, axes=ROWS):
    return fbmodel.torch.capture(module, rows(count), dynamic_shapes=(axes,))


def guards(model):
    graphs = fbmodel.ir.model.top_graphs(model)
    return [node.name for graph in graphs for node in graph.nodes if node.name]


def assert_holds_only(model, module, right, wrong, rule, **options):
    run = fbmodel.compile(model, **options).run
    for x in map(rows, right):
        [result] = run({"x": x.numpy()}).values()
        np.testing.assert_allclose(result, module(x).detach(), rtol=1e-5, atol=1e-5, strict=True)
    for x in map(rows, wrong):
        with pytest.raises(ExecutionError, match="the graph was traced for sizes where") as caught:
            run({"x": x.numpy()})
        assert rule in str(caught.value)


@pytest.mark.parametrize("axis", ["rows", Dim("rows", max=8), Dim("rows"), Dim.AUTO])
def test_a_branch_on_a_size_is_refused_beyond_its_bound(axis):
    module = doubled_if(lambda n: n > 8)
    model = captured(module, axes={0: axis})
    message = "where x.shape[0] <= 8, which does not hold for these inputs (x ["
    assert_holds_only(model, module, [0, 1, 8], [9, 20], message)
    assert len(guards(model)) == 1


def checked(x):
    torch._check(x.shape[0] != 6)
    return x + 1


@pytest.mark.parametrize(
    ("module", "right", "wrong", "rule"),
    [
        (doubled_if(lambda n: n < 3), [3, 50], [0, 2], "x.shape[0] >= 3"),
        (doubled_if(lambda n: n > 1), [2, 9], [0, 1], "x.shape[0] > 1"),
        (doubled_if(lambda n: n == 1), [0, 2], [1], "x.shape[0] != 1"),
        (doubled_if(lambda n: not n), [1, 2], [0], "x.shape[0] != 0"),
        (doubled_if(lambda n: n % 2), [0, 6], [1, 7], "% 2"),
        (doubled_if(lambda n: n / 3 > 2.5), [1, 7], [8], "2.5"),
        (doubled_if(lambda n: 12 % n), [1, 6], [5], "12 %"),
        (doubled_if(lambda n: n * n > 30), [5], [6], "30"),
        (One(lambda x: x * torch.tensor(2.0 if x.shape[0] > 1 else 3.0)), [2], [1], "x.shape[0] > 1"),
        (One(lambda x: torch.from_numpy(x.numpy() * (2 if x.shape[0] == 1 else 3))), [2], [1], "!= 1"),
        (One(checked), [5, 7], [6], "x.shape[0] != 6"),
        (One(lambda x: x.split(3)[-1]), [4, 6], [3, 7], "// 3"),
        (One(lambda x: x.squeeze().sum(0)), [2, 5], [1], "x.shape[0] != 1"),
        (One(lambda x: x.squeeze()), [1, 5], [], ""),
        (One(lambda x: x.squeeze(0)), [0, 1, 5], [], ""),
        (One(lambda x: x.squeeze(-1) * 2), [1, 5], [], ""),
        (One(lambda x: x[:, None].squeeze((0, 1, 2))), [1, 5], [], ""),
        (One(lambda x: x.squeeze(0).sum(0)), [2, 5], [1], "x.shape[0] != 1"),
        (One(lambda x: x[:, None].squeeze((0, 1)).sum(0)), [2, 5], [1], "x.shape[0] != 1"),
        (One(lambda x: x.reshape(-1) * (2 if x.shape[0] > 8 else 1)), [8], [9], "<= 8"),
        (One(lambda x: torch.ones(4).view(2, 2) * (2 if x.shape[0] > 8 else 1)), [8], [9], "<= 8"),
        (One(lambda x: torch.tensor(2 if x.shape[0] > 8 else 1)), [8], [9], "<= 8"),
        (One(lambda x: x * len(x) if len(x) == 1 else x), [2], [1], "x.shape[0] != 1"),
    ],
)
def test_each_kind_of_condition(module, right, wrong, rule):
    model = captured(module)
    assert_holds_only(model, module, right, wrong, rule)
    onnx.checker.check_model(fbmodel.export_onnx(model), full_check=True)


def test_division_of_a_negative_size_rounds_down():
    def numbers(n):
        return -(-n // 3), (n - 6) // 4, n // -3, 7 // (n - 30), -n // -3, -n % 3, n % -3, (n - 6) % (n + 1)

    module = One(lambda x: torch.stack([x * number for number in numbers(x.shape[0])]))
    assert_holds_only(captured(module), module, [1, 2, 3, 4, 5, 20], [], "")


def test_division_of_a_negative_argument_rounds_down():
    module = Two(lambda x, y: x * ((y + 1) // 3))
    model = fbmodel.torch.capture(module, (torch.ones(1), 4), dynamic_shapes=(None, Dim.DYNAMIC))
    assert fbmodel.compile(model).run({"x": [1.0], "y": -5})["output"] == -2


def test_division_of_a_size_that_is_never_negative_is_one_node():
    model = captured(One(lambda x: x * ((x.shape[0] + 3 - 1) // 3) * (x.numel() // x.shape[0])))
    assert "Mod" not in {node.op_type for node in model.graph.nodes}


def changed_copy(x):
    return x.T.contiguous().add_(1).sum(0) + x.sum(1)


def changed_original(x):
    x = x + 1
    copy = x.T.reshape(-1)
    x[:, 0] = 0
    return copy


def changed_copy_at_any_size(x):
    return x[:, ::2].contiguous().add_(1) + x[:, :2]


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (changed_copy, [2, 5], [1]),
        (changed_original, [2, 5], [1]),
        (changed_copy_at_any_size, [1, 5], []),
        (lambda x: (x + 1).T.contiguous().relu_(), [1, 5], []),
    ],
)
def test_a_change_in_place_to_what_is_no_copy_at_one_row(function, right, wrong):
    module = One(function)
    assert_holds_only(captured(module), module, right, wrong, "x.shape[0] != 1")


def test_an_example_of_one_row_that_takes_a_branch_of_its_own():
    module = doubled_if(lambda n: n > 1)
    assert_holds_only(captured(module, 1), module, [0, 1], [2], "x.shape[0] <= 1")


def test_an_example_of_one_row_ties_no_operator_to_one_row():
    module, axes = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), {0: "batch"}
    model, x = fbmodel.torch.capture(module, torch.rand(1, 3, 4), dynamic_shapes=(axes,)), torch.rand(5, 3, 4)
    assert guards(model) == []
    np.testing.assert_allclose(
        fbmodel.compile(model).run({"src": x})["output"], module(x).detach(), atol=1e-5
    )


def test_a_question_about_1_that_changes_nothing_leaves_no_guard():
    transformers = optional("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes))
    ids = torch.randint(0, 50, (2, 5))
    model = fbmodel.torch.capture(module.eval(), ids, dynamic_shapes=({0: "batch", 1: "length"},))
    assert guards(model) == []
    found = fbmodel.compile(model).run({"input_ids": ids[:1, :1]})["logits"]
    np.testing.assert_allclose(found, module(ids[:1, :1]).logits.detach(), atol=1e-5)


def test_a_condition_that_no_graph_can_check_is_refused_at_capture():
    with pytest.raises(ValidationError, match=r"holds only if .*x\.shape\[0\].*cannot check"):
        captured(doubled_if(lambda n: torch._sym_sin(n) > 0))


def test_no_guard_where_only_operators_ask_about_0_and_1():
    layers = nn.Sequential(nn.Linear(3, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)).eval()
    module = One(nn.Sequential(layers, One(lambda x: x[:2, :6] / x[:2].shape[0]))).eval()
    model = fbmodel.torch.capture(module, torch.rand(3, 5, 3), dynamic_shapes=({0: "batch", 1: "length"},))
    assert guards(model) == []
    x = torch.rand(1, 1, 3)
    np.testing.assert_allclose(fbmodel.compile(model).run({"x": x})["output"], module(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "axes", "example", "right", "wrong", "rule"),
    [
        (lambda x, y: x.sum() + y.sum() * (x.shape[0] == y.shape[0] and 2), "m", 4, 5, 6, "y.shape[0]"),
        (lambda x, y: x.sum() + (y.sum() if 2 * x.shape[0] == y.shape[0] else 0), "m", 8, 10, 12, "2*x"),
        (lambda x, y: x.sum() + (y.sum() if x.shape[0] < y.shape[0] else 0), "m", 8, 6, 5, "y.shape[0]"),
        (lambda x, y: x.sum() + y.sum() / y.shape[0], "rows", 4, 5, 1, "x.shape[0] == y.shape[0]"),
    ],
)
def test_conditions_between_axes(function, axes, example, right, wrong, rule):
    model = fbmodel.torch.capture(Two(function), (rows(4), rows(example)), dynamic_shapes=(ROWS, {0: axes}))
    run, x, y = fbmodel.compile(model).run, rows(5), rows(right)
    assert run({"x": x, "y": y})["output"] == pytest.approx(function(x, y).item())
    with pytest.raises(ExecutionError, match="traced for sizes") as caught:
        run({"x": x, "y": rows(wrong)})
    assert rule in str(caught.value)


def few_large(x):
    large = x[x > 5]
    torch._check(large.shape[0] < 3)
    return large * 2 if large.shape[0] < 3 else large


def small_total(x):
    torch._check(x.sum().long().item() < 30)
    return x * 2


@pytest.mark.parametrize("function", [few_large, small_total])
@pytest.mark.parametrize("is_program", [False, True])
def test_a_check_on_a_number_that_comes_from_the_data(function, is_program):
    module, x = One(One(function)), torch.tensor([[9.0, 1, 1]])
    model = fbmodel.torch.capture(*([torch.export.export(module, (x,))] if is_program else [module, x]))
    run = fbmodel.compile(model).run
    assert run({"x": x})["output"].tolist() == function(x).tolist()
    with pytest.raises(ExecutionError, match=r"traced for sizes where .* < 3"):
        run({"x": x * 9})


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.inner = nn.Linear(3, 3), doubled_if(lambda n: n > 8)

    def forward(self, x):
        return self.inner(self.linear(torch.cat([x, x])))


def test_a_submodule_checks_what_its_own_code_relied_on_and_no_more():
    module = Stack()
    model = captured(module, 3)
    assert_holds_only(model, module, [1, 4], [5], "x.shape[0] <= 4")
    assert_holds_only(model, module.inner, [1, 8], [9], "<= 8", method="inner.forward")
    assert fbmodel.compile(model, method="linear.forward").run({"input": rows(20)})["output"].shape == (20, 3)


def test_each_method_has_its_own_bounds_and_a_state_that_outgrows_one_is_kept():
    class Memory(nn.Module):
        def step(self, x, past):
            present = torch.cat([past, x])
            return {"y": present.sum() if present.shape[0] <= 5 else present.mean(), "present": present}

        def plain(self, x):
            return x + 1

    step = {"args": (rows(2), rows(3)), "dynamic_shapes": (ROWS, {0: "past"}), "state": {"past": "present"}}
    plain = {"args": (rows(2),), "dynamic_shapes": (ROWS,)}
    model = fbmodel.torch.capture(Memory(), methods={"step": step, "plain": plain})
    assert fbmodel.compile(model, method="plain").run({"x": rows(9)})["output"].shape == (9, 3)
    sequence, x = fbmodel.compile(model, method="step").start(), np.ones((2, 3), "f4")
    assert [sequence.run({"x": x})["y"] for _ in range(2)] == [6, 12]
    with pytest.raises(ExecutionError, match="<= 5"):
        sequence.run({"x": x})
    assert sequence.run({"x": x[:1]})["y"] == 15


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_exported_program_keeps_its_conditions(tmp_path, is_loaded):
    module = doubled_if(lambda n: n > 8 or n == 6)
    program = torch.export.export(module, (rows(4),), dynamic_shapes=({0: Dim.DYNAMIC},))
    if is_loaded:
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    assert_holds_only(fbmodel.torch.capture(program), module, [1, 8], [6, 9], "x.shape[0]")


@pytest.fixture(scope="module")
def bounded():
    return captured(nn.Sequential(One(nn.Linear(3, 64)), nn.Linear(64, 64), doubled_if(lambda n: n > 8)))


@pytest.mark.parametrize(
    "change",
    [
        fbmodel.passes.prune,
        fbmodel.passes.optimize_for_inference,
        lambda model: fbmodel.passes.quantize(model, "int8"),
        lambda model: fbmodel.passes.cast(model, "float16"),
    ],
)
@pytest.mark.parametrize("prepare", [False, True])
def test_a_guard_outlasts_passes_and_plans(bounded, tmp_path, change, prepare):
    fbmodel.save(change(bounded), tmp_path / "m.fbm", prepare=prepare)
    fbmodel.verify(tmp_path / "m.fbm")
    run = fbmodel.compile(tmp_path / "m.fbm").run
    assert run({"input": rows(8)})["output"].shape == (8, 64)
    with pytest.raises(ExecutionError, match=r"where \w+\.shape\[0\] <= 8, which"):
        run({"input": rows(20)})


def test_a_guard_stays_when_an_inner_value_is_chosen(bounded):
    inner = next(node for node in fbmodel.passes.prune(bounded).graph.nodes if node.op_type == "Gemm")
    with pytest.raises(ExecutionError, match="<= 8"):
        fbmodel.compile(bounded, outputs=inner.outputs).run({"input": rows(20)})


def test_an_onnx_export_refuses_too(bounded):
    exported = fbmodel.export_onnx(bounded)
    assert {node.domain for node in exported.graph.node} == {""}
    session = engine().InferenceSession(exported.SerializeToString())
    assert session.run(None, {"input": rows(8).numpy()})[0].shape == (8, 64)
    with pytest.raises(Exception, match=r"shape\[0\] <= 8"):
        session.run(None, {"input": rows(20).numpy()})


def test_a_submodule_checks_a_size_that_it_is_passed():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.count = nn.ReLU(), One(lambda n: torch.arange(n) * (2 if n > 8 else 1))
            self.both = One(lambda x: self.count(x.shape[0]) + 1)
            self.both.count = self.count

        def forward(self, x):
            return self.both(self.act(x))

    model = captured(module := Outer())
    assert_holds_only(model, module, [1, 8], [9], "<= 8")
    assert_holds_only(model, module.both, [8], [9], "<= 8", method="both.forward")
    count = fbmodel.compile(model, method="count.forward").run
    assert count({"x": 2})["output"].tolist() == [0, 1]
    with pytest.raises(ExecutionError, match="x <= 8"):
        count({"x": 9})
