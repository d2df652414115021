"""A built model's module tree as an adapter sees it: by the paths of training, and by who reads what."""

from collections import defaultdict
from collections.abc import Collection

from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import map_nested
from fbmodel.ir.graph import Graph
from fbmodel.ir.model import Model, loose_tensors
from fbmodel.ir.module import Module, Slot, distinct_modules, parent_path
from fbmodel.ir.tensors import AnyTensor, identity_of
from fbmodel.passes.merging import has_row_for_each_input, is_table
from fbmodel.passes.weights import SCALES
from fbmodel.transformers.adapters.methods import ends_of, shape_of, with_width


class Tree:
    """It changes `model`, which must be a copy. `ties` and `readers` stay as they were before any change."""

    def __init__(self, model: Model) -> None:
        assert model.module is not None
        self.model, self.root = model, model.module
        self.modules: dict[str, Module] = {"": self.root}
        self._tied = defaultdict[object, list[tuple[str, str]]](list)
        self._before: dict[tuple[str, str], AnyTensor] = {}
        for path, slot in self.root.named_slots():
            if slot.is_module:
                self.modules[path] = slot.value
            elif slot.tensor is not None:
                self._before[place := (parent_path(path, slot.name), slot.name)] = slot.tensor
                self._tied[identity_of(slot.tensor)].append(place)
        self._readers = defaultdict[Slot, set[Module]](set)
        for module in distinct_modules(self.root):
            for graph in (nested for method in module.methods.values() for nested in method.graph.walk()):
                for bound in graph.initializers:
                    if bound.slot:
                        self._readers[module.slot(bound.slot)].add(module)
        # transformers has renamed some modules, and a build keeps the checkpoint's names for their tensors.
        self._renamed = {
            start + name.rpartition(".")[0]: places[0][0]
            for name, tensor in loose_tensors(model).entries()
            if (places := self._tied.get(identity_of(tensor)))
            # The checkpoint may be of the bare network, and this model have a head around it.
            for start in ("", places[0][0].partition(".")[0] + ".")
        }

    def found(self, paths: Collection[str]) -> dict[str, str]:
        """Where those lie that it has. Training may have had a head around the network, or have lacked it."""

        def with_start(old: str, new: str) -> dict[str, str]:
            moved = {path: new + path.removeprefix(old) for path in paths if path.startswith(old)}
            known = {path: to if to in self.modules else self._renamed.get(to) for path, to in moved.items()}
            return {path: to for path, to in known.items() if to is not None}

        ways = [("", ""), *(("", f"{path}.") for path in self.modules if path and "." not in path)]
        ways += [(f"{start}.", "") for start in sorted({path.partition(".")[0] for path in paths})[:8]]
        return max((with_start(*way) for way in ways), key=len)

    def ties(self, path: str, name: str) -> list[tuple[str, str]]:
        """Each module and slot that had this tensor, itself included."""
        return self._tied[identity_of(self._before[path, name])]

    def readers(self, path: str, name: str) -> set[Module]:
        """The modules whose methods read this slot."""
        return self._readers[Slot(self.modules[path], name)]

    def is_read_directly(self, path: str) -> bool:
        """Whether another module's method may read its weight. A graph names a tied one by either path."""
        ties = self.ties(path, "weight") if (path, "weight") in self._before else ()
        return any(self.readers(owner, name) - {self.modules[owner]} for owner, name in ties)

    def sizes(self, path: str) -> tuple[int, int]:
        """How many inputs, or rows to look up, a projection or an embedding has, and how many outputs."""
        module = self.modules[path]
        shape = module.slot("weight").tensor.shape  # type: ignore[union-attr]
        for method in module.methods.values():
            given, result = map(shape_of, ends_of(method))
            return shape[0] if is_table(module) else given[-1], result[-1]
        return (shape[0], shape[1]) if has_row_for_each_input(module) else (shape[1], shape[0])

    def put(self, path: str, name: str, tensor: AnyTensor) -> None:
        """Of any type. The scales of a quantized tensor go with it."""
        module = self.modules[path]
        module._put(name, module.contents[name]._replace(value=tensor))
        module._contents.pop(name + SCALES, None)
        for reader in self.readers(path, name):
            for key, method in reader.methods.items():
                reader[key] = method._replace(graph=map_nested(method.graph, _without_narrow_types))

    def widen_results(self, path: str, old: int, new: int) -> None:
        """For the modules around a head that has got another number of outputs."""
        while path:
            module = self.modules[path := path.rpartition(".")[0]]
            for name, method in module.methods.items():
                graph = method.graph
                # Keys and values have four axes.
                outputs = [
                    with_width(v, new) if shape_of(v)[-1:] == (old,) and len(shape_of(v)) < 4 else v
                    for v in graph.outputs
                ]
                known = [value for value in graph.value_info if old not in shape_of(value)]
                module[name] = method._replace(graph=graph.replace(outputs=outputs, value_info=known))

    def finished(self) -> Model:
        """The checkpoint's other names for a tensor follow its first slot."""
        loose = {}
        for name, tensor in loose_tensors(self.model).entries():
            if not (places := self._tied.get(identity_of(tensor))):
                loose[name] = tensor
            elif (slot := places[0][1]) in (module := self.modules[places[0][0]]):
                loose[name] = module.contents[slot].value
        return self.model.replace(tensors=loose)


def _without_narrow_types(graph: Graph) -> Graph:
    narrow = DType.FLOAT16, DType.BFLOAT16
    known = [value for value in graph.value_info if getattr(value.type, "dtype", None) not in narrow]
    return graph if len(known) == len(graph.value_info) else graph.replace(value_info=known)
