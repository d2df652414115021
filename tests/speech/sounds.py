"""Made-up sounds, and files of them."""

import io
import wave

import numpy as np


def warble(seconds, rate=16000, pitch=300):
    """The same sound at any rate. It grows louder, so that its end sets the floor of its spectrogram."""
    time = np.arange(round(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * pitch * time + 150 * np.sin(5 * time)) + 0.3 * np.sin(9000 * time)
    return (0.5 * tone * np.sin(4 * time) * (time + 0.1) / (seconds + 0.1)).astype(np.float32)


def as_wav(samples, rate=16000):
    """`samples` has a column for each channel, if there are several."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.round(samples * 32767).astype("<i2").tobytes())
    return file.getvalue()
