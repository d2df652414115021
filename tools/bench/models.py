"""The models that inference is measured on. Each has a folder with model.onnx, model.fbm and its inputs."""

import os
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from tools.bench.measure import isolated

MINILM, RESNET, MATMUL, SMOLLM = SERVED = ("MiniLM", "ResNet-50", "500 MB MatMul", "SmolLM2")
# The batch, and the sequence's length or the image's side.
CAPTURED = {"minilm": (1, 128), "resnet-50": (1, 224), "distilgpt2": (1, 64)}
MINILM_REPO = "Xenova/all-MiniLM-L6-v2"
PROMPT = "The capital of France is"
_SMOLLM_REVISIONS = {
    "135M": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "360M": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "1.7B": "31b70e2e869a7173562077fd711b654946d38674",
}


def smollm_folder(size: str) -> Path:
    """The checkpoint of the SmolLM2-Instruct of that size, as it was when first measured."""
    from huggingface_hub import snapshot_download

    repo, files = f"HuggingFaceTB/SmolLM2-{size}-Instruct", ["*.json", "*.txt", "*.safetensors", "README.md"]
    options = {"revision": _SMOLLM_REVISIONS[size], "ignore_patterns": ["onnx/*", "runs/*"]}
    return Path(snapshot_download(repo, allow_patterns=files, **options))


def reference_prose(chapters: tuple[str, ...], characters: int) -> str:
    """From Python's language reference, without headings and indented code, and with its lines joined."""
    paragraphs = (paragraph for chapter in chapters for paragraph in topics[chapter].split("\n\n"))
    prose = (" ".join(text.split()) for text in paragraphs if text[:1].isalpha() and text.endswith("."))
    return "\n\n".join(prose)[:characters]


def served(folder: Path, only: list[str]) -> dict[str, Path]:
    names = [name for name in SERVED if name in only or not only]
    return {name: _built(folder / name, build_served, name) for name in names}


def captured(folder: Path, only: list[str]) -> dict[str, Path]:
    names = [name for name in CAPTURED if name in only or not only]
    return {name: _built(folder / f"captured {name}", build_captured, name) for name in names}


def inputs_with_rows(place: Path, rows: int) -> dict[str, np.ndarray]:
    """The model's inputs, repeated or cut to so many tokens, or else to a batch of that size."""
    arrays = {path.stem: np.load(path) for path in place.glob("*.npy")}
    return {
        name: array.take(range(rows), axis=1 if array.dtype.kind == "i" else 0, mode="wrap")
        for name, array in arrays.items()
    }


def _built(place: Path, build, name: str) -> Path:
    """Models take minutes to export, so they are kept between runs."""
    if not (place / "model.fbm").exists():
        place.mkdir(exist_ok=True)
        isolated(build, place, name)
        os.sync()
    return place


def build_served(place: str, name: str) -> None:
    import fbmodel

    onnx_path, random = f"{place}/model.onnx", np.random.default_rng(0)
    if name == MINILM:
        from huggingface_hub import hf_hub_download

        fbmodel.convert(hf_hub_download(MINILM_REPO, "onnx/model.onnx"), onnx_path, external_data=True)
        ids = random.integers(1000, 20_000, (1, 32))
        save_inputs(place, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    elif name == RESNET:
        _export_stock(place, "resnet-50")
    elif name == SMOLLM:
        _export_smollm(place)
    else:
        g = fbmodel.GraphBuilder()
        x = g.input("x", "float32", ["batch", 2048])
        for layer in range(30):
            x = g.Tanh(g.MatMul(x, g.parameter(f"w{layer}", random.standard_normal((2048, 2048), "f4") / 45)))
        g.output(x, "y")
        fbmodel.save(g.model(), onnx_path, external_data=True)
        save_inputs(place, {"x": random.standard_normal((8, 2048), "f4")})
    fbmodel.convert(onnx_path, f"{place}/model.fbm")


def build_captured(place: str, name: str) -> None:
    import fbmodel

    module, example, dynamic_shapes = _export_stock(place, name)
    fbmodel.save(fbmodel.torch.capture(module, (), example, dynamic_shapes), f"{place}/model.fbm")


def _export_stock(place: str, name: str) -> tuple:
    from tools.bench.torch_models import RECIPES

    recipe = RECIPES[name]
    exported = _export(place, recipe)
    save_inputs(place, {key: tensor.numpy() for key, tensor in recipe.inputs(*CAPTURED[name]).items()})
    return exported


def _export_smollm(place: str) -> None:
    import transformers

    from tools.bench.torch_models import SMOLLM2

    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM2.repo)(PROMPT, return_tensors="np")
    save_inputs(place, {name: prompt[name] for name in SMOLLM2.dynamic_shapes})
    _export(place, SMOLLM2)


def _export(place: str, recipe) -> tuple:
    import torch

    module, example = recipe.load(), recipe.inputs(*recipe.example)
    options = {"dynamic_shapes": recipe.dynamic_shapes, "external_data": True, "verbose": False}
    torch.onnx.export(module, (), f"{place}/model.onnx", kwargs=example, dynamo=True, **options)
    return module, example, recipe.dynamic_shapes


def save_inputs(place: str | Path, arrays: dict) -> None:
    for name, array in arrays.items():
        np.save(f"{place}/{name}.npy", array)
