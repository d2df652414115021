"""Write an .fbm file that leaves in a base what the base has."""

import errno
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fbmodel.errors import SerializationError, UnsupportedFormatError, warn
from fbmodel.formats.fbm.bases import open_base
from fbmodel.formats.fbm.borrowing import ModelBorrower
from fbmodel.formats.fbm.foreign import base_input, foreign_tensors, is_foreign
from fbmodel.formats.fbm.foreign_borrowing import ForeignBorrower
from fbmodel.formats.fbm.header import has_magic
from fbmodel.formats.fbm.views import ViewFinder
from fbmodel.formats.fbm.writer import FileWriter
from fbmodel.formats.origin import Origin
from fbmodel.formats.registry import format_for_name
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Plan
from fbmodel.options import GraphDumpConfig, GraphDumpFormat
from fbmodel.storage import InputFile, OutputFile, Written
from fbmodel.storage.in_use import FilesInUse
from fbmodel.storage.input import family_of
from fbmodel.storage.paths import is_same_place, location_from
from fbmodel.storage.urls import file_name, is_url

_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"


class Base(NamedTuple):
    """An opened base. `borrower` takes the path that the overlay is to give for it."""

    file: InputFile
    borrower: Callable[[str], ModelBorrower | ForeignBorrower]


def base_for(
    target: OutputFile, format: GraphDumpFormat, config: GraphDumpConfig, origin: Origin | None
) -> Base:
    """`config.base`, opened and found fit, before any work is done. `origin` is that of the model."""
    if format is not GraphDumpFormat.FLATBUFFERS:
        raise SerializationError(
            f"{target.name}: only an .fbm file can have a base, and this would be {format.value}"
        )
    file = _opened(config.base)
    if file.path is None and not is_url(file.name):
        raise SerializationError(f"{target.name}: its base must be given by a path or a URL")
    _check_is_spared(target, [file])
    if target.path and _stored_path(target, file) is None and file_name(file.name) == file_name(target.name):
        raise SerializationError(
            f"{target.name}: its base {file.name} is outside its folder, and has the "
            "same name, so could never be put beside it; keep the base under another name or in a subfolder"
        )
    borrower: Callable[..., ModelBorrower | ForeignBorrower]
    if has_magic(file):
        borrower = functools.partial(ModelBorrower, open_base(file, config.limits, target.name)[0])
    elif is_foreign(file):
        borrower = functools.partial(ForeignBorrower, file, foreign_tensors(file, config.limits))
    else:
        raise UnsupportedFormatError(
            f"{target.name}: its base {file.name} is not an .fbm file, safetensors or GGUF; "
            "convert it to one of those"
        )
    _check_is_spared(target, family_of(file))
    views = ViewFinder(family_of(file), origin.files if origin else ())
    return Base(file, functools.partial(borrower, views=views))


def dump_overlay(
    model: Model, plans: Sequence[Plan], base: Base, target: OutputFile, config: GraphDumpConfig
) -> Written:
    file = base.file
    path = _stored_path(target, file)
    with FilesInUse(part.watch for part in family_of(file)):
        borrower = base.borrower(path or file_name(file.name))
        written = FileWriter(model, config, plans, borrower).write(target)
    name, base_name = target.name, file.name
    if borrower.in_other_layout:
        is_whole = has_magic(file) and not file.siblings
        warn(
            "%s: holds %s bytes that %s has too, but not in the order that its plans read; %s",
            name,
            f"{borrower.in_other_layout:,}",
            base_name,
            "prepare the base here first, and then this file again"
            if is_whole
            else "without `prepare` it would borrow them",
        )
    elif not borrower.borrowed_bytes:
        warn("%s: is a whole file, because it has no tensor in common with %s", name, base_name)
    if borrower.borrowed_bytes and path is None and target.has_folder():
        warn("%s: its base %s is outside its folder; put it or a link to it beside it", name, base_name)
    return written


def _opened(base: Any) -> InputFile:
    try:
        return base_input(base)
    except FileNotFoundError as error:
        if not isinstance(base, str) or not re.fullmatch(_HUB_NAME, base) or format_for_name(base):
            raise
        raise FileNotFoundError(
            errno.ENOENT,
            "no such file or folder. A base has to lie beside its overlay, so if this is a model on the hub, "
            f"run `hf download {base} --local-dir FOLDER`, and save into FOLDER with that as the base",
            base,
        ) from error


def _check_is_spared(target: OutputFile, files: Iterable[InputFile]) -> None:
    if target.path is not None and any(is_same_place(target.path, file.place) for file in files):
        raise SerializationError(
            f"{target.name}: an overlay would destroy its own base here; name another file for it"
        )


def _stored_path(target: OutputFile, base: InputFile) -> str | None:
    return location_from(target.path, base.place) if target.path and target.has_folder() else None
