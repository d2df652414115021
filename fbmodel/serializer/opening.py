"""A load: from a source to its probe, its codec and its model."""

import dataclasses
import os

from fbmodel.errors import CorruptFileError, LimitError, SerializationError, UnsupportedFormatError
from fbmodel.formats.codec import Part, Split
from fbmodel.formats.origin import Origin
from fbmodel.formats.registry import codec_for
from fbmodel.identification.probing import probe
from fbmodel.identification.refusals import readable_format
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpFormat, GraphLoadConfig, Location
from fbmodel.storage import InputFile, Source, open_input
from fbmodel.storage.input import FileIdentity
from fbmodel.storage.urls import is_url

# What only folders, shards, signatures or faults need is imported on first use, to keep a plain open quick.

_MOST_TRIES = 20


def open_model(
    file: Source, format: GraphDumpFormat | None, config: GraphLoadConfig, *, to_use: bool = True
) -> tuple[Model, Origin]:
    """With a key, a model that is `to_use`, and not only to judge, is copied before it is checked."""
    if config.key is not None:
        return _open_signed(file, format, config, config.key, to_use)
    try:
        source = open_input(file, config.mode)
    except IsADirectoryError as error:
        # The error shows a URL without its credentials.
        location = str(file) if is_url(error.filename) else error.filename
    else:
        try:
            return _open_whole(source, format, config)
        except (CorruptFileError, UnsupportedFormatError, LimitError):
            from fbmodel.formats.reencoding import reencoding_fault

            if fault := reencoding_fault(source):
                raise fault.cause(f"{source.name}: {fault.text}") from None
            raise
    return _open_folder(location, format, config)


def _open_whole(
    source: InputFile, format: GraphDumpFormat | None, config: GraphLoadConfig
) -> tuple[Model, Origin]:
    """A save changes no part that the present file names, so the parts fit if that file is still there."""
    for _ in range(_MOST_TRIES):
        try:
            model, origin = _open_file(source, format, config)
        except (CorruptFileError, FileNotFoundError):
            if not _was_replaced(source):
                raise
        else:
            if not (source.siblings and origin.is_split and _was_replaced(source)):
                return model, origin
        source = open_input(source.place, source.mode)
    raise SerializationError(f"{source.name}: keeps being replaced while its parts are opened; try again")


def _was_replaced(source: InputFile) -> bool:
    if type(source) is not InputFile or source.path is None:
        return False
    try:
        return FileIdentity.of(os.stat(source.path)) != source.identity
    except OSError:
        return False


def _open_file(
    source: InputFile, format: GraphDumpFormat | None, config: GraphLoadConfig
) -> tuple[Model, Origin]:
    found = probe(source)
    format = readable_format(source, found, format)
    contents = codec_for(format).read(source, config)
    if isinstance(contents, Split):
        from fbmodel.storage.links import open_part

        parts = [_open_part(open_part(source, name), contents.formats, config) for name in contents.names]
        contents = contents.join(parts)
    return contents.model, Origin(source, found, format, config, contents)


def _open_signed(
    file: Source, format: GraphDumpFormat | None, config: GraphLoadConfig, key: Location, to_use: bool
) -> tuple[Model, Origin]:
    from fbmodel.serializer.signatures import Signature, not_one_file
    from fbmodel.storage.snapshot import Snapshot

    try:
        source = open_input(file)
    except IsADirectoryError as error:
        raise not_one_file(error.filename) from None
    signature = Signature(source, key, config.limits)
    if to_use:
        source = Snapshot(source, config.mode)
    # No parser sees a byte that the key does not vouch for, except in the index of a base.
    signature.check_file(source)
    model, origin = open_model(source, format, dataclasses.replace(config, key=None))
    signature.check_rest(origin)
    return model, origin._replace(config=config)


def _open_part(source: InputFile, formats: tuple[GraphDumpFormat, ...], config: GraphLoadConfig) -> Part:
    format = readable_format(source, probe(source), None)
    contents = codec_for(format).read(source, config) if format in formats else None
    if contents is None or isinstance(contents, Split):
        allowed = " or ".join(format.value for format in formats)
        raise CorruptFileError(f"{source.name}: a shard must be a {allowed} file that names no others")
    return Part(source, contents)


def _open_folder(
    location: str, format: GraphDumpFormat | None, config: GraphLoadConfig
) -> tuple[Model, Origin]:
    from fbmodel.formats.folder import asset_files, main_files, with_assets
    from fbmodel.formats.pipeline import joined
    from fbmodel.formats.safetensors.pipeline_index import INDEX
    from fbmodel.storage.folders import Folder

    folder = Folder(location)
    names = main_files(folder)
    opened = {
        part: open_model(folder.open(name, config.mode), None if part else format, config)
        for part, name in names.items()
    }
    model, origin = opened.get("") or joined(folder.open(INDEX, config.mode), opened, config)
    files = asset_files(folder, origin.files, names)
    return with_assets(model, folder, files), origin._replace(folder=folder.name, asset_files=tuple(files))
