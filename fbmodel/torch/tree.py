"""The module tree and its slots, which come from the module since an export loses tied and unused names."""

from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from fbmodel.errors import ValidationError
from fbmodel.interop.torch_tensors import from_torch, memory_of
from fbmodel.ir.module import Module, join_path
from fbmodel.torch.exporting import FlatExport


class ModuleTree:
    """Our modules for a torch module or a program, and the slots that hold the graph's weights."""

    def __init__(self, source: torch.nn.Module | ExportedProgram) -> None:
        self._modules: dict[torch.nn.Module, Module] = {}
        self._own_slots: dict[Module, dict[object, str]] = {}
        self._paths: dict[Module, dict[object, str]] = {}
        self._memory: dict[ir.Value, object] = {}
        if isinstance(source, ExportedProgram):
            self.root = self._from_program(source)
        else:
            self.root = self._from_module(source, "")

    def module_for(self, module: torch.nn.Module) -> Module:
        return self._modules[module]

    def module_path(self, owner: Module, module: Module) -> str | None:
        """The shortest path from `owner` to a module, or None if that is not below it."""
        return "" if module is owner else self._reachable(owner).get(module)

    def weight_path(self, owner: Module, value: ir.Value) -> str | None:
        """The shortest path from `owner` to a slot that holds the value, or None if there is none."""
        return self._reachable(owner).get(self._memory.get(value))

    def is_weight(self, value: ir.Value) -> bool:
        return self.weight_path(self.root, value) is not None

    def bind(self, flat: FlatExport) -> None:
        """Match the graph's initializers to slots by their memory. The rest are constants."""
        tensors = flat.program.state_dict | flat.program.constants
        for name, value in flat.model.graph.initializers.items():
            tensor = tensors.get(name)
            if not isinstance(tensor, torch.Tensor) or not value.uses():
                continue
            # The graph takes complex numbers as pairs of floats, which a complex slot cannot supply.
            if not tensor.is_complex():
                self._memory[value] = memory_of(tensor)
            elif name in flat.program.state_dict:
                raise ValidationError(
                    f"{name!r} is complex, and ONNX computes only with real tensors; "
                    "keep it as torch.view_as_real(...), and view it as complex in forward"
                )
        # A tensor that is a plain attribute gets a slot only if it is used: others are often stale results.
        used = set(self._memory.values())
        for source, module in self._modules.items():
            for name, tensor in vars(source).items():
                if isinstance(tensor, torch.Tensor) and memory_of(tensor) in used and name not in module:
                    self._add_tensor(module, name, tensor, is_parameter=False, persistent=False)
        self._paths.clear()

    def _from_module(self, source: torch.nn.Module, path: str) -> Module:
        if source in self._modules:
            return self._modules[source]
        module = self._modules[source] = Module(type(source).__name__)
        for name, tensor in (source._parameters | source._buffers).items():
            if tensor is not None:
                persistent = name not in source._non_persistent_buffers_set
                self._add_tensor(
                    module, join_path(path, name), tensor, name in source._parameters, persistent
                )
        for name, child in source._modules.items():
            if child is not None:
                module.add_module(name, self._from_module(child, join_path(path, name)))
        return module

    def _from_program(self, program: ExportedProgram) -> Module:
        signature = program.graph_signature
        buffers = {name: program.constants[name] for name in signature.non_persistent_buffers}
        tensors: dict[str, Any] = program.state_dict | buffers
        stacks = [node.meta.get("nn_module_stack") or {} for node in program.graph.nodes]
        classes = {path: name.rpartition(".")[2] for stack in stacks for path, name in stack.values()}
        paths = [entry.fqn for entry in program.module_call_graph] + [n.rpartition(".")[0] for n in tensors]
        modules = {"": Module(classes.get("", ""))}

        def module_at(path: str) -> Module:
            if path not in modules:
                parent, _, name = path.rpartition(".")
                # A program knows only the classes of what was called, and a list never is.
                fallback = "ModuleList" if f"{path}.0" in paths else ""
                modules[path] = Module(classes.get(path, fallback))
                module_at(parent).add_module(name, modules[path])
            return modules[path]

        for path, tensor in tensors.items():
            owner, is_parameter = module_at(path.rpartition(".")[0]), isinstance(tensor, torch.nn.Parameter)
            self._add_tensor(owner, path, tensor, is_parameter, persistent=path not in buffers)
        for path in paths:
            module_at(path.partition("@")[0])
        return modules[""]

    def _add_tensor(
        self, module: Module, path: str, tensor: Any, is_parameter: bool, persistent: bool
    ) -> None:
        name = path.rpartition(".")[2]
        try:
            stored = from_torch(tensor)
        except ValidationError as error:
            raise ValidationError(f"tensor {path!r}: {error}") from None
        if is_parameter:
            module.add_parameter(name, stored)
        else:
            module.add_attribute(name, stored, persistent=persistent)
        self._own_slots.setdefault(module, {}).setdefault(memory_of(tensor), name)

    def _reachable(self, owner: Module) -> dict[object, str]:
        """The path to each module, and to each tensor's memory, below `owner`."""
        if owner not in self._paths:
            paths = self._paths[owner] = {}
            queue = [("", owner)]
            for prefix, module in queue:
                for memory, name in self._own_slots.get(module, {}).items():
                    paths.setdefault(memory, join_path(prefix, name))
                for slot in module.slots():
                    if slot.is_module and slot.value not in paths:
                        paths[slot.value] = join_path(prefix, slot.name)
                        queue.append((paths[slot.value], slot.value))
        return self._paths[owner]
