"""A hub-style folder as one model: which file holds the weights, and which files are its assets."""

import logging
import posixpath
import re
from collections.abc import Iterable, Mapping
from functools import partial

from fbmodel.errors import SerializationError, UnsupportedFormatError
from fbmodel.ir.lazy_dict import Deferred
from fbmodel.ir.model import Model
from fbmodel.storage import InputFile
from fbmodel.storage.folders import Folder

log = logging.getLogger("fbmodel")

# A repository often has the same weights in several formats. These names win, as they do in transformers.
_PREFERRED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_INDEX = r"(safetensors|bin)\.index(\.\w+)?\.json"
_READABLE = re.compile(rf".*\.(fbm|safetensors|onnx|gguf|pt|pth|ckpt|{_INDEX})|.*model.*\.bin", re.IGNORECASE)
_WEIGHTS = re.compile(
    r".*\.(bin|h5|hdf5|keras|msgpack|ot|ort|tflite|mlmodel|pb|pt2|pte|nemo|ggml|engine|onnx_data(_\d+)?"
    r"|onnx\.data|index\.json|data-\d+-of-\d+)|(model|weights)[^.]*\.npz",
    re.IGNORECASE,
)
_SHARD = re.compile(r"-\d+-of-\d+\.")
_FIRST_GGUF_PART = re.compile(r"-00001-of-\d+\.gguf")
_LITTER = re.compile(r"Thumbs\.db|desktop\.ini|events\.out\.tfevents\..*|.*\.(pyc|incomplete)")
# A stage of a sentence-transformers pipeline, such as 2_Dense. Its weights are in no other file.
_PIPELINE_STAGE = re.compile(r"\d+_[A-Za-z]\w*")


def main_file(folder: Folder) -> str:
    """The name of the file that holds the folder's weights, or lists its shards."""
    names = list(folder.files(recursive=False))
    if preferred := [name for name in _PREFERRED if name in names]:
        return preferred[0]
    readable = [name for name in names if _READABLE.fullmatch(name)]
    whole = [name for name in readable if not _SHARD.search(name) or _FIRST_GGUF_PART.search(name)]
    if len(whole) == 1:
        return whole[0]
    if whole:
        raise SerializationError(
            f"{folder.name}: holds several models ({_some(whole)}); name the one to load"
        )
    if readable:
        raise SerializationError(
            f"{folder.name}: holds shards ({_some(readable)}) but not their index or first part; fetch it"
        )
    raise UnsupportedFormatError(
        f"{folder.name}: has no .fbm, safetensors, ONNX, GGUF or PyTorch file at its top level; "
        "name the model's file, or the folder that holds it"
    )


def asset_files(folder: Folder, weights: Iterable[InputFile]) -> dict[str, int]:
    """The sizes of the folder's configuration and tokenizer files, by name."""
    files = folder.files(recursive=True)
    parts = {file.name for file in weights}
    # A subfolder with weights is an export, a checkpoint or another model, and so is its configuration.
    others = {name.partition("/")[0] for name in files if _holds_weights(name)}
    assets = {}
    for name, size in files.items():
        top = name.partition("/")[0]
        if folder.location(name) in parts or _LITTER.fullmatch(posixpath.basename(name)):
            continue
        if top in others and not _PIPELINE_STAGE.fullmatch(top):
            log.info("%s: leaving out %r, which belongs to other weights", folder.name, name)
        else:
            assets[name] = size
    return assets


def with_assets(model: Model, folder: Folder, files: Mapping[str, int]) -> Model:
    """The model's own assets win over the folder's."""
    assets = {name: Deferred(partial(_read, folder, name, size), size) for name, size in files.items()}
    own = model.assets
    assets |= {name: Deferred(partial(own.__getitem__, name), own.nbytes(name)) for name in own}
    return model.replace(assets=assets)


def _holds_weights(path: str) -> bool:
    name = posixpath.basename(path)
    return bool(_READABLE.fullmatch(name) or _WEIGHTS.fullmatch(name))


def _read(folder: Folder, name: str, size: int) -> bytes:
    file = folder.open(name, "read")
    if file.size != size:
        raise SerializationError(f"{file.name}: changed after its folder was loaded; load the folder again")
    return file.read(0, size).tobytes()


def _some(names: Iterable[str]) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:5] + ["..."] * (len(shown) > 5))
