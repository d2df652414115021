"""Tiny random models of many architectures, each against its own library."""

import numpy as np
import pytest

import fbmodel
from fbmodel.text import TextModel
from tests.models import saved
from tests.support import optional
from tests.transformers.checkpoints import (
    TEXTS,
    check_together,
    generated_ids,
    greedy,
    save_checkpoint,
    torch,
    transformers,
)

pytestmark = pytest.mark.heavy
sentence_transformers = optional("sentence_transformers")


def built(folder, **options):
    return fbmodel.load(saved(fbmodel.transformers.build(folder, **options), prepare=True))


def operators(loaded):
    return {node.op_type for graph in fbmodel.ir.model.top_graphs(loaded.model) for node in graph.nodes}


@pytest.mark.parametrize(
    ("kind", "is_fused"),
    [
        *((kind, True) for kind in ("mixtral", "qwen3", "gemma2", "gpt2", "bart")),
        ("bloom", False),  # It has an attention of its own.
    ],
)
def test_generation(tmp_path, kind, is_fused):
    folder = save_checkpoint(tmp_path, kind, "ForSeq2SeqLM" if kind == "bart" else "ForCausalLM")
    loaded = built(folder)
    assert ("GroupQueryAttention" in operators(loaded)) == is_fused
    expected, _ = greedy(folder, TEXTS[0], 24)
    assert generated_ids(TextModel(loaded), TEXTS[0], 24) == expected
    if kind != "bart":
        assert TextModel(loaded)._generator.steps._decoder.shares_steps == is_fused
        check_together(loaded, ["a", "one, two, three, four", "one, two, three, and then some more"], 24)
        sequence = loaded.graph_compile().start()
        sequence.run({"input_ids": [[5, 6]], "attention_mask": [[1, 1]]})
        with pytest.raises(fbmodel.ExecutionError, match="must cover the past tokens"):
            sequence.run({"input_ids": [[7]], "attention_mask": [[1]]})


def test_a_decoder_that_counts_padding_as_positions_gives_the_same_beside_others(tmp_path):
    loaded = built(save_checkpoint(tmp_path, "bart", "ForCausalLM"))
    assert "GroupQueryAttention" in operators(loaded)
    check_together(loaded, ["a", "one, two, three, four"], 8)


@pytest.mark.parametrize("kind", ["roberta", "mpnet", "modernbert", "t5"])
def test_embedding(tmp_path, kind):
    folder = save_checkpoint(tmp_path / "network", kind, "ForTextEncoding" if kind == "t5" else "")
    theirs = sentence_transformers.SentenceTransformer(str(folder))
    theirs.max_seq_length, theirs.truncate_dim = 40, 8 if kind == "mpnet" else None
    theirs.save(str(tmp_path / "whole"))
    np.testing.assert_allclose(
        TextModel(built(tmp_path / "whole")).embed(TEXTS), theirs.encode(TEXTS), atol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        ("distilbert", None),
        ("deberta-v2", "multi_label_classification"),
        ("llama", None),
        ("albert", "regression"),
    ],
)
def test_classification(tmp_path, kind, problem):
    folder = save_checkpoint(tmp_path, kind, "ForSequenceClassification", num_labels=3, problem_type=problem)
    expected = transformers.pipeline("text-classification", str(folder), top_k=None)(TEXTS)
    for ours, theirs in zip(TextModel(built(folder)).classify(TEXTS), expected, strict=True):
        assert list(ours) == [entry["label"] for entry in theirs]
        assert list(ours.values()) == pytest.approx([entry["score"] for entry in theirs], abs=1e-4)


def test_texts_with_more_end_tokens_do_not_disturb_their_neighbours(tmp_path):
    model = TextModel(built(save_checkpoint(tmp_path, "bart", "ForSequenceClassification")))
    texts = ["a</s>b</s>c", "plain", ("a", "b"), "again"]
    assert model.classify(texts) == [pytest.approx(model.classify([text])[0], abs=1e-5) for text in texts]


@pytest.mark.parametrize(("kind", "auto"), [("vit", "ForImageClassification"), ("convnext", "")])
def test_images(tmp_path, kind, auto):
    folder = save_checkpoint(tmp_path, kind, auto)
    loaded, network = built(folder), getattr(transformers, f"AutoModel{auto}").from_pretrained(folder)
    pixels = torch.randn(5, 3, network.config.image_size, network.config.image_size)
    outputs, expected = loaded.graph_compile().run({"pixel_values": pixels.numpy()}), network(pixels)
    assert list(outputs) == list(expected)
    assert loaded.metadata["task"] == ("image-classification" if auto else "image-feature-extraction")
    for name, output in outputs.items():
        np.testing.assert_allclose(output, expected[name].detach(), atol=1e-3)


def test_a_build_refuses_a_branch_beyond_its_trials_and_has_no_other_guard(tmp_path, monkeypatch):
    folder, layer = save_checkpoint(tmp_path, "bert", ""), transformers.models.bert.modeling_bert.BertOutput
    assert "LessOrEqual" not in operators(built(folder))
    forward = layer.forward

    def sharper_when_large(self, hidden, residual):
        return forward(self, hidden * 2 if hidden.shape[0] > 8 else hidden, residual)

    monkeypatch.setattr(layer, "forward", sharper_when_large)
    run, ones = built(folder).graph_compile().run, np.ones((9, 4), np.int64)
    assert len(run({"input_ids": ones[:8], "attention_mask": ones[:8]})["embeddings"]) == 8
    with pytest.raises(fbmodel.ExecutionError, match=r"input_ids\.shape\[0\] <= 8"):
        run({"input_ids": ones, "attention_mask": ones})
