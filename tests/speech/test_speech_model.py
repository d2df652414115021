"""A stored Whisper keeps its answers, which are the pipeline's, and takes any length in the same memory."""

import json
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import ValidationError
from fbmodel.speech import SpeechModel
from fbmodel.speech.audio import opened
from fbmodel.speech.features import Spectrogram
from fbmodel.speech.timestamps import Timestamps
from fbmodel.text import compare
from tests.speech.sounds import as_wav, warble
from tests.support import ROOT, optional

optional("onnxruntime"), optional("tokenizers")
FILE = ROOT / "tests/golden/v1-built-speech.fbm"
CASES = json.loads(FILE.with_suffix(".json").read_text("utf-8"))


@pytest.fixture(scope="module")
def model():
    return SpeechModel(FILE, threads=1)


def edited(asset, **changes):
    stored = fbmodel.load(FILE).model
    content = json.dumps(json.loads(stored.assets[asset]) | changes).encode()
    return stored.replace(assets={**stored.assets, asset: content})


def test_it_gives_the_answers_that_the_pipeline_gave(model):
    def answer(case):
        return model.transcribe((warble(case["seconds"]), 16000), case["language"])

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, CASES)) == [case["text"] for case in CASES]


def test_beams_after_an_encoder_keep_their_answer_when_the_kv_cache_grows(model, monkeypatch):
    monkeypatch.setattr("fbmodel.text.decoding._LEAST_CAPACITY", 1)
    assert model._transcriber._in_place
    assert model._transcriber._config["num_beams"] > 1
    case = CASES[0]
    assert model.transcribe((warble(case["seconds"]), 16000), case["language"]) == case["text"]


def test_a_transcript_says_what_the_server_needs(model):
    transcript = model._transcript((warble(5.3), 16000), "German")
    assert transcript[1:4] == ("de", "german", 5.3)
    times = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert len(times) > 4
    assert times == sorted(times)
    assert times[-1] <= 5.3


def test_the_text_is_told_after_each_window(model):
    texts = []
    whole = model._transcript((warble(5.3), 16000), on_text=texts.append).text
    assert len(set(texts)) > 2
    assert all(map(whole.startswith, texts))
    assert texts[-1] == whole


def test_memory_does_not_grow_with_the_length(model, tmp_path):
    optional("av")

    def peak(seconds):
        (path := tmp_path / "a.wav").write_bytes(as_wav(warble(seconds, 8000), 8000))
        tracemalloc.start()
        try:
            with opened(path, 16000) as recording:
                sound = Spectrogram(model._extractor, recording)
                assert all(sound.window(start).any() for start in range(0, seconds * 100, 150))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20) * 1.2 > peak(120)


def test_a_segment_that_ends_at_once_does_not_hold_up_the_window():
    assert Timestamps(50, 40, None).spans([50, 50, 3], 200)[1] == 200


@pytest.mark.parametrize(
    ("samples", "language", "message"),
    [
        ([], None, "has no samples"),
        ([0.0, np.nan], None, "not finite"),
        ([0.0, 1e30], None, "huge"),
        ([0.0], "Klingon", "one of de, en, fr"),
        ([0.0], 3, "must be a string"),
    ],
)
def test_bad_input(samples, language, message, model):
    with pytest.raises(ValidationError, match=message):
        model.transcribe((samples, 16000), language)


def test_an_english_model_takes_only_english():
    english = SpeechModel(edited("generation_config.json", is_multilingual=False, lang_to_id=None))
    audio = warble(1), 16000
    assert english.transcribe(audio, "English") == english.transcribe(audio)
    with pytest.raises(ValidationError, match="only English"):
        english.transcribe(audio, "de")


@pytest.mark.parametrize(
    ("asset", "changes"),
    [
        ("generation_config.json", {"num_beams": 10**6}),
        ("generation_config.json", {"no_timestamps_token_id": None}),
        ("generation_config.json", {"lang_to_id": {"<|en|>": 10**6}}),
        ("preprocessor_config.json", {"chunk_length": 10**9}),
        ("preprocessor_config.json", {"hop_length": "160"}),
    ],
    ids=str,
)
def test_a_bad_setting_is_blamed_on_its_file(asset, changes):
    with pytest.raises(ValidationError, match=asset):
        SpeechModel(edited(asset, **changes)).transcribe((warble(1), 16000))


def test_it_needs_no_pytorch():
    code = (
        "import sys; from fbmodel.speech import SpeechModel; "
        "SpeechModel(sys.argv[1]).transcribe(([0.0], 16000)); "
        "print({'torch', 'transformers', 'av'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, FILE], cwd=ROOT, text=True).strip() == "set()"


def test_smaller_weights_answer_and_their_cost_is_measured():
    small = fbmodel.passes.cast(fbmodel.load(FILE).model, "bfloat16")
    assert SpeechModel(small).transcribe((warble(1), 16000))
    assert compare(FILE, FILE).kl == 0 < compare(FILE, small).kl < 0.1
