"""The zip archives that no codec claims: Keras's, a diffusion pipeline's, and any that is cut short."""

import re

from fbmodel.formats import zip_directory
from fbmodel.formats.codec import Finding
from fbmodel.storage import InputFile

_KERAS_VERSION = re.compile(rb'"keras_version"\s*:\s*"([\w.+-]*)"')
_KERAS_METADATA, _PIPELINE_INDEX = b"metadata.json", b"model_index.json"


def probe(source: InputFile) -> Finding | None:
    if not zip_directory.is_zip(source):
        return None
    if (directory := zip_directory.find_directory(source)) is None:
        first = zip_directory.first_name(source)
        is_keras = first == _KERAS_METADATA and _KERAS_VERSION.search(zip_directory.member_start(source, 0))
        kind = "keras" if is_keras else "dduf" if first == _PIPELINE_INDEX else "unknown"
        return Finding(kind, fault=zip_directory.missing_directory(source))
    members = zip_directory.Sample(directory)
    if b"config.json" in members and (keras := _KERAS_VERSION.search(members.text(_KERAS_METADATA))):
        return Finding("keras", version=keras[1].decode() or None)
    return Finding("dduf") if _PIPELINE_INDEX in members else None
