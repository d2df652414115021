"""Which of a folder's files belong to its model. Any other may be private, so the names are listed."""

import os
import posixpath
import re
from collections.abc import Callable, Collection

from fbmodel.storage.links import leads_outside
from fbmodel.storage.paths import is_named_by_content

_TEXT = r"(\.(md|txt|rst|html|pdf))?"
_PAPERS = (
    rf"(readme|model_?card)([-_.][a-z]{{2}}([-_][a-z]{{2}})?)?{_TEXT}|citation\.(cff|bib)"
    # A licence key is no licence.
    r"|(?!.*(key|token|secret|serial))([\w-]*[-_])?(licen[sc]es?|notices?|copying|copyright|use_policy|patents|authors)"
    rf"([-_][\w-]+(\.\d+)*|\.(apache|mit|bsd|model|code))?{_TEXT}"
)
_CONFIGURED = (
    "tokenizer|generation|preprocessor|processor|video_preprocessor|audio_tokenizer|feature_extractor|adapter"
    r"|head|scheduler|quant|quantize|quantization|hf_quant|sentence_\w+|router|open_clip|genai|ort|openvino"
    "|wordembedding|whitespacetokenizer|phrasetokenizer|cnn|lstm|xlora"
)
_SETTINGS = (
    rf"(({_CONFIGURED})_)?config\.json|config_(sentence_transformers|setfit)\.json"
    r"|(modules|(modular_)?model_index|params|configuration|id2label|label2id|normalizer)\.json"
    r"|(labels|classes)\.(txt|json)|chat_template\.json|.*\.jinja"
)
_TOKENIZERS = (
    r"(tokenizer(\.\d[\d.]*)?|tekken|special_tokens_map|added_tokens|emoji|byte_maps|word_shape"
    r"|word_pronunciation|alphabet)\.json|((entity|source|target|src|tgt)_)?vocab(ulary)?(-src|-tgt)?\.(json|txt|bpe)"
    r"|(merges|dict|added_tokens)\.txt|bpe\.codes|.*\.(spm|tiktoken)|prophetnet\.tokenizer"
    r"|.*(tokenizer|spiece|sentencepiece|spm|bpe|tiktoken).*\.model(\.v\d\w*)?"
)
_CODE = (
    r"(modeling|configuration|tokenization|processing|(image|video)_processing|feature_extraction)_\w+\.py"
)
_KNOWN = re.compile("|".join((_PAPERS, _SETTINGS, _TOKENIZERS, _CODE)), re.IGNORECASE)
# A stage of a sentence-transformers pipeline, such as 2_Dense. Its weights are in no other file.
STAGE = re.compile(r"([a-z]+_)?\d{1,2}_[A-Z][A-Za-z]*")
_STAGE_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_FOLDERS = re.compile(r"(\w+_)?tokenizer(_\d)?|additional_chat_templates")
_LICENCES = re.compile(rf"licen[sc]es/[\w-]+(\.\d[\w-]*)*{_TEXT}", re.IGNORECASE)
# "module.Class" in an auto_map or a modules.json, and a relative import.
_MODULE = re.compile(
    rb'"(?:[\w./-]+--)?(\w+)\.[A-Z]\w*"|^\s*from \.(\w+) import|^\s*from \. import (\w+)', re.M
)


def is_known(path: str, parts: Collection[str] = ()) -> bool:
    """By its name alone. `parts` are the folders of a pipeline's components."""
    *folders, name = path.split("/")
    if not all(step in parts or STAGE.fullmatch(step) or _FOLDERS.fullmatch(step) for step in folders):
        return bool(_LICENCES.fullmatch(path))
    is_in_stage = bool(folders and STAGE.fullmatch(folders[0]))
    return bool(_KNOWN.fullmatch(name) or (is_in_stage and _STAGE_WEIGHTS.fullmatch(name)))


def is_tokenizers(path: str) -> bool:
    """Whether it is a file of a tokenizer, in any of the forms that transformers reads."""
    return bool(re.fullmatch(rf"{_TOKENIZERS}|chat_template\.json", path, re.IGNORECASE))


def named_code(known: Collection[str], others: Collection[str], read: Callable[[str], bytes]) -> set[str]:
    """The Python files among `others` that the model's settings name, and those that its code imports."""
    found: set[str] = set()
    unread = [name for name in known if name.endswith(("config.json", "modules.json", ".py"))]
    scripts = {name for name in others if name.endswith(".py")}
    while unread and scripts - found:
        for groups in _MODULE.findall(read(name := unread.pop())):
            module = posixpath.join(posixpath.dirname(name), b"".join(groups).decode() + ".py")
            if module in scripts - found:
                found.add(module)
                unread.append(module)
    return found


def is_stray_link(path: str, folder: str, weights: str | None = None) -> bool:
    """Whether it leads to neither a model's file in `folder`, nor its namesake where the `weights` lead."""
    if not os.path.islink(path) or is_named_by_content(real := os.path.realpath(path)):
        return False
    if weights and leads_outside(path, folder):
        beside = os.path.relpath(path, os.path.dirname(weights))
        return real != os.path.normpath(os.path.join(os.path.dirname(os.path.realpath(weights)), beside))
    name = os.path.basename(real)
    return leads_outside(path, folder) or not (name == os.path.basename(path) or is_known(name))
