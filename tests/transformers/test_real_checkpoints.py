"""Real checkpoints, from their names on the hub, against the libraries that they were made for."""

import numpy as np
import pytest

import fbmodel
from fbmodel.text import TextModel
from tests.support import REVISIONS, hub_folder, optional
from tests.transformers.checkpoints import TEXTS, generated_ids, greedy, torch, transformers

pytestmark = pytest.mark.heavy
sentence_transformers = optional("sentence_transformers")
SENTENCES = [*TEXTS, "Paris is the capital and largest city of France.", "An over-long one. " * 200]


@pytest.fixture
def built(tmp_path):
    def build(name):
        revision = hub_folder(name, "config.json").name
        model = fbmodel.transformers.build(name, revision=REVISIONS.get(name))
        fbmodel.save(model, tmp_path / "m.fbm", prepare=True)
        loaded = fbmodel.load(tmp_path / "m.fbm")
        assert [loaded.metadata[key] for key in ("source", "revision", "license")] == [
            name,
            revision,
            "apache-2.0",
        ]
        assert all(plan.runs_in_place for plan in loaded.origin.contents.plans(None))
        return loaded

    yield build
    (tmp_path / "m.fbm").unlink(missing_ok=True)


def test_embeddings(built, tmp_path):
    loaded = built(name := "sentence-transformers/all-MiniLM-L6-v2")
    expected = sentence_transformers.SentenceTransformer(name).encode(SENTENCES)
    np.testing.assert_allclose(TextModel(loaded).embed(SENTENCES), expected, atol=1e-4)
    small = fbmodel.passes.quantize(loaded.model, "int8")
    assert (TextModel(small).embed(SENTENCES) * expected).sum(axis=1).min() > 0.99
    assert fbmodel.save(small, tmp_path / "small.fbm").total_bytes < 0.3 * (tmp_path / "m.fbm").stat().st_size


def test_reranking(built):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of France?"
    expected = sentence_transformers.CrossEncoder(name).predict([(query, text) for text in SENTENCES])
    np.testing.assert_allclose(TextModel(built(name)).rerank(query, SENTENCES), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            [{"role": "user", "content": "Tell me a story about a café."}],
        ),
        ("distilbert/distilgpt2", "The history of the city begins with"),
        (
            "google-t5/t5-small",
            "translate English to German: The house is wonderful, the garden is large, and the "
            "neighbours, who moved here from the coast last year, are friendly, although their dog barks at "
            "night and in the morning.",
        ),
    ],
    ids=["SmolLM2", "distilgpt2", "t5-small"],
)
def test_the_same_32_greedy_tokens(built, name, prompt):
    model, (ids, text) = TextModel(built(name)), greedy(name, prompt, 32)
    assert (len(ids), generated_ids(model, prompt, 32)) == (32, ids)
    assert model.generate(prompt, 32) == text


def test_image_features(built):
    loaded, pixels = built(name := "facebook/dinov2-small"), torch.randn(2, 3, 224, 224)
    outputs, network = (
        loaded.graph_compile().run({"pixel_values": pixels.numpy()}),
        transformers.AutoModel.from_pretrained(name),
    )
    with torch.no_grad():
        for key, expected in network(pixels).items():
            np.testing.assert_allclose(outputs[key], expected, atol=1e-3)
        torch.testing.assert_close(
            fbmodel.transformers.from_pretrained(loaded)(pixels)[1], network(pixels)[1]
        )
    assert set(fbmodel.load(hub_folder(name, "config.json")).tensors) <= set(loaded.tensors)
    assert "preprocessor_config.json" in loaded.assets
