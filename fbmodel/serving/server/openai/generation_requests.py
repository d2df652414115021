"""What the requests for generated text have in common, and what each asks of a `Generator`.

The tables hold OpenAI's parameters, and those that the clients of vLLM and llama.cpp add.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from fbmodel.serving.server.errors import BadRequest
from fbmodel.serving.server.openai.requests import Strict, TextRequest
from fbmodel.text.generator import GenerationOptions

Json = dict[str, Any]
# To other servers, -1 is no limit.
Limit = Annotated[int, Meta(ge=-1)] | None
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]

NO_LIMIT = 2**62

_Penalty = Annotated[float, Meta(ge=-2, le=2)] | None
_Fraction = Annotated[float, Meta(ge=0, le=1)] | None
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]
_Token = Annotated[int, Meta(ge=0, lt=2**31)]

_AS_THEY_ARE = "temperature", "top_p", "min_p", "typical_p", "repetition_penalty", "num_beams", "stop"
_OWN_SCHEMAS = "guided_json", "guided_choice", "guided_regex", "guided_grammar", "structured_outputs"


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Any = None
    continuous_usage_stats: Any = None


class GenerationRequest(TextRequest, kw_only=True):
    HARMLESS: ClassVar = TextRequest.HARMLESS | {
        # Records, billing and speed.
        *("store", "safety_identifier", "service_tier", "prediction", "timings_per_token", "return_progress"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
        *("cache_prompt", "id_slot", "n_cache_reuse", "keep_alive"),
        # These only tune what is refused.
        *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "n_keep"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    }
    UNSUPPORTED: ClassVar = {
        **dict.fromkeys(("moderation", "prompt_logprobs", "truncate_prompt_tokens", *_OWN_SCHEMAS), ()),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "return_token_ids"), (False,)),
        **dict.fromkeys(("return_tokens_as_token_ids", "post_sampling_probs"), (False,)),
        **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), (True,)),
        **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier"), (0,)),
        **dict.fromkeys(("n_probs", "min_keep"), (0,)),
        **dict.fromkeys(("best_of", "length_penalty", "repeat_penalty", "tfs_z"), (1,)),
        **dict.fromkeys(("repeat_last_n", "top_n_sigma"), (-1,)),
        **dict.fromkeys(("bad_words", "lora"), ([],)),
        "grammar": ("",),
    }
    REMEDIES: ClassVar = {
        **dict.fromkeys((*_OWN_SCHEMAS, "grammar", "json_schema"), "give a JSON schema as the format"),
        "repeat_penalty": "use repetition_penalty, which looks at the whole text",
        "n_probs": "ask for log probabilities as OpenAI's API does",
    }
    # The parameters for those arguments of `TextModel.generate` that have another name here.
    NAMES: ClassVar[Mapping[str, str]] = {"schema": "response_format"}

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: _Fraction = None
    top_k: Limit = None
    min_p: _Fraction = None
    typical_p: _Fraction = None
    # It turns off a checkpoint's beam search, which gives no log probabilities.
    num_beams: Literal[1] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[_Token], Meta(max_length=64)] | None = None
    ignore_eos: bool | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    presence_penalty: _Penalty = None
    frequency_penalty: _Penalty = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def prompts(self) -> Sequence[Any]:
        """Each a text, or a list of messages."""
        raise NotImplementedError

    def limit(self) -> int | None:
        raise NotImplementedError

    def prompt_count(self) -> int:
        return 1

    def choices_per_prompt(self) -> int:
        return 1

    def seed_of(self, choice: int) -> int | None:
        """To other servers, -1 is no seed."""
        return None if self.seed is None or self.seed == -1 else (self.seed + choice) % 2**64

    def options(self) -> GenerationOptions:
        return GenerationOptions(NO_LIMIT, self.logit_bias, self.presence_penalty, self.frequency_penalty)

    def settings(self, end_tokens: Sequence[int]) -> Json:
        """Under the names of `TextModel.generate`. One that is None is left to the checkpoint."""
        given = {name: getattr(self, name) for name in _AS_THEY_ARE} | {
            "max_tokens": NO_LIMIT if (limit := self.limit()) == -1 else limit,
            "top_k": self.top_k and max(self.top_k, 0),
            "min_new_tokens": self.min_tokens,
        }
        if self.ignore_eos or self.stop_token_ids:
            given["eos_token_id"] = [*(() if self.ignore_eos else end_tokens), *(self.stop_token_ids or ())]
        return given

    def check_can_end(self, options: GenerationOptions) -> None:
        is_guided = options.schema is not None or (options.tools and options.tool_choice != "none")
        for name in ("ignore_eos", "min_tokens"):
            if is_guided and getattr(self, name):
                raise BadRequest(f"JSON and calls of tools must be able to end; leave out {name}", name)
