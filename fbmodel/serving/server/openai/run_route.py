"""`/v1/run`: the tasks that OpenAI's API has no route for. It answers as `fbmodel run --json` does."""

from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from fbmodel.serving import batching
from fbmodel.serving.server.bodies import ChunkedResponse
from fbmodel.serving.server.errors import BadRequest, TooLarge
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.openai.admission import RUN, check_count, check_route, read_json
from fbmodel.serving.server.openai.requests import TextRequest
from fbmodel.text.settings import Task

# What a picture counts as, so that a batch has 16.
_PICTURE_TOKENS = 256
_CLASSIFY_OPTIONS = "labels", "hypothesis_template", "multi_label", "truncate"
_OPTIONS = "question", "align_to_words", "top_k", *_CLASSIFY_OPTIONS


class RunRequest(TextRequest, kw_only=True):
    texts: list[str | tuple[str, str]] | None = None
    # msgspec reads these from base64. As bytes, none can be taken for a path.
    images: list[bytes] | None = None
    question: str | None = None
    align_to_words: bool | None = None
    labels: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] | None = None
    hypothesis_template: str | None = None
    multi_label: bool | None = None
    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None
    truncate: bool | None = None


class _Fields(NamedTuple):
    """A task's results are under `key`. The first of `needs` is the field of its inputs."""

    key: str
    needs: tuple[str, ...]
    allows: tuple[str, ...] = ()


_CLASSIFYING = _Fields("labels", ("texts",), ("top_k", *_CLASSIFY_OPTIONS))
_FIELDS = {
    Task.CLASSIFICATION: _CLASSIFYING,
    Task.RANKING: _CLASSIFYING,
    # These read the whole text, whatever `truncate` allows.
    Task.ENTITIES: _Fields("entities", ("texts",), ("truncate",)),
    Task.QUESTIONS: _Fields("answers", ("texts", "question"), ("truncate", "align_to_words")),
    Task.IMAGE_CLASSIFICATION: _Fields("labels", ("images",), ("top_k",)),
    Task.IMAGE_FEATURES: _Fields("embeddings", ("images",)),
}


def _results(model: Any, params: RunRequest, inputs: list[Any]) -> Iterable[Any]:
    if model.task == Task.ENTITIES:
        return ([entity._asdict() for entity in found] for found in model.entities(inputs))
    if model.task == Task.QUESTIONS:
        aligns = params.align_to_words is not False
        return (model.answer(params.question, context, align_to_words=aligns)._asdict() for context in inputs)
    if model.task == Task.IMAGE_FEATURES:
        return (row.tolist() for row in model.embed(inputs))
    given = {name: value for name in _CLASSIFY_OPTIONS if (value := getattr(params, name)) is not None}
    return (dict(list(row.items())[: params.top_k]) for row in model.classify(inputs, **given))


async def run_task(gateway: Gateway, request: Request) -> Response:
    params, admission = await read_json(gateway, request, RunRequest)
    async with admission as admitted:
        check_route(admitted, RUN)
        model, task = admitted.model, admitted.model._settings.task
        _check_fields(params, task, fields := _FIELDS[task])
        inputs = getattr(params, fields.needs[0])
        # A text is read once for each label.
        check_count(admitted, len(inputs) * len(params.labels or [None]), fields.needs[0])
        if task.is_of_text:
            cut = model._settings.max_length if fields is _CLASSIFYING else None
            sizes = _text_sizes(params, cut, gateway.limits.max_characters)
        else:
            sizes = [_PICTURE_TOKENS] * len(inputs)

        def answer(items: list[Any]) -> list[bytes]:
            return list(map(msgspec.json.encode, _results(model, params, items)))

        batch_key = model, *(getattr(params, name) for name in _OPTIONS)
        head = msgspec.json.encode({"model": params.model, "task": task, fields.key: []})
        chunks, nbytes = [head.removesuffix(b"]}")], 0
        async for answers in batching.in_order(admitted, inputs, sizes, answer, batch_key):
            chunks.append(b"," * bool(nbytes) + b",".join(answers))
            gateway.limits.check_response(nbytes := nbytes + len(chunks[-1]))
    return ChunkedResponse(gateway, [*chunks, b"]}"])


def _check_fields(params: RunRequest, task: Task, fields: _Fields) -> None:
    built = f"model {params.model!r} was built for {task}"
    for name in fields.needs:
        if getattr(params, name) is None:
            raise BadRequest(f"{built}, and needs {name!r}", name)
    for name in ("texts", "images", *_OPTIONS):
        if getattr(params, name) is not None and name not in fields.needs + fields.allows:
            raise BadRequest(f"{built}, and takes no {name!r}; leave it out", name)
    if fields is not _CLASSIFYING and any(isinstance(text, tuple) for text in params.texts or ()):
        raise BadRequest(f"{built}, and takes strings, not pairs", "texts")


def _text_sizes(params: RunRequest, cut: int | None, most_characters: int) -> list[int]:
    """In tokens, of which a model may read only `cut`. No deadline stops a tokenizer, hence the limit."""
    readings, sizes = len(params.labels or [None]), []
    beside = len(params.question or "") + sum(map(len, params.labels or ()))
    beside += readings * len(params.hypothesis_template or "")
    for position, text in enumerate(params.texts or ()):
        characters = readings * (len(text) if isinstance(text, str) else sum(map(len, text))) + beside
        if characters > most_characters:
            how = " once it is joined to each label" if params.labels else " with the question" * bool(beside)
            raise TooLarge(
                f"text {position} has {characters:,} characters{how}, and the limit is {most_characters:,}; "
                "send it in parts, or raise the server's --max-characters",
                "texts",
            )
        sizes.append(readings * batching.likely_tokens(characters // readings, cut))
    return sizes
