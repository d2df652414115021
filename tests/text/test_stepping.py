"""Generations that share steps and remembered prompts give the texts that they give alone."""

import gc
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fbmodel
from fbmodel.ir.builder import make_node
from fbmodel.text import TextModel
from fbmodel.text.decoding import DecodingState
from fbmodel.text.generator import GenerationOptions, Generator
from fbmodel.text.stepping.decoder import Decoder
from fbmodel.text.stepping.memory import CachedText, KeyValueMemory, MemoryInUse
from fbmodel.text.stepping.scheduler import StepScheduler
from tests.support import ROOT, optional

for package in ("onnxruntime", "tokenizers", "jinja2"):
    optional(package)

CHAT = ROOT / "tests/golden/v1-built-chat.fbm"
ENDLESS = {"eos_token_id": []}


@pytest.fixture(scope="module")
def chat():
    return TextModel(CHAT, threads=1, prompt_cache=0)


@pytest.fixture
def generator(chat):
    """Makes one of the same compiled model. Its limits are in tokens."""

    def make(prompt_cache=10_000, limit=100_000, *, memory=None, in_place=True):
        model = fbmodel.load(CHAT).model
        model.metadata["text.cache_in_place"] = in_place
        each = chat._generator.steps._cache.token_bytes
        memory = memory or KeyValueMemory(prompt_cache * each, limit * each)
        settings = type(chat._settings)(model, "chat")
        return Generator(settings, chat._tokenizer, None, chat._generator._decoder, memory)

    return make


@pytest.fixture
def shapes(monkeypatch):
    """The rows and tokens of every step."""
    seen, feed = [], StepScheduler._feed
    monkeypatch.setattr(
        StepScheduler, "_feed", lambda *given: seen.append((len(given[1]), given[2])) or feed(*given)
    )
    return seen


def letters(count, seed=0):
    return "".join(random.Random(seed).choices("abcdefgh ", k=count))


def one_round(generator):
    generator.steps.run_until(iter([False, False, True, True]).__next__)


def finished(generator, *prompts, tokens=4, owner=None, **settings):
    made = [
        generator.start(p, GenerationOptions(owner=owner), max_tokens=tokens, **ENDLESS, **settings)
        for p in prompts
    ]
    for generation in made:
        generation.begin()
    generator.steps.run_until(lambda: generator.steps.is_idle)
    return made


def begun(generator, prompt, tokens=20):
    generation = generator.start(prompt, max_tokens=tokens, **ENDLESS)
    generation.begin()
    return generation


def tokens_of(generation):
    return [piece.token for piece in generation.outputs if piece.token is not None]


def memory_of(generator):
    return generator.steps._cache.memory


@pytest.mark.parametrize(
    ("seed", "limits"),
    [
        pytest.param(0, {}, marks=pytest.mark.slow),
        pytest.param(1, {"prompt_cache": 700}, marks=pytest.mark.slow),
        (2, {"limit": 1500}),
        (3, {"limit": 620}),
        pytest.param(4, {"in_place": False}, marks=pytest.mark.slow),
    ],
)
def test_texts_are_the_same_under_random_joins_leaves_and_cancellations(
    chat, generator, shapes, seed, limits
):
    draw, shared, asked, cancelled = random.Random(seed), generator(**limits), [], set()
    shared.steps.most_at_once, prompts, memory = 11, [letters(200)], memory_of(shared)
    while len(asked) < 50 or not shared.steps.is_idle:
        if len(asked) < 50 and draw.random() < 0.2:
            start = draw.choice(prompts)[: draw.choice([0, draw.randrange(200), 300])]
            prompts.append(prompt := start + letters(draw.choice([1, 5, 90]), draw.random()))
            settings = {"max_tokens": draw.choice([1, 9, 40, 170]), **ENDLESS}
            settings |= draw.choice([{}, {}, {"temperature": 1, "seed": len(asked)}])
            for _ in range(draw.choice([1, 1, 3])):
                asked.append(
                    (
                        generation := shared.start(prompt, GenerationOptions(top_logprobs=0), **settings),
                        prompt,
                        settings,
                    )
                )
                generation.begin()
        if asked and draw.random() < 0.03:
            cancelled.add(generation := draw.choice(asked[-8:])[0])
            generation.cancel()
        one_round(shared)
        assert memory.used <= memory.limit
    assert memory.used <= memory.prompt_cache
    assert (max(shapes)[0] > 1) == (limits not in ({"in_place": False}, {"limit": 620}))
    assert sum(generation.cached_tokens for generation, _, _ in asked) > 500
    for generation, prompt, settings in asked:
        alone = list(chat._generator.start(prompt, GenerationOptions(top_logprobs=0), **settings).stream())
        ours = list(generation.outputs)
        if generation in cancelled:
            ours = [piece for piece in ours if piece.token is not None]
            alone = alone[: len(ours)]
        assert generation.error is None
        assert [piece[:2] for piece in ours] == [piece[:2] for piece in alone]
        logprobs = [[piece.logprobs.chosen for piece in pieces if piece.logprobs] for pieces in (ours, alone)]
        np.testing.assert_allclose(*logprobs, atol=1e-4)


