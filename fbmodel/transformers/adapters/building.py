"""From an adapter to its base's model, with two small products beside each adapted one."""

import contextlib
import os
from collections.abc import Callable

from fbmodel.ir.model import Model
from fbmodel.passes.validation import validate
from fbmodel.storage.provenance import Provenance, statuses_of
from fbmodel.text.settings import Task
from fbmodel.transformers.adapters.applying import AdapterApplier
from fbmodel.transformers.adapters.bases import Builder, base_of
from fbmodel.transformers.adapters.checking import check, check_stages
from fbmodel.transformers.adapters.folders import tuned_checkpoint
from fbmodel.transformers.adapters.reading import Adapter
from fbmodel.transformers.adapters.settings import described, note_origin, tuned_config
from fbmodel.transformers.loading import quiet


def build_with_adapter(
    adapter: Adapter,
    base: str | os.PathLike[str] | None,
    task: Task | None,
    built: Builder,
    report: Callable[[str], None],
) -> Model:
    """Without a `base`, that is the checkpoint beside the adapter, or else the one that it names."""
    plain, name = base_of(adapter, None if base is None else os.fspath(base), task, built)
    report(f"Adding the adapter to {name}")
    result = AdapterApplier(adapter, plain, name).result()
    validate(model := result.model)
    with contextlib.ExitStack() as stack:
        with adapter.checkpoint.failing_to("be described"), quiet():
            check_stages(adapter, model, tuned_config(adapter, result))
            draft = described(adapter, result, stack.enter_context(tuned_checkpoint(adapter, model)))
            note_origin(adapter, model)
        check(adapter, result, draft, report)
    folder = adapter.weights.parent
    read = statuses_of(map(str, [folder, adapter.weights, *folder.glob("*.json"), *folder.glob("*.jinja")]))
    # The tuned file is no more readable than either.
    of_base = plain._provenance.sources() if plain._provenance else {}
    model._provenance = Provenance(None, {**of_base, **read})
    return model
