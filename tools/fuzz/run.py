"""Coverage-guided fuzzing of our own parsers with Atheris. Anything but an FbmodelError is a finding.

    .venv/bin/pip install --group fuzz
    .venv/bin/python tools/fuzz/run.py fbm -max_total_time=600

Arguments after the target go to libFuzzer. A finding's input is written to the working folder.
Without arguments it lists the targets: one for each parser, cache entries and overlays included.

The tests mutate 1,500 .fbm files, with their checksums recomputed. For more:

    FBMODEL_TEST_MUTATIONS=100000 .venv/bin/pytest tests/formats/fbm/test_damage.py -k mutated
"""

import argparse
import collections
import contextlib
import io
import itertools
import logging
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

# The hook stays on, since the codecs are imported on first use.
atheris.instrument_imports(include=["fbmodel"]).__enter__()

import fbmodel  # noqa: E402
from tests import foreign, hostile, models  # noqa: E402
from tests.formats import pickled  # noqa: E402
from tests.formats.fbm import planned  # noqa: E402

WEIGHTS = {"w": np.arange(6, dtype="f4").reshape(2, 3), "b": np.array([-1], "i1")}
METADATA = {"text": "a", "list": ["b", "c"], "numbers": np.array([1, 2], "u2"), "flag": True}
ENTRY, BASES = planned.with_bases()
PAIR = Path(tempfile.mkdtemp(prefix="fbmodel-fuzz-pair-"))


def fbm_seeds() -> list[bytes]:
    unprepared = models.full_model(), models.blocks_model(), WEIGHTS
    prepared = planned.prepared(), planned.prepared(interleaved=False)
    return [*(models.saved(model, alignment=16) for model in unprepared), *prepared, ENTRY]


def walk_entry(data: bytes) -> None:
    with contextlib.suppress(fbmodel.FbmodelError):
        hostile.walk_with_bases(hostile.resealed(data), BASES)


def overlay_seeds() -> list[bytes]:
    return [planned.overlay_pair(PAIR).read_bytes()]


def walk_overlay(data: bytes) -> None:
    (PAIR / "new").write_bytes(hostile.resealed(data))
    hostile.walk((PAIR / "new").replace(PAIR / "tuned.fbm"))


def foreign_seeds() -> list[bytes]:
    """An overlay on each form of base, and one on the last of those."""
    return [path.read_bytes() for path in foreign.small_overlays(PAIR)]


def walk_chain(data: bytes) -> None:
    """The file by itself, and as the base of another."""
    (PAIR / "new").write_bytes(hostile.resealed(data))
    hostile.walk((PAIR / "new").replace(PAIR / "gguf.fbm"))
    hostile.walk(PAIR / "top.fbm")


def foreign_base_seeds() -> list[bytes]:
    foreign_seeds()
    return [(PAIR / name).read_bytes() for name in foreign.SMALL_BASES.values()]


def walk_foreign_base(data: bytes) -> None:
    (PAIR / "new").write_bytes(data)
    (PAIR / "new").replace(PAIR / foreign.SMALL_BASES["gguf"])
    hostile.walk(PAIR / "gguf.fbm")


def onnx_seeds() -> list[bytes]:
    full = models.full_model().replace(tensors={})
    other = fbmodel.export_onnx(full, method="other").SerializeToString()
    return [
        other,
        *(models.saved(model, format="onnx", allow_loss=True) for model in (full, models.blocks_model())),
    ]


def weights_seeds(format: str) -> list[bytes]:
    return [models.saved(WEIGHTS, format=format, metadata=METADATA, allow_loss=True)]


def numpy_seeds() -> list[bytes]:
    single, compressed = io.BytesIO(), io.BytesIO()
    np.save(single, WEIGHTS["w"].T)
    np.savez_compressed(compressed, **WEIGHTS)
    return [single.getvalue(), compressed.getvalue(), *weights_seeds("npz")]


def pickle_seeds() -> list[bytes]:
    """What torch itself writes, in each protocol. The target gives every pickle the same storage."""
    import torch

    weight, seeds = torch.arange(6.0).reshape(2, 3), []
    state = {
        "w": torch.nn.Parameter(weight.T),
        "n": [
            weight._neg_view(),
            torch.Size([2]),
            torch.half,
            torch.device("cpu"),
            {1j, b"\xff"},
            bytearray(2),
        ],
        "args": argparse.Namespace(a=np.float32(1), b=np.eye(2), c=collections.Counter("ab")),
        (1, "k"): torch.quantize_per_tensor(weight, 0.1, 0, torch.qint32),
        "fp4": torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "module": torch.nn.PReLU(),
    }
    for protocol, key in itertools.product(range(6), state):
        torch.save({key: state[key]}, file := io.BytesIO(), pickle_protocol=protocol)
        with zipfile.ZipFile(file) as members:
            seeds.append(members.read("archive/data.pkl"))
    return seeds


def walk_pickle(opcodes: bytes) -> None:
    hostile.walk((pickled.legacy if len(opcodes) % 4 == 0 else pickled.archive)(opcodes))


def checkpoint_seeds() -> list[bytes]:
    forms = pickled.legacy, pickled.archive, lambda opcodes: pickled.archive(opcodes, zipfile.ZIP_DEFLATED)
    return [form(pickled.tensor()) for form in forms]


def identify_seeds() -> list[bytes]:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        for name in ("m/data.pkl", "m/constants.pkl", "m/archive_format", "metadata.json", "config.json"):
            members.writestr(name, "pt2")
    texts = [
        b'{"weight_map": {"a": "b"}}',
        b'<?xml version="1.0"?><net version="11">',
        b"\x80\x02]q\x00K\x01a.",
    ]
    others = [seed for format in ("safetensors", "gguf", "npz") for seed in weights_seeds(format)]
    return [archive.getvalue(), *texts, *others, *onnx_seeds(), models.saved(WEIGHTS)]


TARGETS = {
    "fbm": (fbm_seeds, lambda data: hostile.walk(hostile.resealed(data))),
    "bases": (lambda: [ENTRY], walk_entry),
    "overlay": (overlay_seeds, walk_overlay),
    "foreign": (foreign_seeds, walk_chain),
    "foreign-base": (foreign_base_seeds, walk_foreign_base),
    "onnx": (onnx_seeds, hostile.walk),
    "safetensors": (lambda: weights_seeds("safetensors"), hostile.walk),
    "gguf": (lambda: weights_seeds("gguf"), hostile.walk),
    "npz": (numpy_seeds, hostile.walk),
    "pickle": (pickle_seeds, walk_pickle),
    "pytorch": (checkpoint_seeds, hostile.walk),
    "identify": (identify_seeds, fbmodel.identify),
}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    seeds, target = TARGETS[sys.argv[1]]
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    corpus = Path(tempfile.gettempdir(), f"fbmodel-fuzz-{sys.argv[1]}")
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        target(seed)
        (corpus / f"seed{number}").write_bytes(seed)
    limits = ["-timeout=20", "-rss_limit_mb=2048", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *limits, *sys.argv[2:], str(corpus)], lambda data: target(data) and None)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
