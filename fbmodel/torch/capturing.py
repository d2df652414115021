"""capture: export a torch module as one flat graph, then give each submodule its part."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fbmodel.errors import ValidationError, require
from fbmodel.interop.engine import keep_telemetry_off
from fbmodel.ir.graph import OWN_DOMAIN
from fbmodel.ir.model import Model, ModelInfo
from fbmodel.ir.module import distinct_modules

# The exporter writes its operators for this opset. It can convert upwards reliably, but not down.
_OLDEST_OPSET = 18


def capture(
    module: torch.nn.Module | torch.export.ExportedProgram,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    opset: int | None = None,
) -> Model:
    """Trace `module(*args, **kwargs)` in eval mode, keeping the module tree and every weight's name.

    `dynamic_shapes` is that of `torch.export.export`, where a string may name a size: {"x": {0: "batch"}}.
    An `ExportedProgram` needs no arguments. The model shares its CPU tensors with the module.
    """
    keep_telemetry_off()  # The exporter may load the engine.
    require("onnxscript", "torch")
    from fbmodel.torch import calls, exporting, interpolate_body, methods, sizes, tree

    newest = require("onnx", "torch").defs.onnx_opset_version()
    if opset is not None and not _OLDEST_OPSET <= opset <= newest:
        raise ValidationError(f"opset must be from {_OLDEST_OPSET} to {newest}, not {opset}")
    if not isinstance(module, torch.nn.Module | torch.export.ExportedProgram):
        raise ValidationError(f"expected an nn.Module or an ExportedProgram, not {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise ValidationError("a TorchScript module cannot be captured; pass the nn.Module it was made from")
    if isinstance(module, torch._dynamo.OptimizedModule):
        module = module._orig_mod
    if not isinstance(args, torch.Tensor | tuple | list):
        raise ValidationError(f"args must be a tuple, not {type(args).__name__}; give keywords as kwargs")

    modules = tree.ModuleTree(module)
    positional = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    flat = exporting.export(module, positional, dict(kwargs or {}), dynamic_shapes, opset)
    modules.bind(flat)
    root = calls.call_tree(flat, modules)
    sizes.recompute_sizes(root, flat)
    calls.settle_interfaces(root, modules)
    methods.add_methods(root, flat, modules)
    opsets = {domain: version for domain, version in flat.model.opset_imports.items() if domain != OWN_DOMAIN}
    graphs = (method.graph for owner in distinct_modules(modules.root) for method in owner.methods.values())
    return Model(
        module=modules.root,
        functions=interpolate_body.interpolate_functions(graphs, opsets.get("", _OLDEST_OPSET)),
        opset_imports=opsets,
        info=ModelInfo(producer_name="pytorch", producer_version=str(torch.__version__)),
    )
