"""What adapter_config.json says. Each key is followed, is known not to bear on an answer, or is refused."""

import math
import time
from typing import Any

import regex

from fbmodel.errors import LimitError, UnsupportedFormatError, ValidationError
from fbmodel.text.settings import Task

CONFIG = "adapter_config.json"
MERGE_IT = "merge it into its base with peft's merge_and_unload, and build the result"

_FOLLOWED = {
    "peft_type": str,
    "task_type": str,
    "base_model_name_or_path": str,
    "revision": str,
    "r": int,
    "lora_alpha": int | float,
    "use_rslora": bool,
    "use_dora": bool,
    "lora_bias": bool,
    "fan_in_fan_out": bool,
    "ensure_weight_tying": bool,
    "rank_pattern": dict,
    "alpha_pattern": dict,
    "init_lora_weights": bool | str,
    "target_modules": str | list,
    "exclude_modules": str | list,
    "layers_to_transform": int | list,
    "layers_pattern": str | list,
    "modules_to_save": list,
    "trainable_token_indices": list | dict,
}
# These matter only in training, or only beside a key that is refused. The tensors show what `bias` kept.
_IGNORED = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "bias"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size", "merge_weights"),
}
_REFUSED = {
    "target_parameters": "adapts parameters and not modules",
    "layer_replication": "repeats layers",
    "alora_invocation_tokens": "is an activated LoRA, which applies only after certain tokens",
    "use_qalora": "is a QA-LoRA",
    "use_bdlora": "is a block-diagonal LoRA",
    "arrow_config": "routes among several adapters",
    "kasa_config": "is a KaSA adapter",
    "velora_config": "is a VeLoRA",
    "monteclora_config": "is a MonteCLoRA",
    "megatron_config": "is for Megatron's parallel layers",
}
# Any other initialization, such as PiSSA, OLoRA, CorDA or LoftQ, also rewrites the base's weights.
_HARMLESS_INITS = True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"
_TASKS = {
    "CAUSAL_LM": (Task.GENERATION,),
    "SEQ_2_SEQ_LM": (Task.GENERATION, Task.SPEECH),
    "SEQ_CLS": (Task.CLASSIFICATION, Task.RANKING, Task.IMAGE_CLASSIFICATION),
    "TOKEN_CLS": (Task.ENTITIES,),
    "FEATURE_EXTRACTION": (Task.EMBEDDING, Task.IMAGE_FEATURES),
    "": tuple(Task),
}
# For all of its patterns together. A stranger's could take years.
_MATCHING_SECONDS = 20.0


