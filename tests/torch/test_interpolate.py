import math

import numpy as np
import pytest

import fbmodel
from fbmodel.passes import optimize_for_inference, substitute_calls
from tests.models import saved
from tests.support import optional

torch = optional("torch")
onnx = optional("onnx")
optional("onnxscript")
nn = torch.nn
interpolate = nn.functional.interpolate
INTERPOLATE = "torch.nn.functional.interpolate"


def nodes(graph, op_type):
    return [node for nested in graph.walk() for node in nested.nodes if node.op_type == op_type]


def without_the_rule(model):
    return substitute_calls(model, substitutions={INTERPOLATE: None})


def assert_matches(model, module, inputs, tolerance=2e-5):
    loaded = fbmodel.load(saved(model))
    results = loaded.graph_compile(threads=1).run({name: tensor.numpy() for name, tensor in inputs.items()})
    for (name, result), expected in zip(results.items(), module(**inputs), strict=True):
        np.testing.assert_allclose(result, expected.detach(), atol=tolerance, strict=True, err_msg=name)


class Cases(nn.Module):
    """Each case is the name of an input and the options for it. `size="like"` is the size of `like`."""

    def __init__(self, *cases):
        super().__init__()
        self.cases = cases

    def forward(self, **inputs):
        results = []
        for name, options in self.cases:
            if options.get("size") == "like":
                options = options | {"size": inputs["like"].shape[2 : inputs[name].dim()]}
            results.append(interpolate(inputs[name], **options))
        return results


class Merge(nn.Module):
    def forward(self, coarse, fine):
        return nn.functional.interpolate(coarse, size=fine.shape[2:], mode="bicubic") + fine


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 1)
        self.up = nn.Upsample(scale_factor=2)
        self.smooth = nn.UpsamplingBilinear2d(scale_factor=(1.5, 3))
        self.merge = Merge()

    def forward(self, x, skip):
        hidden = self.smooth(self.up(self.conv(x)))
        return self.merge(hidden, skip), interpolate(x, size=3)


def decoder_inputs(batch, height, width):
    return {"x": torch.rand(batch, 2, height, width), "skip": torch.rand(batch, 2, width + 4, height + 2)}


@pytest.fixture(scope="module")
def decoder():
    module = Decoder()
    shapes = {"x": {0: "batch", 2: "h", 3: "w"}, "skip": {0: "batch", 2: "skip_h", 3: "skip_w"}}
    return module, fbmodel.torch.capture(module, kwargs=decoder_inputs(2, 3, 4), dynamic_shapes=shapes)


def test_the_calling_module_holds_the_call(decoder):
    loaded = fbmodel.load(saved(decoder[1]))
    (call,) = nodes(loaded.module["merge.forward"].graph, "CallFunction")
    assert call.domain == "ai.fbmodel"
    assert {name: attribute.value for name, attribute in call.attributes.items()} == {
        "function": INTERPOLATE,
        "mode": "bicubic",
        "align_corners": 0,
        "antialias": 0,
        "spatial_dims": 2,
    }
    assert [name is not None for name in call.inputs] == [True, True, False]
    assert call.source_location.endswith(f"test_interpolate.py:{Merge.forward.__code__.co_firstlineno + 1}")
    (call,) = loaded.module["up.forward"].graph.nodes
    assert [name is not None for name in call.inputs] == [True, False, True]


def test_each_call_becomes_one_resize_under_its_caller(decoder):
    module, model = decoder
    assert [node.scope for node in nodes(substitute_calls(model).graph, "Resize")] == [
        "Decoder::/Upsample::up",
        "Decoder::/UpsamplingBilinear2d::smooth",
        "Decoder::/Merge::merge",
        "Decoder::",
    ]
    assert_matches(model, module, decoder_inputs(1, 7, 5))
    assert_matches(optimize_for_inference(model), module, decoder_inputs(3, 2, 6))


def test_the_onnx_export_is_plain_onnx(decoder, tmp_path):
    module, model = decoder
    fbmodel.save(model, tmp_path / "decoder.onnx")
    proto = onnx.load(tmp_path / "decoder.onnx")
    onnx.checker.check_model(proto, full_check=True)
    assert ([opset.domain for opset in proto.opset_import], list(proto.functions)) == ([""], [])
    assert_matches(fbmodel.load(tmp_path / "decoder.onnx").model, module, decoder_inputs(1, 7, 5))


