"""The pages on text, pictures and speech, followed with tiny built files."""

import json
import shutil

import pytest

import fbmodel
from fbmodel.ir.builder import make_node
from tests.docs.following import follow
from tests.support import ROOT, optional

pytestmark = pytest.mark.heavy

for package in ("onnxruntime", "tokenizers"):
    optional(package)


def golden(name):
    return ROOT / f"tests/golden/v1-built-{name}.fbm"


def test_text(tmp_path):
    for name in ("embedder", "ranker", "entities", "questions"):
        shutil.copy(golden(name), tmp_path / f"{name}.fbm")
    # The embedder's 16 numbers stand in for the logits of as many classes.
    classifier = fbmodel.load(golden("embedder")).model
    labels = ["contradiction", "entailment", *"abcdefghijklmn"]
    classifier.metadata.update(
        {"task": "text-classification", "text.activation": "softmax", "labels": labels}
    )
    for name in ("sentiment", "mnli"):
        fbmodel.save(classifier, tmp_path / f"{name}.fbm")

    printed = follow("docs/text.md", tmp_path)

    [entities] = fbmodel.text.TextModel(golden("entities"), 1).entities("Marie Curie moved to Paris.")
    assert entities
    assert all(f"{entity.label} {entity.text} 0." in printed for entity in entities)


def test_generating(tmp_path):
    from tests.text.chats import MARKERS, byte_level
    from tests.text.test_tools import TAGGED, template

    model, tokenizer = fbmodel.load(golden("chat")).model, byte_level(MARKERS)
    # With these the random model closes a string at once, and ends its reply after one call.
    biases = [[[tokenizer.token_to_id('"')], 50], [[tokenizer.token_to_id("</tool_call>"), 2], 100]]
    model.metadata["text.max_length"] = 2000
    model.assets["tokenizer.json"] = tokenizer.to_str().encode()
    model.assets["chat_template.jinja"] = template(TAGGED).encode()
    settings = {"eos_token_id": 2, "sequence_bias": biases, "max_new_tokens": 100}
    model.assets["generation_config.json"] = json.dumps(settings).encode()
    for name in ("chat", "agent"):
        fbmodel.save(model, tmp_path / f"{name}.fbm")

    # The first answer, then the streamed one on a line with the last.
    assert follow("docs/generating.md", tmp_path).splitlines()[-2:] == ['"' * 50, '"' * 150]


def test_vision(tmp_path):
    from tests.vision.pictures import scene

    shutil.copy(golden("images"), tmp_path / "vit.fbm")
    model = fbmodel.load(golden("images")).model
    method = model.module.methods["forward"]
    graph = method.graph.replace(
        nodes=[*method.graph.nodes, make_node("Identity", ["logits"], "pooler_output")],
        outputs=[fbmodel.Value("pooler_output", method.graph.outputs[0].type)],
    )
    model.module["forward"] = fbmodel.Method(graph, method.defaults)
    model.metadata["task"] = "image-feature-extraction"
    fbmodel.save(model, tmp_path / "dinov2.fbm")
    for name in ("cat.jpg", "dog.png"):
        scene(40, 30).save(tmp_path / name)

    assert follow("docs/vision.md", tmp_path).split()[-2:] == ["(2,", "3)"]


def test_speech(tmp_path):
    optional("av")
    from fbmodel.speech import SpeechModel
    from tests.speech.sounds import as_wav, warble

    shutil.copy(golden("speech"), tmp_path / "whisper.fbm")
    (tmp_path / "interview.wav").write_bytes(sound := as_wav(warble(1)))

    assert (said := SpeechModel(golden("speech"), 1).transcribe(sound))
    assert said in follow("docs/speech.md", tmp_path)


@pytest.mark.slow
def test_comparing(tmp_path):
    chat = fbmodel.load(golden("chat")).model
    fbmodel.save(chat, tmp_path / "chat.fbm")
    fbmodel.save(fbmodel.passes.cast(chat, "bfloat16"), tmp_path / "small.fbm")
    (tmp_path / "questions.txt").write_text("Why is the sky blue?\nWhat causes the tides?\n")

    follow("docs/comparing.md", tmp_path)

    loss = json.loads((tmp_path / "loss.json").read_text())
    assert loss["same"]
    assert 0 < loss["kl"] == loss["distance"]
