"""The settings files of a tuned model as one checkpoint: its base's, with the adapter's own over them."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from fbmodel.api import save
from fbmodel.formats.known_files import is_tokenizers
from fbmodel.formats.safetensors.built.checkpoint import naming
from fbmodel.formats.safetensors.built.settings import TOKENIZER_CONFIG, checkpoint_files
from fbmodel.formats.safetensors.built.stages import MODULES, NETWORK, PIPELINE
from fbmodel.formats.safetensors.built.weights import stages_of, state_of
from fbmodel.ir.model import Model
from fbmodel.storage.asset_names import check_file_names
from fbmodel.storage.scratch import scratch_folder
from fbmodel.text.settings import CHAT_TEMPLATE, GENERATION
from fbmodel.transformers.adapters.methods import Editor, MethodEditor, is_projection
from fbmodel.transformers.adapters.reading import Adapter
from fbmodel.transformers.adapters.running import ModuleRunner
from fbmodel.transformers.adapters.tree import Tree
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.rebuilding import plain_tokenizer
from fbmodel.transformers.sentence_files import listed_stages, network_folder, network_json

PIPELINE_FILES = MODULES, "sentence_*_config.json", PIPELINE
TEMPLATES = "additional_chat_templates"
_SETTINGS = GENERATION, TOKENIZER_CONFIG, CHAT_TEMPLATE, "preprocessor_config.json", "processor_config.json"
# A tokenizer's other files only add to one of these.
_ADDITIONS = "special_tokens_map.json", "added_tokens.json", "chat_template.json"
_OF_A_STAGE = re.compile(r"[0-9][^/]*/")


def own_files(adapter: Adapter) -> dict[str, Path]:
    """Those beside its weights that bear on an answer, but for sentence-transformers'."""
    folder = adapter.weights.parent
    paths = [path for path in folder.iterdir() if path.name in _SETTINGS or is_tokenizers(path.name)]
    paths += folder.glob(f"{TEMPLATES}/*.jinja")
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


def copy_pipeline(adapter: Checkpoint, target: Checkpoint) -> None:
    """The files of sentence-transformers. It makes the folder in which they expect the network."""
    inner = network_folder(adapter)
    stages = {adapter.path(path) for _, path in listed_stages(adapter)} - {adapter.folder, inner}
    for folder in (inner, *stages):
        (target.folder / folder.relative_to(adapter.folder)).mkdir(parents=True, exist_ok=True)
    found = {path for name in PIPELINE_FILES for top in (adapter.folder, inner) for path in top.glob(name)}
    for path in filter(Path.is_file, found.union(*(stage.glob("*") for stage in stages))):
        shutil.copyfile(path, target.folder / path.relative_to(adapter.folder))


@contextlib.contextmanager
def tuned_checkpoint(adapter: Adapter, model: Model) -> Iterator[Checkpoint]:
    """`model` still has its base's settings. The checkpoint's weights are good only for their names."""
    own, has_pipeline = own_files(adapter), bool(listed_stages(adapter.checkpoint))
    with naming(f"{adapter.name}: its base"):
        files = checkpoint_files(model, {})
    kept = [name for name in files if _is_kept(name, adapter, own, has_pipeline)]
    check_file_names([*kept, *(f"{stage}/model.safetensors" for stage in stages_of(model))])
    with scratch_folder() as folder:
        checkpoint = Checkpoint(adapter.name, Path(folder), None, dict(model.tensors.entries()))
        if has_pipeline:
            copy_pipeline(adapter.checkpoint, checkpoint)
        inner = network_folder(checkpoint)
        for name in (*kept, *own):
            (path := inner / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(own[name].read_bytes() if name in own else files[name])
        for name, stage in () if has_pipeline else stages_of(with_float_stages(model)).items():
            if weights := state_of(stage):
                (inner / name).mkdir(exist_ok=True)
                save(weights, inner / name / "model.safetensors")
        is_as_built = not has_pipeline and not any(n == TOKENIZER_CONFIG or is_tokenizers(n) for n in own)
        yield checkpoint._replace(tokenizer=plain_tokenizer(checkpoint, model) if is_as_built else None)


def _is_kept(name: str, adapter: Adapter, own: dict[str, Path], has_pipeline: bool) -> bool:
    """Whether the base's file is needed, and cannot hide or contradict one of the adapter's."""
    if name in (MODULES, NETWORK, PIPELINE) or _OF_A_STAGE.match(name):
        return not has_pipeline
    if name == CHAT_TEMPLATE or name.startswith(f"{TEMPLATES}/"):
        is_inline = network_json(adapter.checkpoint, TOKENIZER_CONFIG).get("chat_template")
        return not (is_inline or CHAT_TEMPLATE in own)
    if name == TOKENIZER_CONFIG or is_tokenizers(name):
        return not any(is_tokenizers(file) and file not in _ADDITIONS for file in own)
    return name in ("config.json", *_SETTINGS)


def with_float_stages(model: Model) -> Model:
    """sentence-transformers runs no quantized stage, so each gets the numbers that it multiplies by."""
    if not (stages := stages_of(model)) or "quantization" not in model.metadata:
        return model
    tree, editor = Tree(model.replace()), Editor()
    for path, module in tree.modules.items():
        if path.partition(".")[0] in stages and is_projection(module):
            weight, _ = ModuleRunner(tree.model, module).matrix(tree.sizes(path)[0])
            tree.put(path, "weight", weight.T.copy())
            editor.edit(module, MethodEditor.use_own_weight, 1.0)
    return tree.finished()
