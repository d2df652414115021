"""Our files against FlatBuffers' own tools, and against the released schema."""

import json
import struct
import subprocess

import flatbuffers
import numpy as np
import pytest

import fbmodel
from fbmodel.formats.fbm import index_writer, name_table, writer
from fbmodel.formats.fbm import layout_generated as layout
from fbmodel.formats.fbm.header import HEADER_END, HEADER_SIZE, Header
from fbmodel.formats.fbm.table import Table
from fbmodel.ir.plan import Use
from tests.foreign import small_overlays
from tests.formats.fbm import accessors_generated as accessors
from tests.formats.fbm.planned import PLAN_FIELDS, with_bases
from tests.hostile import Crafted, resealed
from tests.models import full_model, plain, saved
from tests.support import ROOT, program

SCHEMA = ROOT / "schema/fbmodel.fbs"


def camel(name):
    return name.title().replace("_", "")


def members(enum):
    return {name: value for name, value in vars(enum).items() if name[0] != "_" and name != "UNDEFINED"}


@pytest.mark.parametrize("name", [n for n, value in vars(layout).items() if isinstance(value, np.dtype)])
def test_each_record_layout_matches_the_generated_accessors(name):
    dtype, generated = getattr(layout, name), getattr(accessors, camel(name))
    data = bytearray(range(1, dtype.itemsize + 1))
    theirs = generated()
    theirs.Init(data, 0)
    assert generated.SizeOf() == dtype.itemsize
    for field, ours in zip(dtype.names, np.frombuffer(data, dtype)[0].tolist(), strict=True):
        value = getattr(theirs, camel(field))()
        assert value == (bool(ours) if isinstance(value, bool) else ours)


def test_the_tables_match_the_generated_accessors(tmp_path):
    data, entry, overlay = saved(full_model()), with_bases()[0], small_overlays(tmp_path)[0].read_bytes()
    foreign = "borrowed_names", "base_headers"
    crafted, root = Crafted(data), accessors.Index.GetRootAs(data)
    for fields, table, read in (
        (layout.INDEX.keys() - {*PLAN_FIELDS, *foreign, "bodies"}, root, crafted.__getitem__),
        (foreign, accessors.Index.GetRootAs(overlay), Crafted(overlay).__getitem__),
        (PLAN_FIELDS, accessors.Index.GetRootAs(entry), Crafted(entry).__getitem__),
        (layout.BODIES, root.Bodies(), crafted.body),
    ):
        for field in fields:
            if hasattr(table, camel(field) + "Length"):
                assert getattr(table, camel(field) + "Length")() == len(read(field)) > 0, field
            else:
                assert getattr(table, camel(field))() == crafted.index.scalar(field), field


def test_the_enums_match_the_generated_ones():
    assert members(accessors.DType) == {dtype.name: dtype.value for dtype in fbmodel.DType}
    assert members(accessors.AttributeKind) == {kind.name: kind.value for kind in fbmodel.AttributeKind}
    assert members(accessors.WeightUse) == {use.name: use.value for use in Use}
    for name in ("TypeKind", "AxisKind", "SlotKind", "InitializerKind", "BaseKind"):
        assert members(getattr(accessors, name)) == members(getattr(layout, name))


def test_stock_flatc_prints_the_index(tmp_path):
    fbmodel.save({"weight": np.zeros((2, 3), "f2")}, tmp_path / "m.fbm")
    subprocess.run(
        [program("flatc"), "--json", "--strict-json", SCHEMA, "--", "m.fbm"], cwd=tmp_path, check=True
    )
    index = json.loads((tmp_path / "m.json").read_text())
    assert (index["tensors"][0]["dtype"], index["dims"]) == ("FLOAT16", [2, 3])
    assert bytes(index["strings"]) == b"\0weight\0"


def test_the_schema_conforms_to_the_released_one():
    released = ROOT / "tests/golden/v1.fbs"
    done = subprocess.run([program("flatc"), "--conform", released, SCHEMA], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_an_unknown_optional_field_is_ignored(monkeypatch):
    later = layout.INDEX | {"later": (len(layout.INDEX), np.dtype("<u4"))}
    with monkeypatch.context() as patch:
        patch.setattr(layout, "INDEX", later)
        patch.setattr(writer, "build_index", lambda c, b: index_writer.build_index(c | {"later": [1, 2]}, b))
        data = saved(full_model())
    assert Table(memoryview(data), 0, later, "").rows("later") == [1, 2]
    fbmodel.verify(data)
    assert plain(fbmodel.load(data).model) == plain(full_model())


def test_a_longer_header_is_accepted():
    builder = flatbuffers.Builder()
    pool = builder.CreateByteVector(b"\0"), builder.CreateNumpyVector(np.array([0, 1], "<u4"))
    accessors.IndexStart(builder)
    accessors.IndexAddStrings(builder, pool[0])
    accessors.IndexAddStringOffsets(builder, pool[1])
    accessors.IndexAddAlignment(builder, 64)
    builder.Finish(accessors.IndexEnd(builder), b"FBM1")
    buffer, length = builder.Output(), HEADER_SIZE + 16
    size, root = len(buffer) + length, struct.unpack_from("<I", buffer)[0] + length
    header = Header(length, 1, 0, size, size, size, 0).to_bytes() + b"\x07" * 16
    data = resealed(struct.pack("<I4s", root, b"FBM1") + header + buffer[8:])
    fbmodel.verify(data)
    assert data[HEADER_END] == 7
    assert dict(fbmodel.load(data).tensors) == {}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"required_features": 8}, r"requires features.*0x8"), ({"version": 2}, "version 2")],
)
def test_an_unknown_required_feature_or_version_is_refused(change, message):
    with pytest.raises(fbmodel.UnsupportedFormatError, match=message):
        fbmodel.load(resealed(saved({}), **change))


def test_an_unknown_dtype_spoils_only_its_own_tensor():
    crafted = Crafted(saved({"new": np.zeros(1), "old": np.ones(2)}))
    crafted["tensors"]["dtype"][0] = 200
    tensors = fbmodel.load(crafted.sealed()).tensors
    assert tensors["old"].tolist() == [1, 1]
    with pytest.raises(fbmodel.UnsupportedFormatError, match="dtype 200"):
        tensors["new"]


def test_names_whose_hashes_collide_resolve_rightly():
    candidates = [f"layer{number}" for number in range(300_000)]
    hashes = name_table.name_hashes(map(str.encode, candidates))
    values, counts = np.unique(hashes, return_counts=True)
    first, second = (candidates[position] for position in np.flatnonzero(hashes == values[counts == 2][0]))
    both = fbmodel.load(saved({first: np.array(1), second: np.array(2)})).tensors
    assert (both[second], both[first]) == (2, 1)
    assert second not in fbmodel.load(saved({first: np.array(1)})).tensors
