"""A hub-style folder as one model."""

import os
from collections.abc import Mapping
from typing import Any


def main_file(folder: str) -> str:
    """The path of the file that holds the folder's weights, or lists its shards."""
    return os.path.join(folder, "model.safetensors")


def assets(folder: str) -> Mapping[str, Any]:
    """The folder's configuration and tokenizer files, by relative name."""
    return {}
