"""The type of a tensor. It is apart from the others, which are slow to define and which few models use."""

from dataclasses import dataclass

from fbmodel.ir.dtypes import DType

# A size, the name of a symbolic size, or None for an unknown one.
Dim = int | str | None


@dataclass(frozen=True)
class TensorType:
    """The type of a dense or `sparse` tensor of `dtype`.

    Each size in `shape` is a number, a name, or None if it is unknown. A `shape` of None leaves even the rank
    open.
    """

    dtype: DType | None
    shape: tuple[Dim, ...] | None = None
    sparse: bool = False

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", DType.of(self.dtype))
        if self.shape is not None:
            dims = tuple(dim if dim is None or isinstance(dim, str) else int(dim) for dim in self.shape)
            object.__setattr__(self, "shape", dims)

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join("?" if d is None else str(d) for d in self.shape)
        return f"{'sparse ' if self.sparse else ''}{self.dtype or '?'}[{dims}]"
