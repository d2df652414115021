"""Trace one of each kind of layer, and give the others its methods.

Tracing takes two seconds a layer. Whether the layers really were alike is for the build's check to say.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, EncoderDecoderCache

from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.ir.module import Method, Module
from fbmodel.torch.preparation import replaced
from fbmodel.torch.structure import leaves, map_leaves
from fbmodel.transformers.attention import TracedCache

_DOMAIN = "ai.fbmodel.repeats"
_PLAIN = str, int, float, type(None)
# In a traced layer's result: a new tensor with the shape of its first argument.
_NEW = object()


class _Traced(NamedTuple):
    """`result` nests as the layer's does. A leaf is None, `_NEW`, or the position of a given tensor.

    `kept` has, for each cache, the keys and values that the layer put there, or nothing.
    """

    path: str
    result: Any
    kept: Sequence[tuple[Tensor, ...]]


class RepeatedLayers:
    def __init__(self, network: nn.Module) -> None:
        self._layers = list(_listed_layers(network, ""))
        self._traced: dict[object, _Traced] = {}
        # The path of each layer that was not traced, and that of the one that was.
        self.copies: dict[str, str] = {}

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, position, layer in self._layers:
                kind = path.rpartition(".")[0], _structure(layer, position)
                stack.enter_context(
                    replaced(layer, forward=self._forward(layer.forward, path, position, kind))
                )
            yield

    def completed(self, model: Model) -> Model:
        assert model.module is not None
        for copy, original in self.copies.items():
            _copy_methods(model.module[original], model.module[copy])
        return model.replace(opset_imports={d: v for d, v in model.opset_imports.items() if d != _DOMAIN})

    def _forward(
        self, original: Callable[..., Any], path: str, position: int, kind: object
    ) -> Callable[..., Any]:
        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            given = [leaf for _, leaf in leaves((args, kwargs))]
            tensors = [leaf for leaf in given if isinstance(leaf, Tensor)]
            caches = [part for leaf in given if isinstance(leaf, Cache) for part in _parts(leaf)]
            if not tensors or not all(
                isinstance(c, TracedCache) and position < len(c.layers) for c in caches
            ):
                return original(*args, **kwargs)
            key = kind, repr(map_leaves((args, kwargs), lambda _, leaf: _described(leaf)))
            own = [cache.layers[position] for cache in caches]
            if (traced := self._traced.get(key)) and traced.path != path:
                self.copies[path] = traced.path
                return _stand_in(traced, tensors, own)
            before, result = [layer.keys for layer in own], original(*args, **kwargs)
            kept = [() if a.keys is keys else (a.keys, a.values) for a, keys in zip(own, before, strict=True)]
            with contextlib.suppress(LookupError):
                self._traced[key] = _Traced(
                    path, map_leaves(result, lambda _, leaf: _origin(leaf, tensors)), kept
                )
            return result

        return forward


def _parts(cache: Any) -> list[Any]:
    is_pair = isinstance(cache, EncoderDecoderCache)
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def _listed_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, int, nn.Module]]:
    """The members of the outermost lists."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield from ((f"{prefix}{name}.{key}", int(key), layer) for key, layer in child.named_children())
        else:
            yield from _listed_layers(child, f"{prefix}{name}.")


def _structure(layer: nn.Module, position: int) -> object:
    """All but the weights' values and the layer's own number."""
    return tuple(
        (path, type(part), name, _described(value))
        for path, part in layer.named_modules()
        for name, value in (vars(part) | part._parameters | part._buffers).items()
        if isinstance(value, (*_PLAIN, Tensor))
        and not ("layer" in name and type(value) is int and value == position)
    )


def _described(value: Any) -> object:
    if isinstance(value, Tensor):
        return str(value.shape), value.dtype
    return str(value) if isinstance(value, (*_PLAIN, torch.SymInt)) else id(value)


def _origin(leaf: Any, tensors: list[Tensor]) -> Any:
    if leaf is None:
        return None
    for position, tensor in enumerate(tensors):
        if leaf is tensor:
            return position
    if _described(leaf) != _described(tensors[0]):
        raise LookupError
    return _NEW


def _stand_in(traced: _Traced, tensors: list[Tensor], cache_layers: list[Any]) -> Any:
    """One node that reads and makes all that the layer would."""
    likes = [tensors[0] for _, leaf in leaves(traced.result) if leaf is _NEW]
    likes += itertools.chain(*traced.kept)
    held = (t for layer in cache_layers for t in (layer.keys, layer.values, *layer.lengths) if t is not None)
    dtypes, shapes = [like.dtype for like in likes], [like.shape for like in likes]
    made = iter(
        torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::Layer", [*tensors, *held], dtypes=dtypes, shapes=shapes
        )
    )
    result = map_leaves(
        traced.result, lambda _, leaf: next(made) if leaf is _NEW else leaf if leaf is None else tensors[leaf]
    )
    for layer, kept in zip(cache_layers, traced.kept, strict=True):
        if kept:
            layer.keys, layer.values = next(made), next(made)
    return result


def _copy_methods(original: Module, copy: Module) -> None:
    for name, stand_in in copy.methods.items():
        if any(node.domain == _DOMAIN for node in stand_in.graph.nodes):
            copy[name] = _in_place_of(stand_in, original.methods.get(name))
    for path, slot in original.named_slots():
        owner, _, name = path.rpartition(".")
        if owner and name in original[owner].methods and name not in copy[owner]:
            copy[owner].add_method(name, slot.value)


def _in_place_of(stand_in: Method, traced: Method | None) -> Method:
    """The stand-in also takes the arguments that the layer ignores."""
    offered = {value.name: value.type for value in stand_in.arguments}
    if (
        traced is None
        or [value.name for value in traced.graph.outputs] != [value.name for value in stand_in.graph.outputs]
        or any(offered.get(value.name) != value.type for value in traced.arguments)
    ):
        raise ValidationError("a repeated layer takes or gives more than its arguments and results")
    outputs = [value._replace(id=None) for value in traced.graph.outputs]
    return traced._replace(graph=traced.graph.replace(inputs=stand_in.arguments, outputs=outputs))
