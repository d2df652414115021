"""A hub-style folder as one model: which file holds the weights, and which files are its assets."""

import logging
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

from fbmodel.errors import SerializationError, UnsupportedFormatError
from fbmodel.formats.known_files import is_known, is_stray_link, named_code
from fbmodel.formats.registry import codec_for
from fbmodel.formats.safetensors.pipeline_index import INDEX, components
from fbmodel.ir.lazy_dict import Deferred
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile
from fbmodel.storage.folders import Folder
from fbmodel.storage.urls import is_url, without_credentials
from fbmodel.wording import first_few

log = logging.getLogger("fbmodel")

# A repository often has the same weights in several formats. These names win, as they do in transformers.
PREFERRED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Failing those, the names of transformers, PEFT, diffusers, OpenCLIP and Mistral, less any "pytorch_".
_USUAL_STEMS = ("model", "adapter_model", "diffusion_model", "open_clip_model", "consolidated")
_VARIANT = r"(?:\.(?P<{}>fp16|bf16|fp32|fp8|ema|non_ema))?"
_COPY = re.compile(
    rf"(?P<stem>.*?){_VARIANT.format('before')}\.(?P<form>safetensors|bin|pt|pth|ckpt)"
    rf"(?:{_VARIANT.format('within')}\.index{_VARIANT.format('after')}\.json)?"
)
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.\w+")
_INDEX = r"(safetensors|bin)(\.\w+)?\.index(\.\w+)?\.json"
_READABLE = re.compile(rf".*\.(fbm|safetensors|onnx|gguf|pt|pth|ckpt|{_INDEX})|.*model.*\.bin", re.IGNORECASE)
_WEIGHTS = re.compile(
    r".*\.(bin|h5|hdf5|keras|msgpack|ot|ort|tflite|mlmodel|pb|pt2|pte|nemo|ggml|engine|onnx_data(_\d+)?"
    r"|onnx\.data|index\.json|data-\d+-of-\d+)|(model|weights)[^.]*\.npz",
    re.IGNORECASE,
)
_SHARD = re.compile(r"-\d+-of-\d+\.")
_FIRST_GGUF_PART = re.compile(r"-00001-of-\d+\.gguf")
_LITTER = re.compile(r"Thumbs\.db|desktop\.ini|events\.out\.tfevents\..*|.*\.(pyc|incomplete)")
_ADAPTER_WEIGHTS = {"adapter_model.safetensors", "adapter_model.bin"}
_MOST_NAMED = 20


def main_files(folder: Folder) -> dict[str, str]:
    """The file that holds the weights or lists their shards, under "", or one for each component."""
    names = _top_files(folder)
    if INDEX not in names or set(names).intersection(PREFERRED):
        return {"": _main(folder.name, names)}
    if len(whole := _whole(names)) == 1:
        log.warning(
            "%s: loading %s alone, and not the pipeline; move that file away to get the pipeline",
            folder.name,
            whole[0],
        )
        return {"": whole[0]}
    inside: dict[str, list[str]] = {part: [] for part in components(folder.open(INDEX, "read"))}
    for part, _, name in (path.partition("/") for path in folder.files(recursive=True)):
        if part in inside and "/" not in name and (name == "config.json" or _READABLE.fullmatch(name)):
            inside[part].append(name)
    # Only a component with weights has a config.json, so one without them is an unfinished download.
    found = {
        part: f"{part}/{_main(without_credentials(folder.location(part)), own)}"
        for part, own in inside.items()
        if own
    }
    return found or {"": _main(folder.name, names)}


def main_file(folder: Folder) -> str:
    """For a folder that must be one model, and no pipeline."""
    return _main(folder.name, _top_files(folder))


def _top_files(folder: Folder) -> list[str]:
    """An overlay that was put beside a checkpoint does not change what that folder loads as."""
    names = list(folder.files(recursive=False))
    ours = {name for name in names if name.lower().endswith(".fbm")}
    if not ours or set(names).intersection(PREFERRED) or not set(_whole(names)) - ours:
        return names
    has_base = codec_for(GraphDumpFormat.FLATBUFFERS).has_base
    return [name for name in names if name not in ours or not has_base(folder.open(name, "mmap"))]


def _whole(names: Iterable[str]) -> list[str]:
    readable = filter(_READABLE.fullmatch, names)
    return [name for name in readable if not _SHARD.search(name) or _FIRST_GGUF_PART.search(name)]


