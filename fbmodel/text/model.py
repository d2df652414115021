"""TextModel: a built file, from text to its answer."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Source
from fbmodel.text.built import BuiltModel, Compiled, FromStore, activated, by_label
from fbmodel.text.encoding import Encoder
from fbmodel.text.preprocessing import Preprocessor, Prompt
from fbmodel.text.settings import Medium, Settings, Task
from fbmodel.text.spans import Answer, Entity
from fbmodel.text.stepping.memory import KeyValueMemory
from fbmodel.text.tokenizing import Text, Tokenizer

# Each task's code is imported on first use, since a process starts sooner without the others'.
if TYPE_CHECKING:
    from fbmodel.text.zero_shot import ZeroShot

# Tokenized at a time, which bounds the memory for any number of texts.
_TEXTS_AT_ONCE = 4096


class Rows(NamedTuple):
    """For each text, the model's answer and the number of tokens that it read."""

    values: NDArray[np.float32]
    tokens: list[int]


class TextModel(BuiltModel):
    """A text model that `fbmodel build` made, compiled. Many threads may use it at once.

    `file` is anything that `load` takes, a `LoadResult`, a `Model`, or a model from a `ModelStore`. `threads`
    is as for `compile`. A call that the file's task lacks raises `ValidationError`.

    A generator keeps finished texts in `prompt_cache` bytes, by default an eighth of the memory up to 2 GiB.
    Its whole KV cache takes at most `key_value_memory` bytes, by default half of the memory. All models of a
    process that are given neither share those two limits.
    """

    _MEDIUM = Medium.TEXT
    _CALLS: ClassVar = {
        Task.EMBEDDING: ("embed",),
        Task.CLASSIFICATION: ("classify", "rerank"),
        Task.RANKING: ("rerank", "classify"),
        Task.GENERATION: ("generate", "stream"),
        Task.ENTITIES: ("entities",),
        Task.QUESTIONS: ("answer",),
    }

    def __init__(
        self,
        file: Source | LoadResult | Model | FromStore,
        threads: int | None = None,
        *,
        prompt_cache: int | None = None,
        key_value_memory: int | None = None,
    ) -> None:
        if prompt_cache is not None or key_value_memory is not None:
            self._memory = KeyValueMemory(prompt_cache, key_value_memory)
        super().__init__(file, threads)

    def _set_up(self, compiled: Compiled) -> None:
        settings = self._settings
        generates = settings.task is Task.GENERATION
        # The engine first, so that another thread brings in the weights while the tokenizer loads.
        has_encoder = generates and settings.get("text.has_encoder", bool, False)
        encoder = compiled("encode") if has_encoder else None
        network = compiled("decode" if has_encoder else "forward")
        has_windows = settings.task in (Task.ENTITIES, Task.QUESTIONS)
        self._tokenizer = Tokenizer(settings, truncates=not (generates or has_windows))
        if generates:
            from fbmodel.text.generator import Generator

            self._generator = Generator(settings, self._tokenizer, encoder, network, self._memory)
        elif settings.task is Task.ENTITIES:
            from fbmodel.text.entities import Tagger

            self._tagger = Tagger(settings, self._tokenizer, network)
        elif settings.task is Task.QUESTIONS:
            from fbmodel.text.questions import Answerer

            self._answerer = Answerer(settings, self._tokenizer, network)
        else:
            self._preprocessor = Preprocessor(settings, self._tokenizer)
            self._encoder = Encoder(network, settings)
            # Made on first use, and then once for all who have this model from a store.
            self._zero_shot = functools.cache(functools.partial(_zero_shot, settings, self._encoder))

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = True,
    ) -> NDArray[np.float32]:
        """Return a row for each text, or one vector for one string, pooled as the checkpoint says.

        `prompt` goes before each text. Without it, the checkpoint's prompt named `prompt_name` does, or else
        its default one. The names "query" and "document" act as `encode_query` and `encode_document` do in
        sentence-transformers. A text past the model's limit is cut, or refused if `truncate` is false.
        """
        self._require("embed")
        rows = self._embedded(_as_texts(texts), self._prompt(prompt_name, prompt), truncate).values
        return rows[0] if isinstance(texts, str) else rows

    def classify(
        self,
        texts: str | Iterable[str | Sequence[str]],
        *,
        labels: Iterable[str] | None = None,
        hypothesis_template: str | None = None,
        multi_label: bool = False,
        truncate: bool = True,
    ) -> list[dict[str, float]]:
        """Return every label's probability, the likeliest first, for each text or pair of texts.

        A regression gives its raw values. `truncate` is as for `embed`.

        An entailment model takes any `labels`, at the cost of one run for each text and label. Each goes into
        `hypothesis_template`, by default "This example is {}.". With `multi_label`, or with only one label,
        each is judged by itself. Otherwise their probabilities add up to 1.
        """
        self._require("classify")
        if labels is not None:
            texts = _as_texts(texts)
            return self._zero_shot().classify(texts, labels, hypothesis_template, multi_label, truncate)
        if hypothesis_template is not None or multi_label:
            raise ValidationError("hypothesis_template and multi_label are for labels of your own; give some")
        scores = self._classified(_as_texts(texts, pairs=True), truncate)
        self._settings.check_classes(scores.shape[1])
        return [by_label(self._settings.labels, row) for row in scores]

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = True) -> NDArray[np.float32]:
        """Return how well each document matches `query`, in their order. `truncate` is as for `embed`."""
        self._require("rerank")
        [query] = _as_texts([query])
        return self._ranked([(query, text) for text in _as_texts(documents)], truncate).values

    def entities(self, texts: str | Iterable[str]) -> list[list[Entity]]:
        """Return a list of `Entity` for each text, in order. A long text is read in overlapping windows.

        They are those of transformers' pipeline. Its `aggregation_strategy` is "first" for a tokenizer that
        marks the later pieces of a word, as BERT's does, and "simple" for any other.
        """
        self._require("entities")
        return self._tagger.entities(_as_texts(texts))

    def answer(self, question: str, context: str, *, align_to_words: bool = True) -> Answer:
        """Return the span of `context` that best answers `question`, as transformers 4.57's pipeline does.

        There is always an `Answer`, of at most 15 tokens before `align_to_words` widens it to whole words.
        Turn that off for Chinese or Japanese with a SentencePiece model. The context may have any length.
        """
        self._require("answer")
        if not (isinstance(question, str) and isinstance(context, str)):
            raise ValidationError("the question and the context must each be one string")
        return self._answerer.answer(question, context, align_to_words)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        temperature: float | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        template_variables: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        **settings: Any,
    ) -> str:
        """Return the text that continues a string, or the reply to a list of messages.

        Messages go through the chat template, which also gets the `template_variables`. The text ends at an
        end token, before a `stop` string, after `max_tokens`, or where the model's context ends. A
        `temperature` above 0 samples, from the `top_k` likeliest tokens (0 for all) and the fewest that have
        the probability `top_p`. The same `seed` gives the same text. Only calls with the same `cache_salt`
        share cached prompts.

        `settings` are those of generation_config.json, such as `num_beams`. `task` names one of the
        `task_specific_params` of config.json, such as T5's "summarization". What is None is as the checkpoint
        sets it. If that is silent too, nothing is sampled, `max_tokens` is 256 and `top_k` is 50.

        `tools`, `tool_choice` and `parallel_tool_calls` are as in OpenAI's chat API. With `tools`, the string
        also has the model's calls. A reply that is cut short inside a call or its reasoning raises
        `ValidationError`. `stop` ends only free text, and is an error inside a schema's JSON.

        With a JSON `schema`, the text satisfies it unless it is cut short. Properties come in the schema's
        order, and an object that lists them gets no others unless `additionalProperties` allows that. These
        keywords are enforced, and any other that restricts a value is refused by name:

        - `type`, `enum`, `const`, `anyOf`, `allOf`, a local `$ref`, and a `oneOf` whose options exclude one
          another by a type or a tag;
        - `properties`, `required`, `additionalProperties`, `patternProperties` that do not overlap, and in
          simple cases `minProperties` and `maxProperties`;
        - `items`, `prefixItems`, `additionalItems`, `minItems` and `maxItems`;
        - `minLength`, `maxLength`, a `pattern` without look-around or back references, and the formats
          date-time, date, time, duration, email, hostname, ipv4, ipv6, uri and uuid;
        - `minimum`, `maximum`, `exclusiveMinimum`, `exclusiveMaximum` and `multipleOf`.

        A schema may have 1,048,576 characters, 10,000 parts, 100 levels and 1,000 properties in an object. An
        array with a bound gets at most 2,000 items. A call's tools, of which there may be 512, share these
        limits. A schema that would take over about a second to compile is refused too.
        """
        self._require("generate")
        settings |= {"top_k": top_k, "top_p": top_p, "seed": seed, "stop": stop, "schema": schema}
        settings |= {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": parallel_tool_calls}
        settings |= {"template_variables": template_variables, "cache_salt": cache_salt}
        chunks: list[Any] = list(self.stream(prompt, max_tokens, temperature, **settings))
        if tools is None:
            return "".join(chunks)
        from fbmodel.text.replies import Reply

        return Reply("".join(chunks), chunks[-1].tool_calls, chunks[-1].reasoning)

    def stream(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        temperature: float | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        template_variables: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        **settings: Any,
    ) -> Iterator[str]:
        """Yield what `generate` returns for the same arguments, in chunks of whole characters.

        With beams, they come when the search is over. With `tools`, the last chunk has the calls and no text.
        """
        self._require("stream")
        if not isinstance(cache_salt, str | None):
            raise ValidationError(f"cache_salt must be a string, not {type(cache_salt).__name__}")
        from fbmodel.text.generator import GenerationOptions

        options = GenerationOptions(
            owner=cache_salt,
            schema=schema,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            template_variables=template_variables,
        )
        settings |= {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        generation = self._generator.start(prompt, options, seed=seed, stop=stop, **settings)
        if tools is None and schema is None:
            return iter(generation)
        from fbmodel.text.replies import contents, replies

        if tools is None:
            return contents(generation)
        return replies(generation, needs_call=tool_choice not in (None, "auto", "none"))

    def _prompt(self, name: str | None, text: str | None = None) -> Prompt:
        return self._preprocessor.prompt(name, text)

    def _embedded(self, texts: Sequence[str], prompt: Prompt, truncate: bool = True) -> Rows:
        return self._rows(texts, prompt, truncate, self._preprocessor.unpooled(prompt))

    def _classified(self, texts: Sequence[Text], truncate: bool = True) -> NDArray[np.float32]:
        logits = self._rows(texts, self._preprocessor.prompt_to_classify(), truncate).values
        return activated(logits, self._settings.get("text.activation", str, ""))

    def _ranked(self, pairs: Sequence[tuple[str, str]], truncate: bool = True) -> Rows:
        if (labels := len(self._settings.labels)) != 1:
            raise ValidationError(f"{self._settings.name}: gives {labels} scores and not one; use classify")
        logits, tokens = self._rows(pairs, self._prompt(None), truncate)
        return Rows(activated(logits, self._settings.get("text.rank_activation", str, ""))[:, 0], tokens)

    def _rows(self, texts: Sequence[Text], prompt: Prompt, truncate: bool = True, unpooled: int = 0) -> Rows:
        parts, tokens = [], list[int]()
        for start in range(0, len(texts) or 1, _TEXTS_AT_ONCE):
            encodings = self._preprocessor.read(
                texts[start : start + _TEXTS_AT_ONCE], prompt, truncate, start
            )
            tokens += (len(encoding.ids) for encoding in encodings)
            if 0 in tokens[start:]:
                raise ValidationError(
                    f"text {tokens.index(0)} is empty, and this model needs at least one token"
                )
            parts.append(self._encoder.run(encodings, unpooled))
        return Rows(np.concatenate(parts), tokens)


def _zero_shot(settings: Settings, encoder: Encoder) -> "ZeroShot":
    from fbmodel.text.zero_shot import ZeroShot

    return ZeroShot(settings, encoder)


def _as_texts(texts: Any, *, pairs: bool = False) -> list[Any]:
    if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise ValidationError(f"expected a string or a list of strings, not {type(texts).__name__}")
    items = [texts] if isinstance(texts, str) else list(texts)
    for position, item in enumerate(items):
        if pairs and isinstance(item, list | tuple) and [isinstance(t, str) for t in item] == [True, True]:
            items[position] = tuple(item)
        elif not isinstance(item, str):
            raise ValidationError(f"text {position} is {type(item).__name__}, and not a string")
    return items
