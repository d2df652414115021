"""Checkpoints written by `torch.save`, read without PyTorch. No code in them runs."""

from typing import Any

from fbmodel.errors import CorruptFileError, LimitError, TruncatedFileError
from fbmodel.formats.codec import Contents
from fbmodel.formats.fbm.bulk import collector_paused
from fbmodel.formats.pytorch.flatten import BYTES_PER_ITEM, flatten
from fbmodel.formats.pytorch.hazards import hazards
from fbmodel.formats.pytorch.storages import LegacyStorages, Storages, ZipStorages
from fbmodel.formats.pytorch.tensors import Tensors
from fbmodel.formats.pytorch.unpickling import Call, EndsEarly, Name, TooLong, unpickled
from fbmodel.formats.stored import StoredTensors
from fbmodel.formats.zip_directory import is_zip
from fbmodel.formats.zip_member import list_members
from fbmodel.ir.model import Model
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.storage import InputFile
from fbmodel.storage.input import FETCH_AGAIN

# A magic number, a version, facts about the writer, the checkpoint, and the keys of its storages.
_LEGACY_PICKLES = 5
_FIRST_READ_BYTES = 256 << 10


def read(source: InputFile, config: GraphLoadConfig) -> Contents:
    names: list[Name] = []
    with collector_paused():
        checkpoint, storages = (
            _from_zip(source, config, names) if is_zip(source) else _from_legacy(source, config.limits, names)
        )
        try:
            tensors, metadata = flatten(
                checkpoint, source, Tensors(source, storages, config.limits), config.limits
            )
        except RecursionError:
            raise LimitError(f"{source.name}: is nested more deeply than Python can follow") from None
    model = Model(StoredTensors(tensors), metadata=metadata)
    return Contents(model, storages.verify, hazards=lambda: hazards(names))


def _from_zip(source: InputFile, config: GraphLoadConfig, names: list[Name]) -> tuple[Any, Storages]:
    storages = ZipStorages(source, list_members(source, config.limits), verify=config.verify)
    if (member := storages.member("data.pkl")) is None:
        raise CorruptFileError(f"{source.name}: a damaged PyTorch checkpoint (it has no data.pkl)")
    config.limits.check("max_index_bytes", member.size, f"{source.name}: the size of its pickle")
    data = member.read(0, member.size).tobytes()
    try:
        return _parsed(source, data, 0, config.limits, [], names)[0], storages
    except EndsEarly:
        raise CorruptFileError(
            f"{source.name}: a damaged PyTorch checkpoint (its pickle has no end)"
        ) from None


def _from_legacy(source: InputFile, limits: Limits, names: list[Name]) -> tuple[Any, Storages]:
    """Nothing says where the pickles end, so more is read until they do."""
    size = _FIRST_READ_BYTES
    while True:
        data, end = source.peek(0, size), 0
        values, persistent = [], list[Call]()
        try:
            for _ in range(_LEGACY_PICKLES):
                value, end = _parsed(source, data, end, limits, persistent, names)
                values.append(value)
        except EndsEarly:
            if len(data) == source.size:
                raise TruncatedFileError(
                    f"{source.name}: truncated inside its pickle; {FETCH_AGAIN}"
                ) from None
            limits.check("max_index_bytes", size + 1, f"{source.name}: the size of its pickle")
            size = min(8 * size, limits.max_index_bytes)
        else:
            return values[-2], LegacyStorages(source, end, values[-1], persistent)


def _parsed(
    source: InputFile, data: bytes, start: int, limits: Limits, persistent: list[Call], names: list[Name]
) -> tuple[Any, int]:
    most = limits.max_index_bytes // BYTES_PER_ITEM
    try:
        return unpickled(data, start, most, persistent, names)
    except EndsEarly:
        raise
    except TooLong:
        limits.check(
            "max_index_bytes", (most + 1) * BYTES_PER_ITEM, f"{source.name}: the least size of its objects"
        )
        raise
    except ValueError as error:
        raise CorruptFileError(f"{source.name}: a damaged PyTorch checkpoint ({str(error)[:200]})") from None
