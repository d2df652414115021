import argparse
import collections
import enum
import io
import json
import os
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fbmodel
from fbmodel.errors import ChecksumError, CorruptFileError, LimitError, UnsupportedFormatError
from tests.support import optional

torch = optional("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

FORMS = [(protocol, zipped) for protocol in range(6) for zipped in (True, False)]
every_form = pytest.mark.parametrize(("protocol", "zipped"), FORMS)


def saved(value, protocol=2, zipped=True):
    torch.save(value, file := io.BytesIO(), pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


class Callback:
    def __init__(self, owner):
        self.owner, self.best = owner, torch.tensor(0.25)


class Settings(dict):
    pass


class Stage(enum.Enum):
    FIT = "fit"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.pt"


@pytest.mark.parametrize("zipped", [True, False])
def test_views_ties_and_dtypes(path, tmp_path, zipped):
    weight = torch.arange(24.0).reshape(4, 6)
    tensors = {
        "empty": torch.zeros(0, 3),
        "weight": torch.nn.Parameter(weight),
        "tied": weight,
        "part": weight[1:, 2::2].T,
        "expanded": torch.tensor([1, 2]).expand(3, 2),
        "scalar": torch.tensor(True),
        "bf16": weight.bfloat16(),
    }
    torch.save(tensors, path, _use_new_zipfile_serialization=zipped)
    fbmodel.convert(path, tmp_path / "m.fbm")
    for loaded in (fbmodel.load(path).tensors, fbmodel.load(tmp_path / "m.fbm").tensors):
        assert list(loaded) == list(tensors)
        for name, tensor in tensors.items():
            assert (loaded[name].tolist(), loaded[name].shape) == (tensor.tolist(), tensor.shape)
            assert f"torch.{loaded[name].dtype}" == str(tensor.dtype)
            assert not loaded[name].flags.writeable
        assert np.shares_memory(loaded["weight"], loaded["tied"])
    assert isinstance(fbmodel.load(path).tensors["part"].base, np.memmap)


def test_a_training_checkpoint_is_flattened(path, tmp_path):
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    extras = {"dtype": torch.half, "size": torch.Size([2]), "tags": {"b", "a"}, "z": 1j, "none": {}, 7: b"x"}
    state = {"model": layer.state_dict(), "optimizer": optimizer.state_dict(), "rng": [torch.ones(1), 3]}
    torch.save(state | extras, path)
    fbmodel.convert(path, tmp_path / "m.fbm")
    loaded = fbmodel.load(tmp_path / "m.fbm")
    assert loaded.tensors["model.weight"].tolist() == layer.weight.tolist()
    assert loaded.tensors["optimizer.state.1.exp_avg"].tolist() == pytest.approx([0.1, 0.1])
    assert loaded.tensors["rng.0"].tolist() == [1]
    expected = {"dtype": "torch.float16", "size": (2,), "tags": ["a", "b"], "z": 1j, "none": {}, "7": b"x"}
    expected |= {"rng.1": 3, "optimizer.param_groups.0.betas": (0.9, 0.999)}
    assert {key: loaded.metadata[key] for key in expected} == expected


def test_a_bare_tensor_and_names_that_collide(path, caplog):
    torch.save(torch.ones(1), path)
    assert list(fbmodel.load(path).tensors) == ["value"]
    torch.save({"a.b": torch.tensor(1), "a": {"b": torch.tensor(2)}}, path)
    assert {name: t.item() for name, t in fbmodel.load(path).tensors.items()} == {"a.b": 1, "a.b_1": 2}
    assert "'a.b_1'" in caplog.text


def test_a_conjugate_view_has_its_own_values(path):
    torch.save({"z": torch.tensor([1 + 2j]).conj()}, path)
    assert fbmodel.load(path).tensors["z"].tolist() == [1 - 2j]


def rezip(path, compression, change=lambda name, data: data):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in sorted(archive.namelist())}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("count", [3, 12])
def test_an_archive_zipped_anew_gives_the_same_values(path, compression, count):
    torch.save([torch.full([16], float(number)) for number in range(count)], path)
    rezip(path, compression)
    assert [tensor.mean() for tensor in fbmodel.load(path).tensors.values()] == list(range(count))


def test_big_endian(path):
    def swapped(name, data):
        return b"big" if name.endswith("byteorder") else data[::-1] if name.endswith("data/0") else data

    torch.save({"w": torch.tensor(1.5)}, path)
    rezip(path, zipfile.ZIP_STORED, swapped)
    assert fbmodel.load(path).tensors["w"] == 1.5


def test_a_flipped_bit_fails_verify_and_convert(path, tmp_path):
    weight = torch.full([8], 1.5)
    torch.save({"w": weight}, path)
    path.write_bytes(path.read_bytes().replace(weight.numpy().tobytes(), (-weight).numpy().tobytes()))
    with pytest.raises(ChecksumError, match="data/0"):
        fbmodel.verify(path)
    with pytest.raises(ChecksumError):
        fbmodel.convert(path, tmp_path / "m.fbm")


def test_a_file_saved_without_checksums_verifies(path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"w": torch.ones(1)}, path)
    fbmodel.verify(path)
    assert fbmodel.load(path, verify=True).tensors["w"] == 1


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_never_runs(path, tmp_path, caplog, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": torch.ones(1), "x": MakesAFolder()}, path, _use_new_zipfile_serialization=zipped)
    loaded = fbmodel.load(path)
    assert dict(loaded.metadata) == {"x.__class__": "posix.mkdir", "x.__args__": (str(tmp_path / "ran"),)}
    assert "posix.mkdir at 'x'" in caplog.text
    assert (list(loaded.tensors), (tmp_path / "ran").exists()) == (["w"], False)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: torch.eye(2).to_sparse(), "_rebuild_sparse_tensor"),
        (lambda: torch.empty(2, device="meta"), "_rebuild_meta_tensor_no_storage"),
        (lambda: torch.ones(2, dtype=torch.complex32), "_rebuild_tensor_v3"),
        (lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.quint4x2), "_rebuild_qtensor"),
    ],
)
def test_a_tensor_that_cannot_be_held_is_named_and_the_others_load(caplog, make, kind):
    loaded = fbmodel.load(saved({"fine": torch.ones(1), "odd": make()}))
    assert (loaded.tensors["fine"], "odd" in loaded.tensors) == (1, False)
    assert loaded.metadata["odd.__class__"] == f"torch._utils.{kind}"
    assert f"{kind} at 'odd'" in caplog.text


