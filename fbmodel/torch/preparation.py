"""Make a module and its example arguments safe to trace, and leave the module as it was found."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fbmodel.errors import ValidationError
from fbmodel.torch.structure import named_arguments


def distinct_tensors(arguments: Any) -> Any:
    """One tensor that is given twice would be traced as one input."""
    seen: set[int] = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone() if is_repeat else tensor

    return pytree.tree_map_only(torch.Tensor, distinct, arguments)


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Give one object these attributes for a while."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


@contextmanager
def as_forward(module: Any, name: str) -> Iterator[None]:
    """The exporter traces only `forward`, so the method `name` stands in for it."""
    if name == "forward":
        yield
        return
    method, original = getattr(module, name), module.forward

    @functools.wraps(method)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with replaced(module, forward=original):  # The method may call the real one.
            return method(*args, **kwargs)

    with replaced(module, forward=forward):
        yield


@contextmanager
def ready_for_tracing(root: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Put a module in eval mode, and afterwards undo that and what tracing did to its attributes."""
    # One level down too, where hooks and buffers are kept: transformers adds hooks during a first call.
    before = [
        (container, container.copy())
        for module in root.modules()
        for container in (vars(module), *vars(module).values())
        if type(container) in (dict, OrderedDict, list, set)
    ]
    try:
        _spell_out_arguments(root, args, kwargs)
        for module in root.modules():
            # Not eval(), which some modules override to change their weights.
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for container, original in before:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(original)


def _spell_out_arguments(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Declare what `*args` and `**kwargs` receive. PyTorch cannot match dynamic shapes to the latter."""
    original = module.forward
    try:
        bound = inspect.signature(original).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise ValidationError(f"the arguments do not fit {type(module).__name__}.forward: {error}") from None
    names = list(named_arguments(module, args, kwargs))
    if names == list(bound):
        return

    def forward(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.forward = forward
