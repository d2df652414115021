"""Generation against transformers' `generate`, and the part of a build that compares the two."""

import json
import random
from pathlib import Path

import pytest

import fbmodel
from fbmodel import UnsupportedFormatError, ValidationError
from fbmodel.text import TextModel
from fbmodel.text.detokenizer import Detokenizer
from tests.support import ROOT, hub_folder
from tests.text.sentencepieces import SPECIAL, byte_fallback, pieces_of, unigram
from tests.transformers.checkpoints import (
    TEMPLATE,
    byte_tokenizer,
    check_together,
    save_checkpoint,
    torch,
    transformers,
)

# isort: split
from fbmodel.text.settings import GENERATION, Task
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.loading import _generation_config
from fbmodel.transformers.tasks import generation
from fbmodel.transformers.tasks.draft import ModelDraft

CHAT = ROOT / "tests/golden/v1-built-chat.fbm"
SAMPLE = {"do_sample": True}
# The last key of each is the one that it is about.
SETTINGS = [
    {"max_length": 10},
    {"max_length": 10, "max_new_tokens": 14},
    {"min_length": 40},
    {"min_length": 60, "min_new_tokens": 0},
    {"forced_eos_token_id": 2},
    {"sequence_bias": [[[80], 3.0], [[80, 81], 9.0]]},
    {"repetition_penalty": 1.5},
    {"encoder_repetition_penalty": 2.0},
    {"no_repeat_ngram_size": 2},
    {"encoder_no_repeat_ngram_size": 1},
    {"sequence_bias": [[[80], 9.0]], "bad_words_ids": [[80, 80], [2]]},
    {"exponential_decay_length_penalty": [2, 1.6]},
    {"sequence_bias": [[[80], 9.0]], "suppress_tokens": [80]},
    {"sequence_bias": [[[80], 20.0]], "forced_bos_token_id": 1, "begin_suppress_tokens": [80]},
    {"stop_strings": ["t", "s "]},
    {"num_beams": 3},
    {"num_beams": 3, "length_penalty": 3.0},
    {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
    {"num_beams": 2, "length_penalty": 2.0, "early_stopping": "never"},
    {"num_beams": 3, "stop_strings": ["t"]},
    {"num_beams": 3, "repetition_penalty": 3.0, "renormalize_logits": True},
    {"num_beams": 3, "eos_token_id": [2, 80, 81]},
    {"num_beams": 3, "temperature": 1.5, "top_p": 0.8} | SAMPLE,
    SAMPLE,
    *(
        SAMPLE | {key: value}
        for key, value in {"temperature": 0.6, "top_k": 0, "top_p": 0.7, "min_p": 0.2, "top_h": 0.4}.items()
    ),
    *(SAMPLE | {key: 0.1} for key in ("typical_p", "epsilon_cutoff", "eta_cutoff")),
]
LIKE_BART = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3}
LIKE_BART |= {"min_length": 8, "max_length": 30, "forced_bos_token_id": 1, "forced_eos_token_id": 2}


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    made = {}
    for kind, auto in (("llama", "ForCausalLM"), ("bart", "ForSeq2SeqLM")):
        folder = save_checkpoint(tmp_path_factory.mktemp(kind), kind, auto, vocab_size=290)
        made[kind] = folder, getattr(transformers, f"AutoModel{auto}").from_pretrained(folder)
    return made


def drafted(folder, network, settings, tokenizer=None):
    """A build without its graphs, which its last check does not run."""
    if settings is not None:
        ids = {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
        (folder / GENERATION).write_text(json.dumps(ids | settings))
    tokenizer = tokenizer or byte_tokenizer(frames=network.config.is_encoder_decoder)
    checkpoint = Checkpoint("tiny", folder, None, tokenizer=tokenizer)
    network.generation_config = _generation_config(checkpoint)
    draft = ModelDraft(checkpoint, Task.GENERATION, network, {"task": Task.GENERATION.value}, {})
    generation.recipe(draft)
    return draft, fbmodel.Model({}, metadata=draft.metadata, assets=draft.assets)


def without(model, asset, key):
    model.assets[asset] = json.dumps(json.loads(model.assets[asset]) | {key: None}).encode()
    return model


def wrapped(backend, **options):
    roles = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles, **options)


def generated(network, tokenizer, prompt, **settings):
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    [ids] = network.generate(**inputs, **settings)
    start = 0 if network.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return tokenizer.decode(ids[start:], skip_special_tokens=True)


