"""`/v1/run` and transcriptions, against what the models give in this process."""

import base64
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import ExecutionError
from fbmodel.runtime.stopping import Stopper
from fbmodel.serving import ModelStore
from fbmodel.serving.served import Auto, MissingExtra, NoSuchTarget
from fbmodel.text import TextModel
from tests.serving.server.running import running
from tests.serving.tasks import CONTEXT, GOLDEN, QUESTION, TOPICS, picture, recording, save_entailment
from tests.support import optional

openai, vision, speech, _ = map(optional, ["openai", "fbmodel.vision", "fbmodel.speech", "av"])
transcripts = optional("fbmodel.serving.server.openai.transcript_formats")

KEY = {"authorization": "Bearer a-key-for-the-tests"}
TRANSCRIPTIONS, SOUND = "/v1/audio/transcriptions", recording(0.7)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, path in GOLDEN.items():
        shutil.copy(path, folder / f"{name}.fbm")
    save_entailment(folder / "entailment.fbm")
    (folder / "keys").write_text(KEY["authorization"].split()[1])
    limits = "--max-texts 100 --max-characters 20000 --max-audio-seconds 5 --max-batch 4 --no-grpc"
    with running(folder, *limits.split(), "--api-key-file", str(folder / "keys")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    url, key = f"http://{server.addresses['http']}/v1", KEY["authorization"].split()[1]
    transport = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=transport) as client:
        yield client


def run(server, model, status=200, path="/v1/run", **fields):
    got, body = server.request(path, {"model": model} | fields, KEY)
    assert got == status, body
    return body.get("error", body)


def encoded(*files):
    return [base64.b64encode(file).decode() for file in files]


def close_to(rows):
    return [pytest.approx(row if isinstance(row, dict) else row._asdict(), abs=1e-5) for row in rows]


def transcribe(client, **options):
    return client.audio.transcriptions.create(**{"model": "speech", "file": ("a.wav", SOUND)} | options)


def test_every_kind_is_listed(client):
    tasks = {model.id: model.task for model in client.models.list()}
    assert tasks.keys() == {*GOLDEN, "entailment"}
    assert tasks["speech"] == "automatic-speech-recognition"


def test_texts_pairs_and_labels_are_classified_in_order(server):
    model = TextModel(server.folder / "entailment.fbm")
    texts = [CONTEXT[:length] for length in (50, 3, 20, 9, 40, 1)]
    mixed = [*texts, [QUESTION, CONTEXT]]
    assert run(server, "entailment", texts=mixed)["labels"] == close_to(model.classify(mixed))
    for options in ({}, {"multi_label": True, "hypothesis_template": "On {}"}):
        expected = model.classify(texts, labels=TOPICS, **options)
        assert run(server, "entailment", texts=texts, labels=TOPICS, **options)["labels"] == close_to(
            expected
        )


def test_requests_that_ask_differently_do_not_share_an_answer(server):
    model, topics = TextModel(server.folder / "entailment.fbm"), [["a", f"b{n % 3}"] for n in range(24)]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda own: run(server, "entailment", texts=["x"], labels=own), topics))
    assert [a["labels"] for a in answers] == [close_to(model.classify("x", labels=own)) for own in topics]


def test_entities_and_answers_cover_long_texts(server):
    texts = [CONTEXT * 20, CONTEXT]
    expected = TextModel(GOLDEN["entities"]).entities(texts)
    assert all(expected)
    assert run(server, "entities", texts=texts)["entities"] == list(map(close_to, expected))
    model = TextModel(GOLDEN["questions"])
    answers = run(server, "questions", question=QUESTION, texts=texts)["answers"]
    assert answers == close_to(model.answer(QUESTION, text) for text in texts)
    pieces = run(server, "questions", question=QUESTION, texts=texts, align_to_words=False)["answers"]
    assert pieces == close_to(model.answer(QUESTION, text, align_to_words=False) for text in texts)
    assert pieces != answers


def test_pictures_are_classified(server):
    pictures = list(map(picture, range(6)))
    expected = vision.ImageModel(GOLDEN["images"]).classify(pictures)
    assert run(server, "images", images=encoded(*pictures))["labels"] == close_to(expected)
    best = run(server, "images", images=encoded(pictures[0]), top_k=1)["labels"]
    assert list(map(list, best)) == [list(expected[0])[:1]]
    refusal = run(server, "images", 400, images=encoded(*pictures[:5], b"no picture"))
    assert refusal["message"].startswith("counting from input 4: picture 1 is no JPEG")


