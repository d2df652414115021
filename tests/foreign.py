"""Bases of other formats, and overlays on them."""

import json
import struct

import fbmodel
from tests.formats.fbm.planned import small_model
from tests.tuning import tuned

NAMES = {"single": "model.safetensors", "shards": "model.safetensors.index.json", "gguf": "model.gguf"}
SMALL_BASES = NAMES | {"single": "single.safetensors"}


def weights(seed=0):
    """Those of `tuned(seed)`, under other names."""
    return {f"model.{name}": tensor for name, tensor in tuned(seed).tensors.items()}


def save_base(folder, form="single", tensors=None, **options):
    folder.mkdir(exist_ok=True)
    if form == "shards":
        options = {"max_shard_size": 20_000} | options
    if form == "gguf":
        options["metadata"] = {"general.architecture": "none"} | options.get("metadata", {})
    fbmodel.save(tensors or weights(), folder / NAMES[form], **options)
    return folder / NAMES[form]


def save_overlay(folder, form="single", **options):
    """The base has the weights of `tuned(0)`, and the overlay is `tuned(1)`."""
    base = save_base(folder, form)
    fbmodel.save(tuned(1), folder / "model.fbm", base=base, **options)
    return base, folder / "model.fbm"


def save_chain(folder, form="single", **options):
    """`tuned(2)` on `tuned(1)` on a base."""
    base, middle = save_overlay(folder, form, assets={"vocabulary": bytes(range(256)) * 300})
    model = tuned(2).replace(assets=dict(fbmodel.load(middle).assets))
    fbmodel.save(model, folder / "top.fbm", base=middle, **options)
    return base, middle, folder / "top.fbm"


def small_overlays(folder):
    """single.fbm, shards.fbm and gguf.fbm, on the `SMALL_BASES`, and top.fbm on the last."""
    model = small_model()
    held = {f"base.{name}": model.tensors[name] for name in ("padded", "whole", "kernel")}
    for form, name in SMALL_BASES.items():
        fbmodel.save(held, folder / name, max_shard_size=64, metadata={"general.architecture": "none"})
        fbmodel.save(model, folder / f"{form}.fbm", base=folder / name)
    fbmodel.save(model, folder / "top.fbm", base=folder / "gguf.fbm")
    return [folder / f"{name}.fbm" for name in (*SMALL_BASES, "top")]


def misaligned(content):
    """A safetensors file whose data begins at an odd byte, as older writers left it."""
    (length,) = struct.unpack_from("<Q", content)
    header = json.dumps(json.loads(content[8 : 8 + length])).encode()
    header += b" " * (1 - len(header) % 2)
    return struct.pack("<Q", len(header)) + header + content[8 + length :]


def borrowed_extents(overlay):
    return fbmodel.load(overlay).origin.contents.base.extents()
