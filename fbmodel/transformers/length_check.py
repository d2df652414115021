"""Make a decoder refuse a mask of the wrong length, which would otherwise move its place in the cache."""

from fbmodel.ir.builder import make_node
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Value
from fbmodel.ir.model import Model
from fbmodel.ir.names import rename_node
from fbmodel.ir.tensor_type import TensorType

_PAST, _TOTAL, _CHECKED = "past_length", "present_length", "checked_mask"
# The engine's error quotes the name of the node that failed.
_RULE = "attention_mask must cover the past tokens and the new ones"


def with_length_check(model: Model) -> Model:
    """Each method of the root that has state also counts its tokens there."""
    assert model.module is not None
    count = TensorType(DType.INT64, (1,))
    for name, method in model.module.methods.items():
        if not method.state:
            continue
        graph = method.graph
        [mask] = (value for value in graph.inputs if value.name == "attention_mask")
        nodes = [
            make_node("Shape", ["input_ids"], "rows", start=0, end=1),
            make_node("Shape", ["input_ids"], "new_length", start=1, end=2),
            make_node("Add", [_PAST, "new_length"], _TOTAL),
            make_node("Concat", ["rows", _TOTAL], "mask_shape", axis=0),
            make_node("Reshape", [mask.name, "mask_shape"], _CHECKED)._replace(name=_RULE),
            *(rename_node(node, {mask.name: _CHECKED}) for node in graph.nodes),
        ]
        graph = graph.replace(
            inputs=[*graph.inputs, Value(_PAST, count)],
            outputs=[*graph.outputs, Value(_TOTAL, count)],
            nodes=nodes,
            value_info=[*graph.value_info, Value(_CHECKED, mask.type)],
        )
        model.module[name] = method._replace(graph=graph, state={**method.state, _PAST: _TOTAL})
    return model
