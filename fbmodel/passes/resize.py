"""The default substitution: PyTorch's `interpolate` as ONNX's Resize."""

from fbmodel.errors import ValidationError
from fbmodel.ir.builder import as_attributes
from fbmodel.ir.graph import Node

INTERPOLATE = "torch.nn.functional.interpolate"

# PyTorch's mode: ONNX's mode, and the number of resized axes where the name fixes it.
_MODES = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}


def interpolate_to_resize(call: Node) -> Node:
    """Inputs are `(input, size, scale_factor)`, with one of the last two absent, and cover the spatial axes.

    Attributes are PyTorch's `mode`, `align_corners` and `antialias`, and `spatial_dims`, which the nearest
    modes need unless it is 2. The result needs opset 18.
    """
    options = {name: attribute.value for name, attribute in call.attributes.items()}
    tensor, size, scale_factor = (*call.inputs, None, None, None)[:3]
    if tensor is None or len(call.inputs) > 3 or (size is None) == (scale_factor is None):
        raise ValidationError("interpolate takes an input and exactly one of `size` and `scale_factor`")
    torch_mode = options.pop("mode", "nearest")
    if torch_mode not in _MODES:
        raise ValidationError(f"Resize has no mode {torch_mode!r}; it has {list(_MODES)}")
    mode, spatial_dims = _MODES[torch_mode]
    spatial_dims = options.pop("spatial_dims", spatial_dims or 2)
    align_corners, antialias = options.pop("align_corners", 0), options.pop("antialias", 0)
    if options or spatial_dims not in (1, 2, 3):
        raise ValidationError(f"Resize cannot express interpolate with {options or spatial_dims}")

    attributes: dict[str, object] = {"mode": mode, "axes": list(range(2, 2 + spatial_dims))}
    if torch_mode == "nearest":
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif torch_mode == "nearest-exact":
        attributes |= {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"}
    else:
        attributes["coordinate_transformation_mode"] = "align_corners" if align_corners else "half_pixel"
    if antialias:
        # With antialiasing PyTorch follows Pillow, whose cubic filter and edge handling differ.
        attributes |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    return call._replace(
        op_type="Resize",
        inputs=(tensor, None, scale_factor) if size is None else (tensor, None, None, size),
        attributes=as_attributes(attributes),
    )
