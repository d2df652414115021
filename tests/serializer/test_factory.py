import io
import pickle

import numpy as np
import pytest

import fbmodel
from fbmodel import GraphBuilder, GraphDumpConfig, GraphDumper, GraphDumpFormat, GraphLoadConfig, GraphLoader
from tests.models import blocks_model, full_model, saved
from tests.support import optional


def two_heads():
    g = GraphBuilder()
    x, z = g.input("x", "float32", [2]), g.input("z", "float32", [2])
    hidden = g.Mul(x, g.parameter("secret.weight", np.array([2, 3], "f4")), name="secret_node")
    marked = g.op("SetGrad", hidden, domain="ai.fbmodel")
    g.output(g.Add(z, g.parameter("secret.bias", np.ones(2, "f4"))), "a")
    g.output(g.Neg(marked), "b")
    return g.model()


def test_dump_identify_and_load_through_the_factory():
    file = io.BytesIO(b"skip")
    file.seek(4)
    result = GraphDumper.make(file, GraphDumpFormat.FLATBUFFERS).dump(two_heads(), GraphDumpConfig())
    assert (result.inputs, result.outputs) == (("x", "z"), ("a", "b"))
    assert (result.params, result.node_count, result.tensor_bytes) == (
        ("secret.weight", "secret.bias"),
        3,
        16,
    )
    file.seek(4)
    format = GraphLoader.identify_graph_dump_format(file)
    assert (format, file.tell()) == (GraphDumpFormat.FLATBUFFERS, 4)
    loaded = GraphLoader.make(file, format).load(GraphLoadConfig())
    assert [value.name for value in loaded.output_var_list] == list(loaded.output_var_map) == ["a", "b"]
    assert loaded.output_var_map_id == {value.id: value for value in two_heads().graph.outputs}
    assert GraphLoader.identify_graph_dump_format(b"plain text") is None


def test_input_and_output_files_are_accepted(tmp_path):
    GraphDumper.make(fbmodel.OutputFile(tmp_path / "m")).dump({"a": np.ones(1)})
    assert list(GraphLoader.make(fbmodel.InputFile(tmp_path / "m")).load().tensors) == ["a"]


@pytest.mark.parametrize(
    "use",
    [
        lambda: GraphDumper.make(io.BytesIO(), GraphDumpFormat.PYTORCH),
        lambda: GraphDumper.make(io.BytesIO(), "hdf5"),
        lambda: GraphLoader.make(b"", "hdf5"),
        lambda: GraphLoader.make(saved({}), GraphDumpFormat.NPZ).load(),
        lambda: GraphLoader.make(b"plain text, and nothing else", GraphDumpFormat.FLATBUFFERS).load(),
        lambda: fbmodel.load(b"plain text"),
    ],
)
def test_an_unsupported_format_is_named_as_such(use):
    with pytest.raises(fbmodel.UnsupportedFormatError):
        use()


@pytest.mark.parametrize("metadata", [{}, {"note": "mine"}])
def test_a_state_dict_is_marked_for_transformers_whatever_metadata_is_added(metadata):
    file = saved({"w": optional("torch").ones(2)}, format="safetensors", metadata=metadata)
    assert dict(fbmodel.load(file).metadata) == {"format": "pt", **metadata}


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="power of two"):
        GraphDumpConfig(alignment=48)
    with pytest.raises(ValueError, match="mode"):
        GraphLoadConfig(mode="lazy")


def test_repeated_loads_are_independent_over_the_same_tensors():
    loader = GraphLoader.make(saved(full_model()))
    first, second = loader.load(), loader.load()
    first.module["first.weight"] = np.zeros((2, 2), "f4")
    first.metadata["rev"] = 4
    assert first.graph is not second.graph
    assert (second.tensors["first.weight"][0, 0], second.metadata["rev"]) == (2, 3)
    assert first.tensors["scale"] is second.tensors["scale"] is loader.shared_tensor_name_map()["scale"]
    by_id = loader.shared_tensor_id_map()
    assert by_id[0] is second.tensors["second.weight"]
    assert len(by_id) == len(second.tensors) - 2