def test_a_text_alone_has_the_logits_of_the_stored_graph(chat):
    generator = chat._generator
    ids, plain = generator.prompt_ids(letters(300)), DecodingState(generator._decoder, {}, in_place=False)
    for token in generator.tokens(ids, 200, suppress_tokens=[], **ENDLESS):
        assert token == plain.feed(ids).argmax()
        ids = [token]


def test_a_prompt_takes_the_longest_start_that_was_seen(generator, shapes):
    shared, start = generator(), letters(150)
    prompts = start + "1" * 40, start + "2" * 30, start + "1" * 45, start + "2" * 20 + "3", start[:20] + "3"
    cached = [finished(shared, prompt, tokens=1)[0].cached_tokens for prompt in (*prompts, prompts[1])]
    assert cached == [0, 150, 190, 170, 20, 179]
    assert [tokens for _, tokens in shapes] == [190, 30, 5, 1, 1, 1]


def test_the_next_turn_goes_on_where_the_last_one_lies(generator):
    shared = generator()
    finished(shared, letters(100), tokens=1)
    [first] = shared.steps._cache._texts
    finished(shared, letters(100) + "more", tokens=1)
    assert [cached.slot.kv for cached in shared.steps._cache._texts] == [first.slot.kv]


def test_owners_and_models_share_nothing(generator):
    first = generator()
    second, prompt = generator(memory=memory_of(first)), letters(100)
    uses = (first, "a"), (first, "b"), (second, "a"), (first, "a")
    assert [finished(model, prompt, owner=owner)[0].cached_tokens for model, owner in uses] == [0, 0, 0, 99]
    together = [first.start("z" + prompt, GenerationOptions(owner=owner), max_tokens=9) for owner in "cd"]
    for generation in together:
        generation.begin()
    first.steps.run_until(lambda: first.steps.is_idle)
    assert [generation.cached_tokens for generation in together] == [0, 0]


def test_what_is_remembered_goes_with_its_model(generator):
    memory = memory_of(shared := generator())
    finished(shared, letters(100), letters(50, 1))
    assert memory.used
    gc.disable()
    try:
        del shared
        assert memory.used == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("prompt_cache", [0, 10_000])
def test_choices_read_their_prompt_once_and_then_share_each_step(generator, shapes, prompt_cache):
    made = finished(generator(prompt_cache), *[letters(300)] * 5, tokens=20)
    assert [generation.cached_tokens for generation in made] == [0, 299, 299, 299, 299]
    assert shapes[:2] == [(1, 256), (1, 44)]
    assert len(shapes) == 22


