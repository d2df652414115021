"""The FLATBUFFERS codec: our own format, as docs/format.md specifies it."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fbmodel.formats.codec import Checked, Codec, Contents, Evidence, Writer
from fbmodel.formats.fbm.checksums import watch_checksums
from fbmodel.formats.fbm.header import BASE, HEADER_END, Header, has_magic
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.name_table import NameTable
from fbmodel.formats.fbm.probe import probe, shortfall
from fbmodel.formats.fbm.stored_model import StoredModel
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile

if TYPE_CHECKING:
    from fbmodel.ir.plan import Plan

# Plans, bases, writing and verifying are imported on first use, to keep them out of the time to open a file.


class _Fbm(Codec):
    suffixes = (".fbm",)
    evidence = Evidence.MAGIC
    probe, shortfall = staticmethod(probe), staticmethod(shortfall)

    def read(self, source: InputFile, config: GraphLoadConfig) -> Contents:
        return read(source, config)

    def has_base(self, source: InputFile) -> bool:
        is_ours = source.size >= HEADER_END and has_magic(source)
        return is_ours and bool(Header.from_bytes(source.head).required_features & BASE)

    def writer(self, name: str) -> Writer:
        from fbmodel.formats.fbm import writer

        return writer


def read(source: InputFile, config: GraphLoadConfig, bases: Sequence[InputFile] | None = None) -> Contents:
    """`bases` are the files that a cache entry borrows from, in the order of its own list."""
    index = Index(source, config.limits)
    watch_checksums(source)
    tensors, borrowing = NameTable(index, config.verify), None
    if index.header.required_features & BASE:
        from fbmodel.formats.fbm.bases import attach_base, attach_files

        if bases is None:
            borrowing = attach_base(tensors.store, config)
        else:
            attach_files(tensors.store, bases)
    verify, plans = functools.partial(_verify, tensors), functools.partial(_plans, tensors)
    return Contents(StoredModel(tensors), verify, index.content_hash, index.alignment, plans, borrowing)


def _plans(tensors: NameTable, method: str | None) -> list["Plan"]:
    tensors.store.index.source.watch.confirm_if_due()
    if not tensors.store.index.span("plans")[1]:
        return []
    from fbmodel.formats.fbm.plan_reader import read_plans

    return read_plans(tensors.store, method)


def _verify(tensors: NameTable) -> Checked:
    from fbmodel.formats.fbm.verifier import verify_file

    return verify_file(tensors)


CODEC = _Fbm()