def test_training_edges_are_bypassed_and_a_subclass_can_remove_more():
    assert [GraphDumper.should_remove_in_dump(node) for node in two_heads().graph.nodes] == [0, 1, 0, 0]
    mul, _, neg = fbmodel.load(saved(two_heads())).graph.nodes
    assert neg.inputs == mul.outputs

    class WithoutNegation(GraphDumper):
        @staticmethod
        def should_remove_in_dump(node):
            return node.op_type in ("SetGrad", "Neg")

    WithoutNegation.make(file := io.BytesIO()).dump(two_heads())
    assert [(n.op_type, n.outputs) for n in fbmodel.load(file.getvalue()).graph.nodes] == [
        ("Mul", ("b",)),
        ("Add", ("a",)),
    ]


def test_selected_outputs_keep_their_ids_and_only_what_they_need():
    loaded = fbmodel.load(saved(two_heads(), outputs=["b"]))
    assert loaded.output_var_list == [two_heads().graph.outputs[1]]
    assert ([value.name for value in loaded.graph.inputs], list(loaded.tensors)) == (["x"], ["secret.weight"])
    with pytest.raises(fbmodel.ValidationError, match=r"no value 'c'; its outputs are \['a', 'b'\]"):
        saved(two_heads(), outputs=["c"])


@pytest.mark.parametrize(
    ("option", "label"),
    [
        ("keep_var_name", b"mul\0"),
        ("keep_param_name", b"secret."),
        ("keep_op_name", b"secret_node"),
        ("keep_source_location", b"test_factory.py"),
    ],
)
def test_each_kind_of_label_can_be_stripped(option, label):
    assert label in saved(two_heads())
    assert label not in saved(two_heads(), **{option: False})


def test_a_stripped_model_gives_the_same_results():
    optional("onnxruntime")
    stripped = dict.fromkeys(
        ("keep_var_name", "keep_param_name", "keep_op_name", "keep_source_location"), False
    )
    for model, expected in ((full_model(), [[4, 80]]), (blocks_model(), [[6, 12]])):
        run = fbmodel.load(saved(model, **stripped)).graph_compile().run
        assert run({"x": [[1, 2]]})["y"].tolist() == expected


def test_the_name_map_refuses_a_file_without_names():
    loader = GraphLoader.make(saved(two_heads(), keep_param_name=False))
    assert [tensor.tolist() for tensor in loader.shared_tensor_id_map().values()] == [[2, 3], [1, 1]]
    with pytest.raises(fbmodel.SerializationError, match="keep_param_name=False"):
        loader.shared_tensor_name_map()


def test_a_result_pickles_as_its_path_and_refuses_a_replaced_file(tmp_path):
    path = tmp_path / "m.fbm"
    fbmodel.save({"w": np.ones(100_000)}, path)
    message = pickle.dumps(fbmodel.load(path))
    assert len(message) < 1000
    assert pickle.loads(message).tensors["w"][0] == 1
    fbmodel.save({"w": np.zeros(100_000)}, path)
    with pytest.raises(fbmodel.SerializationError, match="changed"):
        pickle.loads(message)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.module.__setitem__("first.weight", np.zeros((2, 2), "f4")),
        lambda m: setattr(m.module["first"], "optimize", True),
        lambda m: m.metadata.update(rev=4),
        lambda m: m.metadata["array"].fill(0),
        lambda m: m.assets.clear(),
    ],
)
def test_a_changed_result_refuses_to_pickle(tmp_path, change):
    fbmodel.save(full_model(), tmp_path / "m.fbm")
    loaded = fbmodel.load(tmp_path / "m.fbm")
    assert loaded.graph.nodes
    assert pickle.loads(pickle.dumps(loaded)).content_hash == loaded.content_hash
    change(loaded)
    for refused in (loaded, fbmodel.load(tmp_path / "m.fbm", mode="cow")):
        with pytest.raises(fbmodel.SerializationError, match="cannot be pickled"):
            pickle.dumps(refused)


def test_views_outlive_a_closed_result():
    with fbmodel.load(saved({"w": np.ones(2)})) as loaded:
        view = loaded.tensors["w"]
    assert view.tolist() == [1, 1]
    with pytest.raises(fbmodel.ValidationError, match="closed"):
        loaded.tensors["w"]
