"""Checkpoints made without PyTorch, from opcodes."""

import io
import struct
import zipfile


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value.encode()


def numbers(*values):
    return b"(" + b"".join(b"\x8a\x09" + n.to_bytes(9, "little", signed=True) for n in values) + b"t"


def tensor(shape=(2, 3), strides=(3, 1), offset=0, key="0"):
    storage = b"(" + text("storage") + b"ctorch\nFloatStorage\n" + text(key) + text("cpu") + b"K\x06tQ"
    place = numbers(offset)[1:-1] + numbers(*shape) + numbers(*strides)
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + place + b"\x89}tR"


def archive(opcodes, compression=zipfile.ZIP_STORED):
    """Its one storage holds the floats from 0 to 5."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as members:
        members.writestr("m/data.pkl", b"\x80\x02" + opcodes + b".")
        members.writestr("m/data/0", struct.pack("<6f", *range(6)))
    return file.getvalue()


def legacy(opcodes):
    start = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.M\xe9\x03.}."
    return start + opcodes + b".](" + text("0") + b"e." + struct.pack("<Q6f", 6, *range(6))
