"""A small file cannot ask for much memory before it is refused or described."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fbmodel
from fbmodel.formats.npz import text
from fbmodel.interop.protobuf import sized_field
from fbmodel.ir.tensors import as_tensor
from tests.support import optional

PEAK_GROWTH = """
    import sys, fbmodel
    from fbmodel.cli import main

    def peak():
        return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))

    for name in sys.argv[1:]:
        before = peak()
        status = main(["inspect", name, "--limit", "max_nodes=400000"], standalone_mode=False)
    print("\\n", status, (peak() - before) // 1024)
"""


def test_describing_compressed_text_takes_little_memory(python, tmp_path):
    np.savez_compressed(tmp_path / "small.npz", words=np.array(["é"]))
    np.savez_compressed(tmp_path / "m.npz", words=np.full(20_000_000, "é"))
    printed = python(PEAK_GROWTH, "small.npz", "m.npz")
    assert "200.0 MB" in printed
    assert int(printed.split()[-1]) < 40


def test_compressed_text_past_the_limit_is_refused_before_it_is_inflated():
    archive = io.BytesIO()
    np.savez_compressed(archive, words=np.full(100_000, "a"))
    # Only inflating could find that the checksum is wrong.
    crc = zipfile.ZipFile(archive).infolist()[0].CRC.to_bytes(4, "little")
    damaged = archive.getvalue().replace(crc, b"\1\2\3\4")
    with pytest.raises(fbmodel.LimitError, match="compressed text"):
        fbmodel.load(damaged, limits=fbmodel.Limits(max_index_bytes=500_000))
    with pytest.raises(fbmodel.ChecksumError):
        fbmodel.load(damaged)


def test_the_padding_of_compressed_text_does_not_count():
    archive = io.BytesIO()
    np.savez_compressed(archive, words=np.array(["a" * 10_000] + ["b"] * 999))
    assert fbmodel.load(archive.getvalue(), limits=fbmodel.Limits(max_index_bytes=20_000)).tensors
    with pytest.raises(fbmodel.LimitError, match="compressed text"):
        fbmodel.load(archive.getvalue(), limits=fbmodel.Limits(max_index_bytes=15_000))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.text("a\0é€😀", max_size=9), min_size=4, max_size=4),
    st.sampled_from(["<U9", ">U9", "S36"]),
    st.sampled_from("CF"),
)
def test_text_is_the_same_wherever_its_pieces_end(words, dtype, order):
    items = [word.encode() for word in words] if "S" in dtype else words
    array, archive = np.array(np.reshape(np.array(items, dtype), (2, 2)), order=order), io.BytesIO()
    np.savez_compressed(archive, words=array)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_STEP_UNITS", 3)
        assert (
            fbmodel.load(archive.getvalue()).tensors["words"].data.tobytes()
            == as_tensor(array).data.tobytes()
        )


def onnx_with(graph):
    return b"\x08\x0a" + sized_field(7, graph) + sized_field(8, b"\x10\x15")


NODES = sized_field(1, sized_field(4, b"Neg")) * 400_001
NESTED = sized_field(5, sized_field(1, b"body") + sized_field(6, NODES))


@pytest.mark.parametrize(
    "content",
    [
        lambda: onnx_with(NODES),
        lambda: onnx_with(sized_field(1, NESTED)),
        lambda: onnx_with(b"") + sized_field(25, sized_field(7, NESTED)),
        lambda: onnx_with(sized_field(13, sized_field(1, b"v")) * 400_001),
    ],
    ids=["graph", "subgraph", "function", "values"],
)
def test_an_onnx_file_past_a_limit_is_refused_before_it_is_parsed(python, tmp_path, content):
    optional("onnx")
    (tmp_path / "small.onnx").write_bytes(onnx_with(b""))
    (tmp_path / "m.onnx").write_bytes(content())
    status, megabytes = python(PEAK_GROWTH, "small.onnx", "m.onnx").split()[-2:]
    assert (status, int(megabytes) < 20) == ("5", True)


def test_a_zip_past_the_limit_is_refused_by_its_count():
    archive = io.BytesIO()
    np.savez(archive, *[np.ones(1)] * 30)
    content = archive.getvalue()
    middle = content.index(b"arr_14.npy", content.index(b"PK\1\2")) - 46
    damaged = content[:middle] + b"XX" + content[middle + 2 :]
    with pytest.raises(fbmodel.LimitError, match="zip members"):
        fbmodel.load(damaged, limits=fbmodel.Limits(max_tensors=20))
    with pytest.raises(fbmodel.CorruptFileError, match="damaged zip"):
        fbmodel.load(damaged)
