import importlib.util
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fbmodel
from tests.serving.models import WIDTH, X, factor_of, flipped, save_scaling, save_two_methods
from tests.serving.server.running import eventually, inputs, running, triton, utils
from tests.support import optional, unavailable

both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])
SAMPLES = {
    "bool": np.array([True, False]),
    "uint64": np.array([1, 2**64 - 1], np.uint64),
    "int8": np.array([[-128], [127]], np.int8),
    "float16": np.array([0.5, -3], np.float16),
    "float32": np.array([np.nan, -np.inf, 0.1], np.float32),
    "float64": np.array(1 / 3),
    "int32": np.zeros((0, 3), np.int32),
    "string": np.array([b"", "größe".encode()], object),
}
INFER = "/v2/models/double/infer"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_scaling(folder / "double.fbm", 2)
    save_scaling(folder.parent / "outside.fbm", 2)
    (folder / "damaged.fbm").write_bytes(flipped((folder / "double.fbm").read_bytes(), -100))
    for dtype in [*SAMPLES, "bfloat16"]:
        g = fbmodel.GraphBuilder()
        g.output(g.input("x", dtype), "y")
        fbmodel.save(g.model(), folder / f"{dtype}.fbm")
    g = fbmodel.GraphBuilder()
    g.output(g.SequenceConstruct(g.input("x", "float32")), "y")
    fbmodel.save(g.model(), folder / "sequence.fbm")
    with running(folder, "--workers", "2", "--max-request-size", "1MB") as server:
        yield server


def outputs(result):
    return {name: result.as_numpy(name) for name in "yz"}


def version_of(result):
    response = result.get_response()
    return response["model_version"] if isinstance(response, dict) else response.model_version


def body(**changes):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, WIDTH], "data": [1] * WIDTH} | changes]}


@both_protocols
def test_health_and_metadata(server, protocol):
    as_json = {"as_json": True} if protocol == "grpc" else {}
    version = fbmodel.load(server.folder / "double.fbm").content_hash
    with server.client(protocol) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.get_server_metadata(**as_json)["version"] == fbmodel.__version__
        assert [client.is_model_ready(name) for name in ("double", "damaged", "nope")] == [True, False, False]
        assert [client.is_model_ready("double", wanted) for wanted in (version, "1", "2")] == [
            True,
            True,
            False,
        ]
        metadata = client.get_model_metadata("double", **as_json)
    assert metadata["versions"] == [version]
    described = [
        (t["name"], t["datatype"], list(map(int, t["shape"])))
        for t in metadata["inputs"] + metadata["outputs"]
    ]
    assert described == [(name, "FP32", [-1, WIDTH]) for name in "xzy"]
    assert {"double", "damaged"} <= set(server.request("/v2/models")[1]["models"])


@both_protocols
def test_the_stock_client_gets_right_answers(server, protocol):
    result = server.infer(protocol, "double", X)
    assert factor_of(outputs(result)) == 2
    only = [triton[protocol].InferRequestedOutput("y")]
    result = server.infer(protocol, "double", X, outputs=only, model_version=version_of(result))
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * X["x"])
    assert result.as_numpy("z") is None


@both_protocols
@pytest.mark.parametrize("dtype", SAMPLES)
def test_each_datatype_comes_back_unchanged(server, protocol, dtype):
    result = server.infer(protocol, dtype, {"x": SAMPLES[dtype]})
    np.testing.assert_array_equal(result.as_numpy("y"), SAMPLES[dtype], strict=True)


@pytest.mark.parametrize("dtype", [name for name in SAMPLES if name != "float32"])
def test_each_datatype_comes_back_unchanged_as_json(server, dtype):
    sample = SAMPLES[dtype]
    with server.client("http") as client:
        wanted = [triton["http"].InferRequestedOutput("y", binary_data=False)]
        result = client.infer(dtype, inputs("http", {"x": sample}, binary_data=False), outputs=wanted)
    assert result.get_output("y")["shape"] == list(sample.shape)
    assert result.get_output("y")["data"] == (["", "größe"] if dtype == "string" else sample.ravel().tolist())


