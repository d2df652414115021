"""The module tree: modules, their slots and their methods."""

import copy
import enum
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from fbmodel.errors import ValidationError
from fbmodel.ir.graph import Graph
from fbmodel.ir.graph import Method as Method
from fbmodel.ir.literals import encode_literal
from fbmodel.ir.stored import check_views
from fbmodel.ir.tensors import AnyTensor, as_tensor, info_of, is_tensor, resolve

if TYPE_CHECKING:
    from fbmodel.ir.types import TensorType


class EntityType(enum.Enum):
    """What a slot holds."""

    MODULE = 0
    PARAMETER = 1
    ATTRIBUTE = 2
    METHOD = 3


class SlotContent(NamedTuple):
    """A slot that was added with None `takes_any` type of value, whatever it has been given since."""

    entity_type: EntityType
    value: Any
    persistent: bool = True
    takes_any: bool = False


class Slot:
    """The place called `name` in a module.

    Slots are equal when they are the same place in the same module object, so they can be the keys of a dict.
    """

    __slots__ = ("_module", "name")

    def __init__(self, module: "Module", name: str) -> None:
        self._module = module
        self.name = name

    @property
    def entity_type(self) -> EntityType:
        """Whether it holds a module, a parameter, an attribute or a method."""
        return self._module.contents[self.name].entity_type

    @property
    def persistent(self) -> bool:
        """False for a buffer that PyTorch leaves out of a `state_dict`."""
        return self._module.contents[self.name].persistent

    @property
    def type(self) -> "TensorType | str | type":
        """A tensor type, a module's class name or a plain type. `object` for a slot that began as None."""
        content = self._module.contents[self.name]
        return object if content.takes_any else _type_of(content.value)

    @property
    def tensor(self) -> AnyTensor | None:
        """The tensor as it is held, perhaps lazy, or None if the slot holds something else."""
        value = self._module.contents[self.name].value
        return value if is_tensor(value) else None

    @property
    def value(self) -> Any:
        """The content. A list is a copy, so assign it after changing it.

        An assigned value must have the slot's `type`. It unties a tied weight, and never changes the file.
        """
        value = self._module.contents[self.name].value
        if is_tensor(value):
            return resolve(value)
        return copy.deepcopy(value) if self.entity_type is EntityType.ATTRIBUTE else value

    @value.setter
    def value(self, value: Any) -> None:
        content, expected = self._module.contents[self.name], self.type
        value = _checked(self.name, content.entity_type, value)
        if expected is float and type(value) is int and float(value) == value:
            value = float(value)
        if expected is not object and (found := _type_of(value)) != expected:
            raise ValidationError(
                f"slot {self.name!r} of {self._module.class_name or 'the module'} holds "
                f"{getattr(expected, '__name__', expected)}, not {getattr(found, '__name__', found)}"
            )
        self._module._put(self.name, content._replace(value=value, takes_any=expected is object))

    @property
    def is_module(self) -> bool:
        """Whether it holds a submodule."""
        return self.entity_type is EntityType.MODULE

    def to_module(self) -> "Module":
        """The submodule. Raises `ValidationError` if the slot holds something else."""
        if not self.is_module:
            raise ValidationError(f"slot {self.name!r} holds a {self.entity_type.name.lower()}, not a module")
        module: Module = self.value
        return module

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self._module is other._module and self.name == other.name

    def __hash__(self) -> int:
        return hash((id(self._module), self.name))

    def __repr__(self) -> str:
        return f"<Slot {self.name!r}: {self.entity_type.name} {getattr(self.type, '__name__', self.type)}>"


