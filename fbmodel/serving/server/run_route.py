"""`/v1/run`: the tasks that OpenAI's API has no route for. It answers as `fbmodel run --json` does."""

import functools
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fbmodel.serving import batching
from fbmodel.serving.server import openai_requests as requests
from fbmodel.serving.server.admitting import RUN, admitted, check_count, check_route
from fbmodel.serving.server.bodies import JSON, ChunkedResponse
from fbmodel.serving.server.failures import Invalid, TooLarge
from fbmodel.serving.server.gateway import Gateway
from fbmodel.text.settings import Task

# What a picture counts as, so that a batch has 16.
_PICTURE_TOKENS = 256
_CLASSIFY_OPTIONS = "labels", "hypothesis_template", "multi_label", "truncate"
_OPTIONS = "question", "align_to_words", "top_k", *_CLASSIFY_OPTIONS


class RunRequest(requests.TextRequest, kw_only=True):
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


def _classified(model: Any, asked: RunRequest, texts: list[Any]) -> Iterable[Any]:
    given = {name: value for name in _CLASSIFY_OPTIONS if (value := getattr(asked, name)) is not None}
    return _likeliest(model.classify(texts, **given), asked)


def _entities(model: Any, asked: RunRequest, texts: list[Any]) -> Iterable[Any]:
    return ([entity._asdict() for entity in found] for found in model.entities(texts))


def _answers(model: Any, asked: RunRequest, texts: list[Any]) -> Iterable[Any]:
    aligns = asked.align_to_words is not False
    return (model.answer(asked.question, context, align_to_words=aligns)._asdict() for context in texts)


def _classified_images(model: Any, asked: RunRequest, images: list[Any]) -> Iterable[Any]:
    return _likeliest(model.classify(images), asked)


def _embedded_images(model: Any, asked: RunRequest, images: list[Any]) -> Iterable[Any]:
    return (row.tolist() for row in model.embed(images))


def _likeliest(rows: list[dict[str, float]], asked: RunRequest) -> Iterable[Any]:
    return (dict(list(row.items())[: asked.top_k]) for row in rows)


class _Call(NamedTuple):
    """`answer` gives something for each input, under `key`. The first of `needs` is the field of inputs."""

    answer: Callable[[Any, RunRequest, list[Any]], Iterable[Any]]
    key: str
    needs: tuple[str, ...]
    allows: tuple[str, ...] = ()


_CLASSIFYING = _Call(_classified, "labels", ("texts",), ("top_k", *_CLASSIFY_OPTIONS))
_CALLS = {
    Task.CLASSIFICATION: _CLASSIFYING,
    Task.RANKING: _CLASSIFYING,
    # These read the whole text, whatever `truncate` allows.
    Task.ENTITIES: _Call(_entities, "entities", ("texts",), ("truncate",)),
    Task.QUESTIONS: _Call(_answers, "answers", ("texts", "question"), ("truncate", "align_to_words")),
    Task.IMAGE_CLASSIFICATION: _Call(_classified_images, "labels", ("images",), ("top_k",)),
    Task.IMAGE_FEATURES: _Call(_embedded_images, "embeddings", ("images",)),
}


def run_route(gateway: Gateway) -> Route:
    return Route(RUN, functools.partial(_run, gateway), methods=["POST"])


async def _run(gateway: Gateway, request: Request) -> Response:
    limits, most = gateway.scheduler.limits, gateway.settings.max_texts
    asked, admission = await admitted(gateway, request, lambda body: requests.parsed(body, RunRequest, most))
    async with admission as ticket:
        check_route(ticket, RUN)
        model, task = ticket.model, ticket.model._settings.task
        _check_fields(asked, task, call := _CALLS[task])
        inputs = getattr(asked, call.needs[0])
        # A text is read once for each label.
        check_count(gateway, len(inputs) * len(asked.labels or [None]), call.needs[0])
        if task.is_of_text:
            cut = model._settings.max_length if call is _CLASSIFYING else None
            sizes = _text_sizes(asked, cut, gateway.settings.max_characters)
        else:
            sizes = [_PICTURE_TOKENS] * len(inputs)

        def answer(items: list[Any]) -> list[bytes]:
            return list(map(msgspec.json.encode, call.answer(model, asked, items)))

        kind = model, *(getattr(asked, name) for name in _OPTIONS)
        head = msgspec.json.encode({"model": asked.model, "task": task, call.key: []})
        chunks, nbytes = [head.removesuffix(b"]}")], 0
        async for answers in batching.in_order(ticket, inputs, sizes, answer, kind, limits):
            chunks.append(b"," * bool(nbytes) + b",".join(answers))
            limits.check_response(nbytes := nbytes + len(chunks[-1]))
    return ChunkedResponse(gateway, [*chunks, b"]}"], {"content-type": JSON})


def _check_fields(asked: RunRequest, task: Task, call: _Call) -> None:
    built = f"model {asked.model!r} was built for {task}"
    for name in call.needs:
        if getattr(asked, name) is None:
            raise Invalid(f"{built}, and needs {name!r}", name)
    for name in ("texts", "images", *_OPTIONS):
        if getattr(asked, name) is not None and name not in call.needs + call.allows:
            raise Invalid(f"{built}, and takes no {name!r}; leave it out", name)
    if call is not _CLASSIFYING and any(isinstance(text, tuple) for text in asked.texts or ()):
        raise Invalid(f"{built}, and takes strings, not pairs", "texts")


def _text_sizes(asked: RunRequest, cut: int | None, most_characters: int) -> list[int]:
    """In tokens, of which a model may read only `cut`. No deadline stops a tokenizer, hence the limit."""
    readings, sizes = len(asked.labels or [None]), []
    beside = len(asked.question or "") + sum(map(len, asked.labels or ()))
    beside += readings * len(asked.hypothesis_template or "")
    for position, text in enumerate(asked.texts or ()):
        characters = readings * (len(text) if isinstance(text, str) else sum(map(len, text))) + beside
        if characters > most_characters:
            how = " once it is joined to each label" if asked.labels else " with the question" * bool(beside)
            raise TooLarge(
                f"text {position} has {characters:,} characters{how}, and the limit is {most_characters:,}; "
                "send it in parts, or raise the server's --max-characters",
                "texts",
            )
        sizes.append(readings * batching.likely_tokens(characters // readings, cut))
    return sizes