class LoraConfig:
    """`tasks` are those that it can be for, the likeliest first. A path is a module's, as in PyTorch."""

    def __init__(self, name: str, fields: Any) -> None:
        self._name, self._seconds_left = name, _MATCHING_SECONDS
        if not isinstance(fields, dict):
            raise ValidationError(f"{name}: its {CONFIG} is no JSON object")
        self._fields = {key: value for key, value in fields.items() if value is not None}
        self._check_kind()
        self._check_keys()
        self.base: str = self._fields.get("base_model_name_or_path", "")
        self.revision: str | None = self._fields.get("revision")
        self.task_type: str = self._fields.get("task_type", "")
        if self.task_type not in _TASKS:
            raise UnsupportedFormatError(f"{name}: its task_type {self.task_type:.60} cannot be built")
        self.tasks = _TASKS[self.task_type]

    def is_set(self, key: str) -> bool:
        return bool(self._fields.get(key))

    def rank(self, path: str) -> int:
        return int(self._by_pattern("rank_pattern", "r", path))

    def scale(self, path: str) -> float:
        rank = self.rank(path)
        alpha = self._by_pattern("alpha_pattern", "lora_alpha", path)
        return alpha / (math.sqrt(rank) if self.is_set("use_rslora") else rank)

    def saves(self, path: str) -> bool:
        """Whether it is, or lies in, a module of which the adapter has its own copy."""
        return any(f".{name}." in f".{path}." for name in self._fields.get("modules_to_save", ()))

    def targets(self, path: str) -> bool | None:
        """None where the config leaves that to the model."""
        wanted = self._fields.get("target_modules")
        if self._is_among(self._fields.get("exclude_modules", ()), path) or self.saves(path):
            return False
        if wanted is None or str(wanted).lower() == "all-linear":
            return None
        if not self._is_among(wanted, path):
            return False
        layers = self._fields.get("layers_to_transform", [])
        if isinstance(wanted, str) or path in wanted or layers == []:
            return True
        return self._layer_of(path) in (layers if isinstance(layers, list) else [layers])

    def trained_tokens(self, path: str) -> list[int] | None:
        listed = self._fields.get("trainable_token_indices")
        if isinstance(listed, dict):
            listed = next((ids for name, ids in listed.items() if self._is_among([name], path)), None)
        return listed if isinstance(listed, list) and all(type(item) is int for item in listed) else None

    def _check_kind(self) -> None:
        if (kind := self._fields.get("peft_type")) != "LORA":
            what = f"is an adapter of the peft_type {kind!s:.60}" if kind else "names no peft_type"
            raise UnsupportedFormatError(f"{self._name}: {what}, and only LORA can be built; {MERGE_IT}")
        if (start := self._fields.get("init_lora_weights")) not in _HARMLESS_INITS:
            raise UnsupportedFormatError(
                f"{self._name}: its init_lora_weights is {start!s:.60}, so it fits a changed base; "
                f"save it as a plain LoRA with peft's path_initial_model_for_weight_conversion, or {MERGE_IT}"
            )

    def _check_keys(self) -> None:
        for key, value in self._fields.items():
            if key in _FOLLOWED:
                if not isinstance(value, _FOLLOWED[key]):
                    raise ValidationError(f"{self._name}: its {CONFIG} has the {key} {value!r:.80}")
            elif value and key not in _IGNORED:
                what = _REFUSED.get(key, "has a setting that this release does not know")
                raise UnsupportedFormatError(
                    f"{self._name}: {what} ({key:.60} in its {CONFIG}), which cannot be followed; {MERGE_IT}"
                )

    def _by_pattern(self, patterns: str, usual: str, path: str) -> float:
        """The first pattern that fits wins."""
        listed = self._fields.get(patterns, {})
        key = next((key for key in listed if self._match(rf"(.*\.)?({key})$", path)), path)
        value = listed.get(key, self._fields.get(usual, 8))
        if not isinstance(value, int | float) or not (usual != "r" or value >= 1) or not abs(value) < 1e30:
            raise ValidationError(f"{self._name}: its {CONFIG} gives {path} the {usual} {value!r:.80}")
        return value

    def _is_among(self, names: Any, path: str) -> bool:
        if isinstance(names, str):
            return bool(self._match(names, path, whole=True))
        return any(f".{path}".endswith(f".{name}") for name in names)

    def _layer_of(self, path: str) -> int | None:
        lists = self._fields.get("layers_pattern") or []
        lists = [lists] if isinstance(lists, str) else lists
        for start in [rf"(?:.*?\.)??{name}" for name in lists] or [r".*?\.[^.]*"]:
            if found := self._match(rf"{start}\.(?P<layer>\d+)\.", path):
                return int(found["layer"] or -1)
        return None

    def _match(self, pattern: str, path: str, *, whole: bool = False) -> Any:
        began = time.process_time()
        try:
            if regex.search(r"\{[\d,]*\d{3}|\}.*\{.*\{", pattern):
                raise TimeoutError  # Compiling writes each repeat out, and has no time limit.
            match = regex.fullmatch if whole else regex.match
            return match(pattern, path, timeout=max(self._seconds_left, 0))
        except (regex.error, RecursionError) as error:
            raise ValidationError(f"{self._name}: {pattern!r:.80} is no pattern ({error})") from None
        except TimeoutError:
            raise LimitError(
                f"{self._name}: the pattern {pattern!r:.80} takes too long; list the modules by name"
            ) from None
        finally:
            self._seconds_left -= time.process_time() - began