class Module:
    """A class name, an `optimize` flag and ordered slots. `module["a.b"]` is the value at a slot path."""

    __slots__ = ("_class_name", "_contents", "_modified", "_optimize")

    def __init__(self, class_name: str = "", *, optimize: bool = True) -> None:
        self._class_name = class_name
        self._optimize = optimize
        self._contents: dict[str, SlotContent] = {}
        self._modified = False

    def __getstate__(self) -> object:
        # A copy has no checksums.
        check_views(content.value for content in self._contents.values() if is_tensor(content.value))
        return super().__getstate__()

    @property
    def class_name(self) -> str:
        """The name of the class that it was made from, such as "Linear"."""
        return self._class_name

    @property
    def optimize(self) -> bool:
        """Whether passes and the engine may rewrite this module's nodes and those of what it calls.

        If it is False and the file is not prepared, the engine rewrites nothing in a method that runs the
        module, and a warning is logged.
        """
        return self._optimize

    @optimize.setter
    def optimize(self, optimize: bool) -> None:
        self._optimize, self._modified = bool(optimize), True

    @property
    def contents(self) -> Mapping[str, SlotContent]:
        return self._contents

    @property
    def methods(self) -> Mapping[str, Method]:
        """Its own methods by name."""
        return MappingProxyType(
            {name: c.value for name, c in self._contents.items() if c.entity_type is EntityType.METHOD}
        )

    def add_module(self, name: str, module: "Module") -> Slot:
        """Add a submodule, whose `name` cannot hold a dot. One module may have several parents."""
        return self._add(name, EntityType.MODULE, module)

    def add_parameter(self, name: str, tensor: Any) -> Slot:
        """Add a weight: an array, a `PackedTensor` or a `LazyTensor`."""
        return self._add(name, EntityType.PARAMETER, tensor)

    def add_attribute(self, name: str, value: Any, *, persistent: bool = True) -> Slot:
        """Add a tensor that is not trained (a buffer), a scalar, a string, a list or None."""
        return self._add(name, EntityType.ATTRIBUTE, value, persistent)

    def add_method(self, name: str, method: Method | Graph) -> Slot:
        """Add a `Method`, or a `Graph` as a method without defaults or state."""
        return self._add(name, EntityType.METHOD, method)

    def slots(self) -> list[Slot]:
        """This module's own slots, in order."""
        return [Slot(self, name) for name in self._contents]

    def slot(self, path: str) -> Slot:
        """The slot at a dotted path. A tensor's own name may hold dots, as those of ONNX weights do."""
        found = self._find(path) if isinstance(path, str) else None
        if found is None:
            raise KeyError(path)
        return found

    def named_slots(self) -> Iterator[tuple[str, Slot]]:
        """Every slot below this module, depth first, with its path. A shared module appears at each path."""
        stack = [("", self, iter(self._contents.items()))]
        while stack:
            prefix, module, remaining = stack[-1]
            for name, content in remaining:
                yield prefix + name, Slot(module, name)
                if content.entity_type is EntityType.MODULE:
                    stack.append((f"{prefix}{name}.", content.value, iter(content.value._contents.items())))
                    break
            else:
                stack.pop()

    def _find(self, path: str) -> Slot | None:
        module = self
        while path not in module._contents:
            child, dot, path = path.partition(".")
            content = module._contents.get(child)
            if not dot or content is None or content.entity_type is not EntityType.MODULE:
                return None
            module = content.value
        return Slot(module, path)

    def _add(self, name: str, entity_type: EntityType, value: Any, persistent: bool = True) -> Slot:
        if not isinstance(name, str) or not name:
            raise ValidationError(f"a slot's name must be a non-empty string, not {name!r}")
        if entity_type is EntityType.MODULE and "." in name:
            raise ValidationError(f"a submodule's name cannot hold a dot; nest modules to get {name!r}")
        if name in self._contents:
            raise ValidationError(f"{self._class_name or 'the module'} already has a slot {name!r}")
        self._put(name, SlotContent(entity_type, _checked(name, entity_type, value), persistent))
        return Slot(self, name)

    def _put(self, name: str, content: SlotContent) -> None:
        if content.entity_type is EntityType.MODULE and self in distinct_modules(content.value):
            raise ValidationError(f"slot {name!r} would make a module contain itself")
        self._contents[name] = content
        self._modified = True

    def __getitem__(self, path: str) -> Any:
        return self.slot(path).value

    def __setitem__(self, path: str, value: Any) -> None:
        self.slot(path).value = value

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self._find(path) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __repr__(self) -> str:
        return f"<Module {self._class_name!r}: {len(self._contents):,} slots, methods {list(self.methods)}>"


def _checked(name: str, entity_type: EntityType, value: Any) -> Any:
    try:
        if entity_type is EntityType.PARAMETER or (entity_type is EntityType.ATTRIBUTE and is_tensor(value)):
            return as_tensor(value)
        if entity_type is EntityType.ATTRIBUTE:
            encode_literal(value)
            return copy.deepcopy(value)
    except ValidationError as error:
        raise ValidationError(f"slot {name!r}: {error}") from None
    if entity_type is EntityType.METHOD and isinstance(value, Graph):
        return Method(value)
    if not isinstance(value, Module if entity_type is EntityType.MODULE else Method):
        raise ValidationError(f"slot {name!r} takes a {entity_type.name.lower()}, not {type(value).__name__}")
    return value


def _type_of(value: Any) -> "TensorType | str | type":
    from fbmodel.ir.types import TensorType  # Slow to import, and of no use to a reader of tensors.

    if is_tensor(value):
        info = info_of(value)
        return TensorType(info.dtype, info.shape)
    if isinstance(value, Module):
        return value.class_name
    return object if value is None else type(value)


def join_path(prefix: str, path: str) -> str:
    return f"{prefix}.{path}" if prefix and path else prefix or path


def parent_path(path: str, slot_name: str) -> str:
    """The path of the module that holds the slot at `path`."""
    return path.removesuffix(slot_name).removesuffix(".")


def assembled_module(class_name: str, optimize: bool, contents: dict[str, SlotContent]) -> Module:
    """An unmodified module from contents that are known to be valid."""
    module = Module(class_name, optimize=optimize)
    module._contents = contents
    return module


def distinct_modules(root: Module) -> list[Module]:
    """Each module of the tree once, children before their parents."""
    ordered: list[Module] = []
    seen = {root}
    stack = [(root, iter(root.contents.values()))]
    while stack:
        module, remaining = stack[-1]
        for content in remaining:
            if content.entity_type is EntityType.MODULE and content.value not in seen:
                seen.add(content.value)
                stack.append((content.value, iter(content.value.contents.values())))
                break
        else:
            ordered.append(module)
            stack.pop()
    return ordered


def is_modified(root: Module) -> bool:
    """Whether anything in the tree was changed since it was loaded or copied."""
    return any(module._modified for module in distinct_modules(root))


def copy_tree(
    root: Module, change: Callable[[Module], Mapping[str, SlotContent]] = lambda module: module.contents
) -> Module:
    """An independent tree over the same tensors, where `change` gives each module's contents."""
    copies: dict[Module, Module] = {}
    for module in distinct_modules(root):
        contents = dict(change(module))
        for name, content in contents.items():
            if content.entity_type is EntityType.MODULE:
                contents[name] = content._replace(value=copies[content.value])
        copies[module] = assembled_module(module.class_name, module.optimize, contents)
    return copies[root]
