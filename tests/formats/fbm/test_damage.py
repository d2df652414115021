"""Accidents, which checksums catch, and crafted files, whose checksums are right."""

import os
import random

import numpy as np
import pytest

import fbmodel
from fbmodel import CorruptFileError
from fbmodel.formats.fbm.header import Header
from fbmodel.formats.fbm.layout_generated import SlotKind
from tests.hostile import Crafted, assign, mutated, walk
from tests.models import blocks_model, full_model, saved

FULL = saved(full_model(), alignment=16)
MUTATIONS = int(os.environ.get("FBMODEL_TEST_MUTATIONS", "1500"))


@pytest.mark.heavy
def test_verify_catches_every_single_bit_flip():
    data = bytearray(FULL)
    fbmodel.verify(data)
    for position in range(len(data)):
        for bit in range(8):
            data[position] ^= 1 << bit
            try:
                fbmodel.verify(data)
            except fbmodel.FbmodelError:
                data[position] ^= 1 << bit
            else:
                pytest.fail(f"bit {bit} of byte {position} went unnoticed")


def test_every_truncation_is_caught_at_open():
    for size in range(len(FULL)):
        with pytest.raises(fbmodel.TruncatedFileError if size >= 8 else fbmodel.UnsupportedFormatError):
            fbmodel.load(FULL[:size])
    with pytest.raises(fbmodel.TruncatedFileError, match=f"truncated, 6,000 of {len(FULL):,} bytes"):
        fbmodel.load(FULL[:6000])


def test_trailing_bytes_are_found():
    with pytest.raises(CorruptFileError, match="1 bytes follow"):
        fbmodel.verify(FULL + b"\0")


def test_a_flipped_weight_is_named_and_never_converted(tmp_path):
    data = bytearray(saved({"good": np.ones(4), "encoder.weight": np.ones(4)}))
    data[-1] ^= 1
    checked = fbmodel.load(data, verify=True).tensors
    assert checked["good"].sum() == 4
    uses = (
        fbmodel.verify,
        lambda _: checked["encoder.weight"],
        lambda d: fbmodel.convert(d, tmp_path / "m.fbm"),
    )
    for use in uses:
        with pytest.raises(fbmodel.ChecksumError, match=r"tensor 'encoder\.weight'"):
            use(data)
    assert list(tmp_path.iterdir()) == []


def test_damaged_nodes_are_found_when_they_are_first_used():
    data = bytearray(saved(blocks_model()))
    data[Header.from_bytes(data).index_size - 9] ^= 1
    graph = fbmodel.load(data).graph
    with pytest.raises(fbmodel.ChecksumError):
        graph.nodes  # noqa: B018


def module_holds_itself(crafted):
    slots = crafted["slots"]
    slots["target"][slots["kind"] == SlotKind.MODULE] = len(crafted["modules"]) - 1


def graph_holds_itself(crafted):
    attributes = crafted["attributes"]
    start = attributes["elements_start"][attributes["kind"] == fbmodel.AttributeKind.GRAPH][0]
    crafted["elements"][start] = crafted["methods"]["graph"][1]


def branches_share_a_graph(crafted):
    attributes = crafted["attributes"]
    first, second = attributes["elements_start"][attributes["kind"] == fbmodel.AttributeKind.GRAPH][:2]
    crafted["elements"][second] = crafted["elements"][first]


def shape_overflows(crafted):
    empty = crafted["tensors"][crafted["tensors"]["size"] == 0][0]
    crafted["dims"][empty["dims_start"] + 1] = 2**62


def name_is_not_utf8(crafted):
    crafted["strings"][crafted["string_offsets"][crafted["names"]["name"][-1]]] = 0xFF


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (assign("tensors", "offset", -1, 2**40), "outside the data section"),
        (assign("tensors", "offset", 0, 16), "outside the data section"),
        (assign("tensors", "size", 0, 2**64 - 1), "outside the data section"),
        (assign("tensors", "offset", 1, lambda offsets: offsets[0]), "overlap"),
        (assign("tensors", "dims_start", 0, 2**31), "shape lies outside"),
        (assign("dims", None, 0, -2), "not a possible shape"),
        (assign("dims", None, 0, 3), "takes 24 bytes, not 16"),
        (shape_overflows, "not a possible shape"),
        (assign("names", "name", -1, lambda names: names[-2]), "same name"),
        (assign("names", "tensor", -1, 9999), "does not exist"),
        (assign("names", "tensor", 0, 2), "do not match the module tree"),
        (assign("name_order", None, 0, lambda order: order[1]), "name index"),
        (name_is_not_utf8, "UTF-8"),
        (assign("metadata_keys", None, 0, lambda keys: keys[1]), "appears twice"),
        (assign("metadata_values", "text", 0, 1), "not a valid value"),
        (module_holds_itself, "comes too late"),
        (graph_holds_itself, "two owners"),
        (branches_share_a_graph, "two owners"),
        (assign("types", "element", 0, 0), "comes too late"),
        (assign("nodes", "edges_start", 1, 0), "overlap"),
        (assign("edges", None, 0, 2**31), "does not exist"),
        (assign("edges", None, 0, lambda edges: edges[2]), "cycle"),
    ],
)
def test_a_crafted_index_is_refused(change, message):
    crafted = Crafted(FULL)
    change(crafted)
    with pytest.raises(CorruptFileError, match=message):
        fbmodel.verify(crafted.sealed())
    assert walk(crafted.sealed()) > 0


def test_mutated_files_raise_only_our_errors():
    assert walk(FULL) == 0
    refusals = [walk(mutated(FULL, random.Random(seed))) for seed in range(MUTATIONS)]
    # Both outcomes must be common, or the mutations would not be reaching the decoders.
    assert 0.05 < refusals.count(0) / len(refusals) < 0.6
