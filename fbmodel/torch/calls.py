"""Group the flat graph's nodes by the module call that made them, and find what goes in and out of each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from fbmodel.ir.module import Module
from fbmodel.torch.exporting import FlatExport, snapshot_values
from fbmodel.torch.guards import Rule
from fbmodel.torch.signatures import preserved_signatures
from fbmodel.torch.structure import argument_name, leaves
from fbmodel.torch.tree import ModuleTree


@dataclass(eq=False)
class Call:
    """One call of a module. `arguments` names what it was given, and `results` nests what it returned.

    Both are empty where a program did not record them. `moments` are those of its own code's assumptions,
    and `rules` what its method checks. `settle_interfaces` fills the later fields.
    """

    module: Module
    arguments: dict[ir.Value, str] = field(default_factory=dict)
    results: Any = None
    body: list["ir.Node | Call"] = field(default_factory=list)
    moments: set[int] = field(default_factory=set)
    rules: list[Rule] = field(default_factory=list)
    inputs: list[ir.Value] = field(default_factory=list)
    extra_outputs: list[ir.Value] = field(default_factory=list)
    is_needed: bool = True

    @property
    def returned(self) -> list[ir.Value]:
        return [value for _, value in leaves(self.results) if value is not None]

    @property
    def checked(self) -> list[ir.Value]:
        """The values that the rules read."""
        return list(dict.fromkeys(source.value for rule in self.rules for source in rule.sources.values()))

    def nodes(self) -> Iterator[ir.Node]:
        for item in self.body:
            yield from item.nodes() if isinstance(item, Call) else (item,)


def reads(node: ir.Node) -> Iterator[tuple[ir.Node, int, ir.Value]]:
    """Each use of an outer value by a node or by one nested in it: the user, its input's index, the value."""
    users = list(ir.traversal.RecursiveGraphIterator([node]))  # type: ignore[arg-type]
    nested = {user.graph for user in users[1:]}
    for user in users:
        for index, value in enumerate(user.inputs):
            if value is not None and value.graph not in nested:
                yield user, index, value


def call_tree(flat: FlatExport, modules: ModuleTree) -> Call:
    root = Call(modules.root, _names_of(flat.arguments), flat.results)
    if flat.events:
        _group_by_events(root, flat, modules)
    else:
        calls = _group_by_module_stack(root, flat)
        _adopt_signatures(calls, flat)
    _dissolve_foreign_calls(root, modules)
    root.moments = {assumption.moment for assumption in flat.assumptions} - _moments_below(root)
    return root


def _moments_below(call: Call) -> set[int]:
    callees = [item for item in call.body if isinstance(item, Call)]
    return set().union(*(callee.moments | _moments_below(callee) for callee in callees))


def _names_of(arguments: dict[str, Any]) -> dict[ir.Value, str]:
    names: dict[ir.Value, str] = {}
    for path, value in leaves(arguments):
        if value is not None:
            names.setdefault(value, argument_name(path))
    return names


def _group_by_events(root: Call, flat: FlatExport, modules: ModuleTree) -> None:
    graph = flat.model.graph
    moments = {graph.outputs[event.marker].producer(): n for n, event in enumerate(flat.events[1:-1], 2)}
    stack = [root]
    for node in graph:
        stack[-1].body.append(node)
        if (moment := moments.get(node)) is None:
            continue
        if (event := flat.events[moment - 1]).is_start:
            call = Call(modules.module_for(event.module), _names_of(snapshot_values(event, graph)))
            stack[-1].body.append(call)
            stack.append(call)
        else:
            stack.pop().results = snapshot_values(event, graph)
        stack[-1].moments.add(moment)


def _group_by_module_stack(root: Call, flat: FlatExport) -> dict[str, list[Call]]:
    """Returns the calls of the module at each path."""
    calls: dict[str, list[Call]] = {}
    stack = [("", root)]
    for node in flat.model.graph:
        origin = node.meta.get("node")
        frames = list(origin.meta.get("nn_module_stack", {}).items()) if origin else []
        # A node that the exporter added itself has no true stack, and stays with the one before it.
        if frames and frames[0][1][0] == "":
            known = [(key, path) for key, (path, _) in frames if path in root.module]
            shared = 0
            while shared < min(len(known), len(stack) - 1) and known[shared][0] == stack[shared + 1][0]:
                shared += 1
            del stack[shared + 1 :]
            for key, path in known[shared:]:
                call = Call(root.module[path])
                calls.setdefault(path, []).append(call)
                stack[-1][1].body.append(call)
                stack.append((key, call))
        stack[-1][1].body.append(node)
    return calls


def _adopt_signatures(calls: dict[str, list[Call]], flat: FlatExport) -> None:
    for path, (arguments, results) in preserved_signatures(flat.program, flat.model.graph):
        producers = {value.producer() for _, value in leaves(results) if value is not None}
        for call in calls.get(path, ()):
            if producers and producers <= set(call.nodes()):
                call.arguments, call.results = _names_of(arguments), results


def _dissolve_foreign_calls(call: Call, modules: ModuleTree) -> None:
    """A method can call only modules below its own. The work of any other becomes the caller's."""
    pending, call.body = call.body[::-1], []
    while pending:
        item = pending.pop()
        if not isinstance(item, Call):
            call.body.append(item)
        elif modules.module_path(call.module, item.module):
            _dissolve_foreign_calls(item, modules)
            call.body.append(item)
        else:
            pending += item.body[::-1]
            call.moments |= item.moments


def settle_interfaces(root: Call, modules: ModuleTree) -> None:
    """Drop the nodes that nothing needs, such as snapshots, and give each call its inputs and outputs."""
    _settle(root, {}, modules)
    root.inputs, root.is_needed = list(root.arguments), True


def _settle(call: Call, wanted: dict[ir.Value, None], modules: ModuleTree) -> None:
    made = [value for node in call.nodes() for value in node.outputs]
    needed_outside = [value for value in made if value in wanted]
    call.is_needed = bool(needed_outside)
    returned = call.returned
    call.extra_outputs = [value for value in needed_outside if value not in returned]

    # Dicts, as ordered sets, so that the same module always gives the same graphs.
    live = dict.fromkeys(returned + call.extra_outputs + call.checked)
    kept = []
    for item in reversed(call.body):
        if isinstance(item, Call):
            _settle(item, live, modules)
            live.update(dict.fromkeys(item.inputs[::-1] if item.is_needed else ()))
        elif any(value in live for value in item.outputs):
            live.update(dict.fromkeys([value for _, _, value in reads(item)][::-1]))
        else:
            continue
        kept.append(item)
    call.body = kept[::-1]

    def is_held(value: ir.Value) -> bool:
        if modules.is_weight(value):
            return modules.weight_path(call.module, value) is not None
        return value.is_initializer()

    inside = {*made, *call.arguments}
    call.inputs = [value for value in call.arguments if value in live]
    call.inputs += [value for value in reversed(live) if value not in inside and not is_held(value)]
