"""Compare ONNX messages field for field."""

import numpy as np
import onnx

DATA_FIELDS = {
    *("raw_data", "float_data", "int32_data", "string_data", "int64_data", "double_data", "uint64_data"),
    *("external_data", "data_location"),
}


def fields(message):
    """A plain form that ignores only how tensor bytes are encoded, and unset against default."""
    plain = {}
    is_tensor = isinstance(message, onnx.TensorProto)
    for field, value in message.ListFields():
        if is_tensor and field.name in DATA_FIELDS:
            continue
        if field.message_type is not None:
            plain[field.name] = [fields(item) for item in value] if field.is_repeated else fields(value)
        elif field.is_repeated:
            plain[field.name] = [repr(item) for item in value]
        elif field.containing_oneof is not None or repr(value) != repr(field.default_value):
            plain[field.name] = repr(value)
    if is_tensor and message.data_type == onnx.TensorProto.STRING:
        plain["data"] = list(message.string_data)
    elif is_tensor:
        plain["data"] = np.ascontiguousarray(onnx.numpy_helper.to_array(message)).tobytes()
    return plain