@every_form
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_tensors_that_xla_saved_as_arrays_keep_their_names_and_types(protocol, zipped, dtype):
    class OnXla:
        def __reduce__(self):
            return torch._utils._rebuild_device_tensor_from_numpy, (
                values,
                getattr(torch, dtype),
                "xla:0",
                False,
            )

    values = np.arange(6, dtype="i8" if dtype == "int64" else "f4").reshape(2, 3)
    loaded = fbmodel.load(saved({"layer.weight": OnXla()}, protocol, zipped))
    assert (list(loaded.tensors), dict(loaded.metadata)) == (["layer.weight"], {})
    assert loaded.tensors["layer.weight"].dtype.name == dtype
    np.testing.assert_array_equal(loaded.tensors["layer.weight"].astype("f4"), values)


@every_form
def test_a_training_checkpoint_with_objects_gives_its_weights_and_their_data(
    caplog, tmp_path, protocol, zipped
):
    arguments = argparse.Namespace(rate=0.1, layers=[2, 3])
    arguments.callback = Callback(arguments)
    checkpoint = {
        "state_dict": collections.OrderedDict(w=torch.eye(2)),
        "args": arguments,
        "callbacks": {Callback: {"score": np.float64(0.5)}, Stage.FIT: np.int32(3)},
        "hyper": Settings(depth=4),
        "counts": collections.defaultdict(list, seen=[np.float32(1), 2]),
        "mean": np.arange(6, dtype=">f4").reshape(2, 3).T,
        "raw": [b"", b"\xff"],
        "broken": "\ud800",
    }
    (tmp_path / "m.ckpt").write_bytes(saved(checkpoint, protocol, zipped))
    fbmodel.convert(tmp_path / "m.ckpt", tmp_path / "m.fbm")
    loaded = fbmodel.load(tmp_path / "m.fbm")
    assert {name: tensor.tolist() for name, tensor in loaded.tensors.items()} == {
        "state_dict.w": [[1, 0], [0, 1]],
        "args.callback.best": 0.25,
        "mean": checkpoint["mean"].tolist(),
    }
    assert dict(loaded.metadata) == {
        "args.__class__": "argparse.Namespace",
        "args.rate": 0.1,
        "args.layers": [2, 3],
        "args.callback.__class__": f"{__name__}.Callback",
        "args.callback.owner": "<the same as args>",
        f"callbacks.{__name__}.Callback.score": 0.5,
        f"callbacks.{__name__}.Stage(fit)": 3,
        "hyper.__class__": f"{__name__}.Settings",
        "hyper.depth": 4,
        "counts.seen": [1, 2],
        "raw": [b"", b"\xff"],
        "broken": "<cannot be stored>",
    }
    for named in (
        "argparse.Namespace at 'args'",
        "Callback at 'args.callback' and 1 more",
        "stored at 'broken'",
    ):
        assert named in caplog.text


