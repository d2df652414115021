import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fbmodel
from fbmodel import DType, PackedTensor
from fbmodel.ir.interleaving import interleave
from fbmodel.ir.slicing import TensorSlice
from fbmodel.ir.stored import tensor_at
from fbmodel.ir.tensors import info_of, to_array
from fbmodel.storage import InputFile, strided_reads
from fbmodel.storage.extents import Extent, Interleaving, Layout
from tests.formats.fbm.planned import counting, prepared
from tests.models import saved
from tests.serving.models import flipped
from tests.support import optional


class Ranged(InputFile):
    """Has no buffer, like a remote file."""

    def __init__(self, data):
        self._data, self.name, self.size, self.mode, self.reads = data, "ranged", len(data), "mmap", []

    def serves_parts(self):
        return True

    def read(self, offset, length):
        self.check_range(offset, length)
        self.reads.append(length)
        return np.frombuffer(self._data, np.uint8, length, offset)


def stored(array, form, source=Ranged):
    data, layout = array.tobytes(), Layout()
    if form == "fortran":
        data, layout = array.tobytes("F"), Layout(np.empty(array.shape, array.dtype, "F").strides)
    elif form == "big-endian":
        data, layout = array.byteswap().tobytes(), Layout(big_endian=True)
    elif isinstance(form, Interleaving) and array.ndim > 1 and array.size:
        data, layout = interleave(array, form).tobytes(), Layout(interleaving=form)
    file = source(b"head" + data)
    return file, TensorSlice(tensor_at(info_of(array), Extent(file, 4, len(data), None, layout)))


@settings(max_examples=1500, deadline=None, derandomize=True, database=None)
@given(
    st.data(),
    arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9),
    st.sampled_from(
        [
            "plain",
            "fortran",
            "big-endian",
            Interleaving(4, 4, 0),
            Interleaving(4, 2, 1),
            Interleaving(2, 1, 0),
        ]
    ),
    st.sampled_from([Ranged, InputFile]),
    st.sampled_from([0, 16, 1 << 16]),
    st.sampled_from([8, 100, 1 << 20]),
)
def test_a_slice_is_what_numpy_gives(data, shape, form, source, near, merged):
    array = np.arange(int(np.prod(shape)), dtype="f4").reshape(shape)
    index = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strided_reads, "NEAR_BYTES", near)
        patch.setattr(strided_reads, "MERGED_BYTES", merged)
        np.testing.assert_array_equal(stored(array, form, source)[1][index], array[index], strict=True)


@pytest.mark.parametrize(
    ("index", "reads"),
    [
        (np.s_[8:16], [8 << 17]),
        (np.s_[::32], [1 << 17] * 2),
        (np.s_[:3, :16], [64] * 3),
        (np.s_[:2, 8:], [(2 << 17) - 32]),  # The gap is not worth a request.
        (np.s_[5, 7], [4]),
        (np.s_[5:5], []),
    ],
)
def test_only_the_needed_ranges_are_read_and_near_ones_together(index, reads):
    file, part = stored(counting(64, 1 << 15), "plain")
    part[index]
    assert file.reads == reads


@pytest.mark.parametrize("format", ["fbmodel", "safetensors", "gguf", "npz", "onnx", "pytorch"])
def test_a_slice_of_a_local_file_is_a_view(tmp_path, format):
    matrix, path = counting(32, 48), tmp_path / "m"
    if format == "pytorch":
        torch = optional("torch")
        torch.save({"w": torch.from_numpy(matrix.T.copy()).T}, path)
    elif format == "onnx":
        optional("onnx")
        g = fbmodel.GraphBuilder()
        g.output(g.Neg(g.parameter("w", matrix)), "y")
        fbmodel.save(g.model(), path, format=format)
    else:
        fbmodel.save({"w": matrix}, path, format=format)
    tensors = fbmodel.load(path).tensors
    part = tensors.slice("w")
    assert (part.dtype, part.shape) == (DType.FLOAT32, (32, 48))
    np.testing.assert_array_equal(part[8:16, ::-2], matrix[8:16, ::-2])
    assert (len(part), np.asarray(part).shape) == (32, (32, 48))
    assert np.shares_memory(part[8:16, ::-2], tensors["w"])


@pytest.mark.parametrize("dtype", [DType.INT4, DType.UINT2, DType.FLOAT6_E2M3FN, DType.Q8_0, DType.STRING])
@pytest.mark.parametrize("source", [Ranged, InputFile])
def test_a_packed_tensor_gives_a_packed_slice(dtype, source):
    shape = 3, 4, 96
    if dtype is DType.STRING:
        whole = np.arange(np.prod(shape)).astype(str).reshape(shape)
    else:
        whole = PackedTensor(
            dtype, shape, np.random.default_rng(0).integers(0, 60, dtype.nbytes(shape), "u1")
        )
    if dtype is DType.Q8_0:
        optional("gguf")
    tensors = fbmodel.load(source(saved({"w": whole}))).tensors
    values, part = to_array(tensors["w"]), tensors.slice("w")
    for index in (1, ..., np.s_[None, 1:3], np.s_[2:2], np.s_[::-1, 1, 32:64]):
        assert isinstance(part[index], PackedTensor)
        np.testing.assert_array_equal(part[index].unpack(), values[index], strict=True)
    for index in (np.s_[..., 3:8], np.s_[..., 5], np.s_[..., ::2], np.s_[..., ::-1]):
        if dtype is DType.Q8_0:
            with pytest.raises(fbmodel.ValidationError, match="only between them"):
                part[index]
        else:
            np.testing.assert_array_equal(part[index].unpack(), values[index], strict=True)


def test_slices_of_a_prepared_model_and_of_one_in_memory():
    lazy = fbmodel.Model({"padded": fbmodel.LazyTensor("f4", (3, 5), lambda: counting(3, 5))})
    for model in (fbmodel.load(prepared()), fbmodel.load(prepared(), verify=True), lazy):
        np.testing.assert_array_equal(model.tensors.slice("padded")[1:, 3:], counting(3, 5)[1:, 3:])
    changed = fbmodel.load(prepared(), mode="cow").tensors
    changed.slice("padded")[1][0] = -1
    assert changed["padded"][1, 0] == -1


@pytest.mark.parametrize("source", [Ranged, InputFile])
def test_a_part_is_checked_only_with_verify_and_then_all_of_the_tensor_is(source):
    damaged = flipped(saved({"w": counting(4, 4)}), -1)
    assert fbmodel.load(source(damaged)).tensors.slice("w")[0].tolist() == [1, 2, 3, 4]
    with pytest.raises(fbmodel.ChecksumError, match="'w'"):
        fbmodel.load(source(damaged), verify=True).tensors.slice("w")[0]
    with pytest.raises(fbmodel.ChecksumError, match="'w'"):
        fbmodel.load(Ranged(damaged)).tensors.slice("w")[:]


def test_a_bad_index_is_refused():
    tensors = fbmodel.Model({"w": counting(2, 3)}).tensors
    for index in (2, (0, -4), (0, 0, 0), (..., ...)):
        with pytest.raises(IndexError):
            tensors.slice("w")[index]
    for index in ([0], np.array([0]), True, 0.5, "a"):
        with pytest.raises(TypeError, match="index the whole tensor"):
            tensors.slice("w")[index]
    with pytest.raises(KeyError):
        tensors.slice("absent")
