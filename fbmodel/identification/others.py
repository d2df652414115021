"""Every format but our own, tried from the surest signature to the weakest."""

from fbmodel.identification import archives, gguf, magics, pickles, protobufs, safetensors, text
from fbmodel.identification.result import FETCH_AGAIN, Identification
from fbmodel.identification.window import Window

_CHECKERS = (
    gguf.check,
    magics.check,
    archives.check,
    safetensors.check,
    pickles.check,
    text.check,
    protobufs.check,
)


def identify_other(window: Window) -> Identification:
    if not window.size:
        return Identification("empty", problem=f"the file is empty; {FETCH_AGAIN}")
    for check in _CHECKERS:
        if found := check(window):
            return found
    return Identification("unknown")
