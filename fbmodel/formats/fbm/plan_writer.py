"""Flatten plans into the rows of the index, and settle the layout of their weights."""

from collections.abc import Sequence

from fbmodel.errors import ValidationError
from fbmodel.formats.fbm.graph_writer import GraphWriter, Rows
from fbmodel.formats.fbm.tensor_table import TensorTable
from fbmodel.ir.plan import Plan
from fbmodel.ir.tensors import copy_stored_bytes, identity_of


def add_plans(plans: Sequence[Plan], rows: Rows, graphs: GraphWriter, tensors: TensorTable) -> None:
    graph_ids = [tensors.add_blob(copy_stored_bytes(plan.graph)) for plan in plans]
    weights = {identity_of(weight.tensor): weight for plan in plans for weight in plan.weights}
    if any(
        weights[identity_of(w.tensor)].interleaving != w.interleaving for plan in plans for w in plan.weights
    ):
        raise ValidationError("plans ask for one weight in two layouts, and a file holds it in one")
    ids = {key: tensors.add(weight.tensor) for key, weight in weights.items()}
    tensors.layouts |= {ids[key]: weight.interleaving for key, weight in weights.items()}
    for plan, graph in zip(plans, graph_ids, strict=True):
        groups = plan.inputs, plan.optional, plan.ignored, plan.outputs
        row = (
            *rows.strings.add_all((plan.method, plan.platform.engine_version, plan.platform.machine)),
            plan.platform.lanes,
            graph,
            *rows.extend("plan_weights", [(ids[identity_of(w.tensor)], w.use) for w in plan.weights]),
            graphs.add_values([value for group in groups for value in group]),
            *map(len, groups),
            plan.finished,
        )
        position = rows.append("plans", row)
        rows.append("plan_lowerings", (plan.platform.lowering, plan.platform.kernel))
        rows.extend("plan_states", [(position, *rows.strings.add_all(pair)) for pair in plan.state])
