"""Text: model descriptions, shard indexes, and what a failed download leaves."""

import codecs
import re

from fbmodel.identification.result import Identification
from fbmodel.identification.window import Window
from fbmodel.options import GraphDumpFormat

# UTF-32's little-endian mark begins with UTF-16's.
_WIDE_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_INDEX_BYTES = 1 << 20
_LFS_POINTER = re.compile(rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v(\d+)\r?\n")
_LFS_SIZE = re.compile(rb"^size (\d{1,20})\s*$", re.MULTILINE)
_NCNN = re.compile(rb"7767517[ \t]*\r?\n")
_PROLOG = rb"(?:\s|<\?.*?\?>|<!--.*?-->)*+"
_HTML = re.compile(_PROLOG + rb"<(?:!doctype\s+html|html|head|body)[\s>]", re.DOTALL | re.IGNORECASE)
_OPENVINO = re.compile(_PROLOG + rb"(?:<!DOCTYPE[^>]*>\s*)?<net(?=[\s>/])([^>]*)", re.DOTALL)
_XML_VERSION = re.compile(rb"""\sversion\s*=\s*["'](\d+)["']""")
_FIRST_KEY = re.compile(rb'\s*\{\s*"(metadata")?')
_WEIGHT_MAP = re.compile(rb'"weight_map"\s*:\s*\{')


def check(window: Window) -> Identification | None:
    head = _as_utf8(window.head)
    if pointer := _LFS_POINTER.match(head):
        size = _LFS_SIZE.search(head)
        real = f"the real file of {int(size[1]):,} bytes" if size else "the real file"
        problem = f"this is a Git LFS pointer, not {real}; run `git lfs pull`, or download the file itself"
        return Identification("git-lfs-pointer", version=pointer[1].decode(), problem=problem)
    if _HTML.match(head):
        problem = (
            "this is an HTML page, not a model; download the file from its direct link "
            "(on Hugging Face, /resolve/ rather than /blob/), signed in if the site needs it"
        )
        return Identification("html", problem=problem)
    if root := _OPENVINO.match(head):
        version = _XML_VERSION.search(root[1])
        return Identification("openvino", version=version[1].decode() if version else None)
    if _NCNN.match(head):
        return Identification("ncnn")
    if _is_shard_index(window, head):
        return Identification("safetensors-index", GraphDumpFormat.SAFETENSORS)
    return None


def _is_shard_index(window: Window, head: bytes) -> bool:
    opening = _FIRST_KEY.match(head)
    if opening is None:
        return False
    if _WEIGHT_MAP.search(head):
        return True
    # Only an index's metadata comes before its map, so no other JSON is worth a longer look.
    return bool(opening[1] and _WEIGHT_MAP.search(_as_utf8(window.read(0, _INDEX_BYTES))))


def _as_utf8(text: bytes) -> bytes:
    for encoding, marks in _WIDE_ENCODINGS.items():
        if text.startswith(marks):
            return text.decode(encoding, "replace").encode()
    return text.removeprefix(codecs.BOM_UTF8)
