"""The requests of OpenAI's API, and Cohere's for reranking, as far as they can be honoured."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from fbmodel.serving.server.failures import Invalid

_Penalty = Annotated[float, Meta(ge=-2, le=2)] | None
_Count = Annotated[int, Meta(ge=0)] | None
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]

# Parameters that are not supported, and the values of them that ask for nothing. null is always one.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("logprobs", "store"), (False,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "parallel_tool_calls": (True, False),
    "top_logprobs": (0,),
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
}
# A message has this many strings, with a name and its content in a part.
_STRINGS_PER_TEXT = 9
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class TextRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: str
    # For the operator's records, of which there are none.
    user: str | None = None


class EmbeddingRequest(TextRequest, kw_only=True):
    input: str | list[str]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool | None = None


class Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class RerankRequest(TextRequest, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None
    truncate: bool | None = None


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None


class GenerationRequest(TextRequest, kw_only=True):
    max_tokens: _Count = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: _Count = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    presence_penalty: _Penalty = None
    frequency_penalty: _Penalty = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[str]
    echo: bool | None = None


class TextPart(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    # A client may send back the whole of a message that it was given.
    refusal: None = None
    audio: None = None
    parsed: None = None
    function_call: None = None
    annotations: tuple[()] | None = None
    tool_calls: tuple[()] | None = None

    def for_template(self) -> dict[str, str]:
        """Templates know the developer by its older name."""
        text = (
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        )
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text} | ({"name": self.name} if self.name else {})


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Count = None


R = TypeVar("R", bound=TextRequest)


def parsed(body: bytearray, kind: type[R], most_texts: int) -> R:
    # Counted first, since millions of short strings would take many times the memory of the body.
    if body.count(b'"') - body.count(b'\\"') > 2 * (_STRINGS_PER_TEXT * most_texts + 1000):
        raise too_many_texts(most_texts)
    try:
        fields = _FIELDS.decode(body)
        if others := fields.keys() - kind.__struct_fields__:
            for name in sorted(others):
                _check_asks_nothing(name, fields.pop(name))
        return msgspec.json.decode(msgspec.json.encode(fields) if others else body, type=kind)
    except msgspec.ValidationError as error:
        place = re.search(r"at `\$\.(\w+)|required field `(\w+)`$", str(error))
        field = place and (place[1] or place[2])
        are_tokens = field in ("input", "prompt") and re.search("got `(int|array)`", str(error))
        hint = "; send text, since token ids depend on the tokenizer" if are_tokens else ""
        raise Invalid(f"{error}{hint}", field) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"the body is not valid JSON ({error})") from None


def too_many_texts(most: int) -> Invalid:
    return Invalid(
        f"a request may have {most:,} texts; send fewer at a time, or raise the server's --max-texts"
    )


def _check_asks_nothing(name: str, raw: msgspec.Raw) -> None:
    # By type too: to completions, a `logprobs` of 0 asks for something, and false does not.
    value = msgspec.json.decode(raw) if len(raw) < 100 else raw
    if not any(
        value == plain and type(value) is type(plain) for plain in (None, *_UNSUPPORTED.get(name, ()))
    ):
        raise Invalid(f"the parameter {name[:100]!r} is not supported here; leave it out", name[:100])
