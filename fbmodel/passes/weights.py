"""What the passes that change weights share: finding them, replacing them, and saying what was done."""

import logging
from collections import defaultdict
from collections.abc import Mapping

from fbmodel.errors import ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import map_initializers, tensor_of
from fbmodel.ir.graph import Graph
from fbmodel.ir.model import Model, loose_tensors
from fbmodel.ir.module import Module, SlotContent, copy_tree
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of, is_tensor

SCALES = "_scales"
_NAMES_SHOWN = 3


class NothingToChangeError(ValidationError):
    """A pass would have given the model back as it was."""


def scales_of(model: Model) -> set[object]:
    """The identities of the scales of weights that are quantized already."""
    entries = dict(model.tensors.entries())
    codes = (name for name, tensor in entries.items() if info_of(tensor).dtype is DType.UINT8)
    return {identity_of(entries[name + SCALES]) for name in codes if name + SCALES in entries}


def with_slots_read(graph: Graph, module: Module | None) -> Graph:
    return map_initializers(graph, lambda b: b._replace(tensor=tensor_of(b, module)) if b.slot else b)


def with_tensors(model: Model, new: Mapping[object, Mapping[str, AnyTensor]]) -> Model:
    """`new` has, by `identity_of` a named tensor, those that take its place, by the suffix to its name."""

    def contents(module: Module) -> dict[str, SlotContent]:
        changed = {}
        for name, content in module.contents.items():
            parts = new.get(identity_of(content.value)) if is_tensor(content.value) else None
            for suffix, value in (parts or {"": content.value}).items():
                if suffix and name + suffix in module.contents:
                    raise ValidationError(f"{name!r} needs the slot {name + suffix!r}, and that is taken")
                changed[name + suffix] = content._replace(value=value)
        return changed

    loose = {
        name + suffix: part
        for name, tensor in loose_tensors(model).entries()
        for suffix, part in new.get(identity_of(tensor), {"": tensor}).items()
    }
    changed = model.replace(tensors=loose, module=model.module and copy_tree(model.module, contents))
    changed.metadata.pop("drift", None)  # A build measured that on the old weights.
    return changed


def report(
    before: Model, changed: Mapping[object, object], left: Mapping[object, str], action: str, how: str = ""
) -> str:
    """Log what became of the tensors, or raise if none `changed`. `left` has reasons. Keys are identities."""
    named = {identity_of(tensor): (name, tensor) for name, tensor in reversed(list(before.tensors.entries()))}
    by_reason = defaultdict(list)
    for key, entry in reversed(named.items()):
        if key in left and key not in changed:
            by_reason[left[key]].append(entry)
    rest = "".join(f"; left {_listed(entries)} that {reason}" for reason, entries in by_reason.items())
    if not changed:
        raise NothingToChangeError(f"found no weight to {action}{rest}")
    nbytes = sum(info_of(named[key][1]).nbytes for key in changed if key in named)
    text = f"{action}: changed {len(changed):,} (of {nbytes / 1e6:,.1f} MB){how}{rest}"
    logging.getLogger("fbmodel.passes").info("%s", text)
    return text


def _listed(entries: list[tuple[str, AnyTensor]]) -> str:
    largest = sorted(entries, key=lambda entry: -info_of(entry[1]).nbytes)[:_NAMES_SHOWN]
    names = ", ".join([name[:80] for name, _ in largest] + ["..."] * (len(entries) > _NAMES_SHOWN))
    return f"{len(entries):,} ({sum(info_of(tensor).nbytes for _, tensor in entries) / 1e6:,.1f} MB: {names})"
