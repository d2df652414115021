"""The pictures, recordings and texts of the tasks. All of a list differ, so that no answer is remembered."""

import itertools
import subprocess
import wave
from pathlib import Path

import numpy as np

_PICTURES, _PICTURE_SIZE, _RATE = 33, (640, 480), 16000
_SPOKEN = (
    "The weather is fine today, and we are going to walk to the river.",
    "Please open the window and close the door before you leave the room.",
    "My brother works in a small shop, where he sells books and old maps.",
    "There are seven days in a week, and twelve months in a year.",
    "We would like to have two cups of coffee and a glass of water.",
)
_PEOPLE = ("Maria Keller", "John Okafor", "Anna Lindqvist", "Peter Walsh")
_PLACES = ("Hamburg", "Toronto", "Lisbon", "Glasgow")
_NEWS = (
    "The city council of {place} approved a new bridge over the river on Tuesday, after a debate that lasted "
    "six hours. Mayor {person} said that Siemens would begin the work in the spring."
)
_BACKGROUND = (
    " The bridge will cost 240 million and carry trams, bicycles and pedestrians, but no cars. It replaces a "
    "ferry that has run since 1921 and that stops whenever the river is high. About 30,000 people who live "
    "on the south bank need 40 minutes to reach the centre, and planners expect that time to fall by half. "
    "Shop owners near the old landing oppose the plan, since they fear that they will lose their customers. "
    "The council promised them lower rents for five years. Opposition members said that the estimate is too "
    "low, and pointed to the concert hall, which cost three times what was planned. The national government "
    "will pay a third of the bill, and a loan will cover the rest. The bridge is due to open in four years."
)


def news(folder: Path) -> list[str]:
    return [_NEWS.format(person=person, place=place) for person, place in itertools.product(_PEOPLE, _PLACES)]


def articles(folder: Path) -> list[str]:
    return [text + _BACKGROUND for text in news(folder)]


def few_articles(folder: Path) -> list[str]:
    return articles(folder)[::6]


def pictures(folder: Path) -> list[str]:
    """Patches of colour with grain, which take as long to decode as a photograph."""
    from PIL import Image

    random, paths = np.random.default_rng(0), [str(folder / f"{number}.jpg") for number in range(_PICTURES)]
    for path in paths:
        patches = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
        smooth = np.asarray(patches.resize(_PICTURE_SIZE, Image.Resampling.BICUBIC))
        grainy = (smooth + random.normal(0, 8, smooth.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(path, quality=90)
    return paths


def recordings(folder: Path) -> list[str]:
    """At the model's own rate, so that the contenders' resamplers cannot make their answers differ."""
    from faster_whisper import decode_audio

    paths = [str(folder / f"{number}.wav") for number in range(len(_SPOKEN))]
    for sentence, path in zip(_SPOKEN, paths, strict=True):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, sentence], check=True)
        samples = decode_audio(path, _RATE)
        with wave.open(path, "wb") as file:
            file.setparams((1, 2, _RATE, 0, "NONE", ""))
            file.writeframes((samples * 32768).astype("<i2").tobytes())
    return paths
