"""Trace attention as one of the engine's fused operators, and a key-value cache as plain tensors.

The model still makes its own mask, which the operator takes as a bias. So padding, windows and position
biases stay the model's affair.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer
from transformers.masking_utils import eager_mask

from fbmodel.interop.engine import ENGINE_DOMAIN

_NAME = "fbmodel"
# On a tensor of keys: a cache's layer with its new keys and values, or that it is an encoder's.
_NEW, _AS_STORED = "_fbmodel_new", "_fbmodel_as_stored"
_HEAD_MULTIPLE = 8


class TracedLayer(DynamicLayer):  # type: ignore[misc]
    """With `lengths`, the keys and values have spare room, where the fused operator writes new ones."""

    def __init__(self, keys: Any, values: Any, length: Any, lengths: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self._length, self.lengths = length, lengths

    def get_seq_length(self) -> Any:
        return self._length

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.keys is None:
            self.keys, self.values = keys, values
            return keys, values
        if not self.lengths:
            return super().update(keys, values, *args, **kwargs)
        # The model may look at the shape of all keys so far. Only the operator gets what is in them.
        batch, heads, new, _ = keys.shape
        whole = [
            part.new_zeros(()).expand(batch, heads, self._length + new, part.shape[3])
            for part in (keys, values)
        ]
        setattr(whole[0], _NEW, (self, keys, values))
        return whole


class TracedCache(Cache):  # type: ignore[misc]
    @classmethod
    def of_past(
        cls, past: Sequence[Sequence[Tensor]], ids: Tensor, mask: Tensor, *, fused: bool
    ) -> "TracedCache":
        """`mask` covers the past and the new `ids`."""
        _declare(mask.shape[0] == ids.shape[0], mask.shape[1] >= ids.shape[1])
        _declare_sizes(past, ids.shape[0], past[0][0].shape[2])
        total = torch.scalar_tensor(mask.shape[1], dtype=torch.int32)
        lengths = ((total - 1).expand(ids.shape[0]), total) if fused else ()
        length = mask.shape[1] - ids.shape[1] if fused else past[0][0].shape[2]
        return cls(layers=[TracedLayer(keys, values, length, lengths) for keys, values in past])

    @classmethod
    def empty(cls, layers: int) -> "TracedCache":
        return cls(layers=[TracedLayer(None, None, 0) for _ in range(layers)])

    @classmethod
    def of_source(cls, source: Sequence[Sequence[Tensor]], batch: Any, length: Any) -> "TracedCache":
        """What an encoder gave, which no step adds to."""
        _declare_sizes(source, batch, length)
        for keys, _ in source:
            setattr(keys, _AS_STORED, True)
        return cls(layers=[TracedLayer(keys, values, keys.shape[2]) for keys, values in source])


def _declare_sizes(pairs: Sequence[Sequence[Tensor]], batch: Any, length: Any) -> None:
    """The exporter then has two sizes to reason about, rather than two for each tensor."""
    for part in (part for pair in pairs for part in pair):
        _declare(part.shape[0] == batch, part.shape[2] == length)


def _declare(*facts: Any) -> None:
    for fact in facts:
        torch._check(fact)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def fused_attention(network: Any) -> Iterator[None]:
    """Inside, the network can be traced but not run. One that has attention of its own keeps that."""
    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, eager_mask)
    network.set_attn_implementation(_NAME)
    try:
        yield
    finally:
        network.set_attn_implementation("eager")


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    batch, heads, length, width = query.shape
    (layer, key, value), bias = getattr(key, _NEW, (None, key, value)), attention_mask
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    if others.get("s_aux") is not None or value.shape[-1] != width or (softcap and layer is None):
        raise NotImplementedError("the engine has no fused operator for this attention")
    attributes = {"num_heads": heads, "scale": float(width**-0.5 if scaling is None else scaling)}
    shape = [batch, length, heads * width]
    if layer is not None:
        if width % _HEAD_MULTIPLE:
            raise NotImplementedError(f"the engine's cache needs heads of a multiple of {_HEAD_MULTIPLE}")
        attributes |= {"kv_num_heads": key.shape[1], "softcap": float(softcap or 0)}
        inputs = [*map(_joined, (query, key, value)), layer.keys, layer.values, *layer.lengths]
        result, layer.keys, layer.values = _operator(
            "GroupQueryAttention",
            [*inputs, None, None, None, bias],
            attributes,
            shape,
            *[layer.keys.shape] * 2,
        )
    else:
        if key.shape[1] != heads:
            key, value = (part.repeat_interleave(heads // part.shape[1], dim=1) for part in (key, value))
        if not hasattr(key, _AS_STORED):
            key, value = _joined(key), _joined(value)
        query = _joined(query)
        if bias is None and isinstance(key.shape[0], int) and key.shape[0] == 1:
            # As one row, all beams share one reading of the keys and values.
            query = query.reshape(shape := [1, batch * length, heads * width])
        [result] = _operator("MultiHeadAttention", [query, key, value, None, None, bias], attributes, shape)
    return result.view(batch, length, heads, width), None


def _joined(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


def _operator(name: str, inputs: list[Any], attributes: dict[str, Any], *shapes: Any) -> Sequence[Tensor]:
    dtypes = [torch.float32] * len(shapes)
    return torch.onnx.ops.symbolic_multi_out(
        f"{ENGINE_DOMAIN}::{name}", inputs, attributes, dtypes=dtypes, shapes=shapes, version=1
    )
