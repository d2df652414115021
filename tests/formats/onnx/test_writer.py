"""Our writer does without onnx, so onnx has to read in its bytes what we meant."""

import warnings
import weakref

import numpy as np
import pytest

import fbmodel
from fbmodel import Attribute, AttributeKind, DType, Graph, Initializer, Node, TensorType, Value
from fbmodel.interop.external import is_large
from fbmodel.interop.onnx_fields import ATTRIBUTE_FIELDS
from fbmodel.interop.onnx_writer import IR_VERSIONS, for_engine
from fbmodel.ir.model import find_method
from fbmodel.ir.tensors import as_tensor, info_of, to_array
from fbmodel.passes.flatten import flat_model
from fbmodel.passes.substitute import inlined_graph
from tests.models import blocks_model, full_model, tensor_of
from tests.support import optional

onnx = optional("onnx")

from fbmodel.interop.from_onnx import program_from_proto  # noqa: E402
from fbmodel.interop.onnx_tensors import fill_tensor, tensors_in  # noqa: E402
from fbmodel.interop.to_onnx import weightless_proto  # noqa: E402
from tests.formats.onnx.compare import fields  # noqa: E402

OPSETS = {"": 21}


def drop_labels(message):
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in value if field.is_repeated else [value]:
                if field.name in ("t", "tensors"):
                    inner.ClearField("name")
                drop_labels(inner)


def parsed(graph, opsets=OPSETS, info=None, functions=(), is_external=is_large):
    """The engine's model, with its weights put back."""
    written = for_engine(graph, opsets, info, functions, is_external=is_external)
    proto, weights = onnx.load_from_string(written.graph), iter(enumerate(written.weights))
    for tensor in filter(onnx.external_data_helper.uses_external_data, tensors_in(proto)):
        position, weight = next(weights)
        entries = {entry.key: int(entry.value) for entry in tensor.external_data}
        assert entries == {"location": position, "offset": 0, "length": info_of(weight).nbytes}
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        fill_tensor(tensor, weight)
    assert next(weights, None) is None
    return proto


def read_back(proto):
    return program_from_proto(proto, None)


def flat_arguments(model, method="forward"):
    flat = flat_model(model, method, inlined_graph(model, method))
    return flat.graph, flat.opsets, model.info, flat.functions


def holding(kind, value):
    return Graph([], [], [Node("Op", (), (), {"a": Attribute(AttributeKind[kind], value)})])


def test_every_node_case():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        written = parsed(*flat_arguments(fbmodel.load(case.model.SerializeToString()).model))
        expected = onnx.load_from_string(case.model.SerializeToString())
        for proto in (written, expected):
            drop_labels(proto)
        assert fields(written) == fields(expected), case.name
    assert len(cases) >= 2228


@pytest.mark.parametrize("is_external", [is_large, lambda tensor: True])
def test_the_rich_models(is_external):
    for model, method in (blocks_model(), "forward"), (full_model(), "forward"), (full_model(), "other"):
        graph, *rest = flat_arguments(model, method)
        found = read_back(parsed(graph, *rest, is_external=is_external))[0]
        for old, new in zip(graph.walk(), found.walk(), strict=True):
            assert [str(n._replace(scope="", source_location="")) for n in old.nodes] == list(
                map(str, new.nodes)
            )
            assert {b.name for b in old.initializers} == {b.name for b in new.initializers}
            for part in ("inputs", "outputs", "value_info"):
                assert [v[:2] for v in getattr(old, part)] == [v[:2] for v in getattr(new, part)]


def test_functions():
    model = full_model()
    other = find_method(model, "other")[2].graph
    other = other.replace(
        outputs=[Value("unused")],
        initializers=[*other.initializers, Initializer("w", np.zeros(1024, "f4"))],
        value_info=[Value("w", TensorType("float32"))],
    )
    functions = [*model.functions, fbmodel.Function("f", other, "local", "v2")]
    *_, last = parsed(Graph([], []), model.opset_imports, None, functions).functions
    assert (last.name, last.domain, last.overload, last.output) == ("f", "local", "v2", ["unused"])
    assert {entry.domain: entry.version for entry in last.opset_import} == model.opset_imports
    [constant] = (node for node in last.node if node.output == ["w"])
    assert onnx.numpy_helper.to_array(constant.attribute[0].t).tobytes() == bytes(4096)
    assert last.value_info[0] == onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, None)