def test_a_long_prompt_is_read_in_pieces_between_the_steps_of_others(generator, shapes):
    shared = generator()
    going = shared.start("a", max_tokens=50, **ENDLESS).stream()
    next(going)
    long, short = finished(shared, letters(200), "zyx", tokens=1)
    assert shapes[1:9] == [(1, 1), (1, 64), (1, 1), (1, 3), (1, 1), (1, 64), (1, 1), (1, 64)]
    assert long.new_tokens == short.new_tokens == 1


def test_only_the_start_that_fits_the_budget_is_remembered(generator):
    shared = generator(prompt_cache=60)
    assert [finished(shared, letters(200))[0].cached_tokens for _ in range(2)] == [0, 60]


def test_a_text_that_cannot_fit_is_refused_and_the_others_go_on(generator):
    shared = generator(limit=100)
    short, long, growing, beams = (
        *finished(shared, "a", letters(101)),
        *finished(shared, letters(90), tokens=20),
        *finished(shared, letters(30), num_beams=4),
    )
    assert (short.error, short.new_tokens, growing.new_tokens) == (None, 4, 11)
    for refused in (long, growing, beams):
        assert isinstance(refused.error, fbmodel.LimitError)
        assert "raise key_value_memory" in str(refused.error)


def test_a_text_that_can_never_fit_does_not_wait_for_the_others(generator):
    shared = generator(limit=200)
    going, long = begun(shared, "a"), begun(shared, letters(201))
    one_round(shared)
    assert (going.is_over, type(long.error)) == (False, fbmodel.LimitError)


def test_memory_that_another_model_holds_is_a_reason_to_try_again(generator):
    first = generator(limit=300)
    second = generator(memory=memory_of(first))
    holding = first.start(letters(100), max_tokens=9, **ENDLESS).stream()
    next(holding)
    assert isinstance(finished(second, letters(100))[0].error, MemoryInUse)
    list(holding)
    assert finished(second, letters(100))[0].error is None


def test_one_that_fails_in_a_batch_fails_alone(chat, generator):
    shared, expected = generator(), list(chat._generator.start("a", max_tokens=9, **ENDLESS).tokens())
    good = shared.start("a", max_tokens=9, **ENDLESS)
    bad = shared.start("a", max_tokens=9, sequence_bias={(*expected[:3], 10**6): 1.0}, **ENDLESS)
    good.begin()
    with pytest.raises(fbmodel.ValidationError, match="a token that the model lacks"):
        list(bad)
    shared.steps.run_until(lambda: good.is_over)
    assert (bad.new_tokens, tokens_of(good)) == (3, expected)


def test_threads_share_steps_and_a_stream_that_is_dropped_stops(chat, shapes):
    model, prompts = TextModel(CHAT, threads=1), [letters(count, count) for count in range(20, 140, 10)]
    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(lambda prompt: model.generate(prompt, 100, **ENDLESS), prompts))
    assert max(shapes)[0] > 1
    assert texts == [chat.generate(prompt, 100, **ENDLESS) for prompt in prompts]
    next(model.stream("a", 300, **ENDLESS))
    shapes.clear()
    model.generate("b", 5, **ENDLESS)
    assert shapes == [(1, 1)] * 5


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("is_trial", [False, True])
def test_an_interrupt_during_a_step_loses_nothing(chat, generator, monkeypatch, is_trial):
    """Trial steps come before a model's first batch."""
    shared = generator()
    assert is_trial or shared.steps._decoder.shares_steps
    stream, other = iter(shared.start(letters(50), max_tokens=20, **ENDLESS)), begun(shared, "xyz")
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            list(stream)
    [again], [expected] = finished(shared, letters(50)), finished(chat._generator, letters(50))
    assert (again.cached_tokens, tokens_of(again)) == (49, tokens_of(expected))
    assert tokens_of(other) == tokens_of(finished(chat._generator, "xyz", tokens=20)[0])


