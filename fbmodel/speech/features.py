"""Whisper's log-mel spectrogram, of a recording of any length."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.speech.audio import RATES, Recording, Samples
from fbmodel.text.settings import Settings

Frames = NDArray[np.float32]

PREPROCESSOR = "preprocessor_config.json"
_SIZES = {
    "sampling_rate": RATES,
    "chunk_length": range(1, 121),
    "n_fft": range(2, 4097),
    "hop_length": range(16, 4097),
    "feature_size": range(1, 513),
}
_HIGHEST_HERTZ, _LEAST_POWER = 8000, 1e-10
# In powers of ten below the loudest point of the whole recording.
_DYNAMIC_RANGE = 8
_FRAMES_AT_ONCE = 512


class FeatureExtractor:
    """The model hears `window` frames at a time, each of which is `hop` samples after the one before."""

    def __init__(self, settings: Settings) -> None:
        config = settings.json(PREPROCESSOR)
        try:
            for key, allowed in _SIZES.items():
                if type(config.get(key)) is not int or config[key] not in allowed:
                    raise ValueError(f"{key} must be from {allowed[0]:,} to {allowed[-1]:,}")
            self.padding = float(config.get("padding_value", 0))
            self.rate, seconds, self._span, self.hop, self.bands = (int(config[key]) for key in _SIZES)
            if not self.hop <= self._span < seconds * self.rate:
                raise ValueError("n_fft must lie between hop_length and the samples of a chunk")
        except (TypeError, ValueError) as error:
            raise ValidationError(f"{settings.name}: a bad value in {PREPROCESSOR!r}: {error}") from None
        self.window_samples = seconds * self.rate
        self.window = self.window_samples // self.hop
        self._taper = np.hanning(self._span + 1)[:-1].astype(np.float32)
        self._filters = list(_mel_filters(self.bands, self._span // 2 + 1, self.rate))

    def frames(self, chunks: Iterable[Samples]) -> Iterator[Frames]:
        """Rows of the logarithms of each band's power. The sound is mirrored at both ends."""
        half, hop, enough = self._span // 2, self.hop, self._span + _FRAMES_AT_ONCE * self.hop
        rest, is_first = np.empty(0, np.float32), True
        for chunk in _regrouped(chunks, enough):
            rest = np.concatenate([chunk[half:0:-1] if is_first else rest, chunk])
            # A frame is held back, since the very last is not used.
            count, is_first = max((len(rest) - self._span) // hop, 0), False
            yield self._transformed(rest, count)
            rest = rest[count * hop :]
        rest = np.pad(rest, (0, half), "reflect")
        yield self._transformed(rest, (len(rest) - self._span) // hop)

    def _transformed(self, samples: Samples, count: int) -> Frames:
        spans = np.lib.stride_tricks.sliding_window_view(samples, self._span)[:: self.hop][:count]
        with np.errstate(all="ignore"):
            spectrum = np.fft.rfft(spans * self._taper)
            power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
            # Each filter is a few bins wide. A product of matrices would also wake threads that compete
            # with the engine's.
            bands = [np.einsum("i,ij", weights, power[bins]) for bins, weights in self._filters]
            frames: Frames = np.log10(np.maximum(bands, _LEAST_POWER, dtype=np.float32)).T
        return frames


class Spectrogram:
    """Its floor depends on all of the recording, so a long one is read twice, and never held.

    During the first reading, `on_read` is given the seconds so far, and may raise to end it.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        recording: Recording,
        on_read: Callable[[float], None] | None = None,
    ) -> None:
        self._extractor, self._recording, self._on_read = extractor, recording, on_read
        self._samples, self.length, loudest, kept = 0, 0, -math.inf, []
        for frames in extractor.frames(self._padded()):
            if not np.isfinite(frames).all():
                raise ValidationError(f"{recording.name}: has samples that are not finite, or are huge")
            self.length, loudest = self.length + len(frames), frames.max(initial=loudest)
            if self.length <= extractor.window:
                kept.append(frames)
        self.seconds, self._floor = self._samples / extractor.rate, loudest - _DYNAMIC_RANGE
        self.is_long = self.length > extractor.window
        self._coming = extractor.frames(recording.chunks()) if self.is_long else iter(kept)
        self._held, self._held_from = np.empty((0, extractor.bands), np.float32), 0

    def window(self, start: int) -> Frames:
        """As the encoder takes it, with zeros past the end. `start` never goes back."""
        size, parts, end = self._extractor.window, [self._held], self._held_from + len(self._held)
        while end < start + size and (frames := next(self._coming, None)) is not None:
            parts.append(frames)
            end += len(frames)
        self._held, self._held_from = np.concatenate(parts)[start - self._held_from :], start
        heard, features = self._held[:size].T, np.zeros((1, self._extractor.bands, size), np.float32)
        features[0, :, : heard.shape[1]] = (np.maximum(heard, self._floor) + 4) / 4
        return features

    def _padded(self) -> Iterator[Samples]:
        extractor, name = self._extractor, self._recording.name
        for chunk in self._recording.chunks():
            self._samples += len(chunk)
            if self._on_read:
                self._on_read(self._samples / extractor.rate)
            yield chunk
        if not self._samples:
            raise ValidationError(f"{name}: has no samples")
        yield np.full(max(extractor.window_samples - self._samples, 0), extractor.padding, np.float32)


def _regrouped(chunks: Iterable[Samples], size: int) -> Iterator[Samples]:
    """Into chunks of `size`, and what is left. A decoder's may be of any size."""
    parts, held = [], 0
    for chunk in chunks:
        parts.append(chunk)
        if (held := held + len(chunk)) >= size:
            joined, whole = np.concatenate(parts), held - held % size
            yield from joined[:whole].reshape(-1, size)
            parts, held = [joined[whole:]], held - whole
    if held:
        yield np.concatenate(parts)


def _mel_filters(bands: int, bins: int, rate: int) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    """Triangles of equal area on Slaney's scale: linear up to 15 mels at 1 kHz, and then geometric."""
    ratio = 6.4 ** (1 / 27)
    mels = np.linspace(0, 15 + math.log(_HIGHEST_HERTZ / 1000, ratio), bands + 2)
    corners = np.where(mels < 15, mels / 15, ratio ** (mels - 15)) * 1000
    hertz = np.linspace(0, rate // 2, bins)
    for (low, peak), (_, high) in itertools.pairwise(itertools.pairwise(corners)):
        inside = slice(*np.searchsorted(hertz, [low, high]))
        yield inside, np.interp(hertz[inside], [low, peak, high], [0, 2 / (high - low), 0]).astype(np.float32)
