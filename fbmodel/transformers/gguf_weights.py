"""A GGUF file's tensors under transformers' names, and a network amended to read them as they are stored."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fbmodel.errors import UnsupportedFormatError, ValidationError, require
from fbmodel.formats.gguf.built import PAIRED, transposed
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import AnyTensor, StreamedTensor, info_of, to_array
from fbmodel.passes.spilling import spilled
from fbmodel.runtime.kernels.operators import ENCODING_OF
from fbmodel.transformers.gguf_header import GgufHeader
from fbmodel.transformers.placeholders import float32_chunks
from fbmodel.wording import counted, listed, size


class GgufWeights:
    """Making one checks the tensors against the config, and reads none."""

    def __init__(self, header: GgufHeader, config: Any, stored: Mapping[str, AnyTensor]) -> None:
        self._name, self._architecture = header.name, header.architecture
        with torch.device("meta"):
            network = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        # GPT-2's matrices have a column for each output, and those of a GGUF file always a row.
        conv1d = {f"{path}.weight" for path, part in network.named_modules() if isinstance(part, Conv1D)}
        shapes = {name: (*p.shape,)[:: -1 if name in conv1d else 1] for name, p in network.named_parameters()}
        self._stored, self._conv1d = self._renamed(stored, shapes, config.num_hidden_layers), conv1d

    def tensors(self) -> dict[str, AnyTensor]:
        """With the names and shapes that the checkpoint's had."""
        tensors = dict(self._readable)
        for name, tensor in self._readable.items():
            if name in self._conv1d:
                tensors[name] = transposed(tensor)
            elif self._architecture.startswith("gemma") and name.endswith("norm.weight"):
                # The file has the 1 added that Gemma adds as it runs.
                tensors[name] = to_array(tensor).astype(np.float32) - 1
        return tensors

    def amend(self, network: Any, placeholder_of: Callable[[AnyTensor], Tensor]) -> None:
        for path, module in list(network.base_model.named_modules()):
            if isinstance(module, Conv1D):
                rows = self._readable[f"{network.base_model_prefix}.{path}.weight"]
                linear = nn.Linear(module.nx, module.nf, device="meta")
                linear.weight, linear.bias = nn.Parameter(placeholder_of(rows)), module.bias
                network.base_model.set_submodule(path, linear)
            elif self._architecture == "llama" and path.endswith(PAIRED):
                module.forward = functools.partial(_in_halves, module, network.config.head_dim)

    def _renamed(
        self, stored: Mapping[str, AnyTensor], shapes: dict[str, tuple[int, ...]], layers: int
    ) -> dict[str, AnyTensor]:
        gguf = require("gguf", "gguf")
        table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self._architecture.upper()], layers)
        names = {table.get_name(name, (".weight", ".bias")): name for name in shapes}
        if unknown := sorted(stored.keys() - names.keys()):
            raise UnsupportedFormatError(
                f"{self._name}: has the tensors {listed(unknown)}, for which transformers' "
                f"{self._architecture} has no place; build from the checkpoint that it was made from"
            )
        # A file may have any of these biases, where transformers has all or none.
        zeros = {
            key: np.zeros(shapes[name], np.float32)
            for key, name in names.items()
            if key not in stored and name.endswith("_proj.bias") and self._architecture != "gpt2"
        }
        if lacking := sorted(names.keys() - stored.keys() - zeros.keys()):
            raise ValidationError(f"{self._name}: lacks the tensors {listed(lacking)}")
        for key, tensor in stored.items():
            info, shape = info_of(tensor), shapes[names[key]]
            if info.shape != shape or "int" in str(info.dtype):
                raise ValidationError(
                    f"{self._name}: the tensor {key} is {info}, and its metadata asks for floats or blocks "
                    f"of the shape {list(shape)}"
                )
        return {names[key]: tensor for key, tensor in {**stored, **zeros}.items()}

    @functools.cached_property
    def _readable(self) -> dict[str, AnyTensor]:
        """Widened now and not at each start, so that the wide numbers are mapped from a file, and shared."""
        infos = {name: info_of(tensor) for name, tensor in self._stored.items()}
        wide = {
            name: StreamedTensor(
                DType.FLOAT32, info.shape, functools.partial(_in_float32, self._stored[name])
            )
            for name, info in infos.items()
            if info.dtype not in ENCODING_OF
        }
        if wide:
            before = sum(infos[name].nbytes for name in wide)
            total, after = sum(info.nbytes for info in infos.values()), sum(t.nbytes for t in wide.values())
            logging.getLogger("fbmodel").warning(
                "%s: widening %s of the types %s to float32, since the kernel cannot read those. Their %s "
                "become %s, so the weights take %s and not %s, on disk and in memory, and a token takes "
                "longer in proportion. Use --dtype float16 to halve them, or a file of the types %s",
                self._name,
                counted(len(wide), "tensor"),
                listed(sorted(infos[name].dtype.name for name in wide)),
                *map(size, (before, after, total - before + after, total)),
                ", ".join(sorted(dtype.name for dtype in ENCODING_OF if dtype.block_size > 1)),
            )
        return self._stored | dict(spilled(Model(wide)).tensors.entries())


def _in_halves(linear: nn.Linear, head: int, input: Tensor) -> Tensor:
    """The outputs in the checkpoint's order. The engine transposes many times faster than it gathers."""
    pairs = torch.unflatten(nn.Linear.forward(linear, input), -1, (-1, head // 2, 2))
    halves: Tensor = pairs.transpose(-1, -2).flatten(-3)
    return halves


def _in_float32(tensor: AnyTensor) -> Iterator[NDArray[np.float32]]:
    return (rows.numpy() for rows in float32_chunks(tensor))
