"""A load: from a source to its probe, its codec and its model."""

from fbmodel.errors import CorruptFileError
from fbmodel.formats.codec import Part, Split
from fbmodel.formats.origin import Origin
from fbmodel.formats.registry import codec_for
from fbmodel.identification.probing import probe
from fbmodel.identification.refusals import readable_format
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpFormat, GraphLoadConfig
from fbmodel.storage import InputFile, Source, open_input


def open_model(file: Source, format: GraphDumpFormat | None, config: GraphLoadConfig) -> tuple[Model, Origin]:
    try:
        source = open_input(file, config.mode)
    except IsADirectoryError as error:
        location = error.filename
    else:
        found = probe(source)
        format = readable_format(source, found, format)
        contents = codec_for(format).read(source, config)
        if isinstance(contents, Split):
            parts = [_open_part(source.sibling(name), contents.formats, config) for name in contents.names]
            contents = contents.join(parts)
        return contents.model, Origin(source, found, format, config, contents)
    return _open_folder(location, format, config)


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
    from fbmodel.formats.folder import asset_files, main_file, with_assets
    from fbmodel.storage.folders import Folder

    folder = Folder(location)
    model, origin = open_model(folder.open(main_file(folder), config.mode), format, config)
    files = asset_files(folder, origin.files)
    return with_assets(model, folder, files), origin._replace(folder=folder.name, asset_files=tuple(files))
