"""What this process's engine and processor can run in place."""

import functools
import os

import numpy as np

from fbmodel.interop.engine import CPU, confined_options, engine, open_session
from fbmodel.interop.for_engine import for_engine
from fbmodel.ir.attributes import Attribute, AttributeKind, Attributes
from fbmodel.ir.blocking import to_blocks
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph, Node, Value
from fbmodel.ir.plan import Platform
from fbmodel.ir.types import TensorType
from fbmodel.storage.extents import Blocking

# The engine's own domain for kernels over blocked channels.
BLOCKED_DOMAIN = "com.microsoft.nchwc"

_BLOCKS = (16, 8)
_WIDTH = 32


def this_platform() -> Platform:
    return Platform(engine().__version__, os.uname().machine, _block())


def into_blocks(image: str, blocked: str) -> Node:
    return Node("ReorderInput", (image,), (blocked,), _integers(channels_last=1), BLOCKED_DOMAIN)


def blocked_product(inputs: tuple[str, ...], product: str, name: str = "") -> Node:
    """A product is a convolution with a kernel of one pixel, whose weight needs no packing."""
    return Node("Conv", inputs, (product,), domain=BLOCKED_DOMAIN, name=name)


def out_of_blocks(blocked: str, image: str, width: int) -> Node:
    return Node(
        "ReorderOutput", (blocked,), (image,), _integers(channels=width, channels_last=1), BLOCKED_DOMAIN
    )


@functools.cache
def _block() -> int:
    """The engine does not tell, and a wrong size gives wrong numbers without an error. So we try each."""
    nodes = into_blocks("x", "a"), blocked_product(("a", "w"), "b"), out_of_blocks("b", "y", _WIDTH)
    x, w, y = (Value(name, TensorType(DType.FLOAT32)) for name in "xwy")
    graph = for_engine(Graph((x, w), (y,), nodes), {"": 21, BLOCKED_DOMAIN: 1}).graph
    # Whole numbers, so that the right answer is exact. The rows pick out those of the weight.
    rows = np.eye(_WIDTH, dtype=np.float32)[None, None]
    weight = np.arange(_WIDTH * _WIDTH, dtype=np.float32).reshape(_WIDTH, _WIDTH)
    try:
        session = open_session(graph, confined_options(rewrite=False, threads=1), [CPU])
        for block in _BLOCKS:
            blocks = (
                to_blocks(weight, Blocking(block, block, 1)).view(np.float32).reshape(_WIDTH, _WIDTH, 1, 1)
            )
            if session.run(None, {"x": rows, "w": blocks})[0].tobytes() == weight.tobytes():
                return block
    except Exception:  # The engine's errors share no base class. It has no such kernels here.
        return 0
    return 0


def _integers(**values: int) -> Attributes:
    return Attributes({name: Attribute(AttributeKind.INT, value) for name, value in values.items()})