@pytest.mark.parametrize(("model", "datatype"), [("float32", "FP32"), ("bfloat16", "BF16")])
def test_json_takes_nested_data_and_keeps_infinities(server, model, datatype):
    request = body(datatype=datatype, shape=[2, 2], data=[[1, 0.5], [-np.inf, np.inf]]) | {"id": "r1"}
    status, response = server.request(f"/v2/models/{model}/infer", request)
    assert (status, response["id"]) == (200, "r1")
    assert response["outputs"] == [
        {"name": "y", "datatype": datatype, "shape": [2, 2], "data": [1, 0.5, -np.inf, np.inf]}
    ]


KSERVE_CLIENT = """
    import asyncio, os, sys
    import numpy as np
    http, grpc = sys.argv[1:]
    del sys.argv[1:]
    os.environ["no_proxy"] = os.environ["no_grpc_proxy"] = "127.0.0.1"
    import kserve

    def request(binary):
        x = kserve.InferInput("x", [1, 64], "FP32")
        x.set_data_from_numpy(np.full((1, 64), 3, np.float32), binary_data=binary)
        return kserve.InferRequest("double", [x])

    async def main():
        rest = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        rpc, url = kserve.InferenceGRPCClient(grpc), f"http://{http}"
        print(await rest.is_server_ready(url), await rest.is_model_ready(url, "double"), end=" ")
        print(await rpc.is_server_live(), await rpc.is_model_ready("double"), end=" ")
        for binary in (False, True):
            by_rest = await rest.infer(url, request(binary), "double")
            for answer in (by_rest, await rpc.infer(request(binary))):
                print(*set(answer.get_output_by_name("y").as_numpy().flat), end=" ")

    asyncio.run(main())
"""


def test_kserves_clients_get_right_answers(server, python):
    # In a process of its own, since its protobuf definitions clash with tritonclient's.
    if not importlib.util.find_spec("kserve"):
        unavailable("kserve is not installed")
    printed = python(KSERVE_CLIENT, server.addresses["http"], server.addresses["grpc"])
    assert printed.splitlines()[-1] == "True True True True 6.0 6.0 6.0 6.0"


@both_protocols
def test_tritons_config_statistics_and_index(server, protocol):
    save_scaling(server.folder / f"counted-{protocol}.fbm", 2)
    name, as_json = f"counted-{protocol}", {"as_json": True} if protocol == "grpc" else {}

    def states():
        index = client.get_model_repository_index(**as_json)
        return {entry["name"]: entry["state"] for entry in (index["models"] if as_json else index)}

    with server.client(protocol) as client:
        for _ in range(3):
            assert factor_of(outputs(client.infer(name, inputs(protocol, X), model_version="1"))) == 2
        config = client.get_model_config(name, "1", **as_json)
        [statistics] = client.get_inference_statistics(name, "1", **as_json)["model_stats"]
        assert statistics in client.get_inference_statistics(**as_json)["model_stats"]
        # Each worker learns of a fault by itself.
        eventually(lambda: not client.is_model_ready("damaged") and states()["damaged"] == "UNAVAILABLE")
        assert states()[name] == "READY"
        with pytest.raises(utils.InferenceServerException, match="does not exist"):
            client.get_model_config("nope")
    [tensor] = config.get("config", config)["input"]
    assert (tensor["name"], tensor["data_type"], list(map(int, tensor["dims"]))) == (
        "x",
        "TYPE_FP32",
        [-1, WIDTH],
    )
    counts = statistics["inference_count"], statistics["execution_count"]
    assert list(map(int, (*counts, statistics["inference_stats"]["success"]["count"]))) == [6, 3, 3]


