"""Where in the original program a node came from, as far as its exporter left word."""

import functools
import itertools
import re
from typing import NamedTuple

from fbmodel.errors import ValidationError
from fbmodel.interop.protobuf import SIZED, fields
from fbmodel.ir.graph import Node

_MOST_LEVELS = 32
_METADATA_FIELD = 9
_FRAME = re.compile(r'File "([^"\n]*)", line (\d+)')


class Scope(NamedTuple):
    """A module's name in its parent, and its class if that is known."""

    name: str
    kind: str = ""


def scopes_and_source(node: Node) -> tuple[tuple[Scope, ...] | None, str]:
    """The modules that the node lay in, outermost first, or None if nothing tells. And its source line."""
    notes = _notes(node.onnx_extra) if node.onnx_extra else {}
    source = node.source_location or _source(notes.get("pkg.torch.onnx.stack_trace", ""))
    if node.scope:
        scopes = [Scope(name, kind) for kind, _, name in (p.rpartition("::") for p in node.scope.split("/"))]
    elif namespace := notes.get("namespace"):
        scopes = _of_torch(namespace)
    elif "/" in node.name or "." in node.name:
        separator = "/" if "/" in node.name else "."
        scopes = _of_path(node.name.rpartition(separator)[0], separator)
    else:
        return None, source
    return tuple(scope for scope in scopes[:_MOST_LEVELS] if scope.name), source


@functools.lru_cache(maxsize=64)
def _of_path(path: str, separator: str) -> list[Scope]:
    """PyTorch's tracing exporter repeats a Sequential's name in each of its layers: "/fc/fc.0/MatMul"."""
    parts = path.split(separator)
    return [Scope(part.removeprefix(f"{outer}.")) for outer, part in itertools.pairwise(["", *parts])]


def _of_torch(namespace: str) -> list[Scope]:
    """Each part is "path: class", with the whole path, and the last part is the operator itself."""
    scopes, outer = [], ""
    for part in namespace.split("/", _MOST_LEVELS)[:-1]:
        path, _, kind = part.partition(": ")
        scopes.append(Scope(path.removeprefix(f"{outer}."), kind.rpartition(".")[2]))
        outer = path
    return scopes


def _source(trace: str) -> str:
    """The innermost frame in the model's own code, since those in torch.nn are the same for every model."""
    frames = [(path.replace("\\", "/"), line) for path, line in _FRAME.findall(trace)]
    if not frames:
        return ""
    path, line = ([frame for frame in frames if "/torch/" not in frame[0]] or frames)[-1]
    _, installed, inside = path.rpartition("site-packages/")
    return f"{inside if installed else path.rpartition('/')[2]}:{line}"


def _notes(extra: bytes) -> dict[str, str]:
    notes = {}
    try:
        for number, wire_type, _, start, end in fields(extra, 0, len(extra)):
            if number == _METADATA_FIELD and wire_type == SIZED:
                pair = {n: extra[a:b].decode(errors="replace") for n, _, _, a, b in fields(extra, start, end)}
                notes[pair.get(1, "")] = pair.get(2, "")
    except ValidationError:
        return {}
    return notes
