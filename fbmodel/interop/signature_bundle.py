"""OpenSSF model-signing bundles. The one module that imports that library.

Its public functions hash a file by its path, and we have to hash the very bytes that we go on to use. So this
goes one level down, which is why the extra pins the library's minor version.
"""

# ruff: noqa: E402
import hashlib
import json
from collections.abc import Callable
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple

from fbmodel.errors import SignatureError, require
from fbmodel.options import Location
from fbmodel.storage.keys import read_key

require("model_signing", "sign")

from blake3 import blake3
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from model_signing import manifest
from model_signing._hashing.hashing import Digest
from model_signing._signing import sign_ec_key, sign_sigstore_pb, signing

# A field of our own in the signed predicate, which the stock tool passes over.
_BORROWED = "fbmodel_borrowed_sha256"
_HASHERS: dict[str, Callable[[], Any]] = {
    "sha256": hashlib.sha256,
    "blake2b": hashlib.blake2b,
    "blake3": blake3,
}
_KEY_FAULTS = ValueError, TypeError, AttributeError, UnsupportedAlgorithm
_KEY_KIND = "in PEM form, on the curve P-256, P-384 or P-521"


class Span(NamedTuple):
    """Bytes of the signed file, up to its end if `end` is None, and their digest in hexadecimal."""

    start: int
    end: int | None
    hasher: Callable[[], Any]
    digest: str


class Statement(NamedTuple):
    """What a signature vouches for. `borrowed` has the SHA-256 of each tensor that an overlay borrows."""

    spans: list[Span]
    borrowed: list[str]


class PrivateKey:
    def __init__(self, path: Location, password: str | bytes | None) -> None:
        key, secret = read_key(path), password.encode() if isinstance(password, str) else password
        try:
            self._signer = sign_ec_key.Signer(key, secret or None)
        except _KEY_FAULTS as error:
            problem = f"is not a private key {_KEY_KIND}"
            if "password" in str(error).lower():
                problem = "its password is wrong, missing or not needed"
            raise SignatureError(f"{key.path}: {problem}") from error

    def sign(self, name: str, digest: str, borrowed: list[str]) -> bytes:
        """The bundle for one file with this SHA-256."""
        item = manifest.FileManifestItem(path=PurePosixPath(), digest=Digest("sha256", bytes.fromhex(digest)))
        method = {"method": "files", "hash_type": "sha256", "allow_symlinks": False}
        payload = signing.Payload(
            manifest.Manifest(name, [item], manifest.SerializationType.from_args(method))
        )
        if borrowed:
            payload.statement.pb.predicate[_BORROWED] = borrowed
        return str(self._signer.sign(payload).bundle.to_json()).encode()


class PublicKey:
    def __init__(self, path: Location) -> None:
        key = read_key(path)
        self._path = key.path
        try:
            self._verifier = sign_ec_key.Verifier(key)
        except _KEY_FAULTS as error:
            raise SignatureError(f"{key.path}: is not a public key {_KEY_KIND}") from error

    def statement(self, bundle: bytes, name: str) -> Statement:
        """Raises unless this key signed `bundle`, which is the content of the file `name`."""
        try:
            signature = sign_sigstore_pb.Signature.read(SimpleNamespace(read_text=lambda encoding: bundle))
            signed = self._verifier.verify(signature)
            predicate = json.loads(signature.bundle.dsse_envelope.payload)["predicate"]
            spans = [_span(item.identifier, item.digest) for item in signed.resource_descriptors()]
            return Statement(sorted(spans, key=lambda span: span.start), list(predicate.get(_BORROWED, ())))
        except InvalidSignature:
            problem = f"was changed, or was not made with the key {self._path}"
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = f"is not a model-signing bundle for one file and a key pair ({str(error)[:200]})"
            if str(error).startswith("Key mismatch"):
                problem = f"was made with another key than {self._path}"
        raise SignatureError(f"{name}: {problem}")


def _span(identifier: str, digest: Digest) -> Span:
    """One file is named ".", and a shard of it ".:START:END"."""
    name, *bounds = identifier.split(":")
    if name != ".":
        raise ValueError("it is for a folder")
    start, end = map(int, bounds) if bounds else (0, None)
    return Span(start or 0, end, _HASHERS[digest.algorithm.partition("-")[0]], digest.digest_hex)
