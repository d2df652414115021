"""Accidents in prepared files, and crafted interleavings, plans and bases."""

import io
import os
import random
import tracemalloc

import numpy as np
import pytest

import fbmodel
from fbmodel import CorruptFileError, Limits
from fbmodel.formats.fbm.header import BASE, BLOCKED
from fbmodel.inspection import plan_comparison
from fbmodel.ir.plan import PlanWeight, Use
from tests.formats.fbm.planned import (
    ELSEWHERE,
    PLAN_FIELDS,
    opened_with,
    prepared,
    small_model,
    small_plans,
    with_bases,
    written,
)
from tests.hostile import Crafted, assign, inspected, mutated, resealed, walk, walk_with_bases
from tests.models import saved

PREPARED = prepared()
ENTRY, BASES = with_bases()
MUTATIONS = int(os.environ.get("FBMODEL_TEST_MUTATIONS", "1500")) // 3
USES = (
    fbmodel.verify,
    lambda data: inspected(fbmodel.load(data)),
    lambda data: fbmodel.diff(data, PREPARED),
    lambda data: fbmodel.edit(data, output=io.BytesIO()),
)


@pytest.mark.parametrize(
    ("sound", "verify"),
    [(PREPARED, fbmodel.verify), (ENTRY, lambda data: opened_with(data, BASES).verify())],
    ids=["prepared", "with bases"],
)
def test_verify_catches_every_flipped_byte(sound, verify):
    verify(sound)
    for position in range(len(sound)):
        data = bytearray(sound)
        data[position] ^= 1 << position % 8
        with pytest.raises(fbmodel.FbmodelError):
            verify(data)


def test_a_damaged_plan_is_named_and_never_copied():
    crafted = Crafted(PREPARED)
    crafted.data[crafted["tensors"]["offset"][crafted["plans"]["graph"][1]]] ^= 1
    for use in (fbmodel.verify, *USES[2:]):
        with pytest.raises(fbmodel.ChecksumError, match="the plan of 'other'"):
            use(crafted.data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (assign("blockings", "tensor", -1, 9999), "do not exist"),
        (assign("blockings", "tensor", 1, 0), "do not ascend"),
        (assign("blockings", "output_block", 0, 0), "impossible size"),
        (assign("blockings", "input_block", 0, 65), "impossible size"),
        (assign("blockings", "output_axis", 0, 2), "impossible size or axis"),
        (assign("blockings", "input_block", 0, 64), "does not fit its lanes"),
        (assign("tensors", "size", 0, 124), "does not fit its lanes"),
        (assign("tensors", "dtype", 0, fbmodel.DType.INT32.value), "does not fit its lanes"),
        (assign("tensors", "rank", 0, 1), "does not fit its lanes"),
        (assign("dims", None, 0, 2**62), "does not fit its lanes"),
        (assign("dims", None, 0, -3), "does not fit its lanes"),
        (lambda crafted: crafted.hide("blockings"), "feature bits"),
    ],
)
def test_crafted_interleavings_are_refused(change, message):
    crafted = Crafted(PREPARED)
    change(crafted)
    for use in (*USES, lambda data: fbmodel.load(data).tensors["padded"]):
        with pytest.raises(CorruptFileError, match=message):
            use(crafted.sealed())


def test_interleaved_tensors_without_their_bit_are_never_read_in_the_wrong_order():
    data = resealed(PREPARED, required_features=0)
    # This one has no padding, so its size does not give it away.
    for use in (*USES, lambda data: fbmodel.load(data).tensors["whole"]):
        with pytest.raises(CorruptFileError, match="feature bits"):
            use(data)


@pytest.mark.parametrize("features", [BLOCKED, BASE])
def test_a_spurious_bit_is_refused(features):
    for use in USES:
        with pytest.raises(fbmodel.SerializationError, match="feature"):
            use(resealed(saved(small_model()), required_features=features))


@pytest.mark.parametrize("position", [12, 17], ids=["input", "output"])
def test_verify_finds_a_number_in_the_padding_of_lanes(position):
    crafted = Crafted(PREPARED)
    np.frombuffer(crafted.data, "<f4", 32, crafted["tensors"]["offset"][0])[position] = np.nan
    assert not fbmodel.diff(crafted.sealed(), PREPARED, tensors_only=True)
    with pytest.raises(CorruptFileError, match="padding in tensor 'padded'"):
        fbmodel.verify(crafted.sealed())


def drop_a_lowering(crafted):
    crafted.data[crafted.index.span("plan_lowerings")[0] - 4] -= 1  # A vector's length lies before it.


