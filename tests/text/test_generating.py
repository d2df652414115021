"""Generation's text, arguments and stops, which need no PyTorch."""

import inspect
import json
import random
from types import SimpleNamespace

import pytest

import fbmodel
from fbmodel import ValidationError
from fbmodel.text import TextModel
from fbmodel.text.detokenizer import Detokenizer
from tests.support import ROOT, optional
from tests.text.sentencepieces import SPECIAL, byte_fallback, decoders, pieces_of, unigram

for package in ("onnxruntime", "jinja2"):
    optional(package)

CHAT, SPECIAL_IDS = ROOT / "tests/golden/v1-built-chat.fbm", dict(enumerate(SPECIAL))


def chat_with(config=(), **settings):
    model = fbmodel.load(CHAT).model
    model.assets["generation_config.json"] = json.dumps(settings).encode()
    model.assets["config.json"] = json.dumps(dict(config)).encode()
    return TextModel(model, threads=1)


@pytest.fixture(scope="module")
def chat():
    return chat_with(eos_token_id=2)


def streamed(backend, tokens, *arguments):
    return "".join(pieces_of(Detokenizer(backend, SPECIAL_IDS, *arguments), tokens))


def test_generate_shows_the_arguments_of_stream_and_refuses_a_misspelled_one(chat):
    assert inspect.signature(chat.generate).parameters == inspect.signature(chat.stream).parameters
    with pytest.raises(TypeError, match="no setting 'shema'"):
        chat.generate("Hello", shema={"type": "object"})


@pytest.mark.parametrize("kind", ["bytes", "fallback", "unigram", "wordpiece", "suffix"])
def test_pieces_add_up_to_the_whole_decoding_of_any_tokens(chat, kind):
    backend = {"bytes": lambda: chat._tokenizer.backend, "fallback": byte_fallback}.get(kind, unigram)()
    if kind in ("wordpiece", "suffix"):
        backend.decoder = decoders.WordPiece("▁") if kind == "wordpiece" else decoders.BPEDecoder("a")
    draw, usual = random.Random(0), backend.encode(" a 東🙂é\n b .").ids
    for _ in range(400):
        # Some are beyond the vocabulary, as those of a padded one are.
        anything = range(backend.get_vocab_size() + 3)
        tokens = [draw.choice(draw.choice([anything, usual, range(3)])) for _ in range(draw.randrange(12))]
        at = draw.randrange(len(tokens) + 1)
        tokens[at:at] = usual[draw.randrange(len(usual)) :]
        assert streamed(backend, tokens) == backend.decode(tokens)


@pytest.mark.parametrize("prompt", ["東京都", "a東京都", "🙂" * 9, "a", "a ", "\n", "a</s>"])
def test_a_word_after_any_prompt_keeps_its_space(prompt):
    backend = byte_fallback()
    assert streamed(backend, [backend.token_to_id("▁b")], backend.encode(prompt).ids) == " b"


def test_a_stray_byte_spoils_only_the_new_bytes_beside_it():
    backend = byte_fallback()
    tokens = [backend.token_to_id(token) for token in ("<0xC3>", "<0xA9>", "<0x80>", "▁b")]
    assert streamed(backend, tokens, backend.encode("東").ids) == "\ufffd\ufffd\ufffd b"


@pytest.mark.parametrize(
    ("stop", "expected"), [("<s>", "a."), (".<s>", "a"), ("<s>b", "a."), ("<s>a", "a.b"), ("s", "a.b")]
)
def test_a_stop_string_may_spell_a_special_token(stop, expected):
    backend = byte_fallback()
    tokens = [backend.token_to_id(token) for token in ("a", ".", "<s>", "b")]
    assert streamed(backend, tokens, (), [stop]) == expected


