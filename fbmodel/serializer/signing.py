"""`sign`: write FILE.sig."""

import os

from fbmodel.errors import SerializationError
from fbmodel.options import DEFAULT_LIMITS, Limits, Location
from fbmodel.serializer.audit import audited
from fbmodel.serializer.overwriting import check_no_model
from fbmodel.storage import OutputFile
from fbmodel.storage.extents import Extent

# The signing library is imported on first use, since it is an extra and `fbmodel --help` imports this.


def sign(
    file: Location, key: Location, *, password: str | bytes | None = None, limits: Limits = DEFAULT_LIMITS
) -> str:
    """Verify a file, then sign it in the OpenSSF model-signing format. Returns the signature's place.

    `key` is the path of a private elliptic-curve key in PEM form, and `password` that of an encrypted one.
    The curve is P-256, P-384 or P-521. It refuses a plan that cannot be derived on this machine.
    """
    from fbmodel.interop.signature_bundle import PrivateKey
    from fbmodel.serializer.signatures import borrowed_extents, bundle_place, digest_of

    private = PrivateKey(key, password)
    audit = audited(file, limits)
    if doubts := audit.doubts():
        raise SerializationError(
            f"{doubts[0]}; a signature would vouch for it, so sign where it was prepared, "
            "or convert the file again"
        )
    origin = audit.origin
    source, borrowed = origin.source, borrowed_extents(origin)
    target, name = OutputFile(bundle_place(source)), os.path.basename(source.name)
    digest = digest_of(Extent(source, 0, source.size))
    bundle = private.sign(name.encode(errors="replace").decode(), digest, list(map(digest_of, borrowed)))
    check_no_model(bundle_place(source))
    with target.seekable(durable=True) as stream:
        stream.write(bundle)
    return target.name
