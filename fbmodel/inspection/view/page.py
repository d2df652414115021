"""One self-contained HTML page."""

import base64
import hashlib
import html
import importlib.util
import json
from pathlib import Path
from typing import Any

from fbmodel.errors import require
from fbmodel.wording import inert

_STATIC = Path(__file__).with_name("static")
# They share one scope, and the last starts the page.
_SCRIPTS = (
    *("elements", "format", "summary", "tree", "sizes", "tensors", "changes"),
    *("level", "boxes", "edges", "canvas", "links", "search", "details", "graph", "main"),
)
_CREDIT = "/* Graph layout: dagre, by Chris Pettitt, as kept in Netron by Lutz Roeder. MIT licence. */"


def layout_script() -> str:
    """Importing its package would bring in a web server."""
    found = importlib.util.find_spec("netron") or require("netron", "view").__spec__
    assert found is not None
    assert found.origin is not None
    return f"{_CREDIT}\n{Path(found.origin).with_name('dagre.js').read_text('utf-8')}"


def page(content: dict[str, Any], layout: str) -> bytes:
    """Its policy lets only this script and style run, and nothing be fetched."""
    script = "\n".join([layout, *(_static(f"{name}.js") for name in _SCRIPTS)])
    style = _static("page.css")
    # Without "<", no text in it can end its element.
    data = json.dumps(content, separators=(",", ":"), allow_nan=False, check_circular=False).replace(
        "<", "\\u003c"
    )
    title = " and ".join(model["name"] for model in content["models"])
    return (
        _static("page.html")
        .format(
            policy=f"default-src 'none'; img-src data:; script-src {_hash(script)}; style-src {_hash(style)}",
            title=html.escape(inert(title)),
            style=style,
            data=data,
            script=script,
        )
        .encode()
    )


def _static(name: str) -> str:
    return (_STATIC / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