@pytest.mark.parametrize("is_external", [is_large, lambda tensor: True])
def test_every_dtype_and_layout(is_external):
    tensors = [as_tensor(tensor_of(dtype)) for dtype in DType if dtype.onnx]
    tensors += [np.zeros((0, 300), "u1"), np.array(3.0), np.arange(6, dtype=">i4").reshape(2, 3).T]
    tensors += [fbmodel.LazyTensor("float32", (2,), lambda: np.ones(2, "f4"))]
    bound = [Initializer(f"t{position}", tensor) for position, tensor in enumerate(tensors)]
    found = parsed(Graph([], [], initializers=bound), is_external=is_external).graph.initializer
    for tensor, proto in zip(tensors, found, strict=True):
        assert proto.data_type == info_of(tensor).dtype.onnx
        assert str(onnx.numpy_helper.to_array(proto).tolist()) == str(to_array(tensor).tolist())


def test_only_the_main_graphs_weights_are_external():
    inner = Graph([], [], initializers=[Initializer("inner", np.zeros(1024, "f4"))])
    graph = holding("GRAPH", inner).replace(initializers=[Initializer("outer", np.ones(1024, "f4"))])
    assert len(for_engine(graph, OPSETS, is_external=is_large).weights) == 1
    assert not for_engine(graph, OPSETS).weights


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("INTS", (0, 127, 128, 16383, 16384, -1, 2**63 - 1, -(2**63), np.int32(5))),
        ("FLOATS", (0.1, -0.0, 1e300, -1e300, 1e-300, float("nan"), float("inf"), 2, np.float16(1.5))),
        ("STRINGS", ("", "naïve", b"\xff", *("x" * size for size in (127, 128, 20_000)))),
        *((kind, ()) for kind in ("INTS", "FLOATS", "STRINGS", "TENSORS", "GRAPHS", "TYPES")),
        *[("INT", 0), ("FLOAT", 0.0), ("STRING", ""), ("TYPE", None)],
        ("TYPES", (None, TensorType(None), TensorType("bool", ()), TensorType("int8", (0, -1, "", None)))),
        ("TYPES", (fbmodel.SequenceType(None), fbmodel.OptionalType(None), fbmodel.MapType(None, None))),
        ("TYPE", fbmodel.OpaqueType("", "")),
    ],
)
def test_values_at_the_edges(kind, value):
    [found] = parsed(holding(kind, value)).graph.node[0].attribute
    if kind.startswith("TYPE"):
        assert read_back(parsed(holding(kind, value)))[0].nodes[0].attributes["a"].value == value
        return
    if kind.startswith("STRING"):
        value = (
            [text.encode() if isinstance(text, str) else text for text in value] if kind[-1] == "S" else b""
        )
    field = ATTRIBUTE_FIELDS[AttributeKind[kind]]
    # As bytes, so that NaNs are equal, and an unset field differs from a default.
    expected = onnx.AttributeProto(name="a", type=kind, **{field: value})
    assert found.SerializeToString() == expected.SerializeToString()


@pytest.mark.parametrize(
    "graph",
    [
        *(holding("INT", value) for value in (2**63, -(2**63) - 1, 1.5, "1", None)),
        *(holding("FLOAT", value) for value in ("1", None)),
        *(holding("STRING", value) for value in (5, None, "\ud800")),
        holding("INTS", 5),
        holding("TENSOR", tensor_of(DType.Q4_0)),
        Graph([Value("\ud800")], []),
        Graph([Value("x", TensorType("float32", (2**63,)))], []),
        Graph([Value("x", TensorType(DType.Q4_0))], []),
        Graph([], [], [Node("Relu", (5,), ("y",))]),
    ],
)
def test_what_onnx_cannot_hold_is_refused(graph):
    for write in (weightless_proto, for_engine):
        with pytest.raises(fbmodel.ValidationError, match="ONNX"):
            write(graph, OPSETS, fbmodel.ModelInfo())


