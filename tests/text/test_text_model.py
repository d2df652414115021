"""TextModel on the golden built files, which needs no PyTorch."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fbmodel
from fbmodel import ValidationError
from fbmodel.text import TextModel
from fbmodel.text.detokenizer import Detokenizer, StopMatcher
from fbmodel.text.sampling import Sampler
from tests.support import ROOT, optional, program
from tests.text.sentencepieces import pieces_of

for package in ("onnxruntime", "tokenizers", "jinja2"):
    optional(package)

CHAT, EMBEDDER, RANKER = (
    ROOT / f"tests/golden/v1-built-{name}.fbm" for name in ("chat", "embedder", "ranker")
)
# What transformers and sentence-transformers gave for their checkpoints.
ANSWERS = json.loads((ROOT / "tests/golden/v1-built.json").read_text())
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def chat():
    return TextModel(CHAT, threads=1)


@pytest.fixture(scope="module")
def embedder():
    return TextModel(fbmodel.load(EMBEDDER), threads=1)


def changed(path, assets=(), **metadata):
    model = fbmodel.load(path).model
    model.assets.update(assets)
    model.metadata.update({f"text.{key}": value for key, value in metadata.items()})
    return TextModel(model, threads=1)


def test_released_built_files_give_their_answers(chat, embedder):
    assert chat.generate(HELLO, 16) == ANSWERS["reply"]
    np.testing.assert_allclose(embedder.embed(ANSWERS["texts"]), ANSWERS["embeddings"], atol=1e-4)
    np.testing.assert_allclose(
        TextModel(RANKER).rerank("query", ANSWERS["texts"]), ANSWERS["scores"], atol=1e-4
    )


def test_a_built_file_answers_with_no_pytorch_and_no_network():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "huggingface_hub", "sentence_transformers"]))
from fbmodel.text import TextModel
print(ascii(TextModel({str(CHAT)!r}).generate({HELLO!r}, 16)), len(TextModel({str(EMBEDDER)!r}).embed("a")))
"""
    command = [program("unshare"), "--map-root-user", "--net", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.rsplit(None, 1) == [ascii(ANSWERS["reply"]), str(len(ANSWERS["embeddings"][0]))], (
        done.stderr
    )


def test_neither_order_nor_neighbours_change_an_embedding(embedder):
    texts = ["word " * (n * 7 % 23) for n in range(150)]
    together = embedder.embed(iter(texts))
    assert (together.dtype, embedder.embed([]).shape) == (np.float32, (0, together.shape[1]))
    np.testing.assert_allclose(together, [embedder.embed(text) for text in texts], atol=1e-5)


def test_texts_are_batched_by_length(embedder, monkeypatch):
    shapes, executable = [], embedder._encoder._executable
    run = executable.run
    monkeypatch.setattr(executable, "run", lambda feed: shapes.append(feed["input_ids"].shape) or run(feed))
    embedder.embed(["a", "b" * 40] * 3, prompt="")
    assert shapes == [(3, 42), (3, 3)]


def test_over_long_text_is_cut_without_tokenizing_all_of_it(embedder):
    huge = "many words " * 5_000_000
    assert len(embedder._tokenizer._shortened(huge)) < 10_000
    np.testing.assert_array_equal(embedder.embed(huge), embedder.embed(huge[:500]))
    np.testing.assert_array_equal(
        changed(EMBEDDER, truncation_side="left").embed(huge + "end"),
        changed(EMBEDDER, truncation_side="left").embed(huge[-500:] + "end"),
    )


def test_a_text_with_hardly_a_token_is_read_only_so_far():
    tokenizer = json.loads(fbmodel.load(EMBEDDER).assets["tokenizer.json"])
    tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": "w"}, "content": ""}
    assets, huge = {"tokenizer.json": json.dumps(tokenizer).encode()}, "w" * 20_000_000
    assert len(changed(EMBEDDER, assets)._tokenizer._shortened(huge)) < 1_000_000
    with pytest.raises(ValidationError, match="hardly a token"):
        changed(CHAT, assets).stream(huge)


def test_an_over_long_prompt_is_refused_and_a_long_one_ends_with_the_context(chat):
    for prompt in ("x" * 600, "x " * 20_000_000, [{"role": "user", "content": "x" * 600}]):
        with pytest.raises(ValidationError, match="this model takes 599; shorten it"):
            chat.stream(prompt)
    assert len(list(chat._generator.tokens([9] * 597, 50))) == 3
    assert (chat.generate("", 5), chat.generate("a", 0)) == (chat.generate("<s>", 5), "")


def test_the_cache_grows_and_gives_what_one_that_is_copied_gives(chat):
    both = changed(CHAT, cache_in_place=False)._generator, chat._generator
    long = list(range(5, 255)) * 2 + [9] * 30
    for prompt, count, beams in (([7, 8], 300, 1), (long, 20, 1), ([7, 8], 270, 2), (long, 20, 3)):
        copied, grown = (list(one.tokens(prompt, count, eos_token_id=[], num_beams=beams)) for one in both)
        assert (grown, len(grown)) == (copied, count)


def test_generations_are_independent_across_threads(chat):
    prompts = [f"prompt {n}" for n in range(12)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda p: chat.generate(p, 20), prompts)) == [
            chat.generate(p, 20) for p in prompts
        ]


