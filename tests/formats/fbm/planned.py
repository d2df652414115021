"""Files with plans, interleaving and bases that are alike on every machine, and need no engine to make."""

import io

import numpy as np

import fbmodel
from fbmodel import GraphDumpConfig, GraphLoadConfig, TensorType, Value
from fbmodel.formats import fbm
from fbmodel.formats.fbm.borrowing import FileBorrower
from fbmodel.formats.fbm.writer import FileWriter
from fbmodel.ir.plan import Plan, PlanWeight, Platform, Use
from fbmodel.storage import InputFile, OutputFile
from fbmodel.storage.extents import Interleaving
from tests.models import saved

ELSEWHERE = Platform("0.1", "vax", 4, 3, True)
PLAN_FIELDS = ("blockings", "plans", "plan_weights", "bases", "borrowed", "plan_states", "plan_lowerings")


def counting(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype="f4").reshape(shape)


def small_model():
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", ["n", 3])
    g.output(g.MatMul(x, g.parameter("padded", counting(3, 5))), "y", "float32", ["n", 5])
    g.module.add_method("other", fbmodel.Graph([], []))
    whole = counting(4, 4)
    loose = {"whole": whole, "tied": whole, "kernel": counting(3, 2, 2, 1), "plain": counting(3, 5)}
    return g.model().replace(tensors=loose, metadata={"rev": 1})


def small_plans(model, *, interleaved=True):
    """Their graphs are no ONNX, and they fit no machine."""

    def weight(name, interleaving, use=Use.STREAMED):
        return PlanWeight(model.tensors.entry(name), interleaving if interleaved else None, use)

    def plan(method, finished, *weights):
        x, y = (Value(name, TensorType("float32", ("n", size))) for name, size in (("x", 3), ("y", 5)))
        ends = (x,), (Value("mask"),), (Value("unread"),), (y,)
        return Plan(method, ELSEWHERE, np.frombuffer(method.encode(), np.uint8), weights, finished, *ends)

    padded, whole = (
        weight("padded", Interleaving(4, 4, 1)),
        weight("whole", Interleaving(2, 2, 0), Use.LOOKED_UP),
    )
    packed = weight("plain", None, Use.PACKED), PlanWeight(counting(2), None, Use.PACKED)
    return [
        plan("forward", True, padded, whole, weight("kernel", Interleaving(2, 1, 0))),
        plan("other", False, padded, *packed),
    ]


def written(model, plans, bases=()):
    file = io.BytesIO()
    FileWriter(model, GraphDumpConfig(), plans, FileBorrower(bases) if bases else None).write(
        OutputFile(file)
    )
    return file.getvalue()


def prepared(*, interleaved=True, **changes):
    """`changes` are made to the plan of `forward`."""
    model = small_model()
    forward, other = small_plans(model, interleaved=interleaved)
    return written(model, [forward._replace(**changes), other])


def with_bases():
    """A file like a cache entry, and the two that it borrows from: one prepared, and one not."""
    files = prepared(), saved({"far": counting(7)})
    first, second = (fbmodel.load(data).origin for data in files)
    plan = first.contents.plans("forward")[0]._replace(state=(("mask", "y"),))
    own = PlanWeight(counting(2, 3), Interleaving(2, 2, 1), Use.STREAMED)
    far = PlanWeight(second.contents.model.tensors["far"], None, Use.STREAMED)
    plan = plan._replace(weights=(*plan.weights, own, far))
    return written(fbmodel.Model(), [plan], [first.source, second.source]), files


def opened_with(data, bases):
    return fbm.read(InputFile(data), GraphLoadConfig(verify=True), [InputFile(base) for base in bases])


def overlay_pair(folder):
    """base.fbm, which is prepared, and tuned.fbm, which has its plans and differs from it in `plain`."""
    (folder / "base.fbm").write_bytes(prepared())
    model = small_model()
    model.tensors["plain"][...] *= -1
    whole = written(model, small_plans(model))
    fbmodel.edit(whole, metadata={"rev": 2}, output=folder / "tuned.fbm", base=folder / "base.fbm")
    return folder / "tuned.fbm"
