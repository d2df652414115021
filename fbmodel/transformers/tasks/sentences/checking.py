"""The last check of a build: raw texts to the file, and to sentence-transformers or the pipeline.

Every text is compared by its tokens. Only a short one goes on through the network, which is checked already
and would take memory with the square of a long one's length.
"""

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import transformers

from fbmodel.errors import require
from fbmodel.ir.model import Model
from fbmodel.text.model import TextModel
from fbmodel.text.preprocessing import ROLES, Prompt
from fbmodel.text.settings import Settings, Task
from fbmodel.text.tokenizing import Text
from fbmodel.transformers.recipes import compiled_for_check
from fbmodel.transformers.sentence_files import SentenceFiles
from fbmodel.transformers.sentence_settings import is_plain_ranker, saved_activation
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.text_metadata import load_tokenizer, most_tokens, positions

_QUERY, _DOCUMENT = "Where is Zürich?", "It's 2 km EAST of the lake."
_ODD = ("", "  The ﬁrst  naïve CAFÉ\tof 東京,\n🙂 e\u0301 ½ ", "a [SEP] b </s> c <|endoftext|>")
_PIPELINE = "the text-classification pipeline"
# Of the largest number in an answer. A wrong pooling, prompt or activation is far outside it.
_TOLERANCE = 2e-3


def check(draft: ModelDraft, model: Model) -> None:
    settings = Settings(model, draft.checkpoint.name)
    ours = TextModel._compiled_by(settings, lambda method: compiled_for_check(model, method))
    long = _past_the_limit(ours)
    pairs = [(_QUERY, _ODD[1]), ("", "a"), ("a", "")]
    pairs += [(_QUERY, long), (long, _DOCUMENT), (f"Longer, {long}", long)]
    files, config = SentenceFiles(draft.checkpoint, draft.task), draft.network.config
    with torch.no_grad():
        if draft.task is Task.EMBEDDING:
            _check_embedder(draft, ours, long)
        elif files.are_read:
            _check_cross_encoder(draft, ours, [*_ODD, long, *pairs], classifies=True)
        else:
            # Earlier releases of CrossEncoder saved no stages, and only config.json tells of them.
            own = config.num_labels > 1 and saved_activation(files, config).endswith(("Sigmoid", "Softmax"))
            _check_pipeline(draft, ours, [*_ODD, long, *pairs], classifies=not own)
            if own or is_plain_ranker(config):
                _check_cross_encoder(draft, ours, pairs, classifies=own)


