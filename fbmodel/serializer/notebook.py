"""A loaded model's summary in a notebook. No weight is read, and no node decoded."""

import html
import math

from fbmodel.formats.origin import Origin
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import identity_of, info_of
from fbmodel.wording import amount, counted, first_few, inert, size

_CHARACTERS = 80


def summary_html(model: Model, origin: Origin) -> str:
    entries, graph = list(model.tensors.entries()), model.graph
    infos = {identity_of(tensor): info_of(tensor) for _, tensor in entries}.values()
    parameters, nbytes = sum(math.prod(info.shape) for info in infos), sum(info.nbytes for info in infos)
    rows = {
        "format": [origin.format.value],
        "weights": [f"{counted(len(entries), 'tensor')}, {amount(parameters)} parameters, {size(nbytes)}"],
        "dtypes": list(dict.fromkeys(str(info.dtype) for info in infos)),
        "methods": list(model.module.methods) if model.module else [],
        "inputs": [f"{value.name} {value.type or ''}" for value in graph.inputs] if graph else [],
        "outputs": [f"{value.name} {value.type or ''}" for value in graph.outputs] if graph else [],
        "metadata": list(model.metadata),
        "assets": list(model.assets),
    }
    name = _text(origin.folder or origin.source.name)
    cells = "".join(
        f'<tr><th>{label}</th><td style="text-align:left">{first_few(items, show=_text)}</td></tr>'
        for label, items in rows.items()
        if items
    )
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{name}</caption>{cells}</table>'


def _text(text: str) -> str:
    return f"<code>{html.escape(inert(text.strip(), _CHARACTERS))}</code>"
