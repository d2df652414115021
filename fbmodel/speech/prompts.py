"""The tokens that tell Whisper the language, the task, and whether to give times."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.text.settings import Settings

LANGUAGE_NAMES = "text.language_names"
_ENGLISH = "en"


class Prompts:
    """`config` is the checkpoint's generation settings."""

    def __init__(self, settings: Settings, config: Mapping[str, Any]) -> None:
        self._name, self._codes = settings.name, settings.get(LANGUAGE_NAMES, dict, {})
        self._start, self._untimed = (
            int(config["decoder_start_token_id"]),
            int(config["no_timestamps_token_id"]),
        )
        self._languages = {
            key.strip("<|>"): int(token) for key, token in config.get("lang_to_id", {}).items()
        }
        self._is_multilingual = bool(self._languages) and config.get("is_multilingual", True)
        self._language, tasks = config.get("language"), config.get("task_to_id", {})
        self._task = int(tasks[config["task"]]) if "task" in config else None
        self._transcribe = int(tasks["transcribe"]) if tasks else None
        forced = config.get("forced_decoder_ids", ())
        is_forced = bool(forced) and forced[0][0] == 1 and self._task is None
        self._forced = [None if token is None else int(token) for _, token in forced] if is_forced else []

    def language_token(self, language: str | None) -> int | None:
        """Of the language that is asked for, or else the one that the checkpoint names."""
        if (language := self._language if language is None else language) is None:
            return None
        if not isinstance(language, str):
            raise ValidationError(f"language must be a string such as 'en', not {type(language).__name__}")
        code = self._codes.get(language.lower(), language.lower().strip("<|>"))
        if not self._is_multilingual:
            if code == _ENGLISH:
                return None
            raise ValidationError(f"{self._name}: knows only English, not {language!r:.40}")
        if code not in self._languages:
            raise ValidationError(
                f"{self._name}: knows no language {language!r:.40}; give its English name, or one of "
                f"{', '.join(sorted(self._languages))}"
            )
        return self._languages[code]

    def tokens(
        self, language: int | None, is_timed: bool, logits_after: Callable[[list[int]], NDArray[Any]]
    ) -> list[int]:
        """Without a language, it is the likeliest one after the start token."""
        if language is not None:
            told = [language, self._transcribe if self._task is None else self._task]
        else:
            first, *others = self._forced or [None]
            if first is None and self._languages:
                logits = logits_after([self._start])
                first = max(sorted(self._languages.values()), key=logits.__getitem__)
            told = [first, *others, self._task]
        tokens = [self._start, *(token for token in told if token is not None)]
        if tokens[-1] == self._untimed:
            tokens.pop()
        return tokens if is_timed else [*tokens, self._untimed]

    def language_of(self, prompt: list[int]) -> str:
        """Its code."""
        return next((code for code, token in self._languages.items() if token in prompt), _ENGLISH)

    def name_of(self, code: str) -> str:
        return str(next((name for name, known in self._codes.items() if known == code), code))