def _past_the_limit(ours: TextModel) -> str:
    """Only just, since a limit can be a hundred thousand tokens."""
    most = max([ours._settings.max_length, *ours._settings.get("text.role_lengths", dict, {}).values()])
    words = "".join(f"word {n} " for n in range(97))
    size = len(words) * (most + most // 8 + 32) // len(ours._tokenizer.whole(words, add_special_tokens=False))
    return (words * (size // len(words) + 1))[:size]


def _check_embedder(draft: ModelDraft, ours: TextModel, long: str) -> None:
    name = "SentenceTransformer"
    with _loaded(draft, name) as theirs:
        prompts = ours._settings.get("text.prompts", dict, {})
        if prompts != theirs.prompts:
            raise draft.differs(name, "its prompts", prompts, theirs.prompts)
        for named in (None, *prompts):
            # As `encode_query` and `encode_document` call it.
            role = {"task": named} if named in ROLES else {}
            text = theirs._resolve_prompt(None, named)
            prompt = ours._prompt(named, None if named is None or prompts[named] else "")
            for given in (*_ODD, long) if named in (None, *ROLES) else (_DOCUMENT,):
                features = theirs.preprocess([given], prompt=text, **role)
                _compare_tokens(draft, name, ours, given, prompt, features)
            unpooled, expected = ours._preprocessor.unpooled(prompt), features.get("prompt_length", 0)
            if "pooling_mask" in ours._encoder._inputs and unpooled != expected:
                raise draft.differs(name, text, f"{unpooled} tokens to leave out", expected)
        text = theirs._resolve_prompt(None, None) or next(filter(None, prompts.values()), "")
        with _running(draft):
            expected = theirs.encode([_DOCUMENT], prompt=text, show_progress_bar=False)
    draft.compare(name, _DOCUMENT, ours.embed([_DOCUMENT], prompt=text), expected, _TOLERANCE)


def _check_cross_encoder(draft: ModelDraft, ours: TextModel, texts: list[Any], *, classifies: bool) -> None:
    name, pair = "CrossEncoder", (_QUERY, _DOCUMENT)
    with _loaded(draft, name) as theirs:
        is_bare = not SentenceFiles(draft.checkpoint, draft.task).are_read
        if is_bare and theirs[0].input_formatter.pair_roles_failure():
            # It refuses every pair if a plain classifier's chat template is only for chats.
            theirs[0].modality_config.pop("message", None)
        for given in texts:
            features = theirs.preprocess([given], prompt=theirs._resolve_prompt(None, None))
            _compare_tokens(draft, name, ours, given, ours._prompt(None), features)
        with _running(draft):
            as_they_are = {"activation_fn": torch.nn.Identity(), "convert_to_tensor": True}
            logits = theirs.predict([pair], show_progress_bar=False, **as_they_are).reshape(1, -1)
    # A score may be a small difference of large numbers, so the tolerance is also an absolute one.
    compare = functools.partial(draft.compare, name, pair, rtol=_TOLERANCE, atol=_TOLERANCE)
    # An activation can flatten a difference away.
    compare(ours._rows([pair], ours._prompt(None)).values, logits.numpy())
    if ranks := logits.shape[1] == 1:
        compare(ours.rerank(pair[0], [pair[1]]), theirs.activation_fn(logits)[0].numpy())
    if classifies and (ranks or isinstance(theirs.activation_fn, torch.nn.Identity)):
        # It gives logits where the pipeline gives probabilities.
        postprocess = transformers.TextClassificationPipeline.postprocess
        labels = postprocess(mock.Mock(model=draft.network), {"logits": logits}, top_k=None, _legacy=False)
        _compare_labels(draft, ours, pair, labels)
    elif classifies:
        with warnings.catch_warnings(action="ignore"):  # Its softmax is made without an axis.
            compare(ours._classified([pair]), theirs.activation_fn(logits).numpy())


def _check_pipeline(draft: ModelDraft, ours: TextModel, texts: list[Any], *, classifies: bool) -> None:
    tokenizer = load_tokenizer(draft.checkpoint)
    theirs = transformers.TextClassificationPipeline(model=draft.network, tokenizer=tokenizer, device="cpu")
    most = most_tokens(draft.network, min(tokenizer.model_max_length, positions(draft.network)))
    cut = {"truncation": True, "max_length": most}
    for text in texts:
        given = {"text": text[0], "text_pair": text[1]} if isinstance(text, tuple) else text
        features = theirs.preprocess(given, **cut)
        _compare_tokens(draft, _PIPELINE, ours, text, ours._preprocessor.prompt_to_classify(), features)
    if classifies:
        # A decoder's head looks for the last token, which may be the one that the file pads with.
        text = _DOCUMENT + (tokenizer.eos_token or "")
        with _running(draft):
            [labels] = theirs([text], top_k=None, **cut)
        _compare_labels(draft, ours, text, labels)


@contextlib.contextmanager
def _loaded(draft: ModelDraft, name: str) -> Iterator[Any]:
    """From the checkpoint's files, but for the network, whose placeholders stand in for its weights."""
    library = require("sentence_transformers", "transformers")
    module, log = library.base.modules.transformer, logging.getLogger("sentence_transformers")
    with (
        contextlib.ExitStack() as stack,
        mock.patch.object(module.Transformer, "_load_model", return_value=draft.network),
        # An adapter beside the weights is put on later, and would have it ask the hub for a base.
        mock.patch.object(module, "find_adapter_config_file", return_value=None),
        # It would also load what a model of several media needs for its pictures.
        mock.patch.object(module, "AutoProcessor", mock.Mock(from_pretrained=_tokenizer_of(draft))),
    ):
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        theirs = getattr(library, name)(str(draft.checkpoint.folder), device="cpu", local_files_only=True)
        # It fails without a token to pad with, and on a text that is longer than the network can take.
        if theirs.tokenizer.pad_token is None:
            theirs.tokenizer.pad_token = theirs.tokenizer.convert_ids_to_tokens(draft.metadata["text.pad_id"])
        theirs.tokenizer.model_max_length = most_tokens(draft.network, theirs.tokenizer.model_max_length)
        yield theirs


def _tokenizer_of(draft: ModelDraft) -> Callable[..., Any]:
    def load(folder: str, **arguments: Any) -> Any:
        if draft.checkpoint.tokenizer is None:
            return transformers.AutoTokenizer.from_pretrained(folder, **arguments)
        tokenizer = copy.deepcopy(draft.checkpoint.tokenizer)
        tokenizer.model_max_length = arguments.get("model_max_length", tokenizer.model_max_length)
        return tokenizer

    return load


def _running(draft: ModelDraft) -> contextlib.AbstractContextManager[Any]:
    return draft.placeholders.running(lambda count: None) if draft.placeholders else contextlib.nullcontext()


def _compare_tokens(
    draft: ModelDraft, name: str, ours: TextModel, text: Text, prompt: Prompt, features: Mapping[str, Any]
) -> None:
    [tokens] = ours._preprocessor.read([text], prompt)
    kept = features["attention_mask"][0].bool() if "attention_mask" in features else slice(None)
    for key, mine in (("input_ids", tokens.ids), ("token_type_ids", tokens.type_ids)):
        if key in features and mine != (expected := features[key][0][kept].tolist()):
            pairs = zip(mine, expected, strict=False)
            start = next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(mine), len(expected)))
            raise draft.differs(
                name,
                text,
                f"{len(mine)} {key}, with {mine[start : start + 8]} from place {start}",
                f"{len(expected)}, with {expected[start : start + 8]}",
            )


def _compare_labels(draft: ModelDraft, ours: TextModel, text: Text, labels: list[Any]) -> None:
    theirs = {str(each["label"]): each["score"] for each in labels}
    draft.compare_labels(_PIPELINE, text, ours.classify([text])[0], theirs, _TOLERANCE)
