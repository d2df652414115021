"""The scope names that inlined nodes carry, such as `Net::/Block::blocks.0/Conv2d::conv`."""

from fbmodel.ir.module import Module, parent_path

UNKNOWN_CLASS = "UNKNOWN_CLASS"
_MANGLED = "___torch_mangle_"
_CONTAINERS = ("ModuleList", "ModuleDict")


def class_label(module: Module) -> str:
    parts = [part for part in module.class_name.split(".") if part and not _is_noise(part)]
    return ".".join(parts) or UNKNOWN_CLASS


def _is_noise(part: str) -> bool:
    return part == "__torch__" or (part.startswith(_MANGLED) and part.removeprefix(_MANGLED).isdecimal())


def pushes_scope(method: str) -> bool:
    return method.partition("@")[0] == "forward"


def scope_label(root: Module, path: str) -> str:
    """`Class::variable` for the module at `path`. A list's child is named with its containers."""
    if not path:
        return f"{class_label(root)}::"
    slot = root.slot(path)
    variable, parent = slot.name, parent_path(path, slot.name)
    while parent and root[parent].class_name.endswith(_CONTAINERS):
        name = root.slot(parent).name
        variable, parent = f"{name}.{variable}", parent_path(parent, name)
    return f"{class_label(slot.to_module())}::{variable}"


def join_scopes(outer: str, inner: str) -> str:
    return f"{outer}/{inner}" if outer and inner else outer or inner
