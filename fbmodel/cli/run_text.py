"""`fbmodel run --text`."""

from collections.abc import Sequence
from typing import Any

import click

from fbmodel.cli.output import Styled, print_json, print_line, print_piece, print_table
from fbmodel.serializer.result import LoadResult
from fbmodel.text import TextModel
from fbmodel.text.settings import CHAT_TEMPLATE, Task
from fbmodel.wording import inert

_SHOWN_CHARACTERS, _SHOWN_VALUES, _SHOWN_LABELS = 60, 6, 5


def answer(
    loaded: LoadResult,
    texts: Sequence[str],
    threads: int | None,
    as_json: bool,
    *,
    raw: bool,
    **generation: Any,
) -> None:
    model = TextModel(loaded, threads)
    if model.task != Task.GENERATION and (
        raw or generation["max_tokens"] is not None or generation["temperature"]
    ):
        raise click.UsageError(f"--max-tokens, --temperature and --raw are not for {model.task}")
    if model.task == Task.GENERATION:
        is_chat = CHAT_TEMPLATE in loaded.assets and not raw
        streams = [
            model.stream([{"role": "user", "content": t}] if is_chat else t, **generation) for t in texts
        ]
        report: dict[str, Any] = {"texts": ["".join(stream) for stream in streams] if as_json else []}
        for stream in streams if not as_json else ():
            for piece in stream:
                print_piece(piece)
            print_piece("\n")
    elif model.task == Task.EMBEDDING:
        report = {"embeddings": model.embed(texts).tolist()}
    elif model.task == Task.RANKING:
        if len(texts) < 2:
            raise click.UsageError(
                "this model ranks documents; give the query as --text, and then each document"
            )
        report = {"scores": model.rerank(texts[0], texts[1:]).tolist()}
    else:
        report = {"labels": model.classify(texts)}
    if as_json:
        print_json({"path": loaded._name, "task": model.task, **report})
    else:
        _print_report(report, [inert(text, _SHOWN_CHARACTERS) for text in texts])


def _print_report(report: dict[str, Any], texts: list[str]) -> None:
    for text, vector in zip(texts, report.get("embeddings", ()), strict=False):
        shown = ", ".join([*(f"{value:.4f}" for value in vector[:_SHOWN_VALUES]), "..."])
        print_line(Styled(text, "bold"), "  ", Styled(f"float32[{len(vector)}]", "cyan"), f"  [{shown}]")
    for text, labels in zip(texts, report.get("labels", ()), strict=False):
        print_line(Styled(text, "bold"))
        print_table(
            ([str(label), f"{p:.4f}"] for label, p in list(labels.items())[:_SHOWN_LABELS]), "<>", "  "
        )
    ranked = sorted(zip(report.get("scores", ()), texts[1:], strict=False), reverse=True)
    print_table(([f"{score:.4f}", text] for score, text in ranked), "><")
