"""Metadata and assets as the text that a page shows."""

import contextlib
import json
from collections.abc import Iterator

import numpy as np

from fbmodel.errors import ChecksumError
from fbmodel.inspection.values import plain
from fbmodel.ir.model import Model
from fbmodel.wording import size

# These keep a page small enough to attach to a review, and a remote model quick to show.
MOST_TEXT_BYTES = 64 << 10
_MOST_LIST_CHARACTERS = 8000
_MOST_ASSETS = 32
_MOST_CONFIG_BYTES = 4 << 20


def metadata_text(model: Model, key: str) -> str:
    if (nbytes := model.metadata.nbytes(key)) > MOST_TEXT_BYTES:
        return f"({size(nbytes)}, not shown)"
    if isinstance(value := model.metadata[key], str | np.floating):
        return str(value)
    text, most = json.dumps(plain(value), ensure_ascii=False), _MOST_LIST_CHARACTERS
    return text if len(text) <= most else f"{text[:most]}... ({size(nbytes)} in all)"


def asset_texts(model: Model) -> Iterator[tuple[str, str]]:
    """Those of the small assets that are sound and in UTF-8. Chat templates come first."""
    small = [name for name in model.assets if model.assets.nbytes(name) <= MOST_TEXT_BYTES]
    for name in sorted(small, key=lambda name: "chat_template" not in name)[:_MOST_ASSETS]:
        with contextlib.suppress(UnicodeDecodeError, ChecksumError):
            if "\0" not in (text := model.assets[name].decode("utf-8-sig")):
                yield name, text


def chat_templates(model: Model) -> Iterator[tuple[str, str]]:
    """Those that lie inside a JSON asset, where their lines are escaped and cannot be read."""
    for name in ("tokenizer_config.json", "chat_template.json"):
        if name in model.assets and model.assets.nbytes(name) <= _MOST_CONFIG_BYTES:
            with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError, ChecksumError):
                found = json.loads(model.assets[name])["chat_template"]
                for one in found if isinstance(found, list) else [{"name": "default", "template": found}]:
                    if isinstance(one["template"], str):
                        yield f"{one['name']}, in {name}", one["template"]
