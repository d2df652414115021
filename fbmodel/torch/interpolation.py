"""Have the exporter translate the operators behind `interpolate` into a call of that function.

Working on operators finds the call however it was spelled, in a program too, and patches nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx.defs import OpSchema
from onnxscript import values

from fbmodel.ir.graph import CALL_FUNCTION, OWN_DOMAIN
from fbmodel.passes.resize import INTERPOLATE
from fbmodel.torch import sampling
from fbmodel.torch.resize_fit import Target, fitted
from fbmodel.torch.sampling import Length, op

# The types on which the engine's Resize runs. Its linear modes also round integers in their own way.
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_RESIZABLE = (*_FLOATS, ir.DataType.UINT8)


def translations() -> dict[Any, Callable[..., Any]]:
    """The exporter's `custom_translation_table`. "area" is a pooling operator, so it never gets here.

    What the exporter would make a Resize is always a call. It would decompose "linear" and "nearest-exact",
    so those are calls only where Resize does as well.
    """
    aten = torch.ops.aten
    return {
        aten.upsample_nearest1d.vec: _nearest,
        aten.upsample_nearest2d.vec: _nearest,
        aten.upsample_nearest3d.vec: _nearest,
        aten._upsample_nearest_exact1d.vec: _nearest_exact,
        aten._upsample_nearest_exact2d.vec: _nearest_exact,
        aten._upsample_nearest_exact3d.vec: _nearest_exact,
        aten.upsample_linear1d.vec: _linear,
        aten.upsample_bilinear2d.vec: _plain("bilinear"),
        aten.upsample_bicubic2d.vec: _plain("bicubic"),
        aten.upsample_trilinear3d.vec: _plain("trilinear"),
        aten._upsample_bilinear2d_aa.default: _antialiased("bilinear"),
        aten._upsample_bicubic2d_aa.default: _antialiased("bicubic"),
    }


def _nearest(tensor: Any, sizes: Any, factors: Any) -> Any:
    return _call(tensor, Target(sizes, factors), "nearest")


def _nearest_exact(tensor: Any, sizes: Any, factors: Any) -> Any:
    target = Target(sizes, factors)
    if tensor.dtype in _RESIZABLE and fitted(tensor.shape[2:], target, "nearest-exact"):
        return _call(tensor, target, "nearest-exact")
    return sampling.nearest_exact(tensor, sizes, factors)


def _linear(tensor: Any, sizes: Any, align_corners: bool, factors: Any) -> Any:
    if tensor.dtype in _FLOATS:
        return _call(tensor, Target(sizes, factors), "linear", align_corners)
    return sampling.linear(tensor, sizes, factors, align_corners)


def _plain(mode: str) -> Callable[..., Any]:
    def translate(tensor: Any, sizes: Any, align_corners: bool, factors: Any) -> Any:
        return _call(tensor, Target(sizes, factors), mode, align_corners)

    return translate


def _antialiased(mode: str) -> Callable[..., Any]:
    def translate(tensor: Any, sizes: Any, align_corners: bool, down: Any = None, across: Any = None) -> Any:
        # These operators get the sizes in any case, but PyTorch places its samples by the factors.
        by_factors = down and across and not align_corners and tensor.dtype in _FLOATS
        target = Target(None, [down, across]) if by_factors else Target(sizes, None)
        return _call(tensor, target, mode, align_corners, antialias=True)

    return translate


def _call(
    tensor: Any, target: Target, mode: str, align_corners: bool = False, antialias: bool = False
) -> Any:
    # Where no fit gives PyTorch's result, the arguments stay those of the exporter's own Resize.
    if tensor.dtype in _FLOATS or mode.startswith("nearest"):
        target = fitted(tensor.shape[2:], target, mode) or target
    return _CALL(
        tensor,
        _vector(target.sizes) if target.sizes else None,
        op.Constant(value_floats=[float(factor) for factor in target.factors]) if target.factors else None,
        function=INTERPOLATE,
        mode=mode,
        align_corners=int(align_corners),
        antialias=int(antialias),
        spatial_dims=len(tensor.shape) - 2,
    )


def _vector(sizes: Sequence[Length]) -> Any:
    """Resize with `axes` needs to know this vector's length when it is compiled."""
    parts = [op.Constant(value_ints=[size]) if isinstance(size, int) else _entry(size) for size in sizes]
    return op.Concat(*parts, axis=0)


def _entry(size: ir.Value) -> Any:
    return op.Reshape(op.Cast(size, to=ir.DataType.INT64), [1])


def _call_operator() -> values.Op:
    """CallFunction, described so that the exporter can record it. ONNX's registry is not told."""
    parameter, optional = OpSchema.FormalParameter, OpSchema.FormalParameterOption.Optional
    text, number = OpSchema.AttrType.STRING, OpSchema.AttrType.INT
    schema = OpSchema(
        CALL_FUNCTION,
        OWN_DOMAIN,
        1,
        inputs=[
            parameter("input", "T"),
            parameter("size", "tensor(int64)", param_option=optional),
            parameter("scale_factor", "tensor(float)", param_option=optional),
        ],
        outputs=[parameter("output", "T")],
        type_constraints=[("T", ["tensor(float)", "tensor(float16)", "tensor(double)", "tensor(uint8)"], "")],
        attributes=[OpSchema.Attribute(name, text) for name in ("function", "mode")]
        + [OpSchema.Attribute(name, number) for name in ("align_corners", "antialias", "spatial_dims")],
    )
    return values.Op(values.Opset(OWN_DOMAIN, 1), CALL_FUNCTION, schema)


_CALL: Any = _call_operator()
