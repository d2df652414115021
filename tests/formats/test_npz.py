import io
import zipfile

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import ChecksumError, CorruptFileError, SerializationError, UnsupportedFormatError
from fbmodel.ir.tensors import to_array

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = {
    "c": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "big": np.asfortranarray(CUBE.astype(">i2")),
    "complex": np.array([1 + 2j], ">c8"),
    "flag": np.array(True),
    "a/b.npy": np.zeros((0, 2)),
    "text": np.array([["é", ""], ["中文", "x"]]).T,
    "raw": np.array([b"\xff", b"ab"]),
    "noise": np.random.default_rng(0).integers(256, size=200_000, dtype=np.uint8),
}


def assert_holds_the_arrays(loaded):
    assert list(loaded) == list(ARRAYS)
    for name, array in ARRAYS.items():
        assert (to_array(loaded[name]).tolist(), loaded[name].shape) == (array.tolist(), array.shape)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("verify", [False, True])
def test_reads_what_numpy_wrote(tmp_path, save, verify):
    save(tmp_path / "m.npz", **ARRAYS)
    loaded = fbmodel.load(tmp_path / "m.npz", verify=verify).tensors
    assert_holds_the_arrays(loaded)
    assert loaded["big"].dtype == np.int16
    assert not any(loaded[name].flags.writeable for name in ("c", "big"))


def test_numpy_reads_what_we_wrote(tmp_path):
    fbmodel.save(ARRAYS, tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as archive:
        assert_holds_the_arrays(archive)
    assert fbmodel.load(tmp_path / "m.npz").tensors["noise"].ctypes.data % 64 == 0


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_lone_array(tmp_path, version):
    with (tmp_path / "blob").open("wb") as file:
        np.lib.format.write_array(file, CUBE, version)
    view = fbmodel.load(tmp_path / "blob").tensors["arr_0"]
    np.testing.assert_array_equal(view, CUBE)
    assert isinstance(view.base, np.memmap)


def test_a_write_to_a_decompressed_array_lasts_in_cow_mode(tmp_path):
    np.savez_compressed(tmp_path / "m.npz", c=CUBE)
    tensors = fbmodel.load(tmp_path / "m.npz", mode="cow").tensors
    tensors["c"][0] = -1
    assert tensors["c"][0, 0, 0] == -1


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}], object), "pickled objects"),
        (np.zeros(1, "i4,f4"), "the dtype"),
        (np.zeros(1, "M8[s]"), "datetime64"),
    ],
)
def test_other_dtypes_are_refused_by_name(tmp_path, array, message):
    np.savez(tmp_path / "m.npz", fine=CUBE, odd=array)
    with pytest.raises(UnsupportedFormatError, match=rf"'odd\.npy'.*{message}"):
        fbmodel.load(tmp_path / "m.npz")


def test_a_flipped_bit_fails_verify_and_convert(tmp_path):
    path = tmp_path / "m.npz"
    np.savez(path, c=CUBE)
    path.write_bytes(path.read_bytes().replace(CUBE[1].tobytes(), (-CUBE[1]).tobytes()))
    with pytest.raises(ChecksumError, match=r"'c\.npy'"):
        fbmodel.verify(path)
    with pytest.raises(ChecksumError):
        fbmodel.convert(path, tmp_path / "m.fbm")


def test_a_header_cannot_claim_more_than_its_member_holds():
    member, stream = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (2**40,)})
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", member.getvalue())
    with pytest.raises(CorruptFileError, match=r"'a\.npy'"):
        fbmodel.load(stream.getvalue())


def test_nul_characters_are_losses(tmp_path):
    arrays = {"a\0b": CUBE, "a_b": CUBE + 1, "text": np.array(["x\0"], "T")}
    with pytest.raises(SerializationError, match=r"a zip cannot hold.*NUL characters.*'text'"):
        fbmodel.save(arrays, tmp_path / "m.npz")
    fbmodel.save(arrays, tmp_path / "m.npz", allow_loss=True)
    assert list(fbmodel.load(tmp_path / "m.npz").tensors) == ["a_b_1", "a_b", "text"]