@both_protocols
def test_any_root_method_answers_and_a_file_with_the_whole_name_wins(server, protocol):
    save_two_methods(server.folder / f"{protocol}.fbm", 3)

    def answer(method):
        return server.infer(protocol, protocol + method, X).as_numpy("y")[0, 0]

    assert [answer(method) for method in ("", ":forward", ":twice")] == [3, 3, 6]
    with pytest.raises(utils.InferenceServerException, match=r"(404|NOT_FOUND).*no method 'nope'.*twice"):
        answer(":nope")
    save_scaling(server.folder / f"{protocol}:twice.fbm", 7)
    assert answer(":twice") == 7


@both_protocols
@pytest.mark.parametrize("labels", [[10, 2, 33], ["pear", "Apple", "fig"]], ids=["numbers", "names"])
def test_a_scikit_learn_classifier_gives_labels_and_a_matrix(server, protocol, labels):
    rows = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    classifier = optional("sklearn.linear_model").LogisticRegression().fit(rows, labels * 10)
    proto = optional("skl2onnx").to_onnx(classifier, rows[:1])
    assert "ZipMap" in [node.op_type for node in proto.graph.node]
    name = f"classifier-{protocol}-{labels[0]}"
    fbmodel.save(fbmodel.load(proto.SerializeToString()).model, server.folder / f"{name}.fbm")
    result = server.infer(protocol, name, {"X": rows[:5]})
    np.testing.assert_allclose(
        result.as_numpy("output_probability"), classifier.predict_proba(rows[:5]), atol=1e-5
    )
    assert (
        result.as_numpy("output_label").astype(str).tolist()
        == classifier.predict(rows[:5]).astype(str).tolist()
    )
    described = server.request(f"/v2/models/{name}")[1]["outputs"][1]
    assert (described["datatype"], described["shape"]) == ("FP32", [-1, -1])


def test_parameters_of_other_clients_are_ignored(server):
    assert server.request(INFER, body() | {"parameters": {"timeout": "30", "priority": 1.5}})[0] == 200


def test_an_unknown_route_or_verb_gets_an_error_body(server):
    assert server.request("/v3") == (404, {"error": "Not Found"})
    assert server.request(INFER) == (405, {"error": "Method Not Allowed"})


@pytest.mark.parametrize(
    ("datatype", "field", "value"),
    [
        ("INT8", "int_contents", 300),
        ("INT16", "int_contents", -40000),
        ("UINT8", "uint_contents", 300),
        ("UINT16", "uint_contents", 70000),
        ("UINT8", "int_contents", 300),
        ("FP32", "fp64_contents", 1e39),
        ("FP16", "fp32_contents", 70000),
        ("INT32", "fp32_contents", 1.5),
        ("BOOL", "int_contents", 2),
        ("BOOL", None, b"\2"),
    ],
)
def test_grpc_narrows_no_value(server, datatype, field, value):
    request = triton["grpc"].service_pb2.ModelInferRequest(model_name="bool")
    tensor = request.inputs.add(name="x", datatype=datatype, shape=[1])
    (getattr(tensor.contents, field) if field else request.raw_input_contents).append(value)
    refusal = pytest.raises(optional("grpc").RpcError, match=r"out of bounds|0 were sent|raw_input_contents")
    with server.client("grpc") as client, refusal:
        client._client_stub.ModelInfer(request)


@pytest.mark.parametrize(
    ("datatype", "data"),
    [
        ("UINT8", "1, 300"),
        ("UINT64", "1, -1"),
        ("UINT64", f"1, {2**64}"),
        ("INT64", f"1, {2**63}"),
        ("INT32", "1, 1.5"),
        ("INT32", "1, NaN"),
        ("INT32", "1, true"),
        ("BOOL", "true, 2"),
        ("FP16", "NaN, 70000"),
        ("BF16", "1, 1e39"),
        ("FP32", f"1, {10**39}"),
        ("FP32", "NaN, 1e999"),
        ("FP64", "Infinity, -1e999"),
        ("FP64", "1, 1e999"),
    ],
)
@pytest.mark.parametrize("nesting", ["[%s]", "[[%s]]"])
def test_json_narrows_no_value(server, datatype, data, nesting):
    text = json.dumps(body(datatype=datatype, shape=[1, 2], data="?")).replace('"?"', nesting % data)
    status, response = server.request(INFER, text)
    assert status == 400
    assert re.search("out of bounds|cannot hold|too large", response["error"])


