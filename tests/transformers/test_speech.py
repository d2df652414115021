"""A built Whisper transcribes as transformers' pipeline does, whatever its checkpoint sets."""

import inspect
import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.speech import SpeechModel
from fbmodel.speech.audio import opened
from fbmodel.speech.features import FeatureExtractor, Spectrogram
from fbmodel.text.settings import Medium, Settings, Task
from tests.speech.sounds import as_wav, warble
from tests.support import optional, program
from tests.transformers.whisper import GENERATION, IDS, UNTIMED, pipeline, save_whisper, transformers

building = optional("fbmodel.transformers.building")
speech = optional("fbmodel.transformers.tasks.speech")
pytestmark = pytest.mark.slow

SETTINGS, PREPROCESSOR = "generation_config.json", "preprocessor_config.json"
ENGLISH_ONLY = {"is_multilingual": False, "lang_to_id": None, "task_to_id": None}
FOLLOWED = [
    {"num_beams": 1},
    {"num_beams": 3, "length_penalty": 0.2, "early_stopping": True, "max_length": 5},
    {"max_new_tokens": 6, "min_new_tokens": 4, "forced_eos_token_id": IDS["z"]},
    {"language": "german", "task": "translate"},
    {"task": "translate", "return_timestamps": True, "max_initial_timestamp_index": None},
    {"forced_decoder_ids": None, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    {"forced_decoder_ids": [[1, IDS["<|fr|>"]], [2, IDS["<|translate|>"]], [3, UNTIMED]]},
    ENGLISH_ONLY | {"forced_decoder_ids": [[1, UNTIMED]]},
    {
        "do_sample": True,
        "temperature": 5.0,
        "compression_ratio_threshold": 0.1,
        "encoder_no_repeat_ngram_size": 1,
    },
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def built(folder):
    return building.build(folder)


def changed(folder, into, file, changes):
    shutil.copytree(folder, into, dirs_exist_ok=True)
    settings = json.loads((into / file).read_text()) if (into / file).exists() else {}
    settings = {key: value for key, value in (settings | changes).items() if value is not None}
    (into / file).write_text(json.dumps(settings))
    return into


def built_again(folder, built):
    """All of a build but the tracing."""
    with mock.patch.object(building, "_traced", return_value=(built, True)):
        return building.build(folder)


def assert_agree(model, folder, lengths=(0.7, 5.3), language=None):
    ours, reference = SpeechModel(model, threads=1), pipeline(folder)
    options = {"generate_kwargs": {"language": language}} if language else {}
    for seconds in lengths:
        expected = reference(warble(seconds), return_timestamps=seconds > 2.005 or None, **options)["text"]
        assert ours.transcribe((warble(seconds), 16000), language) == expected
    assert expected


def test_it_agrees_at_any_length(built, folder):
    assert built.metadata["text.cache_in_place"]
    assert_agree(built, folder, (0.001, 0.7, 2, 2.002, 2.01, 4, 9.1))


def test_it_takes_a_language_by_code_or_name(built, folder):
    for language in ("de", "French"):
        assert_agree(built, folder, language=language)


def test_segments_have_the_references_times(built, folder):
    reference, model = pipeline(folder), SpeechModel(built, threads=1)
    inputs = reference.feature_extractor(
        warble(7), sampling_rate=16000, truncation=False, padding="longest", return_tensors="pt"
    )
    result = reference.model.generate(**inputs, return_timestamps=True, return_segments=True, num_beams=5)
    expected = [
        [min(round(float(segment[side]), 2), 7) for side in ("start", "end")]
        for segment in result["segments"][0]
        if min(segment["tokens"]) < GENERATION["eos_token_id"]
    ]
    transcript = model._transcript((warble(7), 16000))
    assert [[segment.start, segment.end] for segment in transcript.segments] == expected
    assert len(expected) > 3
    [language] = reference.model.detect_language(inputs["input_features"], num_segment_frames=200)
    assert IDS[f"<|{transcript.language}|>"] == language
    timed = model._transcript((warble(1.5), 16000), timed=True)
    assert timed.text == reference(warble(1.5), return_timestamps=True)["text"]


@pytest.mark.parametrize("changes", FOLLOWED, ids=lambda changes: "-".join(changes))
def test_it_follows_the_settings_of_generation(changes, built, folder, tmp_path):
    assert_agree(built_again(changed(folder, tmp_path, SETTINGS, changes), built), tmp_path)


def test_forced_tokens_in_an_older_config(built, folder, tmp_path):
    changed(folder, tmp_path / "a", SETTINGS, {"forced_decoder_ids": None})
    forced = [[1, IDS["<|fr|>"]], [2, IDS["<|translate|>"]]]
    older = changed(tmp_path / "a", tmp_path / "b", "config.json", {"forced_decoder_ids": forced})
    assert_agree(built_again(older, built), older)


def test_the_processors_own_file_comes_first(built, folder, tmp_path):
    nested = json.loads((folder / PREPROCESSOR).read_text()) | {"n_fft": 320, "padding_value": 0.25}
    changed(folder, tmp_path, "processor_config.json", {"feature_extractor": nested})
    model = built_again(tmp_path, built)
    assert json.loads(model.assets[PREPROCESSOR])["n_fft"] == 320
    assert_agree(model, tmp_path, [0.7])


@pytest.mark.parametrize(("bands", "seconds"), [(80, 3.3), (128, 65.001)])
def test_features_of_the_real_sizes(bands, seconds, built):
    theirs = transformers.WhisperFeatureExtractor(feature_size=bands)
    model = built.replace(assets={PREPROCESSOR: theirs.to_json_string().encode()})
    options = {"truncation": False, "padding": "longest"} if seconds > 30 else {}
    expected = theirs(warble(seconds), sampling_rate=16000, **options)["input_features"]
    with opened((warble(seconds), 16000), 16000) as recording:
        sound = Spectrogram(FeatureExtractor(Settings(model, "", Medium.SPEECH)), recording)
        assert sound.length == expected.shape[2]
        for start in range(0, sound.length, 2222):
            part = expected[..., start : start + 3000]
            padded = np.pad(part, [(0, 0), (0, 0), (0, 3000 - part.shape[2])])
            np.testing.assert_allclose(sound.window(start), padded, atol=1e-3)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (SETTINGS, "novel_setting", 1),
        (SETTINGS, "condition_on_prev_tokens", True),
        (SETTINGS, "no_speech_threshold", 0.6),
        (SETTINGS, "logprob_threshold", -1.0),
        (SETTINGS, "no_timestamps_token_id", None),
        (PREPROCESSOR, "novel_setting", 1),
        (PREPROCESSOR, "dither", 0.1),
        (PREPROCESSOR, "chunk_length", 3),
        ("processor_config.json", "novel_setting", 1),
    ],
)
def test_what_is_not_followed_is_refused_by_name(file, key, value, folder, tmp_path):
    with pytest.raises((UnsupportedFormatError, ValidationError), match=key):
        building.build(changed(folder, tmp_path, file, {key: value}))


