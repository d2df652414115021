"""A text or a pair through the file's chat template, as sentence-transformers sends it."""

import itertools
from typing import Any

from fbmodel.errors import ValidationError
from fbmodel.text.chat import Chat
from fbmodel.text.settings import Settings
from fbmodel.text.tokenizing import Text, Tokenizer

# What these two have in common at their ends, once they are rendered, is the template's own.
_FILLERS = "0", "1 2 3 4"


class TextTemplate:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._chat, self._tokenizer = Chat(settings, tokenizer), tokenizer
        own = settings.get("text.messages", dict, {})
        if not isinstance(variables := own.get("variables", {}), dict):
            raise ValidationError(f"{settings.name}: the 'variables' of 'text.messages' must be a dict")
        self._variables = {"add_generation_prompt": False} | variables
        self._is_flat, self._restores = own.get("format") == "flat", own.get("restore_suffix", True)

    def rendered(self, text: Text, prompt: str, role: str | None) -> str:
        turns = [("system", prompt)] if prompt else []
        turns += (
            zip(("query", "document"), text, strict=True) if isinstance(text, tuple) else [("user", text)]
        )
        messages: list[dict[str, Any]] = [
            {"role": speaker, "content": said if self._is_flat else [{"type": "text", "text": said}]}
            for speaker, said in turns
        ]
        return self._chat.rendered(messages, ({"task": role} if role else {}) | self._variables)

    def suffix(self, is_pair: bool, prompt: str, role: str | None) -> list[int]:
        """The template's last tokens. A text that was cut gets them back, since the model answers there."""
        if not self._restores:
            return []
        first, second = (
            self._tokenizer.whole(
                self.rendered((f, f) if is_pair else f, prompt, role), add_special_tokens=False
            )
            for f in _FILLERS
        )
        ends = zip(reversed(first), reversed(second), strict=False)
        count = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], ends))
        return first[-count:] if 0 < count < min(len(first), len(second)) else []