@pytest.mark.parametrize("settings", SETTINGS, ids=" ".join)
@pytest.mark.parametrize("kind", ["bart", pytest.param("llama", marks=pytest.mark.slow)])
def test_each_setting_is_followed_and_a_file_that_lacks_it_fails_the_check(networks, kind, settings):
    draft, model = drafted(*networks[kind], settings)
    generation.check(draft, model)
    with pytest.raises(ValidationError, match="where transformers' generate"):
        generation.check(draft, without(model, GENERATION, [*settings][-1]))


def test_a_file_that_reads_a_prompt_otherwise_fails_the_check_though_its_text_is_empty(networks):
    draft, model = drafted(*networks["llama"], {"sequence_bias": [[[2], 99.0]]})
    generation.check(draft, model)
    stored = json.loads(model.assets["tokenizer.json"]) | {"normalizer": {"type": "NFD"}}
    model.assets["tokenizer.json"] = json.dumps(stored).encode()
    with pytest.raises(ValidationError, match=r"naïve.*where transformers' tokenizer"):
        generation.check(draft, model)


def test_every_key_of_transformers_is_in_the_table():
    keys = generation.KEYS
    assert vars(transformers.GenerationConfig()).keys() <= {*keys.followed, *keys.ignored, *keys.neutral}


def test_transformers_itself_does_not_read_task_specific_params():
    root = Path(transformers.__file__).parent
    sources = [*root.glob("*.py"), *root.glob("generation/*.py"), *root.glob("pipelines/*.py")]
    assert [path.name for path in sources if b"task_specific_params" in path.read_bytes()] == []


@pytest.mark.parametrize(
    "settings",
    [{"novel": 1}, {"_from_model_config": True, "novel": 1}, {"penalty_alpha": 0.6}, {"guidance_scale": 2.0}],
)
def test_a_key_that_is_not_followed_is_refused_by_name(networks, settings):
    with pytest.raises(UnsupportedFormatError, match=f"{GENERATION} (has|sets) '{[*settings][-1]}'"):
        drafted(*networks["llama"], settings)


def test_an_older_config_has_the_settings(networks, tmp_path):
    folder, network = networks["bart"]
    config = json.loads((folder / "config.json").read_text()) | LIKE_BART
    (tmp_path / "config.json").write_text(json.dumps(config))
    draft, model = drafted(tmp_path, network, None)
    generation.check(draft, model)
    assert json.loads(model.assets[GENERATION]).items() >= LIKE_BART.items()
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_beam_groups": 2}))
    with pytest.raises(UnsupportedFormatError, match=r"config\.json sets 'num_beam_groups'"):
        drafted(tmp_path, network, None)


@pytest.mark.parametrize("kind", ["llama", "bart"])
@pytest.mark.parametrize("backend", [unigram, byte_fallback])
def test_spaces_are_cleaned_up_where_transformers_does_it(networks, kind, backend):
    tokenizer = wrapped(backend(), clean_up_tokenization_spaces=True)
    generation.check(*drafted(*networks[kind], {}, tokenizer))
    setattr(tokenizer, generation.CLEANS_AFTER_BPE, True)
    draft, model = drafted(*networks[kind], {}, tokenizer)
    generation.check(draft, model)
    with pytest.raises(ValidationError, match="cannot be built"):
        generation.check(draft, without(model, "tokenizer_config.json", "clean_up_tokenization_spaces"))


def test_cleaned_pieces_add_up_to_transformers_decoding():
    backend, draw = unigram(), random.Random(0)
    tokenizer = wrapped(backend, clean_up_tokenization_spaces=True)
    pool = [backend.token_to_id(token) for token in ("▁", "▁", "▁'", "▁n", "▁t", "▁.", "<s>", *"'nts.m")]
    for _ in range(1000):
        tokens = draw.choices(pool, k=10)
        pieces = pieces_of(Detokenizer(backend, dict(enumerate(SPECIAL)), cleans_spaces=True), tokens)
        assert "".join(pieces) == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("sanitizes", [False, True])
