"""The parts of a text that a model points at."""

from typing import NamedTuple


class Entity(NamedTuple):
    """A named entity. Its `text` is the slice from `start` to `end` of the text that was given.

    `label` is its tag without a prefix such as "B-". `score` is the mean probability of its tags.
    """

    label: str
    start: int
    end: int
    score: float
    text: str


class Answer(NamedTuple):
    """The answer to a question. Its `text` is the slice from `start` to `end` of the context.

    `score` adds up the probabilities of the candidates with this text, so it can pass 1 in a long context.
    """

    text: str
    start: int
    end: int
    score: float