def test_the_substitution_can_be_removed_or_replaced(decoder):
    module, model = decoder
    assert_matches(without_the_rule(model), module, decoder_inputs(1, 7, 5))
    custom = substitute_calls(model, substitutions={INTERPOLATE: "Mine"})
    modes = [node.attributes["mode"].value for node in nodes(custom.graph, "Mine")]
    assert modes == ["nearest", "bilinear", "bicubic", "nearest"]


def test_every_mode_and_rank_is_a_call_with_fixed_shapes():
    module = Cases(
        ("line", {"size": 7}),
        ("line", {"scale_factor": 0.7, "mode": "linear"}),  # 62 long, and 63 by a float32 factor
        ("line", {"scale_factor": 0.7}),
        ("line", {"size": 1, "mode": "linear", "align_corners": True}),
        ("line", {"scale_factor": 0.5, "mode": "nearest-exact"}),  # every position is a tie
        ("image", {"scale_factor": (0.7, 2), "mode": "bilinear"}),  # 7 high, and inferred as 6
        ("image", {"size": (1, 4), "mode": "bilinear"}),
        ("image", {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}),
        ("image", {"scale_factor": 0.5, "mode": "bilinear", "antialias": True}),
        ("image", {"size": (4, 5), "mode": "bicubic", "antialias": True}),
        ("image", {"scale_factor": 1.5, "mode": "bicubic", "align_corners": True}),
        ("image", {"size": (16, 5), "mode": "nearest-exact"}),
        ("volume", {"scale_factor": (1.5, 2, 0.5), "mode": "trilinear"}),
        ("volume", {"scale_factor": 3, "mode": "nearest-exact"}),
        ("volume", {"size": (2, 5, 7)}),
    )
    shapes = {"line": (90,), "image": (10, 7), "volume": (3, 4, 5)}
    inputs = {name: torch.rand(2, 2, *shape) for name, shape in shapes.items()}
    model = fbmodel.torch.capture(module, kwargs=inputs, opset=18)
    assert [node.op_type for node in substitute_calls(model).graph.nodes] == ["Resize"] * len(module.cases)
    for variant in (model, without_the_rule(model)):
        onnx.checker.check_model(fbmodel.export_onnx(variant), full_check=True)
        assert_matches(variant, module, inputs)


def test_dynamic_axes_keep_nearest_exact_as_a_call_only_where_no_tie_can_go_wrong():
    module = Cases(
        ("line", {"size": "like", "mode": "linear"}),
        ("line", {"scale_factor": 1.5, "mode": "linear", "align_corners": True}),
        ("image", {"scale_factor": 1.5, "recompute_scale_factor": True}),
        ("image", {"scale_factor": 0.5, "mode": "bicubic", "antialias": True}),
        ("image", {"scale_factor": (3, 0.5), "mode": "nearest-exact"}),
        ("image", {"size": "like", "mode": "nearest-exact"}),
        ("image", {"scale_factor": 1.5, "mode": "nearest-exact"}),
    )

    def inputs(line, image, like):
        return {"line": torch.rand(1, 2, line), "image": torch.rand(1, 2, *image), "like": torch.rand(like)}

    shapes = {"line": {2: "l"}, "image": {2: "h", 3: "w"}, "like": {2: "p", 3: "q"}}
    example = inputs(5, (6, 8), (1, 1, 9, 4))
    model = fbmodel.torch.capture(module, kwargs=example, dynamic_shapes=shapes, opset=23)
    assert len(nodes(model.graph, "CallFunction")) == 5
    assert_matches(model, module, example)
    assert_matches(model, module, inputs(8, (14, 9), (1, 1, 23, 1)))


def test_what_resize_cannot_do_is_no_call():
    module = Cases(
        ("image", {"size": (7, 3), "mode": "area"}),
        ("image", {"size": (23, 6), "mode": "nearest-exact"}),  # 14 to 23 has a tie that the two round apart
        ("image", {"scale_factor": 1.06, "mode": "nearest-exact"}),  # keeps the shape, and is no copy
        ("double", {"scale_factor": 2, "mode": "nearest-exact"}),
        ("double", {"scale_factor": 1.7, "mode": "linear"}),
        ("double", {"size": 4, "mode": "linear"}),
        ("double", {"size": 9, "mode": "linear", "align_corners": True}),
        ("double", {"size": 1, "mode": "linear", "align_corners": True}),
    )
    inputs = {"image": torch.rand(1, 2, 14, 6), "double": torch.rand(1, 2, 6, dtype=torch.float64)}
    model = fbmodel.torch.capture(module, kwargs=inputs)
    assert not nodes(model.graph, "CallFunction")
    assert not model.functions
    assert_matches(model, module, inputs, tolerance=1e-6)