def test_a_picture_is_never_a_path(server):
    (path := server.folder / "a.png").write_bytes(picture(0))
    assert run(server, "images", 400, images=[str(path)])["param"] == "images"
    assert "is no JPEG" in run(server, "images", 400, images=encoded(bytes(path)))["message"]


@pytest.mark.parametrize(
    ("model", "fields", "status", "words"),
    [
        ("images", {"texts": ["a"]}, 400, "needs 'images'"),
        ("questions", {"texts": ["a"]}, 400, "needs 'question'"),
        ("entities", {"texts": ["a"], "labels": ["b"]}, 400, "takes no 'labels'"),
        ("entities", {"texts": [["a", "b"]]}, 400, "not pairs"),
        ("entities", {"texts": []}, 400, "empty"),
        ("entities", {"texts": ["a"], "stride": 3}, 400, "'stride'"),
        ("entities", {"texts": ["a", "a" * 20001]}, 413, "text 1 has 20,001 characters"),
        ("entailment", {"texts": ["a" * 7000], "labels": TOPICS}, 413, "--max-characters"),
        ("entailment", {"texts": ["a"] * 34, "labels": TOPICS}, 400, "--max-texts"),
        ("entailment", {"texts": ["a", "word " * 1000], "truncate": False}, 400, "text 1 is too long"),
        ("embedder", {"texts": ["a"]}, 400, "use /v1/embeddings"),
        ("speech", {"texts": ["a"]}, 400, f"use {TRANSCRIPTIONS}"),
        ("entailment", {"path": "/v1/rerank", "query": "a", "documents": ["b"]}, 400, "use /v1/run"),
        ("images", {"path": "/v1/embeddings", "input": "a"}, 400, "use /v1/run"),
        ("absent", {"texts": ["a"]}, 404, "does not exist"),
    ],
)
def test_mistakes_are_named(server, model, fields, status, words):
    assert words in run(server, model, status, **fields)["message"]


def test_a_long_text_to_embed_or_rank_is_refused_on_request(server):
    texts = ["word " * 1000, "a"]
    for model, path, fields in (
        ("embedder", "/v1/embeddings", {"input": texts}),
        ("ranker", "/v1/rerank", {"query": "a", "documents": texts}),
    ):
        run(server, model, 200, path, **fields)
        assert " 0 is too long" in run(server, model, 400, path, truncate=False, **fields)["message"]


def test_transcriptions_in_every_format(client):
    model = speech.SpeechModel(GOLDEN["speech"])
    text, timed = model.transcribe(SOUND).strip(), model._transcript(SOUND, "de", timed=True)
    assert text
    answer = transcribe(client, temperature=0, prompt="", timestamp_granularities=["segment"])
    assert openai.types.audio.Transcription.model_validate(answer.to_dict()).text == text
    assert transcribe(client, response_format="text") == f"{text}\n"
    *deltas, done = transcribe(client, stream=True, file=("a.wav", long := recording(4.9)))
    assert len(deltas) > 2
    assert "".join(event.delta for event in deltas) == done.text == model.transcribe(long).strip()
    verbose = transcribe(client, response_format="verbose_json", languages=["de"])
    assert (verbose.language, verbose.duration) == ("german", pytest.approx(0.7, abs=0.01))
    assert [(s.start, s.end, s.text, s.tokens) for s in verbose.segments] == timed.segments
    for name in ("srt", "vtt"):
        subtitles = transcribe(client, response_format=name, language="de")
        assert subtitles.encode() == transcripts.FORMATS[name].write(timed)


def test_subtitles_keep_their_form_whatever_is_said():
    said = [(0, 1.5, " a\n\nb --> <c>"), (2, 3, " "), (3599.9996, 3723.04, "é")]
    heard = speech.model.Transcript("", "en", "english", 4000, [speech.model.Segment(*s, []) for s in said])
    assert transcripts.FORMATS["srt"].write(heard).decode() == (
        "1\n00:00:00,000 --> 00:00:01,500\na b -- > <c>\n\n2\n01:00:00,000 --> 01:02:03,040\né\n\n"
    )
    assert transcripts.FORMATS["vtt"].write(heard).decode() == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na b --&gt; &lt;c&gt;\n\n"
        "01:00:00.000 --> 01:02:03.040\né\n\n"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "Anna"},
        {"temperature": 0.5},
        {"timestamp_granularities": ["segment", "word"]},
        {"include": ["logprobs"]},
        {"languages": ["de", "en"]},
        {"chunking_strategy": {"type": "server_vad"}},
        {"response_format": "diarized_json"},
        {"stream": True, "response_format": "srt"},
        {"model": "images"},
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(client, options):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(client, **options)
    assert caught.value.param == next(iter(options))


