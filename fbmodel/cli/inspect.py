"""`fbmodel inspect`."""

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

from fbmodel.cli.arguments import limits_option
from fbmodel.cli.output import (
    LOCATION,
    Cell,
    Styled,
    json_option,
    print_heading,
    print_json,
    print_line,
    print_table,
)
from fbmodel.inspection.facts import describe_plan, facts
from fbmodel.inspection.summary import summarize
from fbmodel.inspection.tree import empty_branch
from fbmodel.ir.model import find_method
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.serializer.opening import open_model
from fbmodel.wording import amount, counted, inert, size

Report = dict[str, Any]
Row = Sequence[Cell]

_SHOWN_ROWS = {"Modules": 40, "Metadata": 40, "Tensors": 10, "Operators": 10}
_USUAL_ROWS = 20
_VALUE_CHARACTERS = 60


@click.command("inspect")
@click.argument("model", type=LOCATION)
@click.option(
    "-f",
    "--filter",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="List just the tensors whose names hold this text or match this glob. Repeatable.",
)
@click.option(
    "--depth", type=click.IntRange(min=0), metavar="LEVELS", help="Levels of modules; 3 by default."
)
@click.option("-a", "--all", "everything", is_flag=True, help="Show every row, and metadata in full.")
@click.option(
    "--graph",
    "method",
    is_flag=False,
    flag_value="forward",
    metavar="[METHOD]",
    help="List just the nodes of a method, by default forward.",
)
@limits_option
@json_option
def command(
    model: str,
    patterns: tuple[str, ...],
    depth: int | None,
    everything: bool,
    method: str | None,
    limits: Limits,
    as_json: bool,
) -> None:
    """Show what MODEL holds, without reading its weights.

    Layers that are alike share a row. A tied tensor counts once in the summary, and under each of its names
    in the tree. Without --all, a metadata value over 1 KiB is not read, and only its size is shown.

    JSON has path, format, version, content_hash, file_bytes, producer, parameters, tensor_count, tied_count,
    tensor_bytes, dtypes, node_count, opsets, functions, inputs, outputs, operators, modules, tensors,
    metadata, large_metadata, assets, unsafe_names, base, kernel and plans. A tensor has name, dtype, shape,
    bytes, tied_to and borrowed. An overlay's base has path, content_hash, borrowed_bytes, borrowed_tensors
    and borrowed_assets. kernel has the path that would run here, or the reason why none would. With --graph,
    JSON has only path, method and graph, which is a list of lines.

    A plan has method, engine_version, machine, block, lowering and kernel, which say what it is for. fits and
    reason say whether it runs here, and fits is null without ONNX Runtime. finished is false if the engine
    optimizes it at each start. packed lists the weights that are copied, and runs_in_place says that none is.
    """
    loaded, origin = open_model(model, None, GraphLoadConfig(limits=limits))
    if method is not None:
        lines = str(find_method(loaded, method)[2].graph).split("\n")
        if as_json:
            print_json({"path": model, "method": method, "graph": lines})
        else:
            print_table(([line] for line in lines), "<")
        return
    report = summarize(loaded, origin, patterns, whole_values=everything)
    if as_json:
        print_json({"path": model, **report})
    elif patterns:
        print_table(_tensor_rows(report), "<<<><")
        matched = size(sum(tensor["bytes"] for tensor in report["tensors"]))
        total = counted(report["tensor_count"], "tensor")
        print_line(Styled(f"{len(report['tensors']):,} of {total}, {matched}", "dim"))
    else:
        print_line(Styled(model, "bold"))
        print_table(([Styled(label, "dim"), text] for label, text in facts(report)), "<<", "  ")
        _print_sections(report, depth if depth is not None else sys.maxsize if everything else 3, everything)


def _print_sections(report: Report, depth: int, everything: bool) -> None:
    root = report["modules"]
    has_tree = root["children"] or root["class_name"] or root["methods"] not in ([], ["forward"])
    sections: list[tuple[str, str, list[Row]]] = [
        ("Inputs", "<<", [[v["name"], Styled(v["type"] or "?", "cyan")] for v in report["inputs"]]),
        ("Outputs", "<<", [[v["name"], Styled(v["type"] or "?", "cyan")] for v in report["outputs"]]),
        ("Plans", "<<<<", [_plan_row(plan) for plan in report["plans"]]),
        ("Weights that do not run in place", "<<<<>", _packed_rows(report)),
        ("Modules", "<<>><", list(_tree_rows([root], "", "", depth)) if has_tree else []),
        ("Operators", "<>", [[name, f"{count:,}"] for name, count in report["operators"].items()]),
        ("Tensors", "<<<><", _tensor_rows(report)),
        ("Metadata", "<<", _metadata_rows(report, everything)),
        ("Assets", "<><", _asset_rows(report)),
    ]
    for title, align, rows in sections:
        most = _SHOWN_ROWS.get(title, _USUAL_ROWS)
        shown = rows if everything or len(rows) <= most + 1 else rows[:most]
        if rows:
            print_heading(title, "" if shown is rows else f"{most} of {len(rows):,}; --all shows the rest")
            print_table(shown, align, "  ")


