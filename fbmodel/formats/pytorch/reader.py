"""Checkpoints written by `torch.save`, read with `weights_only=True` so that no code in them runs."""

import functools
import pickle
import warnings
from typing import Any

from fbmodel.errors import CorruptFileError, FbmodelError, UnsupportedFormatError, ValidationError, require
from fbmodel.formats.codec import Checked, Contents
from fbmodel.formats.pytorch.flatten import flatten
from fbmodel.formats.pytorch.storages import Storages
from fbmodel.formats.stored import Record, StoredTensors
from fbmodel.formats.zip_directory import Entry, is_zip
from fbmodel.formats.zip_member import Member, list_members
from fbmodel.interop.torch_tensors import from_torch
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import PackedTensor, checked_info, info_of
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile
from fbmodel.storage.stream import as_stream


def read(source: InputFile, config: GraphLoadConfig) -> Contents:
    members = list_members(source, config.limits) if is_zip(source) else []
    verify = functools.partial(_verify, source, members)
    storages = Storages(source, members, verify=config.verify)
    if storages.can_be_mapped() and (model := _mapped(source, storages, config)):
        return Contents(model, verify)
    if config.verify:
        verify()
    tensors, metadata = flatten(_unpickle(source, "cpu"), source, config.limits)
    capacity = sum(member.size for member in members) or source.size
    return Contents(Model(StoredTensors(_in_memory(source, tensors, capacity)), metadata=metadata), verify)


def _verify(source: InputFile, members: list[Entry]) -> Checked:
    # torch.save can be told to leave its checksums zero.
    for entry in members:
        if entry.crc:
            Member(source, entry, verify=True).extent.check()
    return Checked.of([Checked.ALL if entry.crc else Checked.NONE for entry in members if entry.size])


def _mapped(source: InputFile, storages: Storages, config: GraphLoadConfig) -> Model | None:
    """Let torch read only the pickle, and view the data ourselves. None where that cannot be done."""
    try:
        checkpoint = _unpickle(source, "meta")
    except CorruptFileError:
        return None  # Not every tensor can be rebuilt on the meta device.
    tensors, metadata = flatten(checkpoint, source, config.limits)
    records = {}
    for name, tensor in tensors.items():
        if (record := storages.locate(name, tensor, config.limits)) is None:
            return None
        records[name] = record
    return Model(StoredTensors(records), metadata=metadata)


def _unpickle(source: InputFile, device: str) -> Any:
    torch = require("torch", "torch")
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(as_stream(source), map_location=device, weights_only=True, mmap=False)
    except FbmodelError:
        raise
    except pickle.UnpicklingError as error:
        # torch wraps the reason in advice to turn the protection off.
        reason = str(error.__context__ or error).strip().split(". ")[0][:200]
        raise UnsupportedFormatError(
            f"{source.name}: cannot be read without running code from it, or is damaged ({reason}); "
            "if you trust it, load it with torch and save only its state_dict()"
        ) from None
    except Exception as error:  # Rebuilding objects from a damaged pickle can fail in any way.
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise CorruptFileError(f"{source.name}: a damaged PyTorch checkpoint ({reason})") from error


def _in_memory(source: InputFile, tensors: dict[str, Any], capacity: int) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for name, tensor in tensors.items():
        try:
            converted = records[name] = from_torch(tensor)
            checked_info(*info_of(converted))
        except (ValidationError, ValueError, RuntimeError) as error:
            raise UnsupportedFormatError(f"{source.name}: tensor {name!r}: {error}") from None
        if tensor.untyped_storage().nbytes() > capacity:
            raise CorruptFileError(f"{source.name}: tensor {name!r} is larger than the file's data")
        array: Any = converted.data if isinstance(converted, PackedTensor) else converted
        array.flags.writeable = source.mode == "cow"
    return records
