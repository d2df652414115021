import numpy as np
import pytest

import fbmodel
from fbmodel import PackedTensor, ValidationError
from tests.support import optional

torch = optional("torch")
nn = torch.nn

DTYPES = """
    bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64
    complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2
""".split()  # noqa: SIM905


class Tiny(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed = nn.Embedding(6, width)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 6, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids)))


@pytest.fixture
def source():
    module = Tiny()
    module(torch.arange(6))
    return module.eval()


@pytest.fixture
def path(source, tmp_path):
    fbmodel.save(source.state_dict(), tmp_path / "tiny.fbm")
    return tmp_path / "tiny.fbm"


def assert_same_state(found, wanted):
    assert list(found) == list(wanted)
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)


def mapped_file(tensor):
    """The file whose mapping holds the tensor, or "" for ordinary memory."""
    with open("/proc/self/maps") as maps:
        for fields in map(str.split, maps):
            start, end = (int(address, 16) for address in fields[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return fields[5] if len(fields) > 5 and fields[5].startswith("/") else ""
    raise AssertionError("the tensor is in no mapping")


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_comes_back_bit_for_bit_without_a_copy(name, tmp_path):
    raw = torch.randint(0, 2 if name == "bool" else 256, (3, 32), dtype=torch.uint8)
    tensor = raw.view(getattr(torch, name))
    fbmodel.save({"t": tensor}, tmp_path / "t.fbm")
    found = fbmodel.torch.state_dict(tmp_path / "t.fbm")["t"]
    assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape)
    assert torch.equal(found.view(torch.uint8), raw)
    assert mapped_file(found) == str(tmp_path / "t.fbm")


def test_views_scalars_and_empty_tensors(tmp_path):
    base = torch.randn(4, 6, requires_grad=True)
    tensors = {
        "transposed": base.T,
        "strided": base.bfloat16()[:, ::2],
        "expanded": base[0].expand(3, 6),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "scalar": torch.tensor(2.5, dtype=torch.bfloat16),
        "empty": torch.empty(0, 3, dtype=torch.bfloat16),
    }
    fbmodel.save(tensors, tmp_path / "t.fbm")
    assert_same_state(fbmodel.torch.state_dict(tmp_path / "t.fbm"), tensors)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: torch.eye(2).to_sparse(), "make it dense"),
        (lambda: torch.empty(2, dtype=torch.uint4), "no defined layout"),
    ],
)
def test_tensors_without_plain_data_are_refused(make, message, tmp_path):
    with pytest.raises(ValidationError, match=message):
        fbmodel.save({"t": make()}, tmp_path / "t.fbm")
    assert not list(tmp_path.iterdir())


def test_ties_are_kept(source, path):
    state = fbmodel.torch.state_dict(path)
    assert_same_state(state, source.state_dict())
    assert state["head.weight"] is state["embed.weight"]


@pytest.mark.parametrize(
    "opened",
    [str, fbmodel.load, lambda path: fbmodel.load(path, mode="read"), lambda path: path.read_bytes()],
)
def test_writing_works_and_reaches_nothing_else(source, path, opened):
    before, file = path.read_bytes(), opened(path)
    fbmodel.torch.state_dict(file)["embed.weight"].zero_()
    assert path.read_bytes() == before
    assert_same_state(fbmodel.torch.state_dict(file), source.state_dict())


def test_a_loaded_model_is_mapped_unless_it_differs_from_its_file(source, path):
    loaded = fbmodel.load(path)
    assert mapped_file(fbmodel.torch.state_dict(loaded)["embed.weight"]) == str(path)
    fbmodel.save(Tiny().state_dict(), path)
    assert_same_state(fbmodel.torch.state_dict(loaded), source.state_dict())
    path.unlink()
    assert_same_state(fbmodel.torch.state_dict(loaded), source.state_dict())


def test_a_model_in_memory_is_not_written_through():
    array = np.ones(3, np.float32)
    fbmodel.torch.state_dict(fbmodel.Model({"a": array}))["a"].zero_()
    assert array.all()