def test_messages_give_transformers_tokens(networks, sanitizes):
    template = TEMPLATE.replace("</s>", "{{ m | length }}{{ m.thinking }}<t></s> ")
    tokenizer = wrapped(byte_fallback(), chat_template=template, sanitize_control_tokens=sanitizes)
    tokenizer.add_tokens(["<t>"])
    draft, model = drafted(*networks["llama"], {}, tokenizer)
    generation.check(draft, model)
    file = fbmodel.load(CHAT).model
    ours = TextModel(file.replace(metadata={**file.metadata, **model.metadata}, assets=model.assets), 1)
    for message, spells in (
        ({"content": "a", "name": None, "tool_calls": None}, False),
        ({"content": None, "reasoning": "b"}, False),
        ({"content": "a<t>b"}, False),
        ({"content": "a</s> b<s>"}, True),
    ):
        messages = [{"role": "user", **message}, {"role": "user", "content": "b"}]
        options = {"add_generation_prompt": True, "sanitize_control_tokens": spells or sanitizes}
        expected = tokenizer.apply_chat_template(messages, **options)["input_ids"]
        assert ours._generator.prompt_ids(messages) == expected


def test_a_vocabulary_that_has_a_special_token_as_a_word_cannot_be_made_to_give_it(networks):
    _, model = drafted(*networks["llama"], {}, wrapped(unigram(), chat_template=TEMPLATE))
    ours = TextModel(fbmodel.load(CHAT).model.replace(assets=model.assets), 1)
    ids = ours._generator.prompt_ids([{"role": "user", "content": "a</s><s>b"}])
    assert [token for token in ids if token in (1, 2)] == [1, 2, 1]


@pytest.mark.parametrize(
    "settings", [LIKE_BART, {"num_beams": 5, "max_new_tokens": 40, "length_penalty": 0.5}]
)
def test_a_decoders_beams_are_transformers(settings):
    network = fbmodel.transformers.from_pretrained(CHAT, dtype=torch.float32)
    ours, tokenizer = TextModel(CHAT, 1), byte_tokenizer(frames=False)
    for prompt in ("a", "Once upon a time"):
        assert ours.generate(prompt, **settings) == generated(network, tokenizer, prompt, **settings)


@pytest.mark.slow
def test_an_encoder_and_a_decoder_answer_with_their_own_beams(tmp_path):
    folder = save_checkpoint(tmp_path, "bart", "ForSeq2SeqLM")
    (folder / GENERATION).write_text(json.dumps(json.loads((folder / GENERATION).read_text()) | LIKE_BART))
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    ours, tokenizer = TextModel(fbmodel.transformers.build(folder), 1), byte_tokenizer(frames=True)
    for prompt in ("a", "A longer text to sum up."):
        assert (
            ours.generate(prompt)
            == generated(network, tokenizer, prompt)
            != ours.generate(prompt, num_beams=1)
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["phi3", "llama"])
def test_longrope_is_right_before_across_and_after_the_original_length(tmp_path, kind):
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.0, 1.5, 2.0, 2.0],
        "long_factor": [2.0, 5.0, 9.0, 9.0],
    }
    original = {"original_max_position_embeddings": 280}
    rope |= original | {"rope_theta": 100.0}
    changes = {"max_position_embeddings": 560, "rope_parameters": rope} | (original if kind == "phi3" else {})
    folder = save_checkpoint(tmp_path, kind, "ForCausalLM", **changes)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = fbmodel.transformers.build(folder)
    ours, tokenizer = TextModel(model, 1), byte_tokenizer(frames=False)
    check_together(model, [("abcdefg" * 50)[:length] for length in (9, 270, 274, 290, 300)], 16)
    for length, beams in ((9, 1), (274, 1), (274, 3), (280, 1), (281, 1), (400, 2)):
        prompt = "".join(random.Random(length).choices("abcdefgh ", k=length))
        settings = {"max_new_tokens": 16, "min_new_tokens": 16, "num_beams": beams}
        assert ours.generate(prompt, **settings) == generated(network, tokenizer, prompt, **settings)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "task"), [("facebook/bart-large-cnn", None), ("google-t5/t5-small", "summarization")]
)
def test_a_real_summary_is_the_checkpoints_own(name, task):
    text = (
        "The harbour town's council voted on Tuesday to rebuild its sea wall, which storms broke twice last "
        "winter. The work will cost 4 million pounds and take two years. Fishermen say they can't wait that "
        "long, since boats were lost in both storms. The mayor, Ann Reyes, said that a short barrier will "
        "be ready by October, and that the town's market will stay open throughout."
    )
    hub_folder(name, "config.json")
    ours = TextModel(fbmodel.transformers.build(name)).generate(text, task=task)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    settings = dict(network.config.task_specific_params[task]) if task else {}
    prompt = settings.pop("prefix", "") + text
    assert ours == generated(network, transformers.AutoTokenizer.from_pretrained(name), prompt, **settings)
