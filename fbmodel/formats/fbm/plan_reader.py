"""Decode a file's plans, and none of its graphs."""

from fbmodel.formats.fbm.header import NONE
from fbmodel.formats.fbm.index import CatalogStrings
from fbmodel.formats.fbm.table import Cursor
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.formats.fbm.type_reader import read_types
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Value
from fbmodel.ir.plan import Plan, PlanWeight, Platform, Use
from fbmodel.ir.stored import StoredTensor
from fbmodel.options import MIN_ALIGNMENT
from fbmodel.storage.extents import PLAIN

_USES = {use.value: use for use in Use}


def read_plans(store: TensorStore, only: str | None) -> list[Plan]:
    """All of them, or that of one method."""
    index = store.index
    index.check_limit("max_modules", index.span("plans")[1], "the number of plans")
    index.check_limit("max_tensors", index.span("plan_weights")[1], "the number of weights in plans")
    index.check_limit("max_nodes", index.span("values")[1], "the number of inputs and outputs")
    catalog, rows = CatalogStrings(index), index.rows("plans")
    methods = [catalog.text(row[0]) for row in rows]
    if len(set(methods)) < len(rows) or len({row[4] for row in rows}) < len(rows):
        raise index.corrupt("two plans have the same method or graph")
    if only is not None and only not in methods:
        return []
    store.check_placement()
    # A misaligned weight would be copied for the engine, once for every time that a plan lists it.
    if (store.own_records()["offset"] % MIN_ALIGNMENT).any():
        raise index.corrupt(f"the tensors are not aligned to {MIN_ALIGNMENT} bytes")
    types, layouts = read_types(index, catalog.text), store.interleaved_layouts()
    values, weights = Cursor(index, "values"), Cursor(index, "plan_weights")

    def value(name: int, of: int, id: int, doc_string: int, extra: int) -> Value:
        known = None if of == NONE else index.item(types, of, "type")
        labels = catalog.text(doc_string), catalog.raw(extra)
        return Value(catalog.text(name), known, None if id == NONE else id, *labels)

    def weight(tensor: int, use: int) -> PlanWeight:
        if use not in _USES:
            raise index.corrupt(f"a plan uses a weight in the unknown way {use}")
        return PlanWeight(store.entry(tensor), layouts.get(tensor, PLAIN).interleaving, _USES[use])

    index.check_limit("max_nodes", index.span("plan_states")[1], "the size of the state in plans")
    plans, states = [], [list[tuple[str, str]]() for _ in rows]
    for plan, taken, given in index.rows("plan_states"):
        index.item(states, plan, "plan").append((catalog.text(taken), catalog.text(given)))
    if index.span("plan_lowerings")[1] not in (0, len(rows)):
        raise index.corrupt("its plans and their lowerings differ in number")
    lowerings = index.rows("plan_lowerings") or [(0, False)] * len(rows)
    for method, state, (lowering, kernel), row in zip(methods, states, lowerings, rows, strict=True):
        _, version, machine, lanes, graph, *ranges, finished = row
        if only not in (None, method):
            continue
        weights_start, weights_count, start, *counts = ranges
        ends = iter(values.take(start, sum(counts)))
        if (info := store.info(graph)).dtype is not DType.UINT8 or len(info.shape) != 1:
            raise index.corrupt("a plan's graph is not made of bytes")
        inputs, optional, ignored, outputs = (tuple(value(*next(ends)) for _ in range(n)) for n in counts)
        taken, given = ({value.name for value in values} for values in (inputs + optional, outputs))
        if not all(name in taken and source in given for name, source in state):
            raise index.corrupt("a plan's state is not among its inputs and outputs")
        plans.append(
            Plan(
                method,
                Platform(catalog.text(version), catalog.text(machine), lanes, lowering, bool(kernel)),
                StoredTensor(info, store.extent(graph), verify=True),
                tuple(weight(*row) for row in weights.take(weights_start, weights_count)),
                bool(finished),
                *(inputs, optional, ignored, outputs, tuple(state)),
            )
        )
    return plans