def test_a_packed_tensor_is_named(tmp_path):
    fbmodel.save({"q": PackedTensor("int4", (4,), bytes(2))}, tmp_path / "q.fbm")
    with pytest.raises(ValidationError, match=r"q\.fbm: tensor 'q': torch has no type for int4"):
        fbmodel.torch.state_dict(tmp_path / "q.fbm")


def test_device(path):
    state = fbmodel.torch.state_dict(path, device="meta")
    assert all(tensor.is_meta for tensor in state.values())
    assert state["head.weight"] is state["embed.weight"]
    module = Tiny()
    module.register_buffer("cache", torch.ones(2), persistent=False)
    fbmodel.torch.load_into(module, path, device="meta")
    assert all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    assert module.head.weight is module.embed.weight


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_into_maps_the_file_and_can_train(source, path, device):
    with torch.device(device):
        module = Tiny()
    module.norm.bias.requires_grad = False
    before = path.read_bytes()
    assert fbmodel.torch.load_into(module, path) == ([], [])
    assert_same_state(module.state_dict(), source.state_dict())
    assert {mapped_file(tensor) for tensor in module.state_dict().values()} == {str(path)}
    assert module.head.weight is module.embed.weight
    assert [parameter.requires_grad for parameter in module.parameters()] == [True, True, False]
    module(torch.arange(6)).square().sum().backward()
    torch.optim.SGD(module.parameters(), lr=1.0).step()
    assert not torch.equal(module.embed.weight, source.embed.weight)
    assert path.read_bytes() == before


def test_parameters_stay_the_same_objects(path):
    module = Tiny()
    parameter = module.embed.weight
    fbmodel.torch.load_into(module, path)
    assert module.embed.weight is parameter


def test_a_recurrent_layer_uses_the_loaded_weights(tmp_path):
    lstm, empty, x = nn.LSTM(2, 3), nn.LSTM(2, 3, device="meta"), torch.randn(4, 2)
    fbmodel.save(lstm.state_dict(), tmp_path / "lstm.fbm")
    fbmodel.torch.load_into(empty, tmp_path / "lstm.fbm")
    torch.testing.assert_close(empty(x), lstm(x))


def test_the_module_keeps_its_dtype(source, path):
    module = Tiny().bfloat16()
    fbmodel.torch.load_into(module, path)
    assert_same_state(module.state_dict(), source.bfloat16().state_dict())


