"""Rewrite a model with other metadata and assets."""

import contextlib
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fbmodel.api import load
from fbmodel.editing.names import as_names, require_entry
from fbmodel.editing.typed_values import in_type_of
from fbmodel.errors import SerializationError
from fbmodel.formats.gguf.layout import ARCHITECTURE_KEY
from fbmodel.formats.origin import Origin
from fbmodel.options import (
    DEFAULT_LIMITS,
    GraphDumpConfig,
    GraphDumpFormat,
    Limits,
    Location,
    Progress,
    for_rewriting,
)
from fbmodel.serializer.dumper import DumpResult, GraphDumper
from fbmodel.serializer.replace_checks import ReplacedError
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import OutputFile, Source, Target
from fbmodel.storage.asset_names import check_asset_name
from fbmodel.storage.atomic import replacing_afterwards
from fbmodel.storage.paths import is_same_place, location_from

# Each one that fails does so because another writer's succeeded.
_ATTEMPTS = 64


class Edited(NamedTuple):
    action: str
    part: str
    name: str


@dataclass(frozen=True)
class EditResult:
    """The new file's `content_hash` and `total_bytes`, and the `changes` that an edit made.

    Each has an `action` ("added", "replaced" or "removed"), a `part` ("metadata" or "asset") and a `name`.
    """

    changes: tuple[Edited, ...]
    content_hash: str
    total_bytes: int


def edit(
    file: Source,
    *,
    metadata: Mapping[str, Any] | None = None,
    assets: Mapping[str, bytes] | None = None,
    remove_metadata: Iterable[str] = (),
    remove_assets: Iterable[str] = (),
    output: Target | None = None,
    base: Location | None = None,
    allow_loss: bool = False,
    progress: Progress | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> EditResult:
    """Set and remove metadata and assets. All else stays, plans too, and the file is replaced atomically.

    With `output`, the result goes there instead, in the format of its suffix. Removals come first.
    A key of a model from GGUF keeps its type.
    With `base` it is an overlay on that file. An overlay stays one wherever it can reach its own base.
    If another writer replaces the file meanwhile, the edit is made to theirs. The rest is as for `save`.
    """
    for name in assets or ():
        check_asset_name(name)
    old_keys, old_names = as_names(remove_metadata), as_names(remove_assets)
    config = GraphDumpConfig(
        base=base, allow_loss=allow_loss, durable=True, progress=progress, limits=for_rewriting(limits)
    )

    @replacing_afterwards
    def attempt() -> EditResult:
        # Verified, or a damaged weight would be given a fresh checksum.
        with load(file, verify=True, limits=limits) as loaded:
            changes = _apply(loaded.metadata, "metadata", _typed(loaded, metadata or {}, old_keys), old_keys)
            changes += _apply(loaded.assets, "asset", assets or {}, old_names)
            written = _rewrite(loaded, output, config)
        return EditResult(tuple(changes), written.content_hash, written.total_bytes)

    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(ReplacedError):
            return attempt()
    return attempt()


def _typed(loaded: LoadResult, assigned: Mapping[str, Any], removed: list[str]) -> dict[str, Any]:
    old = loaded.metadata
    is_gguf = loaded.format is GraphDumpFormat.GGUF or ARCHITECTURE_KEY in old
    kept = old.keys() - set(removed) if is_gguf else set()
    return {key: in_type_of(old[key], new, key) if key in kept else new for key, new in assigned.items()}


def _rewrite(loaded: LoadResult, output: Target | None, config: GraphDumpConfig) -> DumpResult:
    loaded.provenance().is_rewrite = True
    origin = loaded.origin
    is_in_place = output is None or is_same_place(OutputFile(output).path or "", origin.source.place)
    target = OutputFile(_own_place(origin) if output is None else output)
    dumper = GraphDumper.make(target, origin.format if is_in_place else None)
    base = _kept_base(origin, target, dumper._format) if config.base is None else config.base
    config = replace(config, alignment=origin.contents.alignment(), base=base)
    return dumper._dump(loaded, config, origin.contents.plans(None))


def _kept_base(origin: Origin, target: OutputFile, format: GraphDumpFormat) -> str | None:
    base = origin.contents.base
    if base is None or format is not origin.format or target.path is None or not target.has_folder():
        return None
    return base.source.place if location_from(target.path, base.source.place) else None


def _own_place(origin: Origin) -> str:
    source = origin.source
    # The kind differs from the format for a file that the writer would not give back, such as an .npy.
    is_whole = not origin.folder and not origin.is_split and origin.found.kind == origin.format.value
    if not is_whole or not (source.path or source._url):
        raise SerializationError(
            f"{origin.folder or source.name}: this cannot be rewritten in place as it is; "
            "name a new file with output= (-o)"
        )
    return source._url or source.name


def _apply(
    entries: MutableMapping[str, Any], part: str, assigned: Mapping[str, Any], removed: Iterable[str]
) -> list[Edited]:
    changes = []
    for name in removed:
        require_entry(entries, name, part)
        del entries[name]
        changes.append(Edited("removed", part, name))
    for name, value in assigned.items():
        changes.append(Edited("replaced" if name in entries else "added", part, name))
        entries[name] = value
    return changes
