"""The settings of generation that are followed, under transformers' names, and the values that each takes."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T", bound=NamedTuple)

# Each beam has keys and values of its own.
MOST_BEAMS = 64


class _Kind(NamedTuple):
    """`read` gives a value in the one form that is used, or raises."""

    description: str
    read: Callable[[Any], Any]


def _where(value: Any, holds: bool) -> Any:
    if not holds:
        raise ValueError
    return value


def _number(description: str, holds: Callable[[Any], bool], kind: type = float) -> _Kind:
    return _Kind(description, lambda value: kind(_where(value, abs(value) < math.inf and holds(value))))


def _token(value: Any) -> int:
    """Some checkpoints have -1 for a token that they lack."""
    return operator.index(_where(value, abs(value) < 2**31))


def _tokens(value: Any) -> list[int]:
    return list(map(_token, value if np.iterable(value) else [value]))


def _run(value: Any) -> tuple[int, ...]:
    tokens = tuple(map(_token, value))
    return tuple(_where(tokens, min(tokens) >= 0))


def _biases(value: Any) -> dict[tuple[int, ...], float]:
    pairs = value.items() if isinstance(value, Mapping) else value
    return {_run(run): float(_where(bias, not math.isnan(bias))) for run, bias in pairs}


def _decay(value: Any) -> tuple[int, float]:
    start, factor = value
    return _COUNT.read(start), _POSITIVE.read(factor)


def _strings(value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else list(value)
    return list(_where(texts, all(isinstance(text, str) and text for text in texts)))


_COUNT = _number("a whole number, 0 or more", lambda n: n >= 0 and n == int(n), int)
_POSITIVE = _number("more than 0", lambda x: x > 0)
_SHARE = _number("from 0 to 1", lambda x: 0 <= x <= 1)
_FLAG = _Kind("true or false", lambda value: bool(_where(value, value in (True, False))))
_TOKEN, _TOKENS = _Kind("a token's id", _token), _Kind("a token's id or a list of them", _tokens)
_STRINGS = _Kind("a string or a list of strings, and none may be empty", _strings)

# These bear only on sampling.
SAMPLING = {
    "temperature": _number("0 or more", lambda x: x >= 0),
    "top_k": _COUNT._replace(description="a whole number, with 0 for all tokens"),
    **dict.fromkeys(("top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"), _SHARE),
}
FOLLOWED = SAMPLING | {
    **dict.fromkeys(("max_length", "max_new_tokens", "min_length", "min_new_tokens"), _COUNT),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), _COUNT),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "max_time"), _POSITIVE),
    **dict.fromkeys(("do_sample", "renormalize_logits", "remove_invalid_values"), _FLAG),
    **dict.fromkeys(("bos_token_id", "decoder_start_token_id", "forced_bos_token_id"), _TOKEN),
    **dict.fromkeys(("eos_token_id", "forced_eos_token_id"), _TOKENS),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), _TOKENS),
    "stop_strings": _STRINGS,
    "num_beams": _number(
        f"a whole number from 1 to {MOST_BEAMS}", range(1, MOST_BEAMS + 1).__contains__, int
    ),
    "length_penalty": _number("from -50 to 50", lambda x: abs(x) <= 50),
    "early_stopping": _Kind('true, false or "never"', lambda v: v if v == "never" else _FLAG.read(v)),
    "bad_words_ids": _Kind("a list of lists of token ids", lambda runs: list(map(_run, runs))),
    "sequence_bias": _Kind("pairs of a list of token ids and a number", _biases),
    "exponential_decay_length_penalty": _Kind("a pair of a count and a factor", _decay),
}
_SHORT_NAMES = {"max_tokens": "max_new_tokens", "stop": "stop_strings"}


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not None, by transformers' names. Raises as for a function's arguments."""
    result: dict[str, Any] = {}
    for name, value in settings.items():
        if (key := _SHORT_NAMES.get(name, name)) not in FOLLOWED:
            raise TypeError(f"there is no setting {name!r}; there are {', '.join(sorted(FOLLOWED))}")
        if value is None:
            continue
        if key in result:
            raise TypeError(f"{key} is given under two names; leave one out")
        try:
            result[key] = FOLLOWED[key].read(value)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"{name} must be {FOLLOWED[key].description}, not {value!r:.80}") from None
    return result


def filled(kind: type[T], settings: Mapping[str, Any]) -> T:
    """With those of the settings that it has a field for."""
    make: Callable[..., T] = kind
    return make(**{key: settings[key] for key in kind._fields if key in settings})
