"""The parts of a text that a model points at. `start` and `end` count characters, as a slice does."""

from typing import NamedTuple


class Entity(NamedTuple):
    """`score` is the mean probability of the tags that it was joined from."""

    label: str
    start: int
    end: int
    score: float
    text: str


class Answer(NamedTuple):
    """`score` is the sum of the probabilities of the candidates that have this text."""

    text: str
    start: int
    end: int
    score: float
