"""Run one of our operators in the real engine, with nothing of fbmodel's compiling in between."""

import numpy as np

from fbmodel.interop.engine import CPU, confined_options, open_session
from fbmodel.runtime.kernels.library import add_operators
from fbmodel.runtime.kernels.operators import DOMAIN, LINEAR, LOOKUP
from tests.support import optional

onnxruntime = optional("onnxruntime")
helper = optional("onnx.helper")


def options_for(threads=1):
    options = confined_options(rewrite=True, threads=threads)
    # There may be more threads than cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # With an arena, a sanitizer could not tell where a result ends.
    options.enable_cpu_mem_arena = False
    add_operators(options, threads)
    return options


def session_of(op_type, inputs, attributes, options, *, shaped=False, outputs=("y",)):
    """An input that is None gets an empty name. Only if `shaped` does the engine know shapes beforehand."""
    names = [name if array is not None else "" for name, array in inputs.items()]
    declared = [
        helper.make_tensor_value_info(
            n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape if shaped else None
        )
        for n, a in inputs.items()
        if a is not None
    ]
    node = helper.make_node(op_type, names, outputs, domain=DOMAIN, **attributes)
    results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]
    graph = helper.make_graph([node], "main", declared, results)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return open_session(model.SerializeToString(), options, [CPU])


def run(op_type, inputs, attributes, options=None, **how):
    session = session_of(op_type, inputs, attributes, options or options_for(), **how)
    return session.run(None, {name: array for name, array in inputs.items() if array is not None})[0]


def _placed(data, offset):
    room = np.full(data.size + 128, 0xFF, np.uint8)
    placed = room[-room.ctypes.data % 64 + offset :][: data.size]
    placed[:] = data
    return placed


def _stored(matrix, transposed, offsets):
    rows, columns = matrix.values.shape
    attributes = {"encoding": int(matrix.encoding), "rows": rows, "columns": columns}
    inputs = {"weight": _placed(matrix.data, offsets[0]), "scales": _placed(matrix.scales, offsets[1])}
    return inputs, attributes | {"transposed": int(transposed), "number": 0}


def linear_node(product):
    inputs, attributes = _stored(product.weight, product.kind.transposed, product.offsets)
    inputs = {"x": product.x, **inputs, "bias": product.bias}
    return LINEAR, inputs, attributes | {"rounded": int(product.kind.rounded)}


def lookup_node(table, ids, transposed=False, offsets=(0, 0)):
    inputs, attributes = _stored(table, transposed, offsets)
    return LOOKUP, {"ids": np.asarray(ids, np.int64), **inputs}, attributes


def multiply(product, threads=1):
    return run(*linear_node(product), options_for(threads))


def widen(matrix, offsets=(0, 0)):
    return run(*lookup_node(matrix, range(len(matrix.values)), offsets=offsets))