def test_other_formats(source, tmp_path):
    optional("safetensors.torch").save_model(source, tmp_path / "one-name-per-tie.safetensors")
    torch.save(source.state_dict(), tmp_path / "tiny.pt")
    np.savez(
        tmp_path / "untied.npz", **{name: tensor.numpy() for name, tensor in source.state_dict().items()}
    )
    for file in sorted(tmp_path.iterdir()):
        with torch.device("meta"):
            module = Tiny()
        fbmodel.torch.load_into(module, file)
        assert_same_state(module.state_dict(), source.state_dict())
        assert module.head.weight is module.embed.weight


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm.running_var": None}, "the file lacks 'norm.running_var'.*strict=False"),
        ({"other": torch.ones(1)}, "the module has no 'other'"),
        ({"norm.bias": torch.ones(5)}, r"'norm.bias' is \[5\] in the file and \[4\] in the module"),
        ({"head.weight": torch.ones(6, 4)}, "'embed.weight' and 'head.weight' are tied in the module"),
        ({"norm.num_batches_tracked": torch.tensor(0.5)}, "'norm.num_batches_tracked' is torch.float32"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(source, tmp_path, change, message):
    state = {name: tensor for name, tensor in (source.state_dict() | change).items() if tensor is not None}
    fbmodel.save(state, tmp_path / "bad.fbm")
    module = Tiny()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises(ValidationError, match=f"bad.fbm.*{message}"):
        fbmodel.torch.load_into(module, tmp_path / "bad.fbm")
    assert_same_state(module.state_dict(), before)


def test_without_strict_the_shared_names_load(source, path):
    module = Tiny()
    module.norm = nn.Identity()
    module.extra = nn.Linear(1, 1, bias=False)
    result = fbmodel.torch.load_into(module, path, strict=False)
    assert result.missing_keys == ["extra.weight"]
    assert result.unexpected_keys == [f"norm.{name}" for name in source.norm.state_dict()]
    assert torch.equal(module.embed.weight, source.embed.weight)


def test_a_non_persistent_buffer_is_missed_only_on_the_meta_device(path):
    module = Tiny()
    module.register_buffer("cache", torch.ones(2), persistent=False)
    fbmodel.torch.load_into(module, path)
    assert module.cache.tolist() == [1, 1]
    with pytest.raises(ValidationError, match="the file lacks 'cache'"):
        fbmodel.torch.load_into(module.to("meta"), path)


def test_loading_weights_needs_no_onnx(path, python):
    script = """
        import sys, fbmodel
        fbmodel.torch.state_dict(sys.argv[1])
        print(sorted({"onnx", "onnxscript", "onnxruntime"} & set(sys.modules)))
    """
    assert python(script, path) == "[]"


def on_meta(kind=Tiny):
    with torch.device("meta"):
        return kind()


@pytest.mark.parametrize("prefix", ["state_dict.", "module.", "_orig_mod.", "model.module._orig_mod."])
@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: nn.ModuleDict({"module": module})])
def test_one_prefix_that_accounts_for_every_name_is_passed_over(source, tmp_path, prefix, wrap):
    state = {prefix + name: tensor for name, tensor in source.state_dict().items()}
    torch.save(
        state | ({"optimizer": {"step": torch.ones(1)}} if "_dict" in prefix else {}), tmp_path / "m.ckpt"
    )
    assert fbmodel.torch.load_into(wrap(module := on_meta()), tmp_path / "m.ckpt") == ([], [])
    assert torch.equal(module.eval()(torch.arange(6)), source(torch.arange(6)))


def test_a_prefix_in_doubt_is_not_guessed(source, tmp_path):
    state = source.state_dict()
    torch.save({"model": state, "ema": state}, tmp_path / "m.pt")
    with pytest.raises(ValidationError, match=r"several prefixes \('ema.', 'model.'\)"):
        fbmodel.torch.load_into(Tiny(), tmp_path / "m.pt")
    for changed, cause in (({"extra": torch.ones(1)}, "has no 'extra'"), ({"norm.bias": None}, "lacks")):
        torch.save(
            {"model": {name: v for name, v in (state | changed).items() if v is not None}}, tmp_path / "m.pt"
        )
        with pytest.raises(ValidationError, match=cause):
            fbmodel.torch.load_into(Tiny(), tmp_path / "m.pt")


class Keeping(nn.Linear):
    def __init__(self, state):
        super().__init__(1, 1)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize(
    ("suffix", "make"),
    [
        ("pt", lambda n: {"count": n, 3: [torch.tensor(n), {"a.b": "x" * n}], "pair": (torch.ones(n), n)}),
        ("pt", lambda n: n),
        ("fbm", lambda n: torch.arange(n)),
        ("fbm", lambda n: {"count": n, "names": ["x"] * n}),
    ],
)
def test_extra_state_is_restored(tmp_path, caplog, suffix, make):
    state, path = nn.Sequential(Keeping(make(2))).state_dict(), tmp_path / f"m.{suffix}"
    torch.save({"state_dict": state}, path) if suffix == "pt" else fbmodel.save(state, path)
    assert fbmodel.torch.load_into(module := nn.Sequential(Keeping(make(1))), path) == ([], [])
    assert repr(
        sorted(module[0].state.items(), key=str) if isinstance(make(2), dict) else module[0].state
    ) == repr(sorted(make(2).items(), key=str) if isinstance(make(2), dict) else make(2))
    fbmodel.save(nn.Linear(1, 1).state_dict(), tmp_path / "plain.fbm")
    with pytest.raises(ValidationError, match="lacks '_extra_state'"):
        fbmodel.torch.load_into(Keeping(1), tmp_path / "plain.fbm")
    assert fbmodel.torch.load_into(Keeping(1), tmp_path / "plain.fbm", strict=False) == (["_extra_state"], [])
    assert "lacks _extra_state" in caplog.text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_strict_load_that_would_fail_tries_the_modules_hooks(tmp_path, device):
    old = nn.utils.weight_norm(nn.Linear(3, 2))
    fbmodel.save(old.state_dict() | {"version": torch.tensor(7)}, tmp_path / "m.fbm")
    with torch.device(device):
        new = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    with pytest.raises(ValidationError, match="has no 'version'"):
        fbmodel.torch.load_into(new, tmp_path / "m.fbm")
    new.register_load_state_dict_pre_hook(
        lambda m, state, *_: setattr(m, "version", int(state.pop("version")))
    )
    assert fbmodel.torch.load_into(new, tmp_path / "m.fbm") == ([], [])
    assert (torch.equal(new(torch.ones(3)), old(torch.ones(3))), new.version) == (True, 7)


