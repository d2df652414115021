"""Have the exporter translate the operators behind `interpolate` into a call of that function.

Working on operators finds the call however it was spelled, in a program too, and patches nothing.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx.defs import OpSchema
from onnxscript import values

from fbmodel.errors import ValidationError
from fbmodel.ir.graph import CALL_FUNCTION, OWN_DOMAIN
from fbmodel.passes.resize import INTERPOLATE
from fbmodel.torch import interpolate_gathers, resize_fit
from fbmodel.torch.interpolate_gathers import Axis, axes_of
from fbmodel.torch.onnx_ops import FLOAT, INT64, either, vector
from fbmodel.torch.resize_fit import Target, fitted, is_fixed

# The types on which the engine's Resize runs.
_FLOATS = (FLOAT, ir.DataType.FLOAT16)
_RESIZABLE = (*_FLOATS, ir.DataType.UINT8)


def translations() -> dict[Any, Callable[..., Any]]:
    """The exporter's `custom_translation_table`. "area" is a pooling operator, so it never gets here."""
    aten = torch.ops.aten
    return {
        aten.upsample_nearest1d.vec: _nearest,
        aten.upsample_nearest2d.vec: _nearest,
        aten.upsample_nearest3d.vec: _nearest,
        aten._upsample_nearest_exact1d.vec: _nearest_exact,
        aten._upsample_nearest_exact2d.vec: _nearest_exact,
        aten._upsample_nearest_exact3d.vec: _nearest_exact,
        aten.upsample_linear1d.vec: _plain("linear"),
        aten.upsample_bilinear2d.vec: _plain("bilinear"),
        aten.upsample_bicubic2d.vec: _plain("bicubic"),
        aten.upsample_trilinear3d.vec: _plain("trilinear"),
        aten._upsample_bilinear2d_aa.default: _antialiased("bilinear"),
        aten._upsample_bicubic2d_aa.default: _antialiased("bicubic"),
    }


def _nearest(tensor: Any, sizes: Any, factors: Any) -> Any:
    axes = axes_of(tensor, sizes, factors)
    target = fitted(axes)
    if resize_fit.always_picks_same_samples(axes, target, 0):
        return _call(tensor, target, "nearest")
    indices = interpolate_gathers.nearest_indices(tensor, axes, 0)
    if all(map(is_fixed, axes)):
        return interpolate_gathers.gathered(tensor, indices)
    # Resize is the quicker, and is right at the usual sizes.
    return either(
        resize_fit.picks(axes, target, indices),
        tensor,
        lambda: _call(tensor, target, "nearest"),
        lambda: interpolate_gathers.gathered(tensor, indices),
    )


def _nearest_exact(tensor: Any, sizes: Any, factors: Any) -> Any:
    axes = axes_of(tensor, sizes, factors)
    target = fitted(axes)
    if tensor.dtype in _RESIZABLE and resize_fit.always_picks_same_samples(axes, target, 0.5):
        return _call(tensor, target, "nearest-exact")
    return interpolate_gathers.gathered(tensor, interpolate_gathers.nearest_indices(tensor, axes, 0.5))


def _plain(mode: str) -> Callable[..., Any]:
    def translate(tensor: Any, sizes: Any, align_corners: bool, factors: Any) -> Any:
        return _filter(tensor, axes_of(tensor, sizes, factors), mode, align_corners, antialias=False)

    return translate


def _antialiased(mode: str) -> Callable[..., Any]:
    def translate(tensor: Any, sizes: Any, align_corners: bool, down: Any = None, across: Any = None) -> Any:
        # These operators get the sizes in any case, but PyTorch places its samples by the factors.
        axes = axes_of(tensor, sizes, [down, across] if down and across else None)
        return _filter(tensor, axes, mode, align_corners, antialias=True)

    return translate


def _filter(tensor: Any, axes: list[Axis], mode: str, align_corners: bool, antialias: bool) -> Any:
    if not tensor.dtype.is_floating_point():
        raise ValidationError(
            f"interpolate with mode={mode!r} on {tensor.dtype.name.lower()} cannot be captured: a graph "
            "would round it differently; interpolate x.float(), then round, clamp and convert the result"
        )
    # Only this mode moves the samples along an axis that keeps its length.
    resamples = mode == "bicubic" and not antialias and not align_corners

    def call() -> Any:
        return _call(tensor, fitted(axes, copies_kept_axes=not resamples), mode, align_corners, antialias)

    def gather() -> Any:
        return interpolate_gathers.filtered(tensor, axes, mode, align_corners, antialias)

    if (antialias and align_corners) or (mode == "linear" and tensor.dtype not in _FLOATS):
        return gather()
    if resamples and resize_fit.may_be_wrongly_copied(axes):
        return (
            gather()
            if all(map(is_fixed, axes))
            else either(resize_fit.changes_shape(axes), tensor, call, gather)
        )
    return call()


def _call(
    tensor: Any, target: Target, mode: str, align_corners: bool = False, antialias: bool = False
) -> Any:
    return _CALL(
        tensor,
        vector(target.sizes, INT64) if target.sizes else None,
        vector(target.factors, FLOAT) if target.factors else None,
        function=INTERPOLATE,
        mode=mode,
        align_corners=int(align_corners),
        antialias=int(antialias),
        spatial_dims=len(tensor.shape) - 2,
    )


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
