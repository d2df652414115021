"""A model's graphs, module tree and weights in one memory-mapped file.

Every error is an `FbmodelError`, apart from `OSError` for a fault of the system, `KeyError` for a missing
name and `ValueError` for a bad setting. Warnings go to the logger `fbmodel`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fbmodel.api import compile, convert, export_onnx, load, save, verify
from fbmodel.errors import (
    ChecksumError,
    CorruptFileError,
    ExecutionError,
    FbmodelError,
    LimitError,
    MissingDependencyError,
    SerializationError,
    SignatureError,
    TruncatedFileError,
    UnsupportedFormatError,
    ValidationError,
)
from fbmodel.identification import Identification, identify
from fbmodel.ir.attributes import Attribute, AttributeKind
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Function, Graph, Initializer, Node, Value
from fbmodel.ir.model import Model, ModelInfo
from fbmodel.ir.module import EntityType, Method, Module, Slot
from fbmodel.ir.tensors import LazyTensor, PackedTensor, SparseTensor, TensorInfo
from fbmodel.options import GraphDumpConfig, GraphDumpFormat, GraphLoadConfig, Limits
from fbmodel.serializer.loader import GraphLoader
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import InputFile, OutputFile
from fbmodel.version import __version__

if TYPE_CHECKING:
    from fbmodel.editing.edit import EditResult, edit
    from fbmodel.editing.extract import extract
    from fbmodel.inspection.comparison import DiffResult, diff
    from fbmodel.ir.builder import GraphBuilder
    from fbmodel.ir.types import MapType, OpaqueType, OptionalType, SequenceType, TensorType
    from fbmodel.runtime.executable import Executable
    from fbmodel.serializer.dumper import DumpResult, GraphDumper
    from fbmodel.serializer.signing import sign

__all__ = [
    "Attribute",
    "AttributeKind",
    "ChecksumError",
    "CorruptFileError",
    "DType",
    "DiffResult",
    "DumpResult",
    "EditResult",
    "EntityType",
    "Executable",
    "ExecutionError",
    "FbmodelError",
    "Function",
    "Graph",
    "GraphBuilder",
    "GraphDumpConfig",
    "GraphDumpFormat",
    "GraphDumper",
    "GraphLoadConfig",
    "GraphLoader",
    "Identification",
    "Initializer",
    "InputFile",
    "LazyTensor",
    "LimitError",
    "Limits",
    "LoadResult",
    "MapType",
    "Method",
    "MissingDependencyError",
    "Model",
    "ModelInfo",
    "Module",
    "Node",
    "OpaqueType",
    "OptionalType",
    "OutputFile",
    "PackedTensor",
    "SequenceType",
    "SerializationError",
    "SignatureError",
    "Slot",
    "SparseTensor",
    "TensorInfo",
    "TensorType",
    "TruncatedFileError",
    "UnsupportedFormatError",
    "ValidationError",
    "Value",
    "__version__",
    "compile",
    "convert",
    "diff",
    "edit",
    "export_onnx",
    "extract",
    "identify",
    "load",
    "save",
    "sign",
    "verify",
]

# A process that only loads pays for none of these.
_SUBPACKAGES = ("passes", "serving", "speech", "text", "torch", "transformers", "vision")
_ON_FIRST_USE = {
    "DumpResult": "fbmodel.serializer.dumper",
    "Executable": "fbmodel.runtime.executable",
    "GraphBuilder": "fbmodel.ir.builder",
    "GraphDumper": "fbmodel.serializer.dumper",
    "extract": "fbmodel.editing.extract",
    "sign": "fbmodel.serializer.signing",
    **dict.fromkeys(("EditResult", "edit"), "fbmodel.editing.edit"),
    **dict.fromkeys(("DiffResult", "diff"), "fbmodel.inspection.comparison"),
    **dict.fromkeys(
        ("MapType", "OpaqueType", "OptionalType", "SequenceType", "TensorType"), "fbmodel.ir.types"
    ),
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"fbmodel.{name}")
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
    raise AttributeError(f"module 'fbmodel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
