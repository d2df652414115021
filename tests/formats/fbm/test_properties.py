"""Generated models come back whole, and their mutations raise only our errors."""

import itertools

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import fbmodel
from fbmodel import Attribute, AttributeKind, DType, Graph, Initializer, Module, Node, Value
from fbmodel.ir.attributes import LIST_KINDS
from fbmodel.ir.tensors import from_bytes
from tests.hostile import mutated, walk
from tests.models import plain, saved

# Shrinking a whole model takes minutes, so a failure is reported as it was found.
quick = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=HealthCheck,
    phases=[Phase.generate],
)

texts = st.text(max_size=5)
names = st.text(st.characters(exclude_characters=".", codec="utf-8"), min_size=1, max_size=5)
int64s = st.integers(-(2**63), 2**63 - 1)


def few(elements):
    return st.lists(elements, max_size=3)


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(DType)), draw(few(st.integers(0, 3)))
    if dtype is DType.STRING:
        return fbmodel.Model({"s": np.full(shape, draw(texts), "T")}).tensors["s"]
    shape += [dtype.block_size] * (dtype.block_size > 1)
    data = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 256, dtype.nbytes(shape), "u1")
    return from_bytes(dtype, shape, data)


literals = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | texts
    | st.binary(max_size=5)
    | st.just("x" * 2000),
    lambda inner: few(inner) | few(inner).map(tuple) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
shapes = st.none() | few(st.none() | int64s | texts)
types = st.recursive(
    st.builds(fbmodel.TensorType, st.none() | st.sampled_from(DType), shapes, st.booleans())
    | st.builds(fbmodel.OpaqueType, texts, texts),
    lambda inner: (
        st.builds(fbmodel.SequenceType, inner)
        | st.builds(fbmodel.OptionalType, inner)
        | st.builds(fbmodel.MapType, st.just(DType.STRING), inner)
    ),
    max_leaves=2,
)
sparse_tensors = st.builds(fbmodel.SparseTensor, tensors(), tensors(), few(st.integers(0, 9)).map(tuple))


@st.composite
def attributes(draw, visible, slots, depth):
    elements = {
        AttributeKind.FLOAT: st.floats(width=32),
        AttributeKind.INT: int64s,
        AttributeKind.STRING: texts | st.just(b"\xff"),
        AttributeKind.TENSOR: tensors(),
        AttributeKind.SPARSE_TENSOR: sparse_tensors,
        AttributeKind.TYPE: types,
    } | ({AttributeKind.GRAPH: graphs(slots, visible, depth - 1)} if depth else {})
    kind = draw(st.sampled_from(list(elements)[::-1]))
    if draw(st.booleans()):
        return Attribute(LIST_KINDS[kind], tuple(draw(few(elements[kind]))))
    return Attribute(kind, draw(elements[kind]))


@st.composite
def graphs(draw, slots=(), outer=(), depth=2):
    fresh = (f"{draw(texts)}#{depth}.{number}" for number in itertools.count())
    inputs = [Value(next(fresh), of, None, draw(texts)) for of in draw(few(st.none() | types))]
    initializers = [Initializer(next(fresh), tensor) for tensor in draw(few(tensors() | sparse_tensors))]
    initializers += [Initializer(next(fresh), slot=slot) for slot in slots if draw(st.booleans())]
    visible, nodes = [*outer, *(item.name for item in inputs + initializers)], []
    for op_type in draw(few(names)):
        reads = tuple(draw(few(st.sampled_from([None, *visible]))))
        named = draw(st.dictionaries(texts, attributes(tuple(visible), slots, depth), max_size=2))
        writes = tuple(next(fresh) if present else None for present in draw(few(st.booleans())))
        labels = [draw(texts) for _ in range(6)]
        nodes.append(
            Node(op_type, reads, writes, named, *labels, draw(st.booleans()), draw(st.binary(max_size=3)))
        )
        visible += filter(None, writes)
    outputs = [Value(name, draw(types)) for name in draw(few(st.sampled_from(visible)))] if visible else []
    return Graph(inputs, outputs, nodes, initializers=initializers, name=draw(texts))


@st.composite
def models(draw):
    weights = st.sampled_from(draw(st.lists(tensors(), min_size=1, max_size=4)))
    modules = []
    for class_name in draw(few(texts)):
        module = Module(class_name, optimize=draw(st.booleans()))
        for name in draw(st.lists(names, unique=True, max_size=4)):
            match draw(st.sampled_from(["method", "module", "parameter", "buffer", "literal"])):
                case "module" if modules:
                    module.add_module(name, draw(st.sampled_from(modules)))
                case "method":
                    paths = [path for path, slot in module.named_slots() if slot.tensor is not None]
                    module.add_method(name, fbmodel.Method(draw(graphs(paths)), {}, draw(literals)))
                case "parameter":
                    module.add_parameter(name, draw(weights))
                case kind:
                    value = draw(weights if kind == "buffer" else literals)
                    module.add_attribute(name, value, persistent=draw(st.booleans()))
        modules.append(module)
    return fbmodel.Model(
        draw(st.dictionaries(texts.map("loose.".__add__), weights, max_size=3)),
        module=modules[-1] if modules else None,
        functions=[fbmodel.Function("f", graph) for graph in draw(st.lists(graphs(depth=1), max_size=1))],
        metadata=draw(st.dictionaries(texts, literals, max_size=2)),
        assets=draw(st.dictionaries(texts, st.binary(max_size=5), max_size=2)),
    )


@quick
@given(models(), st.sampled_from([16, 64, 4096]))
def test_a_model_comes_back_whole_and_saves_to_the_same_bytes(model, alignment):
    data = saved(model, alignment=alignment)
    fbmodel.verify(data)
    assert plain(fbmodel.load(data).model) == plain(model)
    assert saved(fbmodel.load(data), alignment=alignment) == data


@quick
@given(models(), st.randoms(use_true_random=True))
def test_a_mutated_model_that_verifies_can_be_used_in_every_way(model, random):
    for _ in range(5):
        data = mutated(saved(model), random)
        walk(data)
        try:
            fbmodel.verify(data)
        except fbmodel.FbmodelError:
            continue
        assert plain(fbmodel.load(data).model) == plain(fbmodel.load(data, verify=True).model)


def test_a_graph_large_enough_to_be_decoded_in_bulk_comes_back_whole():
    nodes = [
        Node(
            "Op",
            ("x", None, *["x"] * 70)[: (0, 1, 2, 3, 70)[n % 5] + (n == 7)],
            (f"a{n}", None, f"b{n}")[: n % 4],
            {f"k{k}": Attribute(AttributeKind.INTS, tuple(range(n % 7 + k))) for k in range(n % 3)},
        )
        for n in range(2000)
    ]
    assert fbmodel.load(saved(Graph([Value("x")], [], nodes))).graph.nodes == tuple(nodes)