def _tensor_rows(report: Report) -> list[Row]:
    return [
        [
            tensor["name"],
            Styled(tensor["dtype"], "cyan"),
            Styled(str(list(tensor["shape"])), "cyan"),
            size(tensor["bytes"]),
            Styled(", ".join(_tensor_notes(tensor)), "dim"),
        ]
        for tensor in report["tensors"]
    ]


def _tensor_notes(tensor: Report) -> Iterator[str]:
    if tensor["borrowed"]:
        yield "borrowed"
    if tensor["tied_to"] is not None:
        yield f"tied to {tensor['tied_to']}"


def _asset_rows(report: Report) -> list[Row]:
    borrowed = set(report["base"]["borrowed_assets"] if report["base"] else ())
    return [
        [name, size(nbytes), Styled("borrowed" if name in borrowed else "", "dim")]
        for name, nbytes in report["assets"].items()
    ]


def _plan_row(plan: Report) -> Row:
    platform, how = describe_plan(plan)
    if plan["fits"]:
        fit = Styled("fits here", "green")
    else:
        verdict = "fit unknown" if plan["fits"] is None else "does not fit"
        # The row has said what it is for.
        reason = plan["reason"].removeprefix(f"it is for {platform}, and ")
        fit = Styled(f"{verdict}: {reason}", "yellow")
    return [plan["method"], Styled(platform, "cyan"), how, fit]


def _packed_rows(report: Report) -> list[Row]:
    return [
        [
            method,
            Styled("(constant)", "dim") if weight["name"] is None else weight["name"],
            Styled(weight["dtype"], "cyan"),
            Styled(str(list(weight["shape"])), "cyan"),
            size(weight["bytes"]),
        ]
        for plan in report["plans"]
        for method in [inert(plan["method"], _VALUE_CHARACTERS)]
        for weight in plan["packed"]
    ]


def _metadata_rows(report: Report, everything: bool) -> list[Row]:
    most = None if everything else _VALUE_CHARACTERS
    rows: list[Row] = [
        [key, Styled(inert(json.dumps(value, ensure_ascii=False), most), "green")]
        for key, value in report["metadata"].items()
    ]
    return rows + [[key, Styled(f"<{size(n)}>", "dim")] for key, n in report["large_metadata"].items()]


def _tree_rows(run: list[Report], lead: str, indent: str, depth: int) -> Iterator[Row]:
    """A branch, standing for all of `run`, and what is below it."""
    branch = run[0]
    name = branch["name"] if len(run) == 1 else f"{branch['name']}..{run[-1]['name']}"
    # A name that only leads to one other is no level of its own.
    while (
        lead
        and not branch["class_name"]
        and [c["tensors"] for c in branch["children"]] == [branch["tensors"]]
    ):
        branch = branch["children"][0]
        name += f".{branch['name']}"
    notes = [f"each of {len(run)}"] if len(run) > 1 else []
    notes += [f"{method}()" for method in branch["methods"] if method != "forward"]
    notes += [] if branch["optimize"] else ["not optimized"]
    figures = [amount(branch["parameters"]), size(branch["bytes"])] if branch["tensors"] else ["", ""]
    yield [
        lead + name or "(root)",
        Styled(branch["class_name"], "cyan"),
        *figures,
        Styled(", ".join(notes), "dim"),
    ]
    runs = _runs(branch["children"]) + _own_tensors(branch) if depth and branch["children"] else []
    fork, last, stem = (
        ("├─ ", "└─ ", "│  ") if sys.stdout.encoding.lower().startswith("utf") else ("|- ", "`- ", "|  ")
    )
    for child in runs:
        tip, below = (last, "   ") if child is runs[-1] else (fork, stem)
        yield from _tree_rows(child, indent + tip, indent + below, depth - (len(runs) > 1))


def _own_tensors(branch: Report) -> list[list[Report]]:
    """A row for what is in none of the branch's children, so that the figures add up."""
    own = {
        figure: branch[figure] - sum(child[figure] for child in branch["children"])
        for figure in ("tensors", "parameters", "bytes")
    }
    return [[empty_branch(f"({counted(own['tensors'], 'tensor')})") | own]] if own["tensors"] else []


def _runs(branches: list[Report]) -> list[list[Report]]:
    """Numbered layers in order, with those that are alike and consecutive together."""
    if not all(branch["name"].isdecimal() and len(branch["name"]) < 10 for branch in branches):
        return [[branch] for branch in branches]
    ordered = enumerate(sorted(branches, key=lambda branch: int(branch["name"])))
    runs = itertools.groupby(ordered, lambda item: (int(item[1]["name"]) - item[0], item[1] | {"name": ""}))
    return [[branch for _, branch in run] for _, run in runs]
