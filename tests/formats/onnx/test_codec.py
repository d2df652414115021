import io
import os

import numpy as np
import pytest

import fbmodel
from tests.models import blocks_model, full_model, linear, saved
from tests.support import hub_folder, optional

onnx = optional("onnx")
ort = optional("onnxruntime")

from onnx import TensorProto, helper, numpy_helper  # noqa: E402

from tests.formats.onnx.compare import fields  # noqa: E402

WEIGHT = np.arange(32 * 32, dtype="f4").reshape(32, 32)


def through_fbm(proto):
    file = io.BytesIO()
    fbmodel.convert(proto.SerializeToString(), file)
    return onnx.load_from_string(saved(fbmodel.load(file.getvalue()), format="onnx"))


def simple_model(initializer):
    value = helper.make_tensor_value_info("y", initializer.data_type, initializer.dims)
    graph = helper.make_graph(
        [helper.make_node("Identity", [initializer.name], ["y"])], "g", [], [value], [initializer]
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def external_model(path, location, **entries):
    tensor = TensorProto(
        name="w", data_type=TensorProto.FLOAT, dims=WEIGHT.shape, data_location=TensorProto.EXTERNAL
    )
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(simple_model(tensor).SerializeToString())
    return path


@pytest.mark.parametrize("name", ["model.onnx", "model_quantized.onnx"])
def test_minilm_converts_runs_as_on_the_plain_engine_and_comes_back_equal(name, tmp_path):
    source = hub_folder("Xenova/all-MiniLM-L6-v2", f"onnx/{name}") / "onnx" / name
    fbmodel.convert(source, tmp_path / "m.fbm")
    assert fbmodel.identify(tmp_path / "m.fbm").kind == "fbmodel"
    ids = np.random.default_rng(0).integers(0, 30_000, (2, 17))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (expected,) = ort.InferenceSession(source).run(None, feed)
    actual = fbmodel.load(tmp_path / "m.fbm").graph_compile().run(feed)["last_hidden_state"]
    # Our kernel adds in another order. The quantized file has no product for it.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * (name == "model.onnx"), strict=True)
    fbmodel.convert(tmp_path / "m.fbm", tmp_path / "back.onnx")
    assert fields(onnx.load(tmp_path / "back.onnx")) == fields(onnx.load(source))


def test_nothing_is_dropped():
    def labelled(message):
        message.doc_string = "doc"
        message.metadata_props.add(key="k", value="v")
        return message

    def tensor(name):
        return labelled(numpy_helper.from_array(np.array([1, 2]), name))

    proto = simple_model(tensor("forward"))
    graph, sparse = labelled(proto.graph), helper.make_sparse_tensor(tensor("sparse"), tensor("places"), [9])
    denoted = helper.make_tensor_type_proto(TensorProto.FLOAT, [0, "", None], ["DATA_BATCH", "", ""])
    denoted.denotation = "IMAGE"
    types = [
        denoted,
        helper.make_sparse_tensor_type_proto(1, None),
        onnx.TypeProto(opaque_type={"name": "o"}),
    ]
    types += [
        helper.make_optional_type_proto(
            helper.make_sequence_type_proto(helper.make_map_type_proto(8, denoted))
        )
    ]
    graph.input.extend(labelled(helper.make_value_info(f"in{n}", of)) for n, of in enumerate(types))
    graph.value_info.add(name="untyped")
    graph.sparse_initializer.append(sparse)
    graph.quantization_annotation.add(tensor_name="y")
    attributes = {
        "t": tensor("t"),
        "ts": [tensor(""), tensor("b")],
        "s": sparse,
        "ss": [sparse],
        "tp": denoted,
    }
    attributes |= {"tps": types, "bytes": b"\xff", "zero": 0.0, "gs": [helper.make_graph([], "", [], [])]}
    node = labelled(
        helper.make_node("F", ["", "in0"], ["", "f"], "n", domain="local", overload="o", **attributes)
    )
    node.attribute.append(helper.make_attribute("none", [], "doc", onnx.AttributeProto.STRINGS))
    node.device_configurations.add(configuration_id="c")
    graph.node.append(node)
    inner = helper.make_node("Elu", ["b"], ["c"])
    inner.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    defaults = [helper.make_attribute("alpha", 2.0)]
    function = helper.make_function(
        "local", "F", ["a", "b"], ["c"], [inner], proto.opset_import, ["p"], defaults
    )
    proto.functions.append(labelled(function))
    proto.functions[0].overload = "o"
    for version in (1, 2):
        proto.opset_import.insert(version - 1, helper.make_opsetid("local", version))
        proto.metadata_props.add(key="twice", value=str(version))
    proto.training_info.add().algorithm.CopyFrom(graph)
    proto.configuration.add(name="c", num_devices=2)
    proto.domain, proto.model_version, proto.doc_string = "test", 7, "doc"
    future_field = b"\xf8\x3e\x2a"
    for message in (proto, graph, graph.node[0], graph.initializer[0], graph.input[0]):
        message.MergeFromString(future_field)

    back = through_fbm(proto)
    assert fields(back) == fields(proto)
    assert back.SerializeToString().count(future_field) == 5


@pytest.mark.parametrize("dtype", [dtype for dtype in fbmodel.DType if dtype.onnx], ids=str)
def test_data_in_typed_fields_is_read_as_onnx_reads_it(dtype):
    values = (
        ["a", "é", ""]
        if dtype is fbmodel.DType.STRING
        else np.array([1, -1 if str(dtype)[0] == "i" else 1, 1]).astype(dtype.numpy)
    )
    proto = simple_model(helper.make_tensor("w", dtype.onnx, [3], values))
    assert not proto.graph.initializer[0].raw_data
    assert fields(through_fbm(proto)) == fields(proto)


def test_inline_and_external_weights_are_mapped(tmp_path):
    onnx.save(simple_model(numpy_helper.from_array(WEIGHT, "w")), tmp_path / "inline.onnx")
    (tmp_path / "data").write_bytes(b"abc" + WEIGHT.tobytes())
    for path in (tmp_path / "inline.onnx", external_model(tmp_path / "external.onnx", "data", offset=3)):
        loaded = fbmodel.load(path)
        assert isinstance(loaded.tensors["w"].base, np.memmap)
        assert np.array_equal(loaded.graph_compile().run({})["y"], WEIGHT)


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("../data", {}, "not a path inside its own folder"),
        ("sub/../../data", {}, "not a path inside its own folder"),
        ("ABSOLUTE", {}, "not a path inside its own folder"),
        ("", {}, "not a path inside its own folder"),
        ("absent", {}, "'absent' beside it"),
        ("data", {"offset": 1}, "truncated"),
        ("data", {"offset": -1}, "negative"),
        ("data", {"offset": "x"}, "not a number"),
        ("data", {"length": 8}, "takes 4,096 bytes, not 8"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, location, entries, message):
    (tmp_path / "model").mkdir()
    for path in (tmp_path / "data", tmp_path / "model/data"):
        path.write_bytes(WEIGHT.tobytes())
    location = location.replace("ABSOLUTE", str(tmp_path / "data"))
    with pytest.raises(fbmodel.CorruptFileError, match=message):
        fbmodel.load(external_model(tmp_path / "model/m.onnx", location, **entries))


def test_a_hub_caches_symlinks_are_followed(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    (tmp_path / "blobs/1").write_bytes(WEIGHT.tobytes())
    external_model(tmp_path / "blobs/2", "m.onnx_data")
    os.symlink("../blobs/1", tmp_path / "snapshot/m.onnx_data")
    os.symlink("../blobs/2", tmp_path / "snapshot/m.onnx")
    assert np.array_equal(fbmodel.load(tmp_path / "snapshot/m.onnx").tensors["w"], WEIGHT)


def test_an_export_is_complete_and_passes_the_checker():
    g = fbmodel.GraphBuilder(blocks_model().module["blocks"])
    g.module.add_parameter("unread", np.zeros(2, "f4"))
    g.output(g.Clip(g.call("1", g.input("x", "float32", ["n", 2])), None, 5.0), "y")
    proto = fbmodel.export_onnx(g.model())
    onnx.checker.check_model(proto, full_check=True)
    assert (proto.producer_name, proto.opset_import[0].version) == ("fbmodel", 21)
    assert [tensor.name for tensor in proto.graph.initializer if "const" not in tensor.name] == [
        *("1.conv.weight", "0.conv.weight", "unread")
    ]
    matmul, clip = proto.graph.node
    assert (clip.input[1], "models.py:" in matmul.doc_string) == ("", True)
    assert helper.printable_type(proto.graph.output[0].type) == "FLOAT, nx2"
    session = ort.InferenceSession(proto.SerializeToString())
    assert session.run(None, {"x": np.array([[1, 2]], "f4")})[0].tolist() == [[3, 5]]
    assert fbmodel.load(proto.SerializeToString()).graph.nodes[0].scope.endswith("Block::1/Conv2d::conv")


def test_tied_weights_are_exported_once():
    g = fbmodel.GraphBuilder()
    g.output(g.Add(g.parameter("a", WEIGHT), g.parameter("b", WEIGHT)), "y")
    proto = fbmodel.export_onnx(g.model())
    assert [tensor.name for tensor in proto.graph.initializer] == ["a"]
    assert np.array_equal(ort.InferenceSession(proto.SerializeToString()).run(None, {})[0], 2 * WEIGHT)


def test_weights_can_be_deferred():
    proto, weights = fbmodel.export_onnx(linear(WEIGHT), defer_weights=True)
    assert proto.ByteSize() < 500
    assert (list(weights), weights["weight"] is WEIGHT) == (["weight"], True)
    proto.graph.initializer[0].CopyFrom(numpy_helper.from_array(weights["weight"], "weight"))
    assert fields(proto) == fields(fbmodel.export_onnx(linear(WEIGHT)))


def test_weights_can_go_to_external_data(tmp_path):
    result = fbmodel.save(linear(WEIGHT), tmp_path / "m.onnx", external_data=True)
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert (sizes["m.onnx.data"], sum(sizes.values())) == (WEIGHT.nbytes, result.total_bytes)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert fields(onnx.load(tmp_path / "m.onnx")) == fields(fbmodel.export_onnx(linear(WEIGHT)))
    with pytest.raises(fbmodel.SerializationError, match="save to a path"):
        saved(linear(WEIGHT), format="onnx", external_data=True)


def test_a_model_over_two_gigabytes_goes_out_comes_in_and_runs(tmp_path):
    g = fbmodel.GraphBuilder()
    table = np.broadcast_to(np.arange(2100, dtype="i4")[:, None], (2100, 1 << 18))
    g.output(g.Gather(g.parameter("table", table), g.input("row", "int64", [])), "y")
    with pytest.raises(fbmodel.SerializationError, match="under 2 GiB"):
        fbmodel.save(g.model(), tmp_path / "m.onnx", external_data=False)
    try:
        fbmodel.save(g.model(), tmp_path / "m.onnx")
        assert (tmp_path / "m.onnx.data").stat().st_size > 2**31
        fbmodel.convert(tmp_path / "m.onnx", tmp_path / "m.fbm")
        assert set(fbmodel.load(tmp_path / "m.fbm").graph_compile().run({"row": 2099})["y"]) == {2099}
    finally:
        for path in tmp_path.iterdir():
            path.unlink()


def test_what_onnx_would_lose_needs_consent():
    model = full_model().replace(tensors={})
    with pytest.raises(
        fbmodel.SerializationError, match=r"assets \['tokenizer.json'\].*'rev'.*methods \['other'\]"
    ):
        saved(model, format="onnx")
    session = ort.InferenceSession(saved(model, format="onnx", allow_loss=True))
    assert session.run(None, {"x": [[1, 2]]})[0].tolist() == [[4, 80]]
    with pytest.raises(fbmodel.SerializationError, match="needs a graph"):
        saved({"w": WEIGHT}, format="onnx")
