"""Print what a built file answered, for a person to read."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fbmodel.cli.output import Cell, Styled, print_line, print_table
from fbmodel.wording import inert

_SHOWN_CHARACTERS, _SHOWN_VALUES, _SHOWN_LABELS = 60, 6, 5


def print_answers(report: Mapping[str, Any], names: Sequence[str], *, has_own_labels: bool) -> None:
    """`names` has one for each input. Of scores and answers, the first is the query or question."""
    shown = [inert(name, _SHOWN_CHARACTERS) for name in names]
    for name, vector in zip(shown, report.get("embeddings", ()), strict=False):
        values = ", ".join([*(f"{value:.4f}" for value in vector[:_SHOWN_VALUES]), "..."])
        print_line(Styled(name, "bold"), "  ", Styled(f"float32[{len(vector)}]", "cyan"), f"  [{values}]")
    for name, labels in zip(shown, report.get("labels", ()), strict=False):
        print_line(Styled(name, "bold"))
        likeliest = itertools.islice(labels.items(), None if has_own_labels else _SHOWN_LABELS)
        print_table(([str(label), f"{p:.4f}"] for label, p in likeliest), "<>", "  ")
    for name, entities in zip(shown, report.get("entities", ()), strict=False):
        print_line(Styled(name, "bold"))
        print_table(([Styled(str(e["label"]), "cyan"), *_span(e)] for e in entities), "<>><", "  ")
    if "answers" in report:
        print_table(map(_span, report["answers"]), ">><")
    if "scores" in report:
        ranked = sorted(zip(report["scores"], shown[1:], strict=True), reverse=True)
        print_table(([f"{score:.4f}", name] for score, name in ranked), "><")


def _span(span: Mapping[str, Any]) -> list[Cell]:
    return [f"{span['score']:.4f}", Styled(f"{span['start']}:{span['end']}", "dim"), span["text"]]