@pytest.mark.parametrize(("protocol", "zipped"), [(2, True), (2, False), (1, True), (5, True)])
def test_a_whole_module_has_the_names_of_its_state_dict(protocol, zipped):
    shared = torch.nn.Linear(2, 2, bias=False)
    module = torch.nn.Sequential(shared, torch.nn.BatchNorm1d(2), shared)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    loaded = fbmodel.load(saved(module, protocol, zipped))
    expected = {name: tensor.tolist() for name, tensor in module.state_dict().items()}
    assert {name: tensor.tolist() for name, tensor in loaded.tensors.items()} == expected
    assert (loaded.metadata["0.__class__"], loaded.metadata["1.eps"]) == (
        "torch.nn.modules.linear.Linear",
        1e-5,
    )


@pytest.mark.parametrize("zipped", [True, False])
def test_quantized_tensors_are_integers_with_their_scales_and_zero_points(zipped):
    values = torch.randn(3, 4)
    layer = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 3)))
    whole = torch.quantize_per_tensor(values, 0.05, 7, torch.quint8)
    rows = torch.quantize_per_channel(values, torch.rand(3) + 0.01, torch.tensor([1, -2, 3]), 0, torch.qint8)
    state = layer.state_dict() | {"whole": torch.nn.Parameter(whole, False), "rows": rows}
    loaded = fbmodel.load(saved(state, zipped=zipped))
    expected = {"0._packed_params._packed_params.0": layer[0].weight(), "whole": whole, "rows": rows}
    for name, tensor in expected.items():
        integers, scale, zero = (loaded.tensors[name + part] for part in ("", ".scale", ".zero_point"))
        np.testing.assert_array_equal(integers, tensor.int_repr().numpy(), strict=True)
        np.testing.assert_allclose(((integers.T - zero) * scale).T, tensor.dequantize(), rtol=1e-6)
    assert (loaded.metadata["rows.axis"], loaded.metadata["0._packed_params.dtype"]) == (0, "torch.qint8")


def test_four_bit_floats_a_storage_a_subclass_and_a_negative_view():
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    marked = torch.ones(2)
    marked.note = "kept apart"
    state = {"a": pairs.view(torch.float4_e2m1fn_x2), "b": pairs.T.view(torch.float4_e2m1fn_x2)}
    state |= {"storage": torch.tensor([7], dtype=torch.uint8).untyped_storage(), "marked": marked}
    loaded = fbmodel.load(saved({"a": state.pop("a"), "b": state.pop("b")})).tensors
    assert (loaded["a"].shape, loaded["a"].data.tolist()) == ((2, 6), [0, 1, 2, 3, 4, 5])
    assert (loaded["b"].shape, loaded["b"].data.tolist()) == ((3, 4), [0, 3, 1, 4, 2, 5])
    loaded = fbmodel.load(saved(state | {"negative": torch.tensor([1 + 2j]).conj().imag})).tensors
    assert [tensor.tolist() for tensor in loaded.values()] == [[7], [1, 1], [-2]]


DTYPES = "float32 float64 float16 bfloat16 int64 int8 uint8 uint16 bool complex64 float8_e4m3fn"


@st.composite
def views(draw):
    """Several views of one storage."""
    whole = (torch.arange(24) % 7).reshape(2, 3, 4).to(getattr(torch, draw(st.sampled_from(DTYPES.split()))))
    parts = [
        whole,
        whole.permute(2, 0, 1),
        whole[1, 1:, ::2],
        whole[0, 0, 1],
        whole[:0],
        whole[:1].expand(3, 3, 4),
    ]
    return draw(st.lists(st.sampled_from(parts), min_size=1, max_size=3))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
KEYS = st.text("abc", min_size=1) | st.integers(0, 300)
NESTED = st.recursive(
    SCALARS | views(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(collections.OrderedDict)
    ),
    max_leaves=12,
)


def leaves(path, value):
    is_nested = isinstance(value, list | tuple) and any(
        isinstance(v, torch.Tensor | list | tuple | dict) for v in value
    )
    if is_nested or (isinstance(value, dict) and value):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{path}.{key}", child)
    else:
        yield path, value


@settings(max_examples=300, deadline=None, derandomize=True)
@given(NESTED, st.sampled_from(FORMS))
def test_nested_containers_agree_with_torch(value, form):
    # torch cannot read its own protocol 0, and its legacy reader lacks the newer dtypes.
    expected = dict(leaves("top", torch.load(io.BytesIO(saved(value)), weights_only=False)))
    loaded = fbmodel.load(saved({"top": value}, *form))
    assert {name: v for name, v in expected.items() if not isinstance(v, torch.Tensor)} == dict(
        loaded.metadata
    )
    tensors = {name: v for name, v in expected.items() if isinstance(v, torch.Tensor)}
    assert list(loaded.tensors) == list(tensors)
    for name, tensor in tensors.items():
        found = loaded.tensors[name]
        assert (f"torch.{found.dtype}", found.shape, found.tolist()) == (
            str(tensor.dtype),
            tensor.shape,
            tensor.tolist(),
        )


