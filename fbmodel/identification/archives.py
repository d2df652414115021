"""The zip archives that no codec claims: Keras's, and any that is cut short."""

import re

from fbmodel.formats import zip_directory
from fbmodel.formats.codec import Finding
from fbmodel.storage import InputFile

_KERAS_VERSION = re.compile(rb'"keras_version"\s*:\s*"([\w.+-]*)"')
_KERAS_METADATA = b"metadata.json"


def probe(source: InputFile) -> Finding | None:
    if not zip_directory.is_zip(source):
        return None
    if (directory := zip_directory.find_directory(source)) is None:
        is_keras = zip_directory.first_name(source) == _KERAS_METADATA and _KERAS_VERSION.search(
            zip_directory.member_start(source, 0)
        )
        return Finding("keras" if is_keras else "unknown", fault=zip_directory.missing_directory(source))
    members = zip_directory.Sample(directory)
    if b"config.json" in members and (keras := _KERAS_VERSION.search(members.text(_KERAS_METADATA))):
        return Finding("keras", version=keras[1].decode() or None)
    return None