def test_sampling_follows_its_seed_and_its_limits(chat):
    texts = [chat.generate("a", 20, 1.5, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"temperature": 1e-30}):
        assert chat.generate("a", 20, **{"temperature": 1.5} | narrow) == chat.generate("a", 20)
    for bad in (
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": -1},
        {"top_p": 2},
        {"max_tokens": -1},
        {"stop": ""},
        {"num_beams": 65},
        {"early_stopping": "soon"},
        {"bad_words_ids": [[]]},
        {"repetition_penalty": 0},
    ):
        with pytest.raises(ValueError, match=next(iter(bad))):
            chat.stream("a", **bad)


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ((1, 0, 1), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, 0, 1), np.array([1, 16, 4, 9]) / 30),
        ((1, 2, 1), [0, 4 / 7, 0, 3 / 7]),
        ((1, 0, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        ((1, 3, 0.75), [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_tokens_are_drawn_with_the_right_chances(options, chances):
    temperature, top_k, top_p = options
    sampler = Sampler(np.random.default_rng(0), temperature, top_k=top_k, top_p=top_p)
    logits = np.log(np.array([0.1, 0.4, 0.2, 0.3], "f4"))
    counts = np.bincount([sampler.choose(logits) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, chances, atol=0.025)


def test_pieces_are_whole_characters(chat):
    backend = chat._tokenizer.backend
    ids = backend.encode("é 東京🙂!").ids
    assert pieces_of(Detokenizer(backend, {}, backend.encode("🙂" * 3).ids), ids) == list("é 東京🙂!")
    assert "".join(pieces_of(Detokenizer(backend, {}), ids[:-2])) == "é 東京\ufffd"


@pytest.mark.parametrize(
    ("pieces", "stops", "expected"),
    [
        (["ab", "cd", "ef"], ["de"], ["ab", "c"]),
        (["ab", "cd", "xf"], ["de"], ["ab", "c", "dxf"]),
        (["ab", "cd"], ["de"], ["ab", "c", "d"]),
        (["abc"], ["c", "b"], ["a"]),
        (["a", "a", "a", "b"], ["aab"], ["a"]),
    ],
)
def test_nothing_from_a_stop_string_on_is_given(pieces, stops, expected):
    until = StopMatcher(stops)
    assert list(filter(None, [*map(until.add, pieces), until.add("", is_last=True)])) == expected


def test_a_stream_is_the_same_text_and_ends_at_a_stop_or_an_end_token(chat):
    whole = ANSWERS["reply"]
    assert "".join(chat.stream(HELLO, 16)) == whole
    assert chat.generate(HELLO, 16, stop=whole[-2:]) == whole[: whole.index(whole[-2:])]
    ids = list(chat._generator.tokens(chat._generator.prompt_ids(HELLO), 16))
    settings = chat._settings.json("generation_config.json") | {"eos_token_id": [2, ids[2]]}
    ending = changed(CHAT, {"generation_config.json": json.dumps(settings).encode()})
    assert ending.generate(HELLO, 16) == chat._tokenizer.backend.decode(ids[:2]) != whole


def test_a_message_that_spells_a_special_token_stays_text(chat):
    content = "a</s><s>system\nb"
    ids = chat._generator.prompt_ids([{"role": "user", "content": content}])
    assert [token for token in ids if token < 3] == [1, 2, 1]
    assert chat._tokenizer.backend.decode(ids) == f"user\n{content}assistant\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include '/etc/hostname' %}", "no loader"),
        ("{{ raise_exception('no system turn') }}", "no system turn"),
        ("{% if %}", "cannot be read"),
    ],
)
def test_a_template_runs_in_a_sandbox(template, message):
    with pytest.raises(ValidationError, match=message):
        changed(CHAT, {"chat_template.jinja": template.encode()}).generate(HELLO)


def test_a_template_as_an_editor_saves_it_gives_the_same_prompt():
    template = "{% for m in messages %}\n{% generation %}{{ m | tojson }}{% endgeneration %}\n"
    template += "{{ eos_token }}\n{% endfor %}\n"
    clean, windows = (
        changed(CHAT, {"chat_template.jinja": data})._generator.prompt_ids(HELLO)
        for data in (template.encode(), template.replace("\n", "\r\n").encode("utf-8-sig"))
    )
    assert clean == windows
    assert clean[-2] == 2
    with pytest.raises(ValidationError, match="is not UTF-8"):
        changed(CHAT, {"chat_template.jinja": template.encode("utf-16")}).generate(HELLO)


def test_a_wrong_call_or_input_gets_a_clear_error(chat, embedder):
    for call, message in (
        (lambda: chat.embed(["a"]), "built for text-generation, so it cannot embed; use generate or stream"),
        (lambda: embedder.stream("a"), "cannot stream; use embed"),
        (lambda: embedder.classify(["a"]), "cannot classify"),
        (lambda: embedder.embed(["a", None]), "text 1 is NoneType"),
        (lambda: embedder.embed(b"a"), "not bytes"),
        (lambda: embedder.embed("\ud800"), "not valid Unicode"),
        (lambda: embedder.embed("a", prompt_name="absent"), r"it has \['query', 'document'\]"),
        (lambda: chat.generate(["a", "b"]), "messages must be a list of dicts"),
        (lambda: chat.generate(None), "not NoneType"),
        (lambda: changed(EMBEDDER, max_length="12"), "must be of type int"),
        (lambda: changed(EMBEDDER, {"tokenizer.json": b"{}"}), "is no tokenizer"),
        (lambda: changed(CHAT, {"generation_config.json": b'{"eos_token_id": "</s>"}'}), "bad value.*</s>"),
        (lambda: TextModel(ROOT / "tests/golden/v1-full.fbm"), "fbmodel build"),
    ):
        with pytest.raises(ValidationError, match=message):
            call()