def test_a_message_that_is_too_long_is_refused(monkeypatch):
    monkeypatch.setattr("fbmodel.interop.onnx_writer._MAX_MESSAGE_BYTES", 1000)
    with pytest.raises(fbmodel.ValidationError, match="2 GiB"):
        for_engine(holding("TENSOR", np.zeros(1000, "u1")), OPSETS)


def test_the_ir_version_is_onnxs_choice():
    newest = {domain: max(versions) for domain, versions in IR_VERSIONS.items()}
    cases = [{"": 19, "ai.onnx.ml": 5}, {}]
    for domain in {"", "local", *(domain for domain, _ in onnx.helper.OP_SET_ID_VERSION_MAP)}:
        cases += [{domain: version} for version in range(1, newest.get(domain, 3) + 1)]
    for opsets in cases:
        imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
        wanted = max(onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True), 8)
        exported = weightless_proto(Graph([], []), opsets, fbmodel.ModelInfo())[0]
        assert parsed(Graph([], []), opsets).ir_version == exported.ir_version == wanted


def test_an_export_joins_each_elements_notes_to_it_unless_its_type_has_changed():
    helper = onnx.helper
    denoted = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [2], ["DATA_BATCH"])
    tensors = [onnx.numpy_helper.from_array(np.full(300, n, "f4"), f"t{n}") for n in range(2)]
    node = helper.make_node("Op", [], ["y"], tensors=tensors, types=[denoted, denoted])
    graph = helper.make_graph([node], "g", [], [helper.make_value_info("y", denoted)])
    model = fbmodel.load(helper.make_model(graph).SerializeToString()).model
    assert fbmodel.export_onnx(model).graph == graph

    other, [ours] = TensorType("int8", (3,)), model.graph.nodes
    fewer = ours.attributes["tensors"].with_elements((np.ones(1, "f4"),))
    types = ours.attributes["types"].with_elements((TensorType("float32", (2,)), other))
    model.module["forward"] = model.graph.replace(
        nodes=[ours._replace(attributes={"tensors": fewer, "types": types})],
        outputs=[model.graph.outputs[0]._replace(type=other)],
    )
    plain, tensor = (
        helper.make_tensor_type_proto(3, [3]),
        onnx.numpy_helper.from_array(np.ones(1, "f4"), "t0"),
    )
    node = helper.make_node("Op", [], ["y"], tensors=[tensor], types=[denoted, plain])
    assert fbmodel.export_onnx(model).graph == helper.make_graph(
        [node], "g", [], [helper.make_value_info("y", plain)]
    )


def test_a_direct_compile_and_folding_need_no_onnx(python):
    printed = python("""
        import sys
        sys.modules["onnx"] = sys.modules["google.protobuf"] = None
        import numpy as np, fbmodel, tests.models

        x = np.ones((1, 2), "f4")
        print(fbmodel.compile(tests.models.blocks_model()).run({"x": x})["y"])
        g = fbmodel.GraphBuilder()
        g.output(g.Add(g.input("x", "float32", [1, 2]), g.Neg(x)))
        folded = fbmodel.passes.optimize_for_inference(g.model())
        print([node.op_type for node in folded.module["forward"].graph.nodes])
    """)
    assert printed.splitlines() == ["[[6. 6.]]", "['Add']"]


def test_external_data_is_written_with_one_lazy_tensor_in_memory(tmp_path):
    made, alive = [], []

    def read():
        alive.append(sum(earlier() is not None for earlier in made))
        made.append(weakref.ref(array := np.ones(1024, np.float32)))
        return array

    g = fbmodel.GraphBuilder()
    weights = [g.parameter(name, fbmodel.LazyTensor("float32", [1024], read)) for name in "abc"]
    g.output(g.Sum(*weights), "y", "float32", [1024])
    fbmodel.save(g.model(), tmp_path / "m.onnx", external_data=True)
    assert alive == [0, 0, 0]
