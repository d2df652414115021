"""The config of transformers that computes what a GGUF file describes.

transformers' own table for this passes over rope scaling, head sizes, biases and caps on logits.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.ir.tensors import AnyTensor, to_array
from fbmodel.transformers.gguf_header import GgufHeader

Config = dict[str, Any]
Tensors = dict[str, AnyTensor]

_WINDOW, _PATTERN = ".attention.sliding_window", ".attention.sliding_window_pattern"
_SCALING, _ORIGINAL_LENGTH = ".rope.scaling.type", ".rope.scaling.original_context_length"
_DEFAULT_BASE = 10_000.0
# A file does not state the scale of its attention. As in llama.cpp, the layers tell the 27B models,
# in which that follows the model's width and not the head's.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


def config_of(header: GgufHeader, tensors: Tensors) -> Config:
    """Tensors that are really settings are taken out of `tensors`."""
    if header.architecture not in _ARCHITECTURES:
        header.refuse("general.architecture", ", ".join(_ARCHITECTURES))
    # These are for embedding and ranking, and for mixtures of experts.
    header.expect(".attention.causal", True)
    for key in (".pooling_type", ".expert_count", ".expert_used_count"):
        header.expect(key, 0)
    layers = header.count(".block_count")
    for name in ("token_embd.weight", f"blk.{min(layers - 1, len(tensors))}.attn_norm.weight"):
        if name not in tensors or not tensors[name].shape:
            raise ValidationError(f"{header.name}: lacks the tensor {name}")
    header.ignore(".vocab_size")
    class_name, own_settings = _ARCHITECTURES[header.architecture]
    return {
        "model_type": header.architecture,
        "architectures": [class_name],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
    } | own_settings(header, tensors)


def _gpt2(header: GgufHeader, tensors: Tensors) -> Config:
    header.expect(".attention.head_count_kv", heads := header.count(".attention.head_count"))
    return {
        "n_layer": header.count(".block_count"),
        "n_positions": header.count(".context_length"),
        "n_embd": header.count(".embedding_length"),
        "n_inner": header.count(".feed_forward_length"),
        "n_head": heads,
        "layer_norm_epsilon": header.number(".attention.layer_norm_epsilon"),
    }


def _decoder(header: GgufHeader, tensors: Tensors, *, rotates_part: bool = False) -> Config:
    """What all have that came after Llama."""
    width, heads = header.count(".embedding_length"), header.count(".attention.head_count")
    head = header.count(".attention.key_length", width // heads)
    header.expect(".attention.value_length", head)
    rotated = header.count(".rope.dimension_count", head)
    if rotated > head or rotated % 2 or (rotated < head and not rotates_part):
        header.refuse(".rope.dimension_count", f"the size of a head, {head}, if that is even")
    if heads % (key_heads := header.count(".attention.head_count_kv", heads)):
        header.refuse(".attention.head_count_kv", f"a divisor of {heads}")
    rope, length = _rope(header, tensors, rotated)
    # It is multiplied by the head's size again, and rounded down.
    share = math.nextafter(rotated / head, 1) if int(rotated / head * head) < rotated else rotated / head
    return {
        "num_hidden_layers": header.count(".block_count"),
        "max_position_embeddings": length,
        "hidden_size": width,
        "intermediate_size": header.count(".feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head,
        "rms_norm_eps": header.number(".attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope | ({"partial_rotary_factor": share} if rotates_part else {}),
    }


def _rope(header: GgufHeader, tensors: Tensors, rotated: int) -> tuple[Config, int]:
    """The parameters of the rotary positions, and the length of text for which they hold."""
    length, kind = header.count(".context_length"), header.text(_SCALING, "linear")
    original = header.count(_ORIGINAL_LENGTH, 0, least=0) or length
    factor = header.number(".rope.scaling.factor", header.number(".rope.scale_linear", 0)) or 1.0
    factor, gain = 1.0 if kind == "none" else factor, header.number(".rope.scaling.attn_factor", 1)
    header.ignore(".rope.scaling.finetuned")
    rope: Config = {"rope_type": "default", "rope_theta": header.number(".rope.freq_base", _DEFAULT_BASE)}
    if kind == "yarn":
        return rope | _yarn(header, factor, gain, original), length
    if kind not in ("none", "linear", "longrope"):
        header.refuse(_SCALING, "none, linear, yarn or longrope")
    name = "rope_factors_short.weight" if "rope_factors_short.weight" in tensors else "rope_freqs.weight"
    if name not in tensors and gain == 1:
        return rope | ({} if factor == 1 else {"rope_type": "linear", "factor": factor}), length
    divisors = to_array(tensors.pop(name, np.ones(rotated // 2))).astype(float)
    if divisors.shape != (rotated // 2,) or not ((divisors > 0) & np.isfinite(divisors)).all():
        raise ValidationError(f"{header.name}: the tensor {name} must hold {rotated // 2} positive numbers")
    if name != "rope_freqs.weight" and tensors.pop("rope_factors_long.weight", None) is not None:
        if length > original:
            logging.getLogger("fbmodel").warning(
                "%s: will take %s tokens and not %s, since a longer text needs rope_factors_long.weight "
                "from its first token on",
                header.name,
                f"{original:,}",
                f"{length:,}",
            )
        length = min(length, original)
    # The only kind in transformers that takes a divisor for each frequency, as Llama 3's files have them.
    return rope | {
        "rope_type": "longrope",
        **dict.fromkeys(("short_factor", "long_factor"), (divisors * factor).tolist()),
        "factor": 1.0,
        "attention_factor": gain,
        "original_max_position_embeddings": length,
    }, length


def _yarn(header: GgufHeader, factor: float, gain: float, original: int) -> Config:
    header.expect(".rope.scaling.yarn_log_multiplier", 0)
    header.expect(".rope.scaling.yarn_ext_factor", 1)
    header.expect(".rope.scaling.yarn_attn_factor", 1)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": gain * (1 + 0.1 * math.log(max(factor, 1))),
        "beta_fast": header.number(".rope.scaling.yarn_beta_fast", 32),
        "beta_slow": header.number(".rope.scaling.yarn_beta_slow", 1),
    }


def _unwindowed(header: GgufHeader, tensors: Tensors) -> Config:
    config = _decoder(header, tensors)
    if 0 < header.count(_WINDOW, 0, least=0) < config["max_position_embeddings"]:
        header.refuse(_WINDOW, f"a window over the whole text for {header.architecture}")
    return config


def _llama(header: GgufHeader, tensors: Tensors) -> Config:
    biased = [name for name in tensors if name.endswith(".bias")]
    return _unwindowed(header, tensors) | {
        "attention_bias": any(".attn_" in name for name in biased),
        "mlp_bias": any(".ffn_" in name for name in biased),
    }


def _phi3(header: GgufHeader, tensors: Tensors) -> Config:
    config = _decoder(header, tensors, rotates_part=True)
    if config["rope_parameters"]["rope_type"] not in ("default", "longrope"):
        header.refuse(_SCALING, "longrope for phi3")
    # llama.cpp turns this window off, but the model was trained with it.
    length, window = config["max_position_embeddings"], header.count(_WINDOW, 0, least=0)
    return config | {
        "original_max_position_embeddings": length,
        "sliding_window": window if 0 < window < length else None,
    }


def _gemma2(header: GgufHeader, tensors: Tensors) -> Config:
    config = _windowed_gemma(header, tensors, window=4096, period=2)
    header.expect(".rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {
        "attn_logit_softcapping": header.number(".attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": header.number(".final_logit_softcapping", 30) or None,
    }


def _gemma3(header: GgufHeader, tensors: Tensors) -> Config:
    config = _windowed_gemma(header, tensors, window=0, period=6)
    header.expect(".attn_logit_softcapping", 0)
    local = {"rope_type": "default", "rope_theta": header.number(".rope.freq_base_swa", _DEFAULT_BASE)}
    return config | {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": header.number(".final_logit_softcapping", 0) or None,
    }


def _windowed_gemma(header: GgufHeader, tensors: Tensors, *, window: int, period: int) -> Config:
    """The last layer of each period sees the whole text, unless the file has a flag for each layer."""
    config, window = _decoder(header, tensors), header.count(_WINDOW, window, least=0)
    layers = config["num_hidden_layers"]
    if not isinstance(slides := header.get(_PATTERN, period), list):
        period = header.count(_PATTERN, period)
        slides = [(layer + 1) % period for layer in range(layers)]
    elif len(slides) != layers:
        header.refuse(_PATTERN, "a period, or a flag for each layer")
    is_27b = layers == _LAYERS_OF_27B[header.architecture]
    return config | {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and flag else "full_attention" for flag in slides],
        "query_pre_attn_scalar": (
            config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        ),
    }


_ARCHITECTURES: dict[str, tuple[str, Callable[[GgufHeader, Tensors], Config]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "qwen2": ("Qwen2ForCausalLM", _unwindowed),
    "qwen3": ("Qwen3ForCausalLM", _unwindowed),
    "gemma": ("GemmaForCausalLM", _unwindowed),
    "gemma2": ("Gemma2ForCausalLM", _gemma2),
    "gemma3": ("Gemma3ForCausalLM", _gemma3),
    "phi3": ("Phi3ForCausalLM", _phi3),
    "gpt2": ("GPT2LMHeadModel", _gpt2),
}
