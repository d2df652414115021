"""Find what a CallMethod or CallFunction node calls."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fbmodel.errors import ValidationError
from fbmodel.ir.attributes import AttributeKind
from fbmodel.ir.graph import CALL_FUNCTION, CALL_METHOD, OWN_DOMAIN, Function, Graph, Node
from fbmodel.ir.module import EntityType, Module


class Callee(NamedTuple):
    """`module_path` leads from the caller's module to `module`. A function has neither."""

    name: str
    graph: Graph
    defaults: Mapping[str, Any]
    module: Module | None = None
    module_path: str = ""
    function: Function | None = None


def is_call(node: Node) -> bool:
    return node.domain == OWN_DOMAIN and node.op_type in (CALL_METHOD, CALL_FUNCTION)


def function_table(functions: Iterable[Function]) -> dict[str, Function]:
    """By the name that CallFunction uses. Our own domain's functions win over ONNX's."""
    return {f.name: f for f in sorted(functions, key=lambda f: f.domain == OWN_DOMAIN)}


def text_attribute(node: Node, name: str, default: str | None = None) -> str:
    attribute = node.attributes.get(name)
    if attribute is None and default is not None:
        return default
    if attribute is None or attribute.kind != AttributeKind.STRING or not isinstance(attribute.value, str):
        raise ValidationError(f"needs the string attribute {name!r}")
    return attribute.value


def find_callee(node: Node, module: Module | None, functions: Mapping[str, Function]) -> Callee | None:
    """None for a function without a body, which only a substitution table can replace."""
    if node.op_type == CALL_FUNCTION:
        function = functions.get(text_attribute(node, "function"))
        return function and Callee(function.name, function.graph, {}, function=function)
    if module is None:
        raise ValidationError("a function has no module, so it cannot call a method")
    path, name = text_attribute(node, "module", ""), text_attribute(node, "method", "forward")
    if path:
        module = _submodule(module, path)
    content = module.contents.get(name)
    if content is None or content.entity_type is not EntityType.METHOD:
        raise ValidationError(
            f"calls {name!r}, and the methods of {path or 'self'} are {list(module.methods)}"
        )
    return Callee(name, content.value.graph, content.value.defaults, module, path)


def _submodule(module: Module, path: str) -> Module:
    try:
        return module.slot(path).to_module()
    except (KeyError, ValidationError):
        raise ValidationError(f"calls into {path!r}, which is not a submodule") from None


def check_arity(node: Node, callee: Callee) -> None:
    arguments, results = callee.graph.inputs, callee.graph.outputs
    if len(node.inputs) > len(arguments):
        raise ValidationError(
            f"passes {len(node.inputs)} arguments, and {callee.name} takes {len(arguments)}"
        )
    if len(node.outputs) != len(results):
        raise ValidationError(f"expects {len(node.outputs)} results, and {callee.name} gives {len(results)}")
    for position, argument in enumerate(arguments):
        # As in ONNX, a function's argument may be passed as absent.
        absent = position >= len(node.inputs) or (node.inputs[position] is None and not callee.function)
        if absent and argument.name not in callee.defaults:
            raise ValidationError(
                f"passes nothing for {argument.name!r}, one of {len(arguments)} arguments of {callee.name}"
            )