@pytest.mark.parametrize(
    ("backend", "text", "stop"),
    [(unigram, "a ' s b b b b b b b b", " s"), (byte_fallback, "🙂\n", "\n"), (byte_fallback, "東京X", "X")],
)
def test_a_stop_is_seen_just_when_the_whole_text_has_it(backend, text, stop):
    backend = backend()
    tokens, detokenizer = backend.encode(text).ids, Detokenizer(backend, {}, (), [stop], cleans_spaces=True)
    for end in range(1, len(tokens) + 1):
        assert detokenizer.has_stop(tokens[:end]) == (end == len(tokens) and text.endswith(stop))


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_ends_at_a_special_stop_and_at_the_tokenizers_end_token(chat, beams):
    first = next(chat._generator.tokens(chat._generator.prompt_ids("a"), 1))
    for model, token, stop in (
        (chat, 1, "<s>"),
        (chat_with(), 2, None),
        (chat_with(eos_token_id=0), 2, None),
    ):
        bias = {(first,): 50.0, (first, token): 200.0}
        made = model._generator.start("a", max_tokens=9, stop=stop, sequence_bias=bias, num_beams=beams)
        assert "".join(made) == chat.generate("a", 1)
        assert (made.new_tokens, made.was_cut_short) == (2 if stop else 1, False)


def test_the_checkpoint_decides_whether_to_sample(chat):
    sampling, greedy = chat_with(do_sample=True, temperature=1.5), chat.generate("a", 20)
    assert sampling.generate("a", 20, seed=1) == chat.generate("a", 20, 1.5, seed=1) != greedy
    assert sampling.generate("a", 20, 0) == sampling.generate("a", 20, do_sample=False) == greedy
    assert chat_with(do_sample=False, temperature=1.5, top_k=-1).generate("a", 20) == greedy


def test_lengths_count_as_in_transformers(chat):
    short = chat_with(max_length=10, forced_eos_token_id=2)
    assert "".join(made := short._generator.start("abc")) == chat.generate("abc", 6)
    assert made.was_cut_short
    assert short.generate("abc", 20) == chat.generate("abc", max_new_tokens=19)
    with pytest.raises(ValidationError, match="max_length ends a text at 10; give max_tokens"):
        short.stream("a" * 10)


def test_max_time_runs_from_the_first_token_and_cuts_a_text_short(chat, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr("fbmodel.text.generation.time", SimpleNamespace(monotonic=clock.__next__))
    first, second = (chat._generator.start("abc", max_time=4.5) for _ in range(2))
    assert "".join(first) == "".join(second) == chat.generate("abc", 5)
    assert (second.new_tokens, second.was_cut_short) == (5, True)


def test_a_tasks_settings_and_prefix_are_followed_when_it_is_named(chat):
    tasks = {"sum": {"prefix": "sum: ", "num_beams": 3, "max_length": 20}, "odd": {"penalty_alpha": 1}}
    model = chat_with({"task_specific_params": tasks}, eos_token_id=2)
    assert model.generate("a", task="sum") == chat.generate("sum: a", 14, num_beams=3)
    assert model.generate("a", 9) == chat.generate("a", 9)
    for task, message in (("other", r"it has \['sum', 'odd'\]"), ("odd", "penalty_alpha")):
        with pytest.raises(ValidationError, match=message):
            model.stream("a", task=task)


def test_an_unknown_key_is_passed_over_in_a_file_and_refused_as_an_argument(chat):
    assert chat_with(chat_format="chatml", penalty_alpha=0.6).generate("a", 9) == chat.generate("a", 9)
    for bad in ({"beams": 2}, {"max_tokens": 1, "max_new_tokens": 2}):
        with pytest.raises(TypeError, match=[*bad][-1]):
            chat.stream("a", **bad)
    for bad in ({"forced_bos_token_id": 10**6}, {"forced_eos_token_id": -1}, {"bos_token_id": -1}):
        with pytest.raises(ValidationError, match="token that the model lacks"):
            chat.generate("", 1, **{"bos_token_id": 1} | bad)
    with pytest.raises(ValueError, match="eos_token_id must be a token's id"):
        chat.stream("a", eos_token_id=10**30)
    for beams in (1, 2):
        with pytest.raises(fbmodel.ExecutionError, match="allow none"):
            chat.generate("a", suppress_tokens=range(259), num_beams=beams)