def test_an_interrupt_at_any_line_leaves_no_hang_and_no_wrong_text(chat, generator):
    shared, prompts = generator(), ["ab" * 10, "ab" * 10 + "c", "x"]
    expected = [tokens_of(one) for one in finished(chat._generator, *prompts, tokens=3)]

    def trace(frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if os.path.basename(place[0]) not in ("scheduler.py", "batch.py", "generation.py"):
            return None
        if event == "line" and place not in seen:
            seen.add(place)
            interrupt()
        return trace

    seen, before, was_interrupted = set(), sys.gettrace(), True
    while was_interrupted:
        made = [begun(shared, prompt, 3) for prompt in prompts]
        sys.settrace(trace)
        try:
            shared.steps.run_until(lambda: shared.steps.is_idle)
            was_interrupted = False
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        shared.steps.run_until(lambda: shared.steps.is_idle)
        for generation, tokens in zip(made, expected, strict=True):
            assert generation.is_over
            assert "interrupted" in str(generation.error) or tokens_of(generation) == tokens
    assert len(seen) > 100


def test_a_token_that_the_model_lacks_fails_only_its_own_text(chat, generator):
    shared = generator()
    ids, good = shared.prompt_ids("abcd"), begun(shared, "abcd")
    one_round(shared)
    with pytest.raises(fbmodel.ExecutionError, match="failed on these inputs"):
        list(shared.tokens([*ids, 10**6], 5))
    shared.steps.run_until(lambda: good.is_over)
    assert (good.error, tokens_of(good)) == (None, tokens_of(finished(chat._generator, "abcd", tokens=20)[0]))


def test_a_model_that_counts_padding_as_positions_gives_the_same_beside_others():
    model = fbmodel.load(CHAT).model
    method = model.module.methods["forward"]
    ones = [
        make_node("Equal", ["attention_mask"] * 2, "true"),
        make_node("Cast", ["true"], "ones", to=fbmodel.DType.INT64.onnx),
    ]
    nodes = [
        node._replace(inputs=("ones", node.inputs[1])) if node.op_type == "CumSum" else node
        for node in method.graph.nodes
    ]
    graph = method.graph.replace(nodes=[*ones, *nodes])
    model.module["forward"] = fbmodel.Method(graph, method.defaults, method.output_structure, method.state)
    shared, prompts = TextModel(model, threads=1, prompt_cache=0)._generator, ["a", letters(30)]
    alone = [tokens_of(finished(shared, prompt, tokens=30)[0]) for prompt in prompts]
    assert [tokens_of(one) for one in finished(shared, *prompts, tokens=30)] == alone


def test_a_stream_that_is_collected_while_another_model_makes_room(generator, monkeypatch):
    first = generator(prompt_cache=200)
    second = generator(memory=(memory := memory_of(first)))
    finished(second, letters(50))
    dropped = first.start(letters(50, 1), max_tokens=9, **ENDLESS).stream()
    next(dropped)
    monkeypatch.setattr(
        CachedText, "touch", lambda cached, touch=CachedText.touch: dropped.close() or touch(cached)
    )
    [again] = finished(second, letters(50))
    assert (again.error, again.cached_tokens, first.steps.is_idle) == (None, 49, True)
    assert memory.used <= memory.prompt_cache


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_that_was_forked_during_another_threads_round_generates(python):
    script = f"""
        import os, signal, threading, fbmodel.text
        from fbmodel.text.stepping import prompt_cache

        chat = fbmodel.text.TextModel({str(CHAT)!r}, threads=1, prompt_cache=1 << 20)
        expected, parts = chat.generate("abc", 9), prompt_cache._parts
        is_inside, may_go = threading.Event(), threading.Event()
        prompt_cache._parts = lambda *given: (is_inside.set(), may_go.wait(), parts(*given))[-1]
        threading.Thread(target=chat.generate, args=("x", 9)).start()
        is_inside.wait()
        prompt_cache._parts = parts
        if not os.fork():
            signal.alarm(30)
            os._exit(chat.generate("abc", 9) != expected)
        may_go.set()
        print(os.wait()[1])
    """
    assert python(script) == "0"
