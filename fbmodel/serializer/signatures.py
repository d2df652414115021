"""Hold a file, and what it borrows, to its signature."""

import hashlib
import os
from collections.abc import Callable
from typing import Any

from fbmodel.errors import SignatureError
from fbmodel.formats.origin import Origin
from fbmodel.interop.signature_bundle import PublicKey
from fbmodel.options import Limits, Location
from fbmodel.storage import InputFile, open_input
from fbmodel.storage.extents import Extent
from fbmodel.storage.paths import signature_place

# A bundle without borrowed tensors takes a few kilobytes, and each of those about a hundred bytes.
_BUNDLE_BYTES, _BORROWED_BYTES = 1 << 20, 128


class Signature:
    """FILE.sig, once it is known to be by the holder of `key`. Nothing of the file has been read by then."""

    def __init__(self, file: InputFile, key: Location, limits: Limits) -> None:
        public = PublicKey(key)
        bundle = _bundle_of(file)
        self._name = bundle.name
        # Each borrowed tensor takes more than 32 bytes of the file.
        if bundle.size > _BUNDLE_BYTES + _BORROWED_BYTES * min(limits.max_tensors, file.size // 32):
            raise SignatureError(f"{self._name}: is too large to be the signature of {file.name}")
        self._statement = public.statement(bundle.read(0, bundle.size).tobytes(), self._name)

    def check_file(self, file: InputFile) -> None:
        position = 0
        for start, end, hasher, digest in self._statement.spans:
            end = file.size if end is None else end
            if (
                not position == start <= end <= file.size
                or digest_of(Extent(file, start, end - start), hasher) != digest
            ):
                break
            position = end
        else:
            if position == file.size and position:
                return
        raise SignatureError(f"{file.name}: is not the file that {self._name} is for, or was changed since")

    def check_rest(self, origin: Origin) -> None:
        """What the model takes from other files."""
        extents, digests = borrowed_extents(origin), self._statement.borrowed
        if len(extents) != len(digests):
            raise SignatureError(
                f"{origin.source.name}: is an overlay, and {self._name} does not vouch for what it borrows; "
                "sign it with fbmodel"
            )
        for extent, digest in zip(extents, digests, strict=True):
            if digest_of(extent) != digest:
                assert extent.checksum is not None
                raise SignatureError(f"{extent.checksum.subject()} is not what was signed")


def borrowed_extents(origin: Origin) -> list[Extent]:
    """All of a model that is not in its own file, if a signature can cover that."""
    if origin.folder or origin.is_split:
        raise not_one_file(origin.folder or origin.source.name)
    return origin.contents.base.extents() if origin.contents.base else []


def not_one_file(name: str) -> SignatureError:
    return SignatureError(
        f"{name}: a signature is of one file, and this model is in several; convert it to .fbm and sign that"
    )


def digest_of(extent: Extent, new_hasher: Callable[[], Any] = hashlib.sha256) -> str:
    hasher = new_hasher()
    for chunk in extent.source.chunks(extent.offset, extent.size):
        hasher.update(chunk.data)
    return str(hasher.hexdigest())


def bundle_place(file: InputFile) -> str:
    if file.path is None and file._url is None:
        raise SignatureError(f"{file.name}: a signature lies beside its file, so give a path or a URL")
    return signature_place(file._url or file.name)


def _bundle_of(file: InputFile) -> InputFile:
    place = bundle_place(file)
    # A link, such as to the current version, stands for its file together with that file's signature.
    if file.path is not None and not os.path.isfile(place):
        place = signature_place(os.path.realpath(file.path))
    try:
        if file.path is None or os.path.isfile(place):
            return open_input(place)
    except FileNotFoundError:
        pass
    raise SignatureError(f"{file.name}: is not signed, as there is no {signature_place(file.name)}")
