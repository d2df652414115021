"""The formats, and the settings for dumping and loading."""

import enum
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from fbmodel.errors import LimitError

Mode = Literal["mmap", "cow", "read"]
Progress = Callable[[int, int], None]
Location = str | os.PathLike[str]

CAST_DTYPES = ("float32", "float16", "bfloat16")
QUANTIZED_BITS = {"int8": 8, "int4": 4}
MIN_ALIGNMENT = 16
MAX_ALIGNMENT = 1 << 30
_MODES = get_args(Mode)


class GraphDumpFormat(enum.Enum):
    """A file format that fbmodel reads. All but `PYTORCH` can be written too.

    Wherever a format is asked for, you may give a member's value instead, such as "gguf".

    GGUF metadata loads as numpy scalars and arrays, `bool`, `str` (`bytes` if it is not UTF-8) and lists. A
    Python `int` is written there as uint32 if it fits. A `float` becomes float32 under llama.cpp's keys.

    A PyTorch checkpoint's quantized tensor `x` loads as `x`, `x.scale` and `x.zero_point`. A whole module
    loads under the names of its `state_dict`. Any other object gives its attributes, and the metadata
    `x.__class__`.
    """

    # A member's value names its folder in `formats/`, except that our own is `fbm/`.
    FLATBUFFERS = "fbmodel"
    ONNX = "onnx"
    SAFETENSORS = "safetensors"
    GGUF = "gguf"
    NPZ = "npz"
    PYTORCH = "pytorch"

    # Enum's own hash runs in Python, and every load looks its codec up by this.
    __hash__ = object.__hash__


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on what a file may ask of its reader. The defaults are far above real models.

    - `max_index_bytes` bounds an index, header or pickle, also with all that it repeats written out.
    - `max_tensors` bounds the tensors, the names and the slots, each.
    - `max_nodes` bounds the nodes, graphs, initializers and typed values, each, also once calls are inlined.
    - `max_modules` bounds the functions, and the modules with a shared one counted at each path.
    - `max_rank` bounds a tensor's dimensions, and `max_depth` the nesting of anything.
    """

    max_index_bytes: int = 1 << 30
    max_tensors: int = 4_000_000
    max_nodes: int = 4_000_000
    max_modules: int = 250_000
    max_rank: int = 32
    max_depth: int = 64

    def check(self, limit: str, amount: int, subject: str) -> None:
        """Raise `LimitError` if `amount` is past the field named `limit`."""
        allowed = getattr(self, limit)
        if amount > allowed:
            raise LimitError(
                f"{subject} is {amount:,}, over the limit {limit}={allowed:,}; if you trust the model, "
                f"raise it with limits=Limits({limit}=N), or with --limit {limit}=N"
            )


DEFAULT_LIMITS = Limits()
NO_LIMITS = Limits(**dict.fromkeys(vars(DEFAULT_LIMITS), sys.maxsize))


def for_rewriting(limits: Limits) -> Limits:
    """A model that was read within `limits` may count differently in its new format, so none is lowered."""
    return Limits(**{name: max(value, getattr(DEFAULT_LIMITS, name)) for name, value in vars(limits).items()})


@dataclass(frozen=True, kw_only=True)
class GraphDumpConfig:
    """What to keep in a dump and how to write it. The defaults lose nothing.

    - `outputs` keeps only what these values of `forward` need. `optimize_for_inference` runs that pass first.
    - Without `keep_var_name` inner values are numbered, and without `keep_param_name` tensors are.
    - `keep_op_name` keeps the nodes' names and scopes, and `keep_source_location` their source lines.
    - `alignment` is that of each tensor in an .fbm file, a power of two from 16.
    - `durable` also syncs a new file and its folder, which about doubles the time.
    - `progress` is called with the bytes done and the total.
    - `allow_loss` accepts a format that cannot hold it all, and the loss of what only the replaced file has.
    - `external_data` puts ONNX weights in a second file. By default that happens past 2 GiB.
    - `limits` makes the writer refuse what a reader with those limits would.
    - `prepare` stores a plan for each root method of an .fbm file, which then starts sooner.
    - `base` is the path or URL of a model. The dump is then an overlay, and holds only what that lacks.
    - `max_shard_size` is in bytes, for a target that is a shard index or a folder.
    """

    outputs: Sequence[str] | None = None
    keep_var_name: bool = True
    keep_param_name: bool = True
    keep_op_name: bool = True
    keep_source_location: bool = True
    optimize_for_inference: bool = False
    alignment: int = 64
    durable: bool = False
    progress: Progress | None = None
    allow_loss: bool = False
    external_data: bool | None = None
    limits: Limits = DEFAULT_LIMITS
    prepare: bool = False
    base: Any = field(default=None, repr=False)  # A URL may hold credentials.
    max_shard_size: int = 5_000_000_000

    def __post_init__(self) -> None:
        if self.max_shard_size < 1:
            raise ValueError(f"max_shard_size must be at least 1, not {self.max_shard_size}")
        if not MIN_ALIGNMENT <= self.alignment <= MAX_ALIGNMENT or self.alignment & (self.alignment - 1):
            raise ValueError(
                f"alignment must be a power of two from {MIN_ALIGNMENT} to 2**30, not {self.alignment}"
            )


@dataclass(frozen=True, kw_only=True)
class GraphLoadConfig:
    """How to bring a file into memory and how far to trust it. Past `limits`, a load raises `LimitError`.

    `mode` is "mmap" for read-only views of the file, "cow" for writable views whose changes stay in this
    process, or "read" for a read-only private copy. With `verify`, each tensor is checked on first access.
    `base` is where an overlay's base is, if it was moved. With `key`, the path of a public key, the file is
    copied into private memory, and refused unless FILE.sig shows that the key's holder signed those bytes.
    """

    mode: Mode = "mmap"
    verify: bool = False
    limits: Limits = DEFAULT_LIMITS
    base: Any = field(default=None, repr=False)  # A URL may hold credentials.
    key: Location | None = None

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {self.mode!r}")


DEFAULT_LOAD = GraphLoadConfig()