def test_another_architecture_is_refused_by_name(tmp_path):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 8, "conv_channels": 8, "vocab_size": 8}
    transformers.Speech2TextForConditionalGeneration(transformers.Speech2TextConfig(**sizes)).save_pretrained(
        tmp_path
    )
    with pytest.raises(UnsupportedFormatError, match=r"Speech2TextForConditionalGeneration.*only Whisper"):
        building.build(tmp_path)


def test_the_tables_have_every_key_of_the_library():
    def known(keys):
        return {*keys.followed, *keys.ignored, *keys.neutral}

    whisper = optional("transformers.models.whisper.generation_whisper")
    read = r"""generation_config(?:\.|, ["'])(\w+)|generate_config(?:\.|, ["'])(\w+)"""
    sources = whisper, transformers.WhisperTimeStampLogitsProcessor
    keys = {a or b for source in sources for a, b in re.findall(read, inspect.getsource(source))}
    assert "max_initial_timestamp_index" in keys
    keys.discard("json")  # The name of the file, in its messages.
    assert (keys | set(transformers.GenerationConfig().to_dict())) <= known(speech.settings.GENERATION_KEYS)
    extractor = transformers.WhisperFeatureExtractor
    keys = {*extractor().to_dict(), *inspect.signature(extractor).parameters} - {"kwargs"}
    assert keys <= known(speech.settings.FEATURE_KEYS)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (SETTINGS, {"suppress_tokens": None}),
        (SETTINGS, {"num_beams": 1}),
        (SETTINGS, {"task": "translate"}),
        (SETTINGS, {"max_initial_timestamp_index": None}),
        (PREPROCESSOR, {"n_fft": 398}),
    ],
    ids=str,
)
def test_the_check_fails_on_a_spoiled_setting(file, changes, built, folder):
    spoiled = {file: json.dumps(json.loads(built.assets[file]) | changes).encode()}
    check = speech.check
    with (
        mock.patch.object(speech, "check", lambda d, m: check(d, m.replace(assets={**m.assets, **spoiled}))),
        pytest.raises(ValidationError, match="where transformers' pipeline"),
    ):
        built_again(folder, built)


def test_a_stereo_file_of_another_rate(built, folder):
    optional("av")
    program("ffmpeg")
    wav = as_wav(np.stack([warble(1.2, 44100), warble(1.2, 44100, pitch=700)], axis=1), 44100)
    assert SpeechModel(built).transcribe(wav) == pipeline(folder)(wav)["text"]


def test_heads_too_narrow_for_the_fused_attention(tmp_path):
    model = building.build(save_whisper(tmp_path, heads=4))
    assert not model.metadata["text.cache_in_place"]
    assert_agree(model, tmp_path)


def test_back_to_a_folder_and_built_anew(built, tmp_path):
    fbmodel.save(built, file := tmp_path / "whisper.fbm")
    fbmodel.convert(file, f"{tmp_path}/back/")
    assert_agree(built, tmp_path / "back")
    again = building.build(file)
    assert again.metadata["task"] == Task.SPEECH
    assert_agree(again, tmp_path / "back")
