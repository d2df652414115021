"""Write a cache entry: a prepared file that holds one plan, and borrows its weights from the user's file."""

import contextlib
import os
from collections.abc import Sequence

from fbmodel.formats.fbm.borrowing import FileBorrower
from fbmodel.formats.fbm.writer import FileWriter
from fbmodel.ir.model import Model
from fbmodel.ir.plan import PlanWeight
from fbmodel.ir.tensors import resolve
from fbmodel.options import NO_LIMITS, GraphDumpConfig, Limits
from fbmodel.runtime.planning.planner import PlanningError, plan_methods
from fbmodel.runtime.request import CompileRequest
from fbmodel.storage import InputFile, OutputFile
from fbmodel.storage.cache import CacheError, Key
from fbmodel.storage.cache_space import check_room
from fbmodel.storage.in_use import using_files
from fbmodel.storage.permissions import deriving_from


@using_files
def build_entry(
    model: Model, request: CompileRequest, limits: Limits, key: Key, scratch: str, bases: Sequence[InputFile]
) -> None:
    try:
        [plan] = plan_methods(model, [request], limits, scratch)
    except PlanningError as error:
        raise CacheError(str(error)) from error
    plan = plan._replace(weights=tuple(map(_as_view, plan.weights)))
    empty = Model(metadata={"state": key.state, "description": key.description})
    writer = FileWriter(empty, GraphDumpConfig(durable=True, limits=NO_LIMITS), [plan], FileBorrower(bases))
    check_room(writer.size)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(key.path)  # It may be anything by now, and must not pass on its permissions.
    with deriving_from({file.place: file._status for file in bases if file._status}):
        writer.write(OutputFile(key.path))


def _as_view(weight: PlanWeight) -> PlanWeight:
    """A view shows where in the user's files it lies. One of bytes can be borrowed at any offset."""
    return weight if weight.interleaving else weight._replace(tensor=resolve(weight.tensor))
