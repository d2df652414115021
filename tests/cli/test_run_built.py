"""`fbmodel run` on the tasks beyond plain text, against what the models give in Python."""

import json

import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel.cli import main
from fbmodel.text import TextModel
from tests.serving.tasks import CONTEXT, GOLDEN, QUESTION, TOPICS, picture, recording, save_entailment
from tests.support import optional

for package in ("onnxruntime", "tokenizers", "jinja2"):
    optional(package)

ESCAPE = "\x1b[2J"


def piped(content, *arguments):
    result = CliRunner().invoke(main, ["run", *map(str, arguments), "--json"], input=content)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_pictures_come_from_files_and_standard_input(cli, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(1))
    expected = optional("fbmodel.vision").ImageModel(GOLDEN["images"]).classify([picture(1), picture(2)])
    report = piped(picture(2), GOLDEN["images"], "--image", "a.png", "--image", "-")
    assert (report["task"], report["labels"]) == ("image-classification", expected)
    label, score = next(iter(expected[0].items()))
    assert cli.lines("run", GOLDEN["images"], "--image", "a.png")[:2] == ["a.png", f"{label} {score:.4f}"]
    assert "b.png" in cli.error("run", GOLDEN["images"], "--image", "b.png", status=3)


def test_speech_comes_from_files_and_standard_input(cli, tmp_path):
    optional("av")
    (tmp_path / "a.wav").write_bytes(sound := recording(0.7))
    model = optional("fbmodel.speech").SpeechModel(GOLDEN["speech"])
    assert piped(sound, GOLDEN["speech"], "--audio", "-")["texts"] == [model.transcribe(sound)]
    asked = "run", GOLDEN["speech"], "--audio", "a.wav"
    assert cli.json(*asked, "--language", "de")["texts"] == [model.transcribe(sound, "de")]
    assert cli(*asked).stdout.replace("\n", "").replace("\t", "").isprintable()
    assert "'xx'" in cli.error(*asked, "--language", "xx", status=5)


def test_entities_and_answers_are_printed_inert(cli):
    text = ESCAPE + CONTEXT.replace(" ", ESCAPE)
    [found] = TextModel(GOLDEN["entities"]).entities([text])
    asked = "run", GOLDEN["entities"], "--text", text
    assert cli.json(*asked)["entities"] == [[entity._asdict() for entity in found]]
    lines = cli.lines(*asked)
    assert len(lines) == 1 + len(found) > 1
    answer = TextModel(GOLDEN["questions"]).answer(QUESTION, text)
    asked = "run", GOLDEN["questions"], "--text", QUESTION, "--text", text
    assert cli.json(*asked)["answers"] == [answer._asdict()]
    lines += cli.lines(*asked)
    assert lines[-1].startswith(f"{answer.score:.4f} {answer.start}:{answer.end} ")
    assert "".join(lines).isprintable()


def test_a_closed_standard_input_is_named(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", None)
    assert main(["run", str(GOLDEN["entities"]), "--text", "-"], standalone_mode=False) == 2
    assert "is closed" in capsys.readouterr().err


def test_labels_of_the_users_own(cli):
    save_entailment("m.fbm")
    labels = [part for topic in TOPICS for part in ("--label", topic)]
    expected = TextModel("m.fbm").classify([CONTEXT], labels=TOPICS)
    assert cli.json("run", "m.fbm", "--text", CONTEXT, *labels)["labels"] == expected
    shown = cli.lines("run", "m.fbm", "--text", CONTEXT, *(f"--label={letter}" for letter in "abcdefg"))
    assert sorted(line.split()[0] for line in shown[1:]) == list("abcdefg")


@pytest.mark.parametrize("name", ["embedder", "ranker", "classifier"])
def test_a_long_text_is_refused_on_request(cli, name):
    fbmodel.save(fbmodel.load(GOLDEN["ranker"]).model, "m.fbm", metadata={"task": "text-classification"})
    asked = "run", GOLDEN.get(name, "m.fbm"), "--text", "a", "--text", "word " * 1000
    cli(*asked)
    assert "too long" in cli.error(*asked, "--no-truncate", status=5)


@pytest.mark.parametrize(
    ("name", "arguments", "remedy"),
    [
        ("images", ["--text", "a"], "give it --image"),
        ("speech", [], "give it --audio"),
        ("speech", ["--image", "a"], "give it --audio"),
        ("entities", ["--audio", "a"], "give it --text"),
        ("entities", ["--text", "a", "--label", "b"], "entailment"),
        ("ranker", ["--text", "a", "--label", "b"], "entailment"),
        ("questions", ["--text", "a"], "then each context"),
        ("images", ["--image", "a", "--audio", "a"], "only one of"),
        ("images", ["--image", "-", "--image", "-"], "only once"),
        ("images", ["--image", "a", "--language", "en"], "goes with --audio"),
        ("images", ["--image", "a", "--label", "b"], "go with --text"),
        ("images", ["--image", "a", "--save", "x.npz"], "--save"),
    ],
)
def test_mistakes_are_named(cli, name, arguments, remedy):
    assert remedy in cli.error("run", GOLDEN[name], *arguments, status=2)
