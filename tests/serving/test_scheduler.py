"""Queues and batches. Gathered requests arrive at once: the first runs, and the others are a batch."""

import asyncio
import shutil
import threading
import time

import numpy as np
import pytest

import fbmodel
from fbmodel.serving import ModelStore, batching, splitting, stats
from fbmodel.serving.limits import ServingLimits
from fbmodel.serving.model_queue import QueueFull, Work
from fbmodel.serving.scheduler import Scheduler
from fbmodel.serving.served import Auto
from fbmodel.text import TextModel
from fbmodel.text.preprocessing import Prompt
from tests.serving.models import BUILT, ENDLESS, WIDTH, save_looping, save_onnx_text, save_scaling, turns
from tests.serving.tasks import GOLDEN
from tests.support import optional

for package in ("onnxruntime", "tokenizers"):
    optional(package)

TEXTS = ["a", "Hello there", "größe " * 5, "", "x" * 500, "the same", "the same"]


@pytest.fixture
def folder(tmp_path):
    save_looping(tmp_path / "loop.fbm")
    save_scaling(tmp_path / "double.fbm", 2)
    for name, path in BUILT.items():
        shutil.copy(path, tmp_path / f"{name}.fbm")
    return tmp_path


def gathered(folder, name, calls, part="forward", timeouts=None, **limits):
    """What each `call(ticket)` gave or raised, and the number of runs that succeeded."""

    async def main():
        scheduler = Scheduler(ModelStore(folder, threads=1), ServingLimits(**limits), stats.WorkerStats())
        await scheduler.model(name, part)

        async def ask(call, timeout):
            async with scheduler.admit(name, part, 0, timeout) as admitted:
                return await call(admitted)

        asked = map(ask, calls, timeouts or [None] * len(calls))
        results = await asyncio.gather(*asked, return_exceptions=True)
        return results, scheduler.stats.read()[name][stats.BATCH.buckets].sum()

    return asyncio.run(main())


def ran(folder, name, requests, **options):
    def call(inputs):
        return lambda admitted: splitting.run_tensors(admitted, inputs)

    return gathered(folder, name, list(map(call, requests)), **options)


def assert_as_single(path, requests, results):
    single = fbmodel.load(path).graph_compile(threads=1)
    for inputs, outputs in zip(requests, results, strict=True):
        for name, expected in single.run(inputs).items():
            np.testing.assert_allclose(outputs[name], expected, rtol=0, atol=1e-5, strict=True)