def test_each_tensor_left_on_meta_is_named(source, tmp_path, caplog):
    fbmodel.save({"embed.weight": source.embed.weight}, tmp_path / "m.fbm")
    fbmodel.torch.load_into(on_meta(), tmp_path / "m.fbm", strict=False)
    assert all(f"norm.{name}" in caplog.text for name in source.norm.state_dict())
    assert ("embed" in caplog.text, "from_pretrained" in caplog.text) == (False, True)


@pytest.mark.filterwarnings("ignore")
def test_a_strict_load_leaves_no_attribute_on_meta_that_a_call_would_read(tmp_path):
    fbmodel.save(nn.Linear(2, 2).state_dict(), path := tmp_path / "m.fbm")
    with torch.device("meta"):
        (module := nn.Linear(2, 2)).mask = torch.ones(2)
        normed = nn.utils.weight_norm(nn.Linear(2, 2))
    with pytest.raises(ValidationError, match="lacks 'mask'"):
        fbmodel.torch.load_into(module, path)
    fbmodel.save((original := nn.utils.weight_norm(nn.Linear(2, 2))).state_dict(), path)
    fbmodel.torch.load_into(normed, path)
    assert torch.equal(normed(torch.ones(2)), original(torch.ones(2)))


def test_a_prefix_is_found_when_a_few_names_are_lacking(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    state = {k: v + 1 for k, v in network().state_dict().items() if "tracked" not in k}
    torch.save({"state_dict": state}, tmp_path / "old.pt")
    fbmodel.torch.load_into(module := network(), tmp_path / "old.pt")
    assert torch.equal(module[0].weight, state["0.weight"])
    del state["0.bias"]
    torch.save({"state_dict": state}, tmp_path / "part.pt")
    result = fbmodel.torch.load_into(network(), tmp_path / "part.pt", strict=False)
    assert result == (["0.bias", "1.num_batches_tracked"], [])


@pytest.mark.parametrize("state", [5, "abc", [1, 2], {"a.b": {"c": 1}}, {"n": 1, "t": torch.tensor(2)}])
def test_any_plain_extra_state_is_saved(tmp_path, caplog, state):
    fbmodel.save(Keeping(state).state_dict(), tmp_path / "m.fbm")
    fbmodel.torch.load_into(module := Keeping(None), tmp_path / "m.fbm")
    assert (module.state, caplog.text) == (state, "")


@pytest.mark.parametrize("state", [{0: "x", 1: "y"}, {"a.b": 1}])
def test_extra_state_whose_shape_is_a_guess_gets_a_warning(tmp_path, caplog, state):
    torch.save(Keeping(state).state_dict(), tmp_path / "m.pt")
    fbmodel.torch.load_into(patterned := Keeping(dict.fromkeys(state)), tmp_path / "m.pt")
    assert (patterned.state, caplog.text) == (state, "")
    fbmodel.torch.load_into(Keeping(None), tmp_path / "m.pt")
    assert "may differ" in caplog.text
