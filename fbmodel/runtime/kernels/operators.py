"""The nodes of our two operators. kernels/operator.c says what they mean."""

import enum
from typing import NamedTuple

from fbmodel.ir.attributes import Attribute, AttributeKind, Attributes
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import attribute
from fbmodel.ir.graph import Node

DOMAIN = "ai.fbmodel.kernels"
LINEAR, LOOKUP = "Linear", "Lookup"
MAX_SIDE = 1 << 28


class Encoding(enum.IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    INT4 = 4
    Q8_0 = 5
    Q4_0 = 6
    Q4_1 = 7
    Q5_0 = 8
    Q5_1 = 9
    Q4_K = 10
    Q5_K = 11
    Q6_K = 12


# Our int8 and int4 are two tensors each, and so are no dtype.
ENCODING_OF = {DType[e.name]: e for e in Encoding if e not in (Encoding.INT8, Encoding.INT4)}


class MatrixLayout(NamedTuple):
    """How an operator is to read a matrix's bytes."""

    encoding: Encoding
    rows: int
    columns: int
    transposed: bool
    rounded: bool = False

    @property
    def width(self) -> int:
        """The last axis of a result."""
        return self.rows if self.transposed else self.columns


def attributes_of(form: MatrixLayout, op_type: str, number: int) -> Attributes:
    """No two nodes of a graph may have the same `number`."""
    values = form._asdict() | {"number": number}
    if op_type != LINEAR:
        del values["rounded"]
    return Attributes({name: Attribute(AttributeKind.INT, int(value)) for name, value in values.items()})


def width_of(product: Node) -> object:
    """How many numbers one of our products gives for each row."""
    return attribute(product, "rows" if attribute(product, "transposed", 0) else "columns", 0)
