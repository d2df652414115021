"""Which plans this process would derive itself, and so may use."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from fbmodel.interop.engine import CPU, confined_options, engine, open_session
from fbmodel.ir.interleaving import interleave
from fbmodel.ir.plan import Plan, Platform
from fbmodel.ir.tensors import copy_stored_bytes
from fbmodel.runtime.kernels.library import chosen_path
from fbmodel.storage.extents import Interleaving
from fbmodel.storage.system import machine

if TYPE_CHECKING:
    from fbmodel.ir.graph import Graph

# Raise it with every change to the plan that a graph gives, or `verify` would refuse earlier plans.
LOWERING = 4

# The engine's own domain for convolutions over interleaved channels.
_INTERLEAVED_DOMAIN = "com.microsoft.nchwc"
_LANES = (16, 8)
_WIDTH = 32
# Two operators can open a file, and with the last the engine marks a bare address.
_REACHING_OUTSIDE = ((b"EPContext",), (b"StringNormalizer", b"locale"), (b"_ORT_MEM_ADDR_",))


def this_platform(*, interleaved: bool = True) -> Platform:
    """Only a plan with `interleaved` convolutions belongs to one class of processor."""
    lanes = _lanes() if interleaved else 0
    return Platform(engine().__version__, machine()[0], lanes, LOWERING, chosen_path() is not None)


def has_convolutions(graphs: Iterable["Graph"]) -> bool:
    return any(node.op_type == "Conv" for top in graphs for graph in top.walk() for node in graph.nodes)


def platform_misfit(platform: Platform) -> str | None:
    here = this_platform(interleaved=bool(platform.lanes))
    return None if platform == here else f"it is for {platform}, and this is {here}"


def misfit(plan: Plan) -> str | None:
    """Why a file's plan cannot run in this process, if it cannot."""
    if reason := platform_misfit(plan.platform):
        return reason
    graph = copy_stored_bytes(plan.graph)
    # Protobuf has no way to split or escape a name, so one that is not in the bytes is not in the graph.
    for words in _REACHING_OUTSIDE:
        if all(word in graph for word in words):
            return f"it names {words[0].decode()}, through which the engine could reach outside the file"
    return None


@functools.cache
def _lanes() -> int:
    """The engine does not tell, and a wrong guess gives wrong numbers without an error. So we try each."""
    # Whole numbers, so that the right answer is exact. The rows pick out those of the weight.
    rows = np.eye(_WIDTH, dtype=np.float32)[None, None]
    weight = np.arange(_WIDTH * _WIDTH, dtype=np.float32).reshape(_WIDTH, _WIDTH)
    try:
        session = open_session(_trial_model(), confined_options(rewrite=False, threads=1), [CPU])
        for lanes in _LANES:
            given = interleave(weight, Interleaving(lanes, lanes, 1)).view(np.float32)
            [result] = session.run(None, {"x": rows, "w": given.reshape(_WIDTH, _WIDTH, 1, 1)})
            if result.tobytes() == weight.tobytes():
                return lanes
    except Exception:  # The engine's errors share no base class. It has no such operators here.
        return 0
    return 0


def _trial_model() -> bytes:
    """`y = x @ w`, as an interleaved convolution."""
    from fbmodel.interop.tiny_model import tiny_model, tiny_node  # Most plans need no trial.

    nodes = (
        tiny_node("ReorderInput", "x", "a", _INTERLEAVED_DOMAIN, channels_last=1),
        tiny_node("Conv", "aw", "b", _INTERLEAVED_DOMAIN),
        tiny_node("ReorderOutput", "b", "y", _INTERLEAVED_DOMAIN, channels=_WIDTH, channels_last=1),
    )
    return tiny_model(nodes, "xw", "y", {"": 13, _INTERLEAVED_DOMAIN: 1})
