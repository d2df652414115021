"""`fbmodel run` with --text, --image or --audio: a built file does its task. Only its medium is imported."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import click

from fbmodel.cli.output import print_json, print_piece
from fbmodel.cli.run_answers import print_answers
from fbmodel.ir.model import Model
from fbmodel.serializer.result import LoadResult
from fbmodel.text import TextModel
from fbmodel.text.settings import CHAT_TEMPLATE, Medium, Task, built_task

Report = dict[str, Any]

_FLAGS = {Medium.TEXT: "--text", Medium.IMAGE: "--image", Medium.SPEECH: "--audio"}


class TaskArguments(NamedTuple):
    """`names` says what to call each of the `inputs`, which are texts, paths or the bytes of files."""

    medium: Medium
    inputs: Sequence[Any]
    names: Sequence[str]
    labels: Sequence[str]
    language: str | None
    truncate: bool
    raw: bool
    max_tokens: int | None
    temperature: float | None
    seed: int


def answer(loaded: LoadResult, args: TaskArguments, threads: int | None, as_json: bool) -> None:
    if task := built_task(loaded.model):
        _check_suits(args, task)
    if args.medium is Medium.IMAGE:
        report = _of_images(loaded, args, threads)
    elif args.medium is Medium.SPEECH:
        report = _of_speech(loaded, args, threads, as_json)
    elif task is Task.GENERATION:
        report = _generated(loaded, args, threads, as_json)
    else:
        report = _of_texts(TextModel(loaded, threads), args)
    if as_json:
        print_json({"path": loaded._name, "task": task, **report})
    else:
        print_answers(report, args.names, has_own_labels=bool(args.labels))


def check_takes_tensors(model: Model, method: str) -> None:
    """A file with an encoder and a decoder has no `forward`."""
    methods = list(model.module.methods) if model.module else []
    if method == "forward" and method not in methods and (task := built_task(model)):
        raise click.UsageError(
            f"this model was built for {task}; give it {_FLAGS[task.medium]}, or run one of {methods} on "
            "tensors with --method"
        )


def _check_suits(args: TaskArguments, task: Task) -> None:
    if task.medium is not args.medium:
        raise click.UsageError(f"this model was built for {task}; give it {_FLAGS[task.medium]}")
    if task is not Task.GENERATION and (args.raw or (args.max_tokens, args.temperature) != (None, None)):
        raise click.UsageError(f"--max-tokens, --temperature and --raw are not for {task}")
    if args.labels and task is not Task.CLASSIFICATION:
        raise click.UsageError(f"--label is for an entailment model, and not for {task}")
    if task is Task.RANKING and len(args.inputs) < 2:
        raise click.UsageError("this model ranks documents; give the query as --text, and then each document")
    if task is Task.QUESTIONS and len(args.inputs) < 2:
        raise click.UsageError(
            "this model finds answers in a context; give the question as --text, and then each context"
        )


def _of_texts(model: TextModel, args: TaskArguments) -> Report:
    texts, truncate = args.inputs, args.truncate
    if model.task == Task.EMBEDDING:
        return {"embeddings": model.embed(texts, truncate=truncate).tolist()}
    if model.task == Task.ENTITIES:
        return {"entities": [[entity._asdict() for entity in found] for found in model.entities(texts)]}
    if model.task == Task.QUESTIONS:
        return {"answers": [model.answer(texts[0], context)._asdict() for context in texts[1:]]}
    if model.task == Task.RANKING:
        return {"scores": model.rerank(texts[0], texts[1:], truncate=truncate).tolist()}
    return {"labels": model.classify(texts, labels=args.labels or None, truncate=truncate)}


def _generated(loaded: LoadResult, args: TaskArguments, threads: int | None, as_json: bool) -> Report:
    """Without JSON it prints each piece as it comes, and has nothing left to report."""
    model, is_chat = TextModel(loaded, threads), CHAT_TEMPLATE in loaded.assets and not args.raw
    prompts = [[{"role": "user", "content": text}] if is_chat else text for text in args.inputs]
    streams = [model.stream(p, args.max_tokens, args.temperature, seed=args.seed) for p in prompts]
    if as_json:
        return {"texts": ["".join(stream) for stream in streams]}
    for stream in streams:
        for piece in stream:
            print_piece(piece)
        print_piece("\n")
    return {}


def _of_images(loaded: LoadResult, args: TaskArguments, threads: int | None) -> Report:
    from fbmodel.vision import ImageModel

    model = ImageModel(loaded, threads)
    if model.task == Task.IMAGE_FEATURES:
        return {"embeddings": model.embed(args.inputs).tolist()}
    return {"labels": model.classify(args.inputs)}


def _of_speech(loaded: LoadResult, args: TaskArguments, threads: int | None, as_json: bool) -> Report:
    """Without JSON it prints each text as it comes, so that a bad file loses no earlier one."""
    from fbmodel.speech import SpeechModel

    model = SpeechModel(loaded, threads)
    texts = (model.transcribe(audio, language=args.language) for audio in args.inputs)
    if as_json:
        return {"texts": list(texts)}
    for text in texts:
        print_piece(f"{text.strip()}\n")
    return {}
