"""Fixed models with which we try the engine.

A prepared file with convolutions runs one as it starts, and importing `onnx_writer` would add 7 ms to that.
"""

from collections.abc import Iterable, Mapping

from fbmodel.interop.protobuf import integer_field, sized_field, text_field


def tiny_node(op_type: str, inputs: Iterable[str], output: str, domain: str = "", **integers: int) -> bytes:
    fields = [text_field(1, name) for name in inputs]
    fields += [text_field(2, output), text_field(4, op_type), text_field(7, domain)]
    for name, value in integers.items():
        fields.append(sized_field(5, text_field(1, name) + integer_field(3, value) + integer_field(20, 2)))
    return sized_field(1, b"".join(fields))


def tiny_model(
    nodes: Iterable[bytes], inputs: Iterable[str], output: str, opsets: Mapping[str, int]
) -> bytes:
    """Its inputs and its output are float32, of any shape."""
    floats = sized_field(2, sized_field(1, integer_field(1, 1)))
    ends = [*((11, name) for name in inputs), (12, output)]
    graph = [*nodes, *(sized_field(role, text_field(1, name) + floats) for role, name in ends)]
    imports = (sized_field(8, text_field(1, domain) + integer_field(2, n)) for domain, n in opsets.items())
    return b"".join([integer_field(1, 8), sized_field(7, b"".join(graph)), *imports])
