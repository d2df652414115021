"""Which names in a folder may be those of files that name other files, a backup's included."""

import re

# A remote ONNX file is fetched whole to learn what it names. One with external data is seldom larger.
MOST_FETCHED_BYTES = 16 << 20
SHARD_INDEX_SUFFIX = ".safetensors.index.json"


def may_be_onnx(name: str) -> bool:
    """Data files are not, and nor are the hidden files of a save that is under way."""
    name = name.lower()
    return name.endswith(".onnx") or (
        ".onnx" in name and not name.startswith(".") and not re.search(r"\.onnx.*[._]data", name)
    )


def may_be_index(name: str) -> bool:
    name = name.lower()
    return "index" in name and (name.endswith(".json") or not name.startswith("."))
