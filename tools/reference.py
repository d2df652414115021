"""Write docs/reference/ from the docstrings and the commands' help: python -m tools.reference.

The names that it shows are the public API, which tests/public_api.txt pins.
"""

import enum
import functools
import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

import fbmodel
from fbmodel.cli import main

FOLDER = Path(__file__).parent.parent / "docs/reference"
MODULES = (
    *("fbmodel", "fbmodel.passes", "fbmodel.text", "fbmodel.vision", "fbmodel.speech"),
    *("fbmodel.transformers", "fbmodel.torch", "fbmodel.serving"),
)
# Users get these from a call and never import them. Each is pinned under the expression that gives one.
RETURNED = {
    "fbmodel": {
        "Model.tensors": "fbmodel.ir.tensor_map.TensorMap",
        "Model.tensors.slice()": "fbmodel.ir.slicing.TensorSlice",
        "Model.metadata": "fbmodel.ir.lazy_dict.LazyDict",
        "Executable.start()": "fbmodel.runtime.sequence.Sequence",
    },
    "fbmodel.text": {
        "compare()": "fbmodel.text.comparison.Comparison",
        "TextModel.answer()": "fbmodel.text.spans.Answer",
        "TextModel.entities()": "fbmodel.text.spans.Entity",
        "TextModel.generate()": "fbmodel.text.replies.Reply",
    },
}
# Shared between our own layers, and promised to no one.
INTERNAL = {
    "Attribute": {"element_kind", "elements", "with_elements"},
    "Comparison": {"rows"},
    "DType": {"block_bits", "gguf", "is_native", "safetensors"},
    "InputFile": {"buffer", "check_range", "identity", "mode", "path", "read", "sibling", "siblings"}
    | {"chunks", "head", "peek", "place", "release", "release_pages", "trust_ranges", "whole"}
    | {"expecting", "own", "serves_parts", "watch", "with_sibling"},
    "LazyDict": {"modified"},
    "Limits": {"check"},
    "LoadResult": {"origin", "provenance"},
    "Module": {"contents"},
    "Node": {"map_subgraphs"},
    "OutputFile": {"companion", "has_folder", "path_in_folder", "seekable", "sequential"},
    "Slot": {"tensor"},
    "TensorMap": {"entries", "entry", "items", "values"},
}
# Only fbmodel makes these.
NOT_CONSTRUCTED = {
    *("DiffResult", "DumpResult", "EditResult", "Executable", "GraphDumper", "GraphLoader", "Identification"),
    *("LazyDict", "LoadResult", "Sequence", "ServedModel", "Slot", "TensorInfo", "TensorMap", "TensorSlice"),
    *("Answer", "Comparison", "Entity", "Reply"),
}


class Entry(NamedTuple):
    """One public name. A field or an enum's member has no `doc` of its own: its class's covers it."""

    name: str
    signature: str
    doc: str | None
    members: tuple["Entry", ...] = ()


def _signature(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare)).replace(repr(fbmodel.Limits()), "Limits()")


def _doc(value: Any) -> str:
    doc = inspect.cleandoc(value.__doc__ or "")
    # A dataclass or a named tuple without a docstring makes one up.
    return "" if doc.startswith(f"{getattr(value, '__name__', '')}(") else doc


def _members(name: str, cls: type) -> Iterator[Entry]:
    values = cls.__members__ if issubclass(cls, enum.Enum) else {}
    yield from (Entry(f"{name}.{key}", f" = {member.value!r}", None) for key, member in values.items())
    found: dict[str, Any] = {}
    for base in reversed([base for base in cls.__mro__ if "fbmodel" in base.__module__]):
        found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    for key, member in found.items():
        if key[0] == "_" or key in values or key in INTERNAL.get(cls.__name__, ()):
            continue
        if isinstance(member, property | functools.cached_property):
            yield Entry(f"{name}.{key}", "", _doc(member))
        elif inspect.isroutine(member):
            yield Entry(f"{name}.{key}", _signature(getattr(cls, key)), _doc(getattr(cls, key)))
        else:
            yield Entry(f"{name}.{key}", "", None)


def _entry(name: str, value: Any) -> Entry:
    if not inspect.isclass(value):
        return Entry(name, _signature(value), _doc(value))
    if issubclass(value, Exception):
        return Entry(name, f" < {', '.join(base.__name__ for base in value.__bases__)}", _doc(value))
    is_constructed = not issubclass(value, enum.Enum) and value.__name__ not in NOT_CONSTRUCTED
    return Entry(name, _signature(value) if is_constructed else "", _doc(value), tuple(_members(name, value)))


def entries(module_name: str) -> Iterator[Entry]:
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
        if name != "__version__":
            yield _entry(f"{module_name}.{name}", getattr(module, name))
    for shown, path in RETURNED.get(module_name, {}).items():
        home, _, name = path.rpartition(".")
        yield _entry(shown, getattr(importlib.import_module(home), name))


def undocumented(module_name: str) -> Iterator[str]:
    for entry in entries(module_name):
        yield from (part.name for part in (entry, *entry.members) if part.doc == "")
        fields = [part.name for part in entry.members if part.doc is None and not part.signature]
        yield from (name for name in fields if f"`{name.rpartition('.')[2]}`" not in (entry.doc or ""))


def _python_page(module_name: str) -> str:
    parts = [f"# `{module_name}`", _doc(importlib.import_module(module_name))]
    for entry in entries(module_name):
        returned = RETURNED.get(module_name, {}).get(entry.name)
        title = (returned or entry.name).rpartition(".")[2]
        parts.append(f"## {title}")
        if returned:
            parts.append(f"You get it from `{entry.name}`, and never import it.")
        elif entry.signature.startswith(" <"):
            parts.append(f"It derives from `{entry.signature[3:].replace(', ', '` and `')}`.")
        elif entry.signature:
            parts.append(f"`{entry.name}{entry.signature}`")
        parts.append(entry.doc or "")
        if values := [m.name.rpartition(".")[2] for m in entry.members if m.signature.startswith(" =")]:
            parts.append(f"Its members are {', '.join(f'`{value}`' for value in values)}.")
        for member in (member for member in entry.members if member.doc):
            parts += [f"### `{title}{member.name.removeprefix(entry.name)}{member.signature}`", member.doc]
    return "\n\n".join(parts)


def commands() -> Iterator[click.Context]:
    root = click.Context(
        main, info_name="fbmodel", terminal_width=110, max_content_width=110, **main.context_settings
    )
    for name in main.list_commands(root):
        if command := main.get_command(root, name):
            yield click.Context(command, parent=root, info_name=name, **command.context_settings)


def _commands_page() -> str:
    parts = [f"## {context.info_name}\n\n```text\n{context.get_help()}\n```" for context in commands()]
    return "\n\n".join(["# Commands", "Each command prints its part of this page for `--help`.", *parts])


def pages() -> dict[Path, str]:
    texts = {module: _python_page(module) for module in MODULES}
    texts["commands"] = _commands_page()
    notice = "<!-- Made from the source by `python -m tools.reference`. -->"
    return {FOLDER / f"{name}.md": f"{notice}\n\n{text}\n" for name, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