def _main(place: str, names: list[str]) -> str:
    if preferred := [name for name in PREFERRED if name in names]:
        return preferred[0]
    whole, shards = _whole(names), list(filter(_READABLE.fullmatch, names))
    if not all(map(_TRAINING_STATE.fullmatch, shards)):
        whole = [name for name in whole if not _TRAINING_STATE.fullmatch(name)]
    if not shards:
        whole = [name for name in names if name.lower().endswith(".npz")]
    if len(whole) == 1:
        return whole[0]
    if best := _best_copy(whole):
        return best
    if whole:
        several = first_few(whole, show=repr)
        raise SerializationError(f"{place}: holds several models ({several}); name the one to load")
    if shards:
        found = first_few(shards, show=repr)
        raise SerializationError(
            f"{place}: holds shards ({found}) but not their index or first part; fetch it"
        )
    raise UnsupportedFormatError(
        f"{place}: has no .fbm, safetensors, ONNX, GGUF, NPZ or PyTorch file at its top level; "
        "name the model's file, or the folder that holds it"
    )


def _best_copy(names: list[str]) -> str | None:
    """Of files that are one model in several forms, or that have a library's usual name."""
    copies: dict[str, list[tuple[str, bool, str]]] = {}
    for name in names:
        found = _COPY.fullmatch(name)
        variant = found and (found["before"] or found["within"] or found["after"])
        stem = found["stem"].replace("pytorch_", "") if found else name
        copies.setdefault(stem, []).append((variant or "", not found or found["form"] != "safetensors", name))
    usual = [stem for stem in _USUAL_STEMS if stem in copies] or list(copies)
    if len(usual) != 1:
        return None
    variants = {variant for variant, _, _ in copies[usual[0]]}
    # Between two variants and no original, the choice is the user's.
    return min(copies[usual[0]])[2] if "" in variants or len(variants) == 1 else None


def asset_files(folder: Folder, weights: Sequence[InputFile], parts: Collection[str]) -> dict[str, int]:
    """The sizes of the files that belong to the folder's model, by name. A warning names the others."""
    loaded = {file._url or file.name for file in weights} - {folder.location(INDEX)}
    sizes = folder.files(recursive=True)
    files = {name: size for name, size in sizes.items() if folder.location(name) not in loaded}
    # Some components have no weights. A pipeline's are left out if a model beside it was loaded instead.
    inside = () if "" in parts else components(folder.open(INDEX, "read"))
    local = () if is_url(folder.name) else files
    strays = {name for name in local if is_stray_link(folder.location(name), folder.name, weights[0].path)}
    kept = {name for name in files.keys() - strays if is_known(name, inside)}
    kept |= named_code(kept, files.keys() - kept - strays, lambda name: _read(folder, name, files[name]))
    adapter = _ADAPTER_WEIGHTS & (files.keys() - strays)
    # If one of those was loaded, the adapter is the model.
    if adapter and loaded.isdisjoint(map(folder.location, _ADAPTER_WEIGHTS)):
        kept.add(max(adapter))
        log.warning(
            "%s: these are the weights without its adapter, which becomes the asset %r; "
            "`fbmodel build` of the folder applies it",
            folder.name,
            max(adapter),
        )
    _report(folder, [name for name in files if name not in kept], kept, strays)
    return {name: size for name, size in files.items() if name in kept}


def _report(folder: Folder, left_out: list[str], kept: Collection[str], strays: Collection[str]) -> None:
    place, shown = folder.name, dict[str, None]()
    # A subfolder with weights is an export, a checkpoint or another model, and so is its configuration.
    others = {name.partition("/")[0] for name in left_out if _holds_weights(name)}
    used = {name.partition("/")[0] for name in kept}
    for name in left_out:
        top, slash, _ = name.partition("/")
        if name in strays and is_known(name, used):
            shown[f"{name!r} (a link that leads elsewhere)"] = None
        elif _holds_weights(name) or top in others - used:
            log.info("%s: leaving out %r, which belongs to other weights", place, name)
        elif not _LITTER.fullmatch(posixpath.basename(name)):
            shown[repr(name if top in used else top + slash)] = None
    if shown:
        log.warning(
            "%s: leaving out what is not known to belong to a model: %s; add a file with `edit --set-asset`",
            place,
            first_few(list(shown), _MOST_NAMED),
        )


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
