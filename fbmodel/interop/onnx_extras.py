"""Check that an `onnx_extra` holds only what inference does not need. Needs no onnx.

The engine is never given these bytes. An export is, and other programs run what it writes.
"""

from fbmodel.errors import ValidationError
from fbmodel.interop.onnx_fields import ATTRIBUTE, MODEL, NESTED, NODE, SPARSE_TENSOR, TENSOR, VALUE, Message
from fbmodel.interop.protobuf import SIZED, ungrouped_fields

# The IR holds these too, and wins where the two differ. An extra keeps a type's denotations, and the
# entries that a later one with their key overrides.
_SHADOWED = {
    VALUE: {"type"},
    ATTRIBUTE: {"tp", "type_protos"},
    MODEL: {"opset_import", "metadata_props"},
}
# These may be there without their data, for the sake of a tensor's name and notes.
_EMPTIED = {
    ATTRIBUTE: {"t", "tensors", "sparse_tensor", "sparse_tensors"},
    SPARSE_TENSOR: {"values", "indices"},
}
_MAX_NESTING = 100


def check_extra(extra: bytes, message: Message, *, must_parse: bool = False) -> None:
    """Bytes that are no message at all say nothing. They pass, unless they are about to be exported."""
    try:
        field = _meaningful_field(extra, message, 0, len(extra))
    except ValidationError as error:
        if must_parse:
            raise ValidationError(f"an onnx_extra is not a {message.type_name}: {error}") from None
        return
    if field is not None:
        raise ValidationError(
            f"an onnx_extra sets {message.type_name}.{field}, which would change what the model computes"
        )


def _meaningful_field(data: bytes, message: Message, start: int, end: int) -> str | None:
    for number, wire_type, _, content, field_end in ungrouped_fields(data, start, end):
        name = message.names.get(number)
        inner = NESTED.get(message, {}).get(number) if wire_type == SIZED else None
        if inner and name is None:
            if _has_external_data(data, inner[1], content, field_end, 1):
                return f"{inner[0]} with external data"
        elif inner and name in _EMPTIED.get(message, ()):
            if field := _meaningful_field(data, inner[1], content, field_end):
                return f"{name}.{field}"
        # A node has no numbers, and protobuf takes a field of the wrong wire type for an unknown one.
        elif name and name not in _SHADOWED.get(message, ()) and (wire_type == SIZED or message is not NODE):
            return name
    return None


def _has_external_data(data: bytes, message: Message, start: int, end: int, depth: int) -> bool:
    if depth > _MAX_NESTING:
        return True  # For all that can be told.
    for number, wire_type, _, content, field_end in ungrouped_fields(data, start, end):
        if message is TENSOR and number == TENSOR.numbers["external_data"]:
            return True
        inner = NESTED.get(message, {}).get(number) if wire_type == SIZED else None
        if inner and _has_external_data(data, inner[1], content, field_end, depth + 1):
            return True
    return False
