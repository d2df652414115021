"""A model whose parts are decoded from its file when first used."""

from collections.abc import Callable
from typing import Any

from fbmodel.formats.fbm.literal_reader import read_assets, read_metadata
from fbmodel.formats.fbm.name_table import NameTable
from fbmodel.ir.model import Model, ModelTensors
from fbmodel.ir.tensor_map import TensorMap


class StoredModel(Model):
    def __init__(self, tensors: NameTable) -> None:
        self._stored = tensors
        self._has_modules = tensors.store.index.span("modules")[1] > 0

    def __getattr__(self, name: str) -> Any:
        if name not in _DECODERS:
            raise AttributeError(f"'Model' object has no attribute {name!r}")
        # If threads race, all end with the first one's result. A lock could be left held by a fork.
        with self._stored.store.index.in_use():
            return vars(self).setdefault(name, _DECODERS[name](self._stored))

    @property
    def tensors(self) -> TensorMap:
        return ModelTensors(self) if self._has_modules else self._stored

    def replace(self, **changes: Any) -> Model:
        if changes or _DECODERS.keys() & vars(self).keys():
            return super().replace(**changes)
        same = StoredModel(self._stored)
        same._provenance = self._provenance
        return same

    def _named_tensors(self) -> TensorMap | None:
        return self._stored if self._decoded_program() is None else None


def _program(tensors: NameTable) -> Any:
    from fbmodel.formats.fbm.program_reader import ProgramReader  # Reading tensors does without it.

    return ProgramReader(tensors).program()


_DECODERS: dict[str, Callable[[NameTable], Any]] = {
    "_program": _program,
    "_metadata": lambda tensors: read_metadata(tensors.store),
    "_assets": lambda tensors: read_assets(tensors.store),
}
