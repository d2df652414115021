"""Coverage-guided fuzzing of our own parsers with Atheris. Anything but an FbmodelError is a finding.

    .venv/bin/pip install --group fuzz
    .venv/bin/python tools/fuzz/run.py fbm -max_total_time=600

Arguments after the target go to libFuzzer. A finding's input is written to the working folder.
"""

import contextlib
import io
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
from tests import hostile, models  # noqa: E402
from tests.formats.fbm import planned  # noqa: E402

WEIGHTS = {"w": np.arange(6, dtype="f4").reshape(2, 3), "b": np.array([-1], "i1")}
METADATA = {"text": "a", "list": ["b", "c"], "numbers": np.array([1, 2], "u2"), "flag": True}
ENTRY, BASES = planned.with_bases()
PAIR = Path(tempfile.mkdtemp(prefix="fbmodel-fuzz-pair-"))


def fbm_seeds() -> list[bytes]:
    unprepared = models.full_model(), models.blocks_model(), WEIGHTS
    prepared = planned.prepared(), planned.prepared(blocked=False)
    return [*(models.saved(model, alignment=16) for model in unprepared), *prepared, ENTRY]


def walk_entry(data: bytes) -> None:
    with contextlib.suppress(fbmodel.FbmodelError):
        hostile.walk_with_bases(hostile.resealed(data), BASES)


def overlay_seeds() -> list[bytes]:
    return [planned.overlay_pair(PAIR).read_bytes()]


def walk_overlay(data: bytes) -> None:
    (PAIR / "new").write_bytes(hostile.resealed(data))
    hostile.walk((PAIR / "new").replace(PAIR / "tuned.fbm"))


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
    "onnx": (onnx_seeds, hostile.walk),
    "safetensors": (lambda: weights_seeds("safetensors"), hostile.walk),
    "gguf": (lambda: weights_seeds("gguf"), hostile.walk),
    "npz": (numpy_seeds, hostile.walk),
    "identify": (identify_seeds, fbmodel.identify),
}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    seeds, target = TARGETS[sys.argv[1]]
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
