"""A tiny random Whisper that hears two seconds at a time, sounds for it, and transformers' pipeline."""

import json
import string

from tests.support import optional

torch, transformers, tokenizers = map(optional, ("torch", "transformers", "tokenizers"))

WORDS = [*string.ascii_lowercase, *"Ġ.,", "Ġa", "Ġ.", "th", "Ã©", "<", "|"]
LANGUAGES = ["<|en|>", "<|de|>", "<|fr|>"]
SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", *LANGUAGES, "<|translate|>", "<|transcribe|>"]
SPECIAL += ["<|startofprev|>", "<|notimestamps|>"]
TIMES = [f"<|{step / 50:.2f}|>" for step in range(101)]
IDS = {token: number for number, token in enumerate(WORDS + SPECIAL + TIMES)}
END, START, UNTIMED = IDS["<|endoftext|>"], IDS["<|startoftranscript|>"], IDS["<|notimestamps|>"]
ENDS = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END, "decoder_start_token_id": START}
GENERATION = ENDS | {
    "begin_suppress_tokens": [IDS["Ġ"], END],
    "suppress_tokens": [IDS["q"], IDS["<"], START, IDS["<|startofprev|>"]],
    "forced_decoder_ids": [[1, None], [2, IDS["<|transcribe|>"]]],
    "is_multilingual": True,
    "lang_to_id": {token: IDS[token] for token in LANGUAGES},
    "task_to_id": {task: IDS[f"<|{task}|>"] for task in ("transcribe", "translate")},
    "max_initial_timestamp_index": 10,
    "max_length": 12,
    "no_timestamps_token_id": UNTIMED,
    "return_timestamps": False,
}


def save_whisper(folder, *, layers=2):
    torch.manual_seed(0)
    sizes = {"ffn_dim": 16, "layers": layers, "attention_heads": 2}
    config = transformers.WhisperConfig(
        vocab_size=len(IDS),
        num_mel_bins=10,
        d_model=16,
        max_source_positions=100,
        max_target_positions=32,
        init_std=0.4,
        **{f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()},
        **ENDS,
    )
    network = transformers.WhisperForConditionalGeneration(config)
    with torch.no_grad():
        # As the padding token, it starts as zeros.
        network.proj_out.weight[END].normal_(std=0.6)
    network.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    tokenizer = transformers.WhisperTokenizer(
        vocab={token: IDS[token] for token in WORDS + SPECIAL}, merges=[], additional_special_tokens=SPECIAL
    )
    tokenizer.add_tokens(TIMES)
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=10, chunk_length=2).save_pretrained(folder)
    return folder


def pipeline(source):
    return transformers.pipeline(
        "automatic-speech-recognition", str(source), dtype=torch.float32, device="cpu"
    )