def test_a_plan_without_a_lowering_is_of_the_first():
    crafted = Crafted(PREPARED)
    crafted.hide("plan_lowerings")
    for data, expected in ((PREPARED, ELSEWHERE), (crafted.sealed(), (*ELSEWHERE[:3], 0, False))):
        assert [plan.platform for plan in fbmodel.load(data).origin.contents.plans(None)] == [expected] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (assign("plans", "method", 1, lambda methods: methods[0]), "same method"),
        (assign("plans", "graph", 1, lambda graphs: graphs[0]), "same method or graph"),
        (assign("plans", "method", 0, 9999), "does not exist"),
        (assign("plans", "machine", 0, 9999), "does not exist"),
        (assign("plans", "graph", 0, 9999), "does not exist"),
        (assign("plans", "graph", 0, 0), "not made of bytes"),
        (assign("plans", "weights_start", 1, 0), "overlap"),
        (assign("plans", "weights_count", 1, 2**32 - 1), "past their end"),
        (assign("plans", "values_start", 1, lambda starts: starts[0]), "overlap"),
        (assign("plans", "output_count", 1, 2**32 - 1), "past their end"),
        (assign("plan_weights", "tensor", 0, 2**32 - 1), "does not exist"),
        (assign("plan_weights", "use", 0, 3), "unknown way"),
        (assign("tensors", "offset", -2, lambda offsets: offsets[-2] + 1), "not aligned"),
        (drop_a_lowering, "plans and their lowerings differ in number"),
        (assign("values", "type", -1, 9999), "does not exist"),
    ],
)
def test_a_crafted_plan_is_refused_and_spares_the_tensors(change, message):
    crafted = Crafted(PREPARED)
    change(crafted)
    for use in USES:
        with pytest.raises(CorruptFileError, match=message):
            use(crafted.sealed())
    assert not fbmodel.diff(crafted.sealed(), PREPARED, tensors_only=True)


@pytest.mark.parametrize("method", ["absent", "padded"])
def test_verify_finds_a_plan_for_what_is_no_method(method):
    with pytest.raises(CorruptFileError, match=f"plan for '{method}'"):
        fbmodel.verify(prepared(method=method))


def test_bases_without_their_bit_are_refused():
    with pytest.raises(CorruptFileError, match="borrowed tensors do not match its feature bits"):
        opened_with(Crafted(ENTRY).sealed(required_features=BLOCKED), BASES).verify()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (assign("borrowed", "base", 1, 2), "in no base"),
        (assign("borrowed", "tensor", 0, 3), "do not ascend"),
        (assign("borrowed", "tensor", -1, 6), "do not exist"),
        (assign("tensors", "offset", 1, 2**64 - 1), "truncated"),
        (assign("tensors", "size", 1, 0), "is empty"),
        (assign("tensors", "checksum", 1, 0), "borrows as constant 1 does not match its checksum"),
        (assign("plan_weights", "tensor", 0, 6), "does not exist"),
        (lambda crafted: crafted.hide("bases"), "in no base"),
        (lambda crafted: crafted.hide("borrowed"), "feature bits"),
    ],
)
def test_a_crafted_base_is_refused(change, message):
    crafted = Crafted(ENTRY)
    change(crafted)
    with pytest.raises(fbmodel.SerializationError, match=message):
        walk_with_bases(crafted.sealed(), BASES)


def test_a_missing_base_is_noticed():
    with pytest.raises(CorruptFileError, match="refers to base 1, which does not exist"):
        opened_with(ENTRY, BASES[:1]).plans(None)


@pytest.mark.parametrize(
    ("limits", "subject"),
    [
        (Limits(max_modules=1), "number of plans"),
        (Limits(max_tensors=9), "weights in plans"),
        (Limits(max_nodes=9), "inputs and outputs"),
    ],
)
def test_plans_are_held_to_the_limits(limits, subject):
    data = prepared(weights=(PlanWeight(np.zeros(1), None, Use.STREAMED),) * 9, interleaved=False)
    origin = fbmodel.load(data, limits=limits).origin
    with pytest.raises(fbmodel.LimitError, match=subject):
        origin.contents.plans(None)


def test_a_weight_that_is_used_many_times_is_read_once(monkeypatch):
    data = prepared(weights=(PlanWeight(np.zeros(1 << 20, "u1"), None, Use.PACKED),) * 2000)
    read, fingerprint = [], plan_comparison.value_fingerprint
    monkeypatch.setattr(
        plan_comparison, "value_fingerprint", lambda t: read.append(t.nbytes) or fingerprint(t)
    )
    tracemalloc.start()
    try:
        assert walk(data) == 0
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert read.count(1 << 20) == 2


def test_a_long_name_in_many_plans_is_not_spelled_out_without_bound():
    model = small_model()
    plan = small_plans(model)[0]._replace(weights=(PlanWeight(np.zeros(1), None, Use.PACKED),))
    model = model.replace(tensors={"w" * 50_000: plan.weights[0].tensor})
    data = written(model, [plan._replace(method=str(number)) for number in range(30)])
    with pytest.raises(fbmodel.LimitError, match="names of its plans' weights"):
        inspected(fbmodel.load(data, limits=Limits(max_index_bytes=1 << 20)))


@pytest.mark.parametrize("fields", [None, PLAN_FIELDS], ids=["anywhere", "in plans"])
def test_mutated_prepared_files_raise_only_our_errors(fields):
    assert walk(PREPARED) == 0
    refusals = [walk(mutated(PREPARED, random.Random(seed), fields)) for seed in range(MUTATIONS)]
    assert 0.05 < refusals.count(0) / len(refusals) < 0.6


def test_mutated_files_with_bases_raise_only_our_errors():
    walk_with_bases(ENTRY, BASES)
    refusals = 0
    for seed in range(MUTATIONS):
        try:
            walk_with_bases(mutated(ENTRY, random.Random(seed), PLAN_FIELDS), BASES)
        except fbmodel.FbmodelError:
            refusals += 1
    assert 0.4 < refusals / MUTATIONS < 0.95
