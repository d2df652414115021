"""capture: export a torch module as one flat graph, then give each submodule its part."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fbmodel.errors import ValidationError, require
from fbmodel.interop.engine import keep_telemetry_off
from fbmodel.ir.graph import OWN_DOMAIN
from fbmodel.ir.model import Model, ModelInfo
from fbmodel.ir.module import distinct_modules
from fbmodel.passes.validation import validate
from fbmodel.torch.preparation import as_forward

# The exporter writes its operators for this opset. It can convert upwards reliably, but not down.
_OLDEST_OPSET = 18


class _Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    state: Mapping[str, str]

    @classmethod
    def of(cls, module: object, name: str, given: Mapping[str, Any]) -> "_Example":
        if not isinstance(given, Mapping) or given.keys() - cls._fields:
            raise ValidationError(f"methods[{name!r}] must be a dict with some of the keys {cls._fields}")
        method = getattr(module, name, None)
        if name != "forward" and (isinstance(module, torch.export.ExportedProgram) or not callable(method)):
            raise ValidationError(f"this {type(module).__name__} has no method {name!r} to capture")
        if isinstance(method, torch.nn.Module):
            raise ValidationError(f"{name!r} is a submodule; capture a method that calls it")
        if not isinstance(args := given.get("args", ()), torch.Tensor | tuple | list):
            raise ValidationError(f"args must be a tuple, not {type(args).__name__}; give keywords as kwargs")
        positional = (args,) if isinstance(args, torch.Tensor) else tuple(args)
        return cls(
            positional, dict(given.get("kwargs") or {}), given.get("dynamic_shapes"), given.get("state") or {}
        )


def capture(
    module: torch.nn.Module | torch.export.ExportedProgram,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    opset: int | None = None,
    *,
    methods: Mapping[str, Mapping[str, Any]] | None = None,
) -> Model:
    """Trace `module(*args, **kwargs)` in eval mode into a `Model` with the same submodules and weight names.

    `dynamic_shapes` is that of `torch.export.export`, where a string may name a size: `{"x": {0: "batch"}}`.
    All other sizes are fixed. `opset` is 18 or later. To trace several methods over one set of weights, give
    `methods`, which maps each name to a dict of its `args`, `kwargs`, `dynamic_shapes` and `state`.

    Each submodule that was called gets a method `forward`, and `forward@1` if another call differed. Inputs
    are named after their arguments, and results after their keys, or else `output`, `output_0` and so on.
    The model shares its CPU tensors with the module, so save it before you train further.

    `module` may be an `ExportedProgram`, which needs no arguments. Its submodules' inputs lose their names,
    and its branches on the sizes 0 and 1 are not checked. Branches on a size's Python type, on memory layout
    or on `is_exporting()` are never checked, and assertions on a tensor's values are dropped.

    It raises `ValidationError` if PyTorch cannot export the module, or if `forward` changes a weight.
    """
    keep_telemetry_off()  # The exporter may load the engine.
    require("onnxscript", "torch")
    # These import onnxscript, which loading weights neither needs nor should wait for.
    from fbmodel.torch import calls, conditions, exporting, interpolate_body, local_sizes, tree
    from fbmodel.torch.methods import MethodWriter

    newest = require("onnx", "torch").defs.onnx_opset_version()
    if opset is not None and not _OLDEST_OPSET <= opset <= newest:
        raise ValidationError(f"opset must be from {_OLDEST_OPSET} to {newest}, not {opset}")
    if not isinstance(module, torch.nn.Module | torch.export.ExportedProgram):
        raise ValidationError(f"expected an nn.Module or an ExportedProgram, not {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise ValidationError("a TorchScript module cannot be captured; pass the nn.Module it was made from")
    if isinstance(module, torch._dynamo.OptimizedModule):
        module = module._orig_mod
    if methods is None:
        methods = {"forward": {"args": args, "kwargs": kwargs, "dynamic_shapes": dynamic_shapes}}
    elif not methods or isinstance(args, torch.Tensor) or args or kwargs or dynamic_shapes:
        raise ValidationError("give example arguments either directly, or in `methods` for one or more")
    examples = {name: _Example.of(module, name, given) for name, given in methods.items()}

    modules, opsets = tree.ModuleTree(module), dict[str, int]()
    writer = MethodWriter(modules)
    for name, example in examples.items():
        with as_forward(module, name):
            flat = exporting.export(module, example.args, example.kwargs, example.dynamic_shapes, opset)
        modules.bind(flat)
        root = calls.call_tree(flat, modules)
        conditions.add_rules(root, flat)
        local_sizes.recompute_sizes(root, flat)
        calls.settle_interfaces(root, modules)
        writer.add_methods(root, flat, name, example.state)
        opsets |= {domain: v for domain, v in flat.model.opset_imports.items() if domain != OWN_DOMAIN}
    graphs = (method.graph for owner in distinct_modules(modules.root) for method in owner.methods.values())
    model = Model(
        module=modules.root,
        functions=interpolate_body.interpolate_functions(graphs, opsets.get("", _OLDEST_OPSET)),
        opset_imports=opsets,
        info=ModelInfo(producer_name="pytorch", producer_version=str(torch.__version__)),
    )
    if any(example.state for example in examples.values()):
        validate(model)
    return model
