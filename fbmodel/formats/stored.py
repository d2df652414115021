"""The table of tensors that the formats without graphs load: where each lies, viewed when asked for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from fbmodel.errors import CorruptFileError, ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.stored import StoredTensor, tensor_at
from fbmodel.ir.tensor_map import TensorMap
from fbmodel.ir.tensors import AnyTensor, TensorInfo, info_of, stored_info
from fbmodel.options import Limits
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Extent

Located = tuple[TensorInfo, Extent]
Record = Located | AnyTensor


class StoredTensors(TensorMap):
    """Tensors by name. Equal records are tied."""

    __slots__ = ("_lazy", "records")

    def __init__(self, records: Mapping[str, Record]) -> None:
        self.records = records
        self._lazy: dict[Located, AnyTensor] = {}

    def entry(self, name: str) -> AnyTensor:
        record = self.records[name]
        if isinstance(record, tuple):
            record[1].source.watch.confirm_if_due()
        return self._tensor(record)

    def entries(self) -> Iterable[tuple[str, AnyTensor]]:
        for source in {record[1].source for record in self.records.values() if type(record) is tuple}:
            source.watch.confirm_if_due()
        return zip(self.records, map(self._tensor, self.records.values()), strict=True)

    def _tensor(self, record: Record) -> AnyTensor:
        if not isinstance(record, tuple):
            return record
        tensor = tensor_at(*record)
        return self._lazy.setdefault(record, tensor) if isinstance(tensor, StoredTensor) else tensor

    def info(self, name: str) -> TensorInfo:
        record = self.records[name]
        return record[0] if isinstance(record, tuple) else info_of(record)

    def __contains__(self, name: object) -> bool:
        return name in self.records

    def __iter__(self) -> Iterator[str]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)


def records_of(tensors: TensorMap) -> Mapping[str, Record]:
    """For joining the tables of several files."""
    return tensors.records if isinstance(tensors, StoredTensors) else dict(tensors.entries())


def declared_info(
    source: InputFile, name: str, dtype: DType, shape: Sequence[int], limits: Limits
) -> TensorInfo:
    """Check what a file says of a tensor."""
    if len(shape) > limits.max_rank:
        limits.check("max_rank", len(shape), f"{source.name}: the rank of tensor {name!r}")
    try:
        return stored_info(dtype, tuple(shape), None)
    except (ValidationError, TypeError) as error:
        raise CorruptFileError(f"{source.name}: tensor {name!r} has a bad shape: {error}") from None


def check_disjoint(source: InputFile, spans: Iterable[tuple[int, int, str]]) -> None:
    """Refuse (offset, length, name) spans that overlap or leave the file."""
    end, previous = 0, ""
    for offset, length, name in sorted(spans):
        if offset < end and length:
            raise CorruptFileError(f"{source.name}: the data of {name!r} overlaps that of {previous!r}")
        if offset + length > end:
            end, previous = offset + length, name
    source.check_range(0, end)
