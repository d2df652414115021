"""API keys and TLS. Both are read once, at the start."""

import hashlib
import hmac
import os
import re
import ssl
from pathlib import Path
from typing import NoReturn

from fbmodel.errors import ValidationError
from fbmodel.serving.server.errors import Unauthorized

KEY_VARIABLE = "FBMODEL_API_KEY"

# What a bearer token may hold. It keeps a comment, or a line of a .env file, from passing for a key.
_KEY = re.compile(r"[A-Za-z0-9._~+/-]+=*")


class ApiKeys:
    """The one in the environment, and one for each line of `file`. With none, everyone is let in."""

    def __init__(self, file: str | None) -> None:
        sources = {KEY_VARIABLE: os.environ[KEY_VARIABLE].strip()} if KEY_VARIABLE in os.environ else {}
        if file is not None:
            try:
                lines = enumerate(map(str.strip, Path(file).read_text("utf-8-sig").splitlines()), start=1)
            except UnicodeDecodeError:
                raise ValidationError(f"{file}: is not UTF-8; save it as that") from None
            sources |= {f"{file}, line {number}": line for number, line in lines if line} or {file: ""}
        for source, key in sources.items():
            if not key:
                raise ValidationError(f"{source}: is empty; give it an API key, or leave it out")
            if not _KEY.fullmatch(key):
                raise ValidationError(
                    f"{source}: must be an API key alone, in UTF-8, made of ASCII letters, digits and -._~+/"
                )
        self._keys = [key.encode() for key in sources.values()]

    def __bool__(self) -> bool:
        return bool(self._keys)

    def check(self, authorization: str) -> None:
        scheme, given = _credentials(authorization)
        if scheme != "bearer":
            raise Unauthorized("this server needs an API key; send the header 'Authorization: Bearer KEY'")
        if not any(hmac.compare_digest(given, key) for key in self._keys):
            raise Unauthorized("the API key is wrong")


def caller(authorization: str, salt: str | None) -> tuple[bytes, ...]:
    """Equal for requests that may share remembered prompts, whether or not this server checks the key.

    It outlasts the request, and so holds neither the key nor a salt of any length.
    """
    parts = _credentials(authorization)[1], (salt or "").encode()
    return tuple(hashlib.sha256(part).digest() for part in parts)


def _credentials(authorization: str) -> tuple[str, bytes]:
    """A header of one word has no scheme."""
    scheme, _, given = authorization.strip().partition(" ")
    return scheme.lower(), (given.strip() or (scheme if scheme.lower() != "bearer" else "")).encode()


class Certificate:
    """A chain and its private key, both in PEM."""

    def __init__(self, chain: str, key: str) -> None:
        def refuse_password() -> NoReturn:
            raise ValidationError(f"{key}: is encrypted; give the key without a password")

        self.chain, self.key = Path(chain).read_bytes(), Path(key).read_bytes()
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            self.context.load_cert_chain(chain, key, refuse_password)
        except ssl.SSLError as error:
            raise ValidationError(
                f"{chain} and {key}: are not a certificate and its private key, both in PEM "
                f"({error.reason or 'unreadable'})"
            ) from None
