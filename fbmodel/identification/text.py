"""Text: model descriptions, and what a failed download leaves."""

import re

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.codec import Fault, Finding
from fbmodel.formats.text import as_utf8
from fbmodel.storage import InputFile

_ANY_OPENING = re.compile(rb"version |7767517|\s*<")
_LFS_POINTER = re.compile(rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v(\d+)\r?\n")
_LFS_SIZE = re.compile(rb"^size (\d{1,20})\s*$", re.MULTILINE)
_NCNN = re.compile(rb"7767517[ \t]*\r?\n")
_PROLOG = rb"(?:\s|<\?.*?\?>|<!--.*?-->)*+"
_HTML = re.compile(_PROLOG + rb"<(?:!doctype\s+html|html|head|body)[\s>]", re.DOTALL | re.IGNORECASE)
_OPENVINO = re.compile(_PROLOG + rb"(?:<!DOCTYPE[^>]*>\s*)?<net(?=[\s>/])([^>]*)", re.DOTALL)
# As protobuf's text, ONNX's own syntax, or JSON. Each writer puts the version first.
_ONNX_TEXT = re.compile(rb"""(?:\s|#.*)*+(?:(\{)\s*"|<\s*)?ir(?:_v|V)ersion"?\s*:\s*"?(\d{1,9})\b""")
_XML_VERSION = re.compile(rb"""\sversion\s*=\s*["'](\d+)["']""")


def probe(source: InputFile) -> Finding | None:
    head = as_utf8(source.head)
    if described := _ONNX_TEXT.match(head):
        return Finding("onnx-json" if described[1] else "onnx-text", version=described[2].decode())
    if not _ANY_OPENING.match(head):
        return None
    if pointer := _LFS_POINTER.match(head):
        size = _LFS_SIZE.search(head)
        real = f"the real file of {int(size[1]):,} bytes" if size else "the real file"
        problem = f"this is a Git LFS pointer, not {real}; run `git lfs pull`, or download the file itself"
        return Finding(
            "git-lfs-pointer", version=pointer[1].decode(), fault=Fault(UnsupportedFormatError, problem)
        )
    if _HTML.match(head):
        problem = (
            "this is an HTML page, not a model; download the file from its direct link "
            "(on Hugging Face, /resolve/ rather than /blob/), signed in if the site needs it"
        )
        return Finding("html", fault=Fault(UnsupportedFormatError, problem))
    if root := _OPENVINO.match(head):
        version = _XML_VERSION.search(root[1])
        return Finding("openvino", version=version[1].decode() if version else None)
    if _NCNN.match(head):
        return Finding("ncnn")
    return None
