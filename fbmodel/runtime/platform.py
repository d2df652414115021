"""What this process's engine and processor can run in place."""

import functools

import numpy as np

from fbmodel.interop.engine import CPU, confined_options, engine, open_session
from fbmodel.interop.protobuf import integer_field, sized_field, text_field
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
    """`y = x @ w` as a plan computes it. Importing `for_engine` would take longer than the trial."""

    def node(op_type: str, inputs: str, output: str, **integers: int) -> bytes:
        fields = [text_field(1, name) for name in inputs]
        fields += [text_field(2, output), text_field(4, op_type), text_field(7, BLOCKED_DOMAIN)]
        for name, value in integers.items():
            fields.append(
                sized_field(5, text_field(1, name) + integer_field(3, value) + integer_field(20, 2))
            )
        return sized_field(1, b"".join(fields))

    floats = sized_field(2, sized_field(1, integer_field(1, 1)))
    graph = [
        node("ReorderInput", "x", "a", channels_last=1),
        node("Conv", "aw", "b"),
        node("ReorderOutput", "b", "y", channels=_WIDTH, channels_last=1),
        *(
            sized_field(role, text_field(1, name) + floats)
            for role, name in ((11, "x"), (11, "w"), (12, "y"))
        ),
    ]
    opsets = [text_field(1, domain) + integer_field(2, v) for domain, v in (("", 13), (BLOCKED_DOMAIN, 1))]
    return b"".join(
        [integer_field(1, 8), sized_field(7, b"".join(graph)), *(sized_field(8, o) for o in opsets)]
    )