@pytest.mark.parametrize("stream", [False, True])
def test_bad_recordings_are_refused(client, stream):
    with pytest.raises(openai.BadRequestError, match="cannot be read as sound"):
        transcribe(client, file=("a.wav", b"no sound"), stream=stream)
    with pytest.raises(openai.APIStatusError, match=r"413.*--max-audio-seconds"):
        transcribe(client, file=("a.wav", recording(6)), stream=stream)


def test_bad_forms_are_refused(server):
    def part(name, value):
        return f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'

    (path := server.folder / "a.wav").write_bytes(SOUND)
    form, model = KEY | {"content-type": "multipart/form-data; boundary=b"}, part("model", "speech")
    for body, headers, words in (
        ("{}", KEY, "must be multipart"),
        ("nonsense", form, "not valid"),
        (model, form, "ends before"),
        (part("user", "a") * 65 + "--b--", form, "over 64 parts"),
        (model + part("file", path) + "--b--", form, "must be an uploaded file"),
    ):
        status, answer = server.request(TRANSCRIPTIONS, body, headers)
        assert (status, words in answer["error"]["message"]) == (400, True), answer


def test_keys_origins_deadlines_and_metrics_apply(server, client):
    for path in ("/v1/run", TRANSCRIPTIONS):
        assert server.request(path, {})[0] == 401
        assert server.request(path, {}, KEY | {"origin": "null"})[0] == 403
    with pytest.raises(openai.APIStatusError, match="504"):
        transcribe(client, file=("a.wav", recording(4)), extra_headers={"Request-Timeout": "0.001"})
    series = re.findall(r"^fbmodel_requests_total(.*) 1.0$", server.request("/metrics", None, KEY)[1], re.M)
    assert any('model="speech"' in labels and "timed_out" in labels for labels in series)


def test_a_replaced_file_answers_for_its_own_task(server):
    try:
        for kind, fields, key in (
            ("entities", {"texts": ["a"]}, "entities"),
            ("images", {"images": encoded(picture(0))}, "labels"),
        ):
            shutil.move(shutil.copy(GOLDEN[kind], server.folder / "next"), server.folder / "swapped.fbm")
            assert key in run(server, "swapped", **fields)
    finally:
        (server.folder / "swapped.fbm").unlink()


@pytest.mark.parametrize("lacks", ["Pillow", "its steps"])
def test_an_image_file_that_cannot_take_pictures_still_takes_tensors(tmp_path, monkeypatch, lacks):
    loaded = fbmodel.load(GOLDEN["images"])
    size = vision.ImageModel(loaded)._preprocessing.final_size
    if lacks == "Pillow":
        monkeypatch.setitem(sys.modules, "PIL", None)
    else:
        del loaded.model.metadata["image.preprocessing"]
    fbmodel.save(loaded.model, tmp_path / "m.fbm")
    store = ModelStore(tmp_path, prepare=False)
    kind, words = (MissingExtra, r"\[vision]") if lacks == "Pillow" else (NoSuchTarget, "build it again")
    with pytest.raises(kind, match=words):
        store._get("m", Auto.TASK_MODEL)
    assert (store._likeliest_target("m"), store._fault("m")) == ("forward", None)
    assert "logits" in store.get("m").run({"pixel_values": np.zeros((1, 3, *size), "f4")})


def test_large_pictures_are_decoded_in_turn_and_not_for_a_stopped_run(monkeypatch):
    pictures = optional("fbmodel.serving.images")
    monkeypatch.setattr(pictures, "_LARGE_PIXELS", 2000)
    model, stopper = pictures.ServedImageModel(GOLDEN["images"]), Stopper()
    large = threading.Thread(target=model.classify, args=[picture(0, (50, 50))])
    with pictures._decoding_large:
        large.start()
        model.classify(picture(0))
        large.join(0.1)
        assert large.is_alive()
    large.join()
    stopper.stop()
    with pytest.raises(ExecutionError, match="was stopped"):
        stopper.call(lambda: model.classify(picture(0)[:-30]))
