"""What this process's engine and processor can run in place."""

import functools

import numpy as np

from fbmodel.interop.engine import CPU, confined_options, engine, open_session
from fbmodel.interop.tiny_model import tiny_model, tiny_node
from fbmodel.ir.blocking import to_blocks
from fbmodel.ir.plan import Platform
from fbmodel.storage.extents import Blocking
from fbmodel.storage.system import machine

# The engine's own domain for kernels over blocked channels.
BLOCKED_DOMAIN = "com.microsoft.nchwc"

_BLOCKS = (16, 8)
_WIDTH = 32


def this_platform() -> Platform:
    return Platform(engine().__version__, machine()[0], _block())


@functools.cache
def _block() -> int:
    """The engine does not tell, and a wrong size gives wrong numbers without an error. So we try each."""
    # Whole numbers, so that the right answer is exact. The rows pick out those of the weight.
    rows = np.eye(_WIDTH, dtype=np.float32)[None, None]
    weight = np.arange(_WIDTH * _WIDTH, dtype=np.float32).reshape(_WIDTH, _WIDTH)
    try:
        session = open_session(_trial_model(), confined_options(rewrite=False, threads=1), [CPU])
        for block in _BLOCKS:
            blocks = (
                to_blocks(weight, Blocking(block, block, 1)).view(np.float32).reshape(_WIDTH, _WIDTH, 1, 1)
            )
            if session.run(None, {"x": rows, "w": blocks})[0].tobytes() == weight.tobytes():
                return block
    except Exception:  # The engine's errors share no base class. It has no such kernels here.
        return 0
    return 0


def _trial_model() -> bytes:
    """`y = x @ w` as a plan computes it."""
    nodes = (
        tiny_node("ReorderInput", "x", "a", BLOCKED_DOMAIN, channels_last=1),
        tiny_node("Conv", "aw", "b", BLOCKED_DOMAIN),
        tiny_node("ReorderOutput", "b", "y", BLOCKED_DOMAIN, channels=_WIDTH, channels_last=1),
    )
    return tiny_model(nodes, "xw", "y", {"": 13, BLOCKED_DOMAIN: 1})