def test_a_program_on_float16_and_uint8():
    module = Cases(
        ("half", {"scale_factor": 2, "mode": "bilinear"}),
        ("half", {"size": (3, 7)}),
        ("byte", {"scale_factor": 1.5}),
        ("byte", {"scale_factor": 2, "mode": "nearest-exact"}),
    )
    inputs = {"half": torch.rand(1, 2, 4, 5).half(), "byte": torch.randint(256, (1, 2, 4, 5)).byte()}
    model = fbmodel.torch.capture(torch.export.export(module, (), inputs))
    assert len(nodes(model.graph, "CallFunction")) == len(module.cases)
    assert_matches(model, module, inputs, tolerance=1e-3)


def test_a_call_on_a_channels_last_image():
    class ChannelsLast(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Upsample(scale_factor=(2, 3), mode="bilinear")

        def forward(self, x):
            scaled, sized = self.up(x.permute(0, 3, 1, 2).relu()), interpolate(x.permute(0, 3, 1, 2), (5, 9))
            return scaled.permute(0, 2, 3, 1), sized.permute(0, 2, 3, 1)

    module, x = ChannelsLast(), torch.randn(1, 4, 5, 3)
    model = fbmodel.torch.capture(module, x)
    assert len(nodes(substitute_calls(model).graph, "Resize")) == 2
    for variant in (model, optimize_for_inference(model), without_the_rule(model)):
        assert_matches(variant, module, {"x": x})


def test_a_linear_layer_brings_no_barrier():
    module = nn.Sequential(nn.Linear(4, 4), nn.Upsample(scale_factor=2), nn.Conv2d(3, 3, 1)).eval()
    image = torch.randn(1, 3, 4, 4)
    model = fbmodel.torch.capture(module, (image,))
    operators = [node.op_type for node in fbmodel.export_onnx(model).graph.node]
    assert (operators.count("Resize"), operators.count("Flatten")) == (1, 0)


def test_a_call_in_a_branch_of_cond():
    class Branching(nn.Module):
        def forward(self, x):
            def resized(x):
                return interpolate(x, scale_factor=2, mode="bilinear")

            return (torch.cond(x.sum() > 0, resized, lambda x: x.repeat(1, 1, 2, 2), (x,)),)

    module, x = Branching(), torch.rand(1, 2, 3, 4)
    model = fbmodel.torch.capture(module, x)
    (call,) = nodes(model.graph, "CallFunction")
    assert "test_interpolate.py:" in call.source_location
    for flat in (substitute_calls(model), without_the_rule(model)):
        (resize,) = nodes(flat.graph, "Resize")
        assert (resize.scope, resize.source_location) == ("Branching::", call.source_location)
        assert_matches(flat, module, {"x": x})
        assert_matches(flat, module, {"x": -x})


def assert_matches_at(module, shapes, dtype=torch.float32, tolerance=1e-4):
    """Captures at the first shape, with every spatial axis open. Returns the model."""
    axes = {"x": {axis: f"n{axis}" for axis in range(2, 2 + len(shapes[0]))}}
    example = {"x": torch.rand(1, 2, *shapes[0]).to(dtype)}
    model = fbmodel.torch.capture(module, kwargs=example, dynamic_shapes=axes)
    onnx.checker.check_model(fbmodel.export_onnx(model), full_check=True)
    executable, wrong = fbmodel.load(saved(model)).graph_compile(threads=1), {}
    for shape in shapes:
        x = (torch.rand(1, 2, *shape) * (255 if dtype == torch.uint8 else 1)).to(dtype)
        results = executable.run({"x": x.numpy()}).values()
        for case, (found, expected) in enumerate(zip(results, module(x=x), strict=True)):
            if found.shape != expected.shape or not np.allclose(found, expected, atol=tolerance):
                wrong.setdefault(case, []).append(shape)
    assert wrong == {}
    return model


def each(modes, *targets, **options):
    return [("x", {"mode": mode, **target, **options}) for mode in modes for target in targets]


def factors(*numbers):
    return [{"scale_factor": number} for number in numbers]


LINES = [(20,), *((n,) for n in range(4, 400))]
IMAGES = [(20, 30), *((n, n) for n in range(4, 70)), *((n, 9) for n in range(4, 200))]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_length_of_a_line(dtype):
    modes = ["linear", "nearest-exact"] + ["nearest"] * (dtype == torch.float32)
    # Where a processor has no fused multiply-add, PyTorch rounds one tie from 4 to 82 the other way.
    size = 80 if torch.backends.cpu.get_cpu_capability() == "DEFAULT" else 82
    targets = [*factors(0.7, 1 / 3, 1.06, 1.1, 2.3, 3, 41), {"size": 2}, {"size": size}]
    module = Cases(*each(modes, *targets), *each(["linear"], *factors(0.7, 1.06), align_corners=True))
    assert_matches_at(module, LINES, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_every_size_of_an_image(mode):
    cases = each([mode], *factors(0.7, 1.06, 2.05, (2, 1.06), (1.06, 1)), {"size": (46, 3)})
    assert_matches_at(Cases(*cases, *each([mode], *factors(0.7), recompute_scale_factor=True)), IMAGES)


@pytest.mark.slow
@pytest.mark.parametrize("align_corners", [False, True])
def test_every_size_with_antialiasing(align_corners):
    targets = [*factors(0.7, 1.06, (2, 1.06)), {"size": (7, 9)}, {"size": (1, 2)}]
    module = Cases(*each(["bilinear", "bicubic"], *targets, antialias=True, align_corners=align_corners))
    assert_matches_at(module, IMAGES)


@pytest.mark.slow
def test_every_size_of_a_volume_and_of_bytes():
    volumes = [(5, 6, 7), *((3, n, 10) for n in range(2, 100))]
    assert_matches_at(Cases(*each(["nearest", "trilinear"], *factors((1.1, 0.7, 2.05)))), volumes)
    module = Cases(*each(["nearest", "nearest-exact"], *factors(0.7, 1.06), {"size": (46, 3)}))
    assert_matches_at(module, IMAGES, torch.uint8)


@pytest.mark.slow
def test_fixed_shapes_at_which_resize_alone_differs():
    module = Cases(
        *each(["nearest"], {"size": (2, 82)}, *factors(1.06, 2.05, (1.06, 41))),
        *each(["bilinear", "bicubic"], *factors(1.06, (2, 1.06))),
        *each(["bilinear", "bicubic"], *factors((2, 1.06)), antialias=True),
        *each(["bilinear", "bicubic"], {"size": (5, 9)}, antialias=True, align_corners=True),
    )
    inputs = {"x": torch.rand(1, 2, 14, 6)}
    model = fbmodel.torch.capture(module, kwargs=inputs)
    assert not nodes(model.graph, "If")
    assert_matches(model, module, inputs)


@pytest.mark.slow
def test_ordinary_uses_are_one_resize_along_open_axes():
    module = Cases(*each(["nearest", "bilinear"], *factors(2, 0.5, 3)), *each(["bilinear"], {"size": (5, 9)}))
    graph = substitute_calls(assert_matches_at(module, IMAGES[:20])).graph
    assert [node.op_type for node in graph.nodes].count("Resize") == len(module.cases)
    assert {node.op_type for node in graph.nodes} == {"Resize"}


@pytest.mark.slow
def test_a_size_that_is_computed_with_a_fraction():
    class Fractions(nn.Module):
        def forward(self, x):
            n = x.shape[2]
            sizes = torch.sym_int(n * 0.7), math.floor(n / 1.1 + 1), math.ceil(n * 1.1)
            return [interpolate(x, size, mode="linear") for size in sizes]

    assert_matches_at(Fractions(), LINES)


@pytest.mark.parametrize("options", [{"mode": "bilinear"}, {"mode": "bicubic", "antialias": True}])
def test_bytes_are_refused_where_they_would_be_rounded(options):
    module, x = Cases(("x", {"size": (3, 7), **options})), torch.randint(256, (1, 2, 4, 5)).byte()
    with pytest.raises(fbmodel.ValidationError, match=r"^interpolate .* on uint8 .* x\.float\(\)"):
        fbmodel.torch.capture(module, kwargs={"x": x})


@pytest.mark.slow
def test_a_choice_at_the_run_in_a_submodule_with_one_open_axis():
    class Pyramid(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Upsample(scale_factor=(0.7, 1.3))

        def forward(self, x):
            image = x.permute(0, 3, 1, 2)
            up = self.up(image)
            return up, interpolate(up, image.shape[2:]), interpolate(image, (2, 5))

    module = Pyramid()
    model = fbmodel.torch.capture(module, torch.rand(1, 8, 10, 3), dynamic_shapes=({1: "h"},))
    assert len(nodes(model.module["up.forward"].graph, "CallFunction")) == 1
    for variant in (model, optimize_for_inference(model), without_the_rule(model)):
        for height in (4, 10, 14, 90):
            assert_matches(variant, module, {"x": torch.rand(1, height, 10, 3)})
