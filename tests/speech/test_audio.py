"""Files and arrays become the samples that ffmpeg gives, and nothing else is ever opened."""

import os
import threading

import numpy as np
import pytest

from fbmodel.errors import ValidationError
from fbmodel.speech.audio import opened
from tests.speech.sounds import as_wav, warble
from tests.support import WINDOWS, optional

av = optional("av")


def samples_of(audio):
    with opened(audio, 16000) as recording:
        first, second = (np.concatenate(list(recording.chunks())) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    return first


def encode(path, codec, rate, layout, *, picture=False):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate, layout=layout)
        if picture:
            video = file.add_stream("mpeg4", 1, width=32, height=32)
            file.mux([*video.encode(av.VideoFrame(32, 32)), *video.encode(None)])
        frame = av.AudioFrame.from_ndarray(warble(1, rate)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def likeness(samples, expected):
    """At the best shift, since some codecs delay the sound."""
    size = len(samples) + len(expected)
    shifts = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(expected, size).conj(), size)
    return shifts.max() / np.linalg.norm(samples) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("suffix", "codec", "rate", "layout"),
    [
        ("wav", "pcm_s16le", 44100, "stereo"),
        ("wav", "pcm_s24le", 96000, "5.1"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_f32le", 16000, "mono"),
        ("flac", "flac", 22050, "stereo"),
        ("aiff", "pcm_s16be", 11025, "mono"),
        ("mp3", "mp3", 44100, "stereo"),
        ("ogg", "libopus", 48000, "stereo"),
        ("webm", "libopus", 48000, "mono"),
        ("m4a", "aac", 32000, "stereo"),
        ("aac", "aac", 48000, "mono"),
        ("mp4", "aac", 48000, "stereo"),
    ],
)
def test_usual_files(suffix, codec, rate, layout, tmp_path):
    path = encode(tmp_path / f"a.{suffix}", codec, rate, layout, picture=suffix == "mp4")
    samples = samples_of(path)
    assert 15990 <= len(samples) < 17500
    assert likeness(samples, warble(1)) > 0.98
    np.testing.assert_array_equal(samples_of(path.read_bytes()), samples)


@pytest.mark.parametrize("channels", [3, 8, 10])
def test_channels_whose_places_are_not_told(channels):
    wav = as_wav(np.tile(warble(1, 48000)[:, None], channels), 48000)
    assert likeness(samples_of(wav), warble(1)) > 0.999


def test_joined_files_may_change_their_rate(tmp_path):
    parts = [encode(tmp_path / f"{rate}.aac", "aac", rate, "mono").read_bytes() for rate in (48000, 24000)]
    assert abs(len(samples_of(b"".join(parts))) - sum(len(samples_of(part)) for part in parts)) < 50


def test_a_damaged_packet_is_passed_over_with_a_warning(tmp_path, caplog):
    whole = encode(tmp_path / "a.aac", "aac", 48000, "mono")
    with av.open(str(whole)) as file:
        packet = list(file.demux())[20]
    data = bytearray(whole.read_bytes())
    data[packet.pos + 7 : packet.pos + packet.size] = b"\x55" * (packet.size - 7)
    assert 0 < len(samples_of(whole)) - len(samples_of(data)) < 1000
    assert "damaged" in caplog.text


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_arrays(rate):
    mono, expected = warble(1.5, rate), warble(1.5)
    stereo = np.stack([1.5 * mono, 0.5 * mono])
    whole = [(mono * 2**15).astype(np.int16), (mono * 2.0**31).astype(np.int32), np.uint8(mono * 128 + 128.5)]
    for given in (mono, mono.tolist(), mono.astype(">f8"), stereo, stereo.T, *whole):
        np.testing.assert_allclose(samples_of((given, rate))[50:-50], expected[50:-50], atol=0.008)


@pytest.mark.skipif(WINDOWS, reason="it has no named pipes among its files")
def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[wav := as_wav(warble(1))], daemon=True).start()
    np.testing.assert_array_equal(samples_of(pipe), samples_of(wav))


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("ffconcat", "ffconcat version 1.0\nfile private.aac\n"),
        ("m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nprivate.aac\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(suffix, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "private.aac", "aac", 16000, "mono")
    (playlist := tmp_path / f"list.{suffix}").write_text(text)
    with av.open(str(playlist)) as unguarded:
        assert list(unguarded.decode(audio=0))
    for given in (playlist, playlist.read_bytes()):
        with pytest.raises(ValidationError, match="cannot be read as sound"):
            samples_of(given)


def test_a_string_is_a_path_and_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(as_wav(warble(0.1)))
    assert len(samples_of("a.wav")) == 1600
    for url in ("file:a.wav", "concat:a.wav|a.wav"):
        with pytest.raises(OSError, match=r"a\.wav"):
            samples_of(url)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (b"", "cannot be read as sound"),
        (b"plain words " * 100, "cannot be read as sound"),
        (as_wav(warble(0.1))[:30], "cannot be read as sound"),
        (as_wav(warble(1), rate=1), "its rate must be"),
        (warble(0.1), r"\(samples, rate\)"),
        ((16000, warble(0.1)), "samples are floats|its rate"),
        ((warble(0.1), 16000.5), "its rate must be"),
        ((warble(0.1), "16000"), "its rate must be"),
        (([1, 2, 3], 16000), "samples are floats"),
        (([[0.0], [0.0, 0.0]], 16000), "no array"),
        ((np.zeros((100, 100)), 16000), "up to 64 channels"),
    ],
    ids=range(11),
)
def test_bad_audio(audio, message):
    with pytest.raises(ValidationError, match=message):
        samples_of(audio)
