"""Reading a JSON request, with a refusal by name for what cannot be honoured. Those to embed and to rank."""

import contextlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta

from fbmodel.serving.server.errors import BadRequest

# A document has two strings, and a pair of texts too. The rest is to spare.
_STRINGS_PER_TEXT = 9
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TOKEN_IDS = "; send text, since token ids depend on the tokenizer"


class Strict(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A part of a request. A field of the type `Any` cannot change the answer, and one of `None` can."""

    def refuse(self, *fields: str) -> None:
        """Unless they are false or empty. msgspec adds the place in the request."""
        for field in fields:
            if getattr(self, field):
                raise ValueError(f"`{field.rstrip('_')}` is not supported here; leave it out")


class TextRequest(Strict, kw_only=True):
    """Its fields are followed. Any other name is refused, unless it is null or these tables let it pass."""

    # With any value, these leave the answer as it is.
    HARMLESS: ClassVar[frozenset[str]] = frozenset({"user", "metadata", "request_id", "priority"})
    # These are not supported, but for the values that ask for nothing.
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # What to do in place of one that is refused.
    REMEDIES: ClassVar[Mapping[str, str]] = {}
    # By field, what to tell a client that sent numbers for its text.
    FOR_TOKEN_IDS: ClassVar[Mapping[str, str]] = {"prompt": _TOKEN_IDS}

    model: str

    @classmethod
    def check_size(cls, body: bytearray, most_texts: int) -> None:
        """Before it is read, since millions of short strings would take many times the memory of the body."""
        if body.count(b'"') - body.count(b'\\"') > 2 * (_STRINGS_PER_TEXT * most_texts + 1000):
            raise too_many_texts(most_texts)


class EmbeddingRequest(TextRequest, kw_only=True):
    UNSUPPORTED: ClassVar = {"add_special_tokens": (True,)}
    FOR_TOKEN_IDS: ClassVar = {
        "input": f"{_TOKEN_IDS}. Give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False"
    }

    input: str | list[str]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool | None = None


class Document(Strict):
    text: str


class RerankRequest(TextRequest, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None
    truncate: bool | None = None


R = TypeVar("R", bound=TextRequest)


def parsed(body: bytearray, kind: type[R], most_texts: int) -> R:
    kind.check_size(body, most_texts)
    try:
        # Most requests have only fields that are followed, and are read once.
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.json.decode(body, type=kind)
        fields = _FIELDS.decode(body)
        if others := fields.keys() - kind.__struct_fields__:
            for name in sorted(others):
                _check_is_neutral(kind, name, fields.pop(name))
        return msgspec.json.decode(msgspec.json.encode(fields) if others else body, type=kind)
    except msgspec.ValidationError as error:
        place = re.search(r"at `\$\.(\w+)|required field `(\w+)`$", str(error))
        field = place and (place[1] or place[2])
        are_tokens = field and re.search("got `(int|array)`", str(error))
        hint = kind.FOR_TOKEN_IDS.get(field or "", "") if are_tokens else ""
        raise BadRequest(f"{error}{hint}", field) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"the body is not valid JSON ({error})") from None


def too_many_texts(most: int) -> BadRequest:
    return BadRequest(
        f"a request may have {most:,} texts; send fewer at a time, or raise the server's --max-texts"
    )


def _check_is_neutral(kind: type[TextRequest], name: str, raw: msgspec.Raw) -> None:
    if name in kind.HARMLESS:
        return
    value, neutral = msgspec.json.decode(raw) if len(raw) < 100 else raw, kind.UNSUPPORTED.get(name, ())
    if not any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in (None, *neutral)):
        but = f", except as {b' or '.join(map(msgspec.json.encode, neutral)).decode()}" if neutral else ""
        remedy = kind.REMEDIES.get(name, "leave it out")
        raise BadRequest(f"the parameter {name[:100]!r} is not supported here{but}; {remedy}", name[:100])
