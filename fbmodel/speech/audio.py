"""A file or an array as one channel at the model's rate, a little at a time."""

import contextlib
import functools
import io
import itertools
import logging
import numbers
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fbmodel.errors import ValidationError, require

Audio = str | os.PathLike[str] | bytes | bytearray | memoryview | tuple[ArrayLike, int]
Samples = NDArray[np.float32]

# Outside these, a few bytes would make the resampler take any amount of memory.
RATES, _MOST_CHANNELS = range(1000, 768_001), 64
_SAMPLES_AT_ONCE = 1 << 14
# Each of these holds its own sound. Playlists, scripts and the like name other files, and are left out.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
)
_OPENING = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
# FFmpeg decodes the start of every stream to learn about it, even a cover picture of any size.
_NO_PICTURES = {"max_pixels": "1"}


class Recording(NamedTuple):
    """Each call of `chunks` starts from the beginning."""

    name: str
    chunks: Callable[[], Iterator[Samples]]


@contextlib.contextmanager
def opened(audio: Audio, rate: int) -> Iterator[Recording]:
    with contextlib.ExitStack() as stack:
        if isinstance(audio, tuple) and len(audio) == 2:
            rows, given_rate = _as_rows(audio[0]), _checked_rate(audio[1], "the audio")
            yield Recording("the audio", functools.partial(_of_array, rows, given_rate, rate))
            return
        file: IO[bytes]
        if isinstance(audio, bytes | bytearray | memoryview):
            name, file = "the audio", io.BytesIO(audio)
        elif isinstance(audio, str | os.PathLike):
            name, file = os.fspath(audio), stack.enter_context(open(audio, "rb"))
        else:
            raise ValidationError(
                f"audio is a path, the bytes of a file, or (samples, rate), not {type(audio).__name__}"
            )
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        yield Recording(name, functools.partial(_of_file, file, name, rate))


def _checked_rate(rate: Any, name: str) -> int:
    if not isinstance(rate, numbers.Real) or rate not in RATES:
        raise ValidationError(
            f"{name}: its rate must be a whole number from {RATES[0]:,} to {RATES[-1]:,}, not {rate!r:.40}"
        )
    return int(float(rate))


def _as_rows(samples: ArrayLike) -> NDArray[Any]:
    """A row for each moment. Libraries differ in which axis has the channels, so it is the shorter one."""
    try:
        array = np.asarray(samples)
    except (TypeError, ValueError) as error:
        raise ValidationError(f"the samples are no array of numbers ({error})") from None
    if array.dtype.kind != "f" and array.dtype.name not in ("uint8", "int16", "int32"):
        raise ValidationError(
            f"samples are floats from -1 to 1, or full-scale int16, int32 or uint8, not {array.dtype}"
        )
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > _MOST_CHANNELS):
        raise ValidationError(
            f"samples have 1 axis, or 2 for up to {_MOST_CHANNELS} channels, not the shape {array.shape}"
        )
    if array.ndim == 1 or not array.size:
        return array.reshape(-1, 1)
    return array.T if array.shape[0] < array.shape[1] else array


def _of_array(rows: NDArray[Any], given_rate: int, rate: int) -> Iterator[Samples]:
    chunks = (_mixed(rows[at : at + _SAMPLES_AT_ONCE]) for at in range(0, len(rows), _SAMPLES_AT_ONCE))
    if given_rate == rate:
        return chunks
    av = require("av", "speech")

    def frame_of(chunk: Samples) -> Any:
        frame = av.AudioFrame.from_ndarray(chunk[None], format="flt", layout="mono")
        frame.sample_rate = given_rate
        return frame

    return _resampled(av, map(frame_of, chunks), rate)


def _mixed(rows: NDArray[Any]) -> Samples:
    mean: Samples = rows.mean(axis=1, dtype=np.float32)
    if rows.dtype.kind == "f":
        return mean
    full_scale = 2.0 ** (8 * rows.itemsize - 1)
    return mean / full_scale - (rows.dtype.kind == "u")


def _of_file(file: IO[bytes], name: str, rate: int) -> Iterator[Samples]:
    av = require("av", "speech")
    file.seek(0)
    try:
        with av.open(
            _Nameless(file), "r", container_options=_OPENING, options=_NO_PICTURES, metadata_errors="ignore"
        ) as container:
            stream = container.streams.best("audio")
            if stream is None or stream.codec_context is None:
                raise ValidationError(f"{name}: has no track of sound that can be decoded")
            # Files that were joined can change their form midway.
            for (given_rate, *_), frames in itertools.groupby(_frames(av, container, stream, name), _form):
                _checked_rate(given_rate, name)
                yield from _resampled(av, frames, rate)
    except av.FFmpegError as error:
        raise ValidationError(
            f"{name}: cannot be read as sound ({error.strerror}); give a file such as WAV, FLAC, MP3, Ogg, "
            "M4A or WebM"
        ) from None


class _Nameless:
    """A file of which FFmpeg learns nothing but the bytes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.read, self.tell = file, file.read, file.tell

    def seek(self, offset: int, whence: int) -> int:
        """A damaged file asks for places that do not exist."""
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1


def _frames(av: Any, container: Any, stream: Any, name: str) -> Iterator[Any]:
    """As a player does, it goes on after a damaged packet."""
    damaged = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            damaged += 1
    if damaged:
        logging.getLogger("fbmodel").warning("%s: passing over damaged packets, %d in all", name, damaged)


def _form(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


def _resampled(av: Any, frames: Iterable[Any], rate: int) -> Iterator[Samples]:
    resampler = av.AudioResampler(format="flt", layout="mono", rate=rate, threads=1)
    for frame in itertools.chain(frames, [None]):
        for made in resampler.resample(frame):
            if made is not None:
                yield np.frombuffer(made.planes[0], np.float32, made.samples)
