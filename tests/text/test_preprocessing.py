"""What an embedder or a ranker reads of a text: its limit, and its prompts."""

import json

import numpy as np
import pytest

import fbmodel
from fbmodel import ValidationError
from fbmodel.text import TextModel
from fbmodel.text.settings import Settings
from fbmodel.text.tokenizing import Tokenizer
from tests.support import ROOT, optional

tokenizers = optional("tokenizers")
optional("onnxruntime")


def changed(kind, **settings):
    model = fbmodel.load(ROOT / f"tests/golden/v1-built-{kind}.fbm").model
    return model.replace(metadata={**model.metadata, **{f"text.{k}": v for k, v in settings.items()}})


def test_without_truncation_a_text_that_would_be_cut_is_refused():
    embedder, ranker = (
        TextModel(changed(kind, max_length=20, default_prompt="")) for kind in ("embedder", "ranker")
    )
    fits = "a" * 18
    assert embedder._embedded([fits], embedder._prompt(None)).tokens == [20]
    np.testing.assert_array_equal(embedder.embed(fits, truncate=False), embedder.embed(fits))
    np.testing.assert_array_equal(ranker.rerank("a", ["b"], truncate=False), ranker.rerank("a", ["b"]))
    for call in (
        lambda: embedder.embed(["a", fits + "a"], truncate=False),
        lambda: embedder.embed(["a", fits], prompt="a.", truncate=False),
        lambda: embedder.embed(["a", "a " * 5_000_000], truncate=False),
        lambda: ranker.rerank("a", ["b", fits], truncate=False),
        lambda: ranker.classify(["a", (fits, fits)], truncate=False),
    ):
        with pytest.raises(ValidationError, match=r"text 1 is too long.* 20 tokens.*truncate=True"):
            call()


def test_a_prompt_that_would_do_nothing_is_refused_by_name():
    e5 = TextModel(changed("embedder", prompts={"query": "", "document": ""}, default_prompt=""))
    for name in ("query", "document"):
        with pytest.raises(ValidationError, match=f"'{name}' is empty.*give that as the prompt"):
            e5.embed("a", prompt_name=name)
    other = TextModel(changed("embedder", prompts={"query": "find ", "document": ""}, default_prompt=""))
    np.testing.assert_array_equal(other.embed("a", prompt_name="document"), e5.embed("a"))
    np.testing.assert_array_equal(other.embed("a", prompt_name="query"), e5.embed("a", prompt="find "))
    prompts = {"query": "find ", "document": "", "passage": "keep "}
    with pytest.raises(ValidationError, match=r"'document' is empty.*name one of \['query', 'passage'\]"):
        TextModel(changed("embedder", prompts=prompts, default_prompt="")).embed("a", prompt_name="document")
    for wrong in ({"prompt": ["find "]}, {"prompt_name": ["query"]}):
        with pytest.raises(ValidationError, match="must each be one string"):
            other.embed("a", **wrong)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("most", [20, 21])
def test_two_huge_texts_are_cut_as_if_they_were_read_whole(side, most):
    model = changed("ranker", max_length=most, truncation_side=side)
    ours = Tokenizer(Settings(model, "ranker"), truncates=True)
    whole = tokenizers.Tokenizer.from_buffer(bytes(model.assets["tokenizer.json"]))
    text, room = "some words, " * 3000, most - whole.num_special_tokens_to_add(True)
    whole.no_truncation()
    for pair in (
        (text + "a", text),
        (text, text + "a"),
        (text, text),
        (text, "b." * 400),
        ("b." * 400, text[:700]),
    ):
        # The library's own rule, without the square of all that it cuts off.
        first, second = (len(whole.encode(part, add_special_tokens=False)) for part in pair)
        [tokens] = ours.batch([pair])
        assert (len(tokens), tokens.sequence_ids.count(0)) == (most, room // 2 + room % 2 * (first > second))
        assert len(tokens.overflowing) < 16
    whole.enable_truncation(most, direction=side)
    sizes = 0, 7, 11, 12, 13, 15, 20, 24, 25, 26, 40, 200
    pairs = [(text[:a], text[5 : 5 + b]) for a in sizes for b in sizes]
    pairs += [(text[:1500], text[:900]), (text[:900], text[:1500]), ("a" + " " * 30, text[:900])]
    for mine, theirs in zip(ours.batch(pairs), whole.encode_batch(pairs), strict=True):
        assert (mine.ids, mine.type_ids) == (theirs.ids, theirs.type_ids)


def test_a_released_ranker_with_a_template_gives_its_references_scores():
    optional("jinja2")
    golden = ROOT / "tests/golden/v1-built-template-ranker.fbm"
    expected = json.loads(golden.with_suffix(".json").read_text())
    scores = TextModel(golden).rerank(expected["query"], expected["documents"])
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-4)