def test_it_needs_no_torch_and_imports_nothing_that_the_file_names(python, tmp_path):
    state = {"w": torch.arange(6.0).reshape(2, 3).T.bfloat16(), "args": argparse.Namespace(a=1)}
    for number, form in enumerate(FORMS):
        (tmp_path / f"{number}.pt").write_bytes(saved(state, *form))
    script = """
        import glob, json, sys
        sys.modules["torch"] = None
        import fbmodel
        found = [fbmodel.load(name).tensors["w"].tolist() for name in glob.glob("*.pt")]
        print(json.dumps([found, "argparse" in sys.modules]))
    """
    assert json.loads(python(script)) == [[state["w"].tolist()] * len(FORMS), False]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_cut_anywhere_is_called_truncated(zipped):
    content = saved({"w": torch.ones(20), "text": "x" * 20}, zipped=zipped)
    for size in range(80, len(content), 3):
        with pytest.raises(fbmodel.TruncatedFileError):
            fbmodel.load(content[:size])


def test_many_tensors_of_every_rank_with_shared_storages_and_repeats():
    state = {}
    for number in range(120):
        whole = torch.randn([300, 2, 1, 3, 2][: number % 6])
        state |= {f"{number}": whole, f"{number}.part": whole.flatten()[280:], f"{number}.again": whole}
    state["listed"] = [bytearray(b"a")]
    loaded = fbmodel.load(saved(state))
    assert dict(loaded.metadata) == {"listed.0": b"a"}
    assert {name: t.tolist() for name, t in loaded.tensors.items()} == {
        name: t.tolist() for name, t in state.items() if name != "listed"
    }


def test_a_legacy_pickle_longer_than_the_first_read():
    loaded = fbmodel.load(saved({"words": [str(n) for n in range(60_000)], "w": torch.ones(1)}, zipped=False))
    assert (loaded.metadata["words"][-1], loaded.tensors["w"]) == ("59999", 1)


def test_nesting_and_repeated_references_are_bounded(path):
    deep, doubled = [], ["x" * 100]
    for _ in range(40):
        deep, doubled = [[deep]], [doubled, doubled]
    for value, limit in [(deep, "max_depth"), (doubled, "max_index_bytes")]:
        torch.save(value, path)
        with pytest.raises(LimitError, match=limit):
            fbmodel.load(path, limits=fbmodel.Limits(max_index_bytes=1 << 20))
    with pytest.raises(CorruptFileError, match="repeats its own parts"):
        fbmodel.load(path)


def test_programs_are_refused_as_what_they_are(tmp_path):
    layer, arguments = torch.nn.Linear(2, 2), (torch.ones(2),)
    torch.jit.save(torch.jit.trace(layer, arguments), tmp_path / "script.pt")
    torch.export.save(torch.export.export(layer, arguments), tmp_path / "program.pt2")
    for name, message in [("script.pt", "TorchScript"), ("program.pt2", r"torch\.export")]:
        with pytest.raises(UnsupportedFormatError, match=f"{message}.*capture"):
            fbmodel.convert(tmp_path / name, tmp_path / "m.fbm")
    assert not (tmp_path / "m.fbm").exists()


def test_a_whole_module_keeps_weights_in_private_attributes():
    dense = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.LSTM(4, 4))
    dense._ema = torch.ones(7)
    assert set(fbmodel.load(saved(dense)).tensors) == {*dense.state_dict(), "_ema"}
    packed = torch.ao.quantization.quantize_dynamic(dense, {torch.nn.Linear})
    found = [t for name, t in fbmodel.load(saved(packed)).tensors.items() if "_packed_params" in name]
    assert any(np.array_equal(t, packed[0].weight().int_repr()) for t in found)


def test_a_container_that_holds_itself_is_read_once():
    parent, twice = {"kids": []}, [torch.ones(1)]
    parent["kids"].append({"parent": parent})
    loaded = fbmodel.load(saved({"cfg": parent, "a": twice, "b": twice}))
    assert (dict(loaded.metadata), list(loaded.tensors)) == (
        {"cfg.kids.0.parent": "<the same as cfg>"},
        ["a.0", "b.0"],
    )


@every_form
def test_numpy_strings_are_text(protocol, zipped):
    labels = dict(zip(np.unique(["cat", "é"]), (np.str_("a"), np.bytes_(b"b")), strict=True))
    assert dict(fbmodel.load(saved(labels, protocol, zipped)).metadata) == {"cat": "a", "é": b"b"}
