"""openai/whisper-tiny, on synthetic speech, against transformers' pipeline."""

import subprocess

import pytest

import fbmodel
from fbmodel.speech import SpeechModel
from tests.support import hub_folder, optional, program
from tests.transformers.whisper import pipeline

optional("av")
pytestmark = [pytest.mark.heavy, pytest.mark.slow]

SHORT = "The weather is fine today, and we are going to the market."
LONG = (
    "The harbour town woke slowly. Fishing boats came in before dawn, and by seven the market was loud. "
    "A teacher on her way to school stopped to ask the price of fish, and bought bread instead. Later it "
    "began to rain, as it does on two hundred days a year. The children ran home along the river. In the "
    "evening the old men met to play cards and to talk about the government. Nobody could remember a "
    "colder winter, or a summer with so many visitors. The last train left the station at midnight, and "
    "then the streets were quiet. Only the light on the island went on turning until the morning came, "
    "and the boats went out to sea again."
)


def spoken(path, text, voice, *options):
    wav = subprocess.check_output([program("espeak-ng"), "--stdout", "-v", voice, "-s", "95", text])
    subprocess.run(
        [program("ffmpeg"), "-loglevel", "error", "-i", "-", *options, path], input=wav, check=True
    )
    return str(path)


def test_whisper_tiny(tmp_path):
    hub_folder(name := "openai/whisper-tiny", "config.json")
    fbmodel.save(fbmodel.transformers.build(name), file := tmp_path / "whisper.fbm")
    ours, reference = SpeechModel(file), pipeline(name)
    short = spoken(tmp_path / "short.wav", SHORT, "en", "-ac", "2", "-ar", "44100")
    assert (text := ours.transcribe(short)) == reference(short)["text"]
    assert "today" in text
    german = spoken(tmp_path / "german.flac", "Guten Morgen, wie geht es dir heute?", "de", "-ar", "8000")
    assert ours.transcribe(german, "de") == reference(german, generate_kwargs={"language": "de"})["text"]
    mp3 = spoken(tmp_path / "short.mp3", SHORT, "en", "-ac", "2", "-ar", "44100")
    assert ours.transcribe(mp3) == reference(mp3)["text"]
    transcript = ours._transcript(long := spoken(tmp_path / "long.wav", LONG, "en"))
    assert transcript.duration > 60
    assert transcript.text == reference(long, return_timestamps=True)["text"]
