"""Ask the probes in turn, from the surest evidence to the weakest."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.codec import Fault, Finding
from fbmodel.formats.registry import codec_for
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile, Source
from fbmodel.storage.input import FETCH_AGAIN
from fbmodel.storage.opening import open_to_peek

# The other probes are imported on first use, so that loading an .fbm file pays for no other format.

UNKNOWN = Finding("unknown")

_OWN = GraphDumpFormat.FLATBUFFERS
_EMPTY = Finding("empty", fault=Fault(UnsupportedFormatError, f"the file is empty; {FETCH_AGAIN}"))


class Identification(NamedTuple):
    """What a file is. `version` is the one that it states, and `problem` what is wrong with it, or None.

    `format` is set for a `kind` that loads: fbmodel, onnx, safetensors, safetensors-index, gguf, npy, npz and
    pytorch. The other kinds are torchscript, torch-export, torch-package, torch-mobile, executorch,
    executorch-data, onnx-text, onnx-json, dduf, ort, tflite, tensorflow, keras, hdf5, coreml, openvino,
    tensorrt, ncnn, megengine, ggml, tensorizer, ztensor, pickle, git-lfs-pointer, html, empty and unknown.
    """

    kind: str
    format: GraphDumpFormat | None = None
    version: str | None = None
    problem: str | None = None


def identify(file: Source) -> Identification:
    """Say what a file is from a bounded part of its content. No content makes this raise.

    A file object keeps its position, but a pipe is read to its end. It can miss a cut, and missing shards.
    """
    source = open_to_peek(file)
    try:
        kind, format, version, fault, _ = probe(source)
        if fault is None and format is not None:
            fault = codec_for(format).shortfall(source)
        if fault is not None or kind == UNKNOWN.kind:
            from fbmodel.formats.reencoding import reencoding_fault

            fault = reencoding_fault(source) or fault
    finally:
        source.release()
    return Identification(kind, format, version, fault and fault.text)


def probe(source: InputFile) -> Finding:
    if not source.size:
        return _EMPTY
    fallback = codec_for(_OWN).probe(source)
    if fallback is not None and not fallback.tentative:
        return fallback
    for other in _other_probes():
        if (found := other(source)) is not None:
            if not found.tentative:
                return found
            fallback = fallback or found
    return fallback or UNKNOWN


@functools.cache
def _other_probes() -> list[Callable[[InputFile], Finding | None]]:
    from fbmodel.identification import archives, magics, pickles, protobufs, text

    codecs = [codec_for(format) for format in GraphDumpFormat if format is not _OWN]
    # What we can load goes first: a name inside such a file may spell another kind's magic.
    loadable = [codec.probe for codec in sorted(codecs, key=lambda codec: codec.evidence)]
    return [*loadable, magics.probe, archives.probe, pickles.probe, text.probe, protobufs.probe]
