"""From an adapter to its base's model, with two small products beside each adapted one."""

import os
from collections.abc import Callable

from fbmodel.api import compile
from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.ir.model import Model
from fbmodel.passes.validation import validate
from fbmodel.storage.provenance import Provenance, statuses_of
from fbmodel.text.model import TextModel
from fbmodel.text.settings import Task
from fbmodel.transformers.adapters.applying import applied
from fbmodel.transformers.adapters.bases import Builder, Opener, base_of
from fbmodel.transformers.adapters.reading import Adapter
from fbmodel.transformers.adapters.settings import describe


def tuned(
    adapter: Adapter,
    base: str | os.PathLike[str] | None,
    task: Task | None,
    opened: Opener,
    built: Builder,
    tell: Callable[[str], None],
) -> Model:
    """Without a `base`, that is the checkpoint beside the adapter, or else the one that it names."""
    plain, name = base_of(adapter, None if base is None else os.fspath(base), task, opened, built)
    tell(f"Adding the adapter to {name}")
    result = applied(adapter, plain, name)
    describe(adapter, result)
    validate(model := result.model)
    if result.resized:
        _try(adapter, model)
    folder = adapter.weights.parent
    read = statuses_of(map(str, [folder, adapter.weights, *folder.glob("*.json"), *folder.glob("*.jinja")]))
    # The tuned file is no more readable than either.
    model._provenance = Provenance(
        None, {**(plain._provenance.sources() if plain._provenance else {}), **read}
    )
    return model


def _try(adapter: Adapter, model: Model) -> None:
    """The old number of tokens or labels may be written into a graph."""
    task = Task(model.metadata["task"])
    try:
        if not task.is_of_text:
            compile(model)
        elif task is Task.GENERATION:
            TextModel(model).generate("a", 1)
        elif task is Task.EMBEDDING:
            TextModel(model).embed("a")
        else:
            TextModel(model).classify("a")
    except ExecutionError as error:
        raise ValidationError(
            f"{adapter.name}: has another number of tokens or labels than its base, whose graph cannot "
            f"follow that ({error}); resize the base's checkpoint, and build that first"
        ) from error
