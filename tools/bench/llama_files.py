"""Give llama.cpp the weights of a Llama model that we built, in bfloat16 or in the blocks of our int4."""

import json
import os

import gguf
import numpy as np

import fbmodel

_TYPES = gguf.GGMLQuantizationType


def write_gguf(built: str, target: str) -> None:
    model = fbmodel.load(built)
    config = json.loads(model.assets["config.json"])
    assert config["tie_word_embeddings"], "the head would be left out"
    writer = gguf.GGUFWriter(partial := f"{target}.partial", "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, config, json.loads(model.assets["tokenizer.json"]))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name in (name for name in model.tensors if name.endswith(".weight") and name != "lm_head.weight"):
        rows, kind = _encoded(model.tensors[name])
        # llama.cpp rotates neighbouring pairs of a head, and transformers its two halves.
        if count := heads.get(name.split(".")[-2]):
            rows = rows.reshape(count, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    os.replace(partial, target)


def _encoded(weight: np.ndarray | fbmodel.PackedTensor) -> tuple[np.ndarray, int]:
    if isinstance(weight, fbmodel.PackedTensor):
        return weight.data.reshape(weight.shape[0], -1), _TYPES[weight.dtype.gguf]
    if weight.ndim == 1:
        return weight.astype("f4"), _TYPES.F32
    assert weight.dtype.name == "bfloat16", f"a matrix is {weight.dtype}"
    return weight.view("u1"), _TYPES.BF16


def _add_shape(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, config: dict, tokenizer: dict) -> None:
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds.CONTROL if n in special else kinds.NORMAL for n in range(len(vocabulary))])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
