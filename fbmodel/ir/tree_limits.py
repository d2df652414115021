"""Measure a module tree as it would be with shared modules written out, without writing them out."""

from collections.abc import Iterable

from fbmodel.ir.module import EntityType, Module
from fbmodel.options import Limits


def check_tree_size(children_first: Iterable[Module], limits: Limits, prefix: str = "") -> None:
    """Thirty modules that each hold the next one twice have a billion paths."""
    sizes: dict[Module, tuple[int, int, int, int]] = {}
    for module in children_first:
        modules, slots, path_bytes, depth = 1, len(module.contents), sum(map(len, module.contents)), 1
        for name, content in module.contents.items():
            if content.entity_type is EntityType.MODULE:
                child_modules, child_slots, child_path_bytes, child_depth = sizes[content.value]
                modules += child_modules
                slots += child_slots
                path_bytes += child_path_bytes + child_slots * (len(name) + 1)
                depth = max(depth, child_depth + 1)
        limits.check("max_depth", depth, prefix + "the nesting of modules")
        limits.check("max_modules", modules, prefix + "the number of paths to modules")
        limits.check("max_tensors", slots, prefix + "the number of paths to slots")
        limits.check("max_index_bytes", path_bytes, prefix + "the length of all slot paths")
        sizes[module] = modules, slots, path_bytes, depth
