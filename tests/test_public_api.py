"""What programs may rely on. A line of public_api.txt may be extended, but never removed or broken."""

import enum
import functools
import importlib
import inspect

import click
import pytest

import fbmodel
from fbmodel.cli import main
from tests.support import ROOT, optional

PINNED = (ROOT / "tests/public_api.txt").read_text().splitlines()
# Shared between our own layers, and promised to no one.
INTERNAL = {
    "Attribute": {"element_kind", "elements", "with_elements"},
    "DType": {"block_bits", "gguf", "is_native", "safetensors"},
    "InputFile": {"buffer", "check_range", "identity", "mode", "path", "read", "sibling", "siblings"}
    | {"chunks", "head", "peek", "place", "release", "release_pages", "trust_ranges", "whole"}
    | {"expecting", "own", "serves_parts", "watch", "with_sibling"},
    "LazyDict": {"modified"},
    "Limits": {"check"},
    "Module": {"contents"},
    "Node": {"map_subgraphs"},
    "OutputFile": {"companion", "has_folder", "path_in_folder", "seekable", "sequential", "sibling"},
    "Slot": {"tensor"},
    "TensorMap": {"entries", "entry"},
}
# Only fbmodel makes these.
NOT_CONSTRUCTED = {"DumpResult", "Executable", "GraphDumper", "GraphLoader", "Identification", "LazyDict"}
NOT_CONSTRUCTED |= {
    "DiffResult",
    "EditResult",
    "LoadResult",
    "ServedModel",
    "Slot",
    "TensorInfo",
    "TensorMap",
    "TensorSlice",
    "Sequence",
}


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare)).replace(repr(fbmodel.Limits()), "Limits()")


def describe_class(name, cls):
    if issubclass(cls, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in cls.__bases__)}"
        return
    is_enum = issubclass(cls, enum.Enum)
    yield name if is_enum or cls.__name__ in NOT_CONSTRUCTED else name + signature(cls)
    if is_enum:
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
    members = {}
    for base in reversed([base for base in cls.__mro__ if "fbmodel" in base.__module__]):
        members |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    for member in sorted(members.keys() - INTERNAL.get(cls.__name__, set())):
        if member[0] != "_" and not (is_enum and member in cls.__members__):
            is_method = inspect.isroutine(members[member]) and not isinstance(
                members[member], functools.cached_property
            )
            yield f"{name}.{member}" + (signature(getattr(cls, member)) if is_method else "")


def describe_module(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module_name}.{name}"
        if inspect.isclass(value):
            yield from describe_class(path, value)
        else:
            yield path + (signature(value) if callable(value) else "")


def describe_mappings(_):
    from fbmodel.ir.lazy_dict import LazyDict
    from fbmodel.ir.slicing import TensorSlice
    from fbmodel.ir.tensor_map import TensorMap
    from fbmodel.runtime.sequence import Sequence

    yield from describe_class("Model.tensors", TensorMap)
    yield from describe_class("Model.tensors.slice()", TensorSlice)
    yield from describe_class("Model.metadata", LazyDict)
    yield from describe_class("Executable.start()", Sequence)


def describe_commands(_):
    context = click.Context(main)
    for name in main.list_commands(context):
        for parameter in main.get_command(context, name).params:
            spelled = parameter.opts + parameter.secondary_opts
            yield f"$ fbmodel {name} {' '.join(spelled)}"


SECTIONS = {
    "fbmodel": describe_module,
    "fbmodel.passes": describe_module,
    "fbmodel.serving": describe_module,
    "fbmodel.speech": describe_module,
    "fbmodel.text": describe_module,
    "fbmodel.torch": describe_module,
    "fbmodel.transformers": describe_module,
    "fbmodel.vision": describe_module,
    "mappings": describe_mappings,
    "commands": describe_commands,
}


@pytest.mark.parametrize("section", SECTIONS)
def test_the_public_surface_is_the_pinned_one(section):
    if section in ("fbmodel.torch", "fbmodel.transformers"):
        optional(section.removeprefix("fbmodel."))
    if section == "fbmodel.vision":
        optional("PIL")
    start = PINNED.index(f"# {section}") + 1
    assert list(SECTIONS[section](section)) == PINNED[start : PINNED.index("", start)]