def test_grpc_takes_typed_contents(server):
    request = triton["grpc"].service_pb2.ModelInferRequest(model_name="int8")
    request.inputs.add(name="x", datatype="INT8", shape=[2]).contents.int_contents.extend([-1, 5])
    with server.client("grpc") as client:
        assert client._client_stub.ModelInfer(request).raw_output_contents == [b"\xff\x05"]


@pytest.mark.parametrize(
    ("request_body", "cause"),
    [
        (b"", "Invalid JSON"),
        (b"[" * 100_000, "Expected `object`"),
        (b'{"other":' + b"[" * 100_000, "Invalid JSON"),
        (b'{"inputs": [], "id": "\xff"}', "Invalid JSON"),
        ({}, "missing required field `inputs`"),
        ({"inputs": []}, "'x'"),
        ({"inputs": body()["inputs"] * 2}, "'x' is given twice"),
        (body(name="w"), "'[wx]'"),
        (body(shape="wide"), r"inputs\[0\].shape"),
        (body(shape=[2, WIDTH]), "needs 128 values, and 64 were sent"),
        (body(shape=[2**40, 2**40]), "and 64 were sent"),
        (body(shape=[-1, WIDTH]), "not a possible shape"),
        (body(shape=[2, WIDTH // 2]), "'x'"),
        (body(datatype="FP31"), "'FP31' is not one of"),
        (body(datatype="BYTES", data=["a"] * WIDTH), "'x'"),
        (body(datatype="INT64", data=[1.5] * WIDTH), "INT64 data cannot hold a value of type float"),
        (body(datatype="INT8", data=[300] * WIDTH), "300 out of bounds"),
        (body(data=[None] * WIDTH), "type null"),
        (body(data=[[1], 1]), "differ in length or depth"),
        (body(shape=[2, 3], data=[[1, 2], [3, 4], [5, 6]]), r"nested as \[3, 2\]"),
        (body(shape=[2, 3], data=[[1, 2], [3, 4, 5, 6]]), "differ in length"),
        (body(datatype="FP16", data=[70000] * WIDTH), "70000 is out of bounds for FP16"),
        (body(data=[1e39] * WIDTH), "out of bounds for FP32"),
        (body() | {"parameters": {"binary_data_output": "false"}}, "must be true or false"),
        (body() | {"outputs": [{"name": "y", "parameters": {"binary_data": "false"}}]}, "true or false"),
        (body(data=None), "needs either data or"),
        (body() | {"outputs": [{"name": "q"}]}, "no output 'q'"),
        (body() | {"outputs": [{"name": "y", "parameters": {"classification": 2}}]}, "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_with_the_cause(server, request_body, cause):
    status, response = server.request(INFER, request_body)
    assert status == 400
    assert re.search(cause, response["error"])
    assert server.request(INFER, body())[0] == 200


@pytest.mark.parametrize(
    ("datatype", "declared", "binary", "json_length", "cause"),
    [
        ("FP32", 256, bytes(256), "many", "must be a number"),
        ("FP32", 256, bytes(256), "99999", "must be a number within"),
        ("FP32", 256, bytes(100), None, "100 bytes are left"),
        ("FP32", -4, bytes(256), None, "binary_data_size is -4"),
        ("FP32", 256, bytes(260), None, "4 bytes of binary data belong to no input"),
        ("FP32", 255, bytes(255), None, "not a whole number of FP32"),
        ("BOOL", WIDTH, b"\2" * WIDTH, None, "2 is out of bounds for BOOL"),
        ("BYTES", 5, b"\xff\xff\xff\xffa", None, "runs past the end"),
        ("BYTES", 5 * WIDTH, b"\x01\0\0\0\xff" * WIDTH, None, "utf-8"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_binary_data_gets_400_with_the_cause(server, datatype, declared, binary, json_length, cause):
    header = json.dumps(
        body(datatype=datatype, data=None, parameters={"binary_data_size": declared})
    ).encode()
    headers = {"Inference-Header-Content-Length": json_length or len(header)}
    status, response = server.request(INFER, header + binary, headers)
    assert status == 400
    assert cause in response["error"]


@both_protocols
@pytest.mark.parametrize(
    ("name", "arrays", "http_status", "grpc_status", "cause"),
    [
        ("nope", X, "404", "NOT_FOUND", "nope does not exist"),
        ("damaged", X, "503", "UNAVAILABLE", r" damaged\.fbm.*second"),
        ("double", {"x": np.ones((1, 3), np.float32)}, "400", "INVALID_ARGUMENT", "'x'"),
        ("sequence", X, "400", "INVALID_ARGUMENT", "'y' is of type list"),
        ("double", {"x": np.ones((4000, WIDTH), np.float32)}, "413", "RESOURCE_EXHAUSTED", "1,?000,?000"),
    ],
)
def test_the_stock_client_is_told_what_failed(
    server, protocol, name, arrays, http_status, grpc_status, cause
):
    with server.client(protocol) as client:
        with pytest.raises(utils.InferenceServerException, match=cause) as caught:
            client.infer(name, inputs(protocol, arrays))
        assert caught.value.status() == (http_status if protocol == "http" else f"StatusCode.{grpc_status}")
        assert factor_of(outputs(client.infer("double", inputs(protocol, X)))) == 2


def test_bodies_without_a_length_or_compressed_cannot_pass_the_limit(server):
    assert server.request(INFER, iter([bytes(100_000)] * 11))[0] == 413
    assert server.request(INFER, b"x", {"Content-Encoding": "gzip"})[0] == 415


def test_a_name_cannot_leave_the_folder(server):
    assert server.request("/v2/models/..%2Foutside/infer", body())[0] == 404
    with pytest.raises(utils.InferenceServerException, match="does not exist"):
        server.infer("grpc", "../outside", X)


def test_metrics_add_up_over_the_workers(server):
    save_scaling(server.folder / "counted.fbm", 3)
    for protocol in ("http", "grpc") * 6:
        server.infer(protocol, "counted", X)
    server.request("/v2/models/counted/infer", {})
    server.request("/v2/models/made-up/infer", body())
    text = server.request("/metrics")[1]
    assert 'fbmodel_requests_total{model="counted",outcome="ok",protocol="grpc"} 6.0' in text
    assert 'fbmodel_requests_total{model="counted",outcome="invalid",protocol="rest"} 1.0' in text
    assert 'fbmodel_request_seconds_count{model="counted"} 12.0' in text
    assert re.search(r"^fbmodel_resident_models [1-9]", text, re.MULTILINE)
    assert "made-up" not in text


def test_twenty_replacements_under_load_fail_no_request_and_mix_no_versions(server):
    path, changed, done = server.folder / "changing.fbm", threading.Condition(), threading.Event()
    factors, seen = {save_scaling(path, 1): 1}, {}

    def ask_until_done(protocol):
        with server.client(protocol) as client:
            while not done.is_set():
                result = client.infer("changing", inputs(protocol, X))
                factor = factor_of(outputs(result))
                with changed:
                    assert seen.setdefault(version_of(result), factor) == factor
                    changed.notify()

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(ask_until_done, protocol) for protocol in ("http", "grpc") * 2]
        try:
            for factor in range(1, 22):
                factors[save_scaling(path, factor)] = factor
                with changed:
                    assert changed.wait_for(lambda: len(seen) == len(factors), timeout=60)
        finally:
            done.set()
    for client in clients:
        client.result()
    assert seen == factors