def tokens(*lengths, width=None, seed=0):
    mask = (np.arange(width or max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {
        "input_ids": np.random.default_rng(seed).integers(3, 90, mask.shape) * mask,
        "attention_mask": mask,
    }


@pytest.mark.parametrize(
    ("limits", "runs"),
    [
        ({}, 9),
        ({"batch": ["dou*"]}, 2),
        ({"batch": ["double"], "max_batch": 6}, 4),
        ({"batch": ["*"], "max_batch": 1}, 9),
    ],
)
def test_a_model_is_batched_only_if_it_is_named(folder, limits, runs):
    requests = [{"x": np.full((2, WIDTH), number, np.float32)} for number in range(9)]
    results, made = ran(folder, "double", requests, **limits)
    assert_as_single(folder / "double.fbm", requests, results)
    assert made == runs


@pytest.mark.parametrize("name", ["embedder", "ranker"])
def test_a_built_model_is_batched_unasked_whatever_the_lengths(folder, name):
    requests = [
        tokens(5),
        tokens(1),
        tokens(30, 4, seed=1),
        tokens(7, width=20),
        tokens(29, seed=2),
        tokens(6),
    ]
    results, runs = ran(folder, name, requests)
    assert_as_single(folder / f"{name}.fbm", requests, results)
    assert runs == 2


@pytest.mark.parametrize("name", ["entities", "questions"])
def test_tensors_for_a_span_model_are_stacked_by_shape_and_parted(folder, name):
    def typed(*lengths, **options):
        inputs = tokens(*lengths, **options)
        inputs["input_ids"] %= 60
        return inputs | {"token_type_ids": np.zeros_like(inputs["input_ids"])}

    shutil.copy(GOLDEN[name], folder / "m.fbm")
    requests = [typed(5), typed(9), typed(9, 4, seed=1), typed(6), typed(2, width=9)]
    for asked, runs in ((requests, 3), ([typed(*[64] * 65)], 2)):
        results, made = ran(folder, "m", asked)
        assert_as_single(GOLDEN[name], asked, results)
        assert made == runs
    # Its own longest text is always allowed.
    longest = [typed(fbmodel.load(GOLDEN[name]).metadata["text.max_length"])]
    assert_as_single(GOLDEN[name], longest, ran(folder, "m", longest, max_run_tokens=8)[0])


def test_padding_that_is_not_the_tokenizers_own_is_left_as_it_is(folder):
    on_the_left = {name: array[:, ::-1].copy() for name, array in tokens(3, width=8).items()}
    other_filler = tokens(3, width=8) | {"input_ids": tokens(8)["input_ids"]}
    requests = [tokens(4), on_the_left, other_filler, on_the_left]
    results, runs = ran(folder, "embedder", requests)
    assert_as_single(folder / "embedder.fbm", requests, results)
    assert runs == 4


def test_texts_of_many_requests_share_runs_and_keep_their_order_and_prompt(folder):
    asked = [([text], "") for text in TEXTS] + [(TEXTS, "q: "), (TEXTS * 30, "")]
    calls = [
        lambda admitted, a=a: batching.embedded(admitted, a[0], Prompt(a[1], is_plain=True)) for a in asked
    ]
    results, runs = gathered(folder, "embedder", calls, Auto.TASK_MODEL)
    single = TextModel(folder / "embedder.fbm", threads=1)
    for (texts, prompt), rows in zip(asked, results, strict=True):
        expected = [single.embed(text, prompt=prompt) for text in texts]
        np.testing.assert_allclose(rows.values, expected, rtol=0, atol=1e-5)
        assert rows.tokens == [len(single._tokenizer.batch([prompt + text])[0]) for text in texts]
    assert 4 < runs < len(asked)


def test_a_bad_request_fails_alone(folder):
    results, runs = ran(folder, "loop", [turns(n) for n in (1, 2, 3, -5, 4, 5, 6, 7, 8)], batch=["loop"])
    assert isinstance(results.pop(3), fbmodel.ExecutionError)
    assert [outputs["y"].item() for outputs in results] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert runs < 8


def test_an_endless_request_holds_its_neighbours_only_until_its_deadline(folder):
    requests = [turns(1), turns(2), turns(ENDLESS), turns(3)]
    results, _ = ran(folder, "loop", requests, timeouts=[None, None, 0.5, None], batch=["loop"])
    assert isinstance(results.pop(2), TimeoutError)
    assert [outputs["y"].item() for outputs in results] == [1, 2, 3]


@pytest.mark.parametrize(
    ("output", "nodes", "reason"),
    [
        ("float[n, 4] y", "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "one scale"),
        ("float[1, 4] y", "zero = Constant <value_ints = [0]> () y = ReduceSum(x, zero)", "is not open"),
        ("float[m, 4] y", "y = Concat <axis = 0> (x, x)", "a row for each row"),
    ],
)
def test_a_named_model_that_would_mix_its_requests_is_not_batched(folder, caplog, output, nodes, reason):
    save_onnx_text(folder / "mixing.fbm", f"mixing (float[n, 4] x) => ({output}) {{ {nodes} }}")
    requests = [{"x": np.array([[0.1, 0.37, -0.2, 1]], np.float32) * 10**n} for n in range(4)]
    assert_as_single(folder / "mixing.fbm", requests, ran(folder, "mixing", requests, batch=["*"])[0])
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize(
    ("output", "nodes", "batch", "runs"),
    [
        ("float[n, m] y", "y = Softmax(f)", ["*"], 3),
        ("float[n, m] y", "y = Softmax <axis = 0> (f)", [], 1),
        ("float[n, m] y", "q, s, z = DynamicQuantizeLinear(f) y = DequantizeLinear(q, s, z)", ["*"], 1),
        ("float[k, m] y", "y = Concat <axis = 0> (f, f)", ["*"], 2),
        ("float[n, k] y", "t = Transpose(f) p = MatMul(f, t) y = Sign(p)", ["*"], 4),
    ],
)
def test_a_large_request_is_parted_only_where_its_rows_are_independent(folder, output, nodes, batch, runs):
    save_onnx_text(folder / "m.fbm", f"m (int64[n, m] x) => ({output}) {{ f = Cast <to = 1> (x) {nodes} }}")
    requests = [{"x": np.arange(10_000).reshape(10, 1000)}]
    results, made = ran(folder, "m", requests, batch=batch)
    assert_as_single(folder / "m.fbm", requests, results)
    assert made == runs


def test_large_requests_are_not_joined_into_a_larger_one(folder):
    requests = [{"x": np.ones((2, 1 << 20), np.float32)}] * 7
    save_onnx_text(folder / "any.fbm", "any (float[n, m] x) => (float[n, m] y) { y = Neg(x) }")
    assert ran(folder, "any", requests, batch=["any"])[1] == 4


def test_an_answer_in_parts_that_will_be_too_large_ends_after_the_first(folder):
    [error], runs = ran(folder, "embedder", [tokens(*[30] * 3000)], max_response_size=50_000)
    assert (type(error), runs) == (fbmodel.LimitError, 1)


def test_only_requests_of_one_shape_are_stacked(folder):
    save_onnx_text(folder / "any.fbm", "any (float[n, m] x) => (float[n, m] y) { y = Softmax(x) }")
    requests = [{"x": np.ones((1, 2 + number % 2), np.float32)} for number in range(9)]
    results, runs = ran(folder, "any", requests, batch=["any"])
    assert_as_single(folder / "any.fbm", requests, results)
    assert runs == 3


def test_a_request_that_cannot_end_in_time_gives_its_turn_to_one_that_can(folder):
    started = []

    def slow(items):
        started.extend(items)
        time.sleep(1)
        return items

    calls = [lambda admitted, n=n: admitted.run(Work(slow, n, size=1)) for n in range(3)]
    results, _ = gathered(folder, "double", calls, timeouts=[None, 2, None], max_runs=1)
    assert (started, type(results[1])) == ([0, 2], TimeoutError)


def test_a_request_is_refused_at_once_if_the_queue_would_outlast_its_deadline(folder):
    def slow(items):
        time.sleep(0.2)
        return items

    async def main():
        scheduler = Scheduler(ModelStore(folder), ServingLimits(max_runs=1), stats.WorkerStats())

        async def ask(timeout):
            async with scheduler.admit("double", "forward", 0, timeout) as admitted:
                return await admitted.run(Work(slow, "answered", size=1))

        await ask(None)
        return await asyncio.gather(*map(ask, [None] * 4 + [0.5, 600]), return_exceptions=True)

    *_, hurried, patient = asyncio.run(main())
    assert (type(hurried), patient) == (QueueFull, "answered")


def test_short_requests_are_not_judged_by_the_time_of_long_ones(folder):
    def sleep(sizes):
        time.sleep(sum(sizes) / 5000)
        return sizes

    async def main():
        scheduler = Scheduler(ModelStore(folder), ServingLimits(), stats.WorkerStats())

        async def ask(size, timeout):
            async with scheduler.admit("double", "forward", 0, timeout) as admitted:
                return await admitted.run(Work(sleep, size, size=size, batch_key="text"))

        await asyncio.gather(*(ask(1000, None) for _ in range(3)))
        return await asyncio.gather(*(ask(1, 5) for _ in range(60)))

    assert asyncio.run(main()) == [1] * 60


def test_a_batch_that_is_stuck_lets_the_next_one_start(folder):
    released = threading.Event()
    works = (
        Work(lambda _: [released.wait(60)], None, batch_key=1),
        Work(lambda _: [released.set()], None, batch_key=2),
    )
    calls = [lambda admitted, work=work: admitted.run(work) for work in works]
    assert gathered(folder, "double", calls)[0] == [True, None]


def test_no_more_runs_go_on_at_once_than_are_allowed(folder):
    three, active, most = threading.Barrier(3, timeout=60), set(), []

    def meet(items):
        active.update(items)
        three.wait()
        most.append(len(active))
        three.wait()
        active.difference_update(items)
        return items

    calls = [lambda admitted, n=n: admitted.run(Work(meet, n)) for n in range(9)]
    assert gathered(folder, "double", calls, max_runs=3)[0] == list(range(9))
    assert set(most) == {3}
