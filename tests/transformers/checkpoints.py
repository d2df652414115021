"""Tiny random checkpoints, saved as the libraries save them."""

import string

import numpy as np

from fbmodel.text import TextModel
from fbmodel.text.generator import GenerationOptions
from tests.support import optional

torch, transformers, tokenizers = map(optional, ("torch", "transformers", "tokenizers"))

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TEXTS = ["a short one", "Another text, which is a good deal longer than the first.", "naïve 東京", ""]
SPECIAL = ["<pad>", "<s>", "</s>"]
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 3, "max_position_embeddings": 96}
# Weights large enough that every part of a model shows in its answer.
COMMON = {
    "vocab_size": 259,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.3,
}
BART = {
    "d_model": 32,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": 96,
    "init_std": 0.3,
}
BART |= {f"{half}_{part}": 2 for half in ("encoder", "decoder") for part in ("layers", "attention_heads")}
CONFIGS = {
    "llama": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "mixtral": {"num_key_value_heads": 1, "sliding_window": 6, "num_local_experts": 4},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 16},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 2.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "bart": BART,
    "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "distilbert": {"hidden_dim": 48},
    "vit": {"image_size": 16, "patch_size": 8},
    "convnext": {"hidden_sizes": [16, 32], "depths": [1, 2], "num_stages": 2, "image_size": 32},
}


def byte_tokenizer(*, frames):
    """With `frames`, it puts a token before and after each text, as an encoder's does."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: n for n, t in enumerate(SPECIAL + alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if frames:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
        )
    roles = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=None if frames else TEMPLATE, **roles
    )


def write_vocabulary(folder):
    """All that an old BERT repository has of its tokenizer."""
    pieces = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase + ".,"]
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]))


def save_checkpoint(folder, kind, auto, *, tokenizer=True, dtype=torch.float32, **changes):
    """`auto` is the end of an Auto class's name, such as "ForCausalLM"."""
    own = CONFIGS.get(kind, {})
    sizes = {} if kind in ("t5", "bart", "convnext") else SIZES | {"intermediate_size": 48}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | sizes | own | changes)
    network = getattr(transformers, f"AutoModel{auto}").from_config(config).eval()
    network.to(dtype).save_pretrained(folder)
    if tokenizer and network.main_input_name == "input_ids":
        byte_tokenizer(frames=auto != "ForCausalLM").save_pretrained(folder)
    return folder


def greedy(folder, prompt, count, **options):
    """What transformers gives: the new ids, and their text."""
    tokenizer, config = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoConfig.from_pretrained(folder),
    )
    auto = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    network = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    ids = network.generate(**inputs, max_new_tokens=count, do_sample=False, num_beams=1, **options)[
        0
    ].tolist()
    ids = ids[1 if config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
    ends = options.get("eos_token_id", network.generation_config.eos_token_id)
    ids = ids[:-1] if ids[-1] in (ends if isinstance(ends, list) else [ends]) else ids
    return ids, tokenizer.decode(ids, skip_special_tokens=True)


def check_together(loaded, prompts, count):
    """In shared steps, and from remembered prompts, each has the chances that it has alone and afresh."""

    def begun(generator, prompt):
        generation = generator.start(
            prompt, GenerationOptions(top_logprobs=0), max_tokens=count, eos_token_id=[]
        )
        generation.begin()
        return generation

    shared, fresh = (TextModel(loaded, 1, prompt_cache=size)._generator for size in (1 << 30, 0))
    made = [begun(shared, prompt) for prompt in prompts]
    shared.steps.run_until(lambda: shared.steps.is_idle)
    for prompt, together in zip(prompts, made, strict=True):
        alone, again = begun(fresh, prompt), begun(shared, prompt)
        for generator in (fresh, shared):
            generator.steps.run_until(lambda steps=generator.steps: steps.is_idle)
        chances = [[p.logprobs.chosen for p in one.outputs if p.logprobs] for one in (alone, together, again)]
        assert len(chances[0]) == count
        np.testing.assert_allclose(chances[1:], [chances[0]] * 2, atol=1e-3)


def generated_ids(text_model, prompt, count):
    generator = text_model._generator
    return list(generator.tokens(generator.prompt_ids(prompt), count, num_beams=1))
