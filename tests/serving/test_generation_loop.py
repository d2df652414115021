"""How the scheduler runs generations."""

import asyncio
import gc
import itertools
import math
import shutil
import threading
import weakref

import pytest

import fbmodel
from fbmodel.runtime.stopping import run_options
from fbmodel.serving import ModelStore, stats
from fbmodel.serving.fair_share import CpuAccount
from fbmodel.serving.limits import ServingLimits
from fbmodel.serving.model_queue import QueueFull
from fbmodel.serving.scheduler import Scheduler
from fbmodel.serving.served import Auto
from fbmodel.text import TextModel
from fbmodel.text.stepping.decoder import Decoder
from tests.serving.models import BUILT
from tests.support import optional

for package in ("onnxruntime", "tokenizers", "jinja2"):
    optional(package)

SETTINGS = {"eos_token_id": [], "temperature": 0}


class Serving:
    def __init__(self, folder, **limits):
        self.scheduler = Scheduler(
            ModelStore(folder, threads=1), ServingLimits(**limits), stats.WorkerStats()
        )
        self.counters = self.scheduler.stats.of("chat")

    async def ask(self, *prompts, tokens=4, timeout=None, on_output=None):
        async with self.scheduler.admit("chat", Auto.TASK_MODEL, 0, timeout) as admitted:
            start = admitted.model._generator.start
            made = [start(prompt, max_tokens=tokens, **SETTINGS) for prompt in prompts]
            await admitted.generate(made, on_output)
        return made

    def begin(self, *prompts, **options):
        return asyncio.create_task(self.ask(*prompts, **options))

    async def settle(self):
        await until(lambda: self.scheduler._queues["chat"].is_idle)


@pytest.fixture
def serve(tmp_path):
    shutil.copy(BUILT["chat"], tmp_path / "chat.fbm")

    def run(main, **limits):
        async def whole():
            serving = Serving(tmp_path, **limits)
            await serving.scheduler.model("chat", Auto.TASK_MODEL)
            await asyncio.wait_for(main(serving), 60)
            await serving.settle()
            assert serving.counters[stats.DEPTH] == 0

        asyncio.run(whole())

    return run


@pytest.fixture
def held(monkeypatch):
    """A step waits until it is stopped or `released`, `when` that holds for its shape."""

    class Held:
        when, count, stopped, released = lambda rows, tokens: True, 0, 0, threading.Event()

    def step(decoder, store, ids, *others):
        if run_options.get() and Held.when(*ids.shape):
            Held.count += 1
            while not (run_options.get().terminate or Held.released.wait(0.001)):
                pass
            Held.stopped += run_options.get().terminate
        return real(decoder, store, ids, *others)

    real = Decoder.step
    monkeypatch.setattr(Decoder, "step", step)
    yield Held
    Held.released.set()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


def text_of(generation):
    return "".join(piece.text for piece in generation.outputs)


def alone(prompt, tokens=4):
    return TextModel(BUILT["chat"], threads=1, prompt_cache=0).generate(prompt, max_tokens=tokens, **SETTINGS)


def test_a_burst_waits_without_threads_and_counts_in_the_queue(serve, held):
    async def main(serving):
        threads = threading.active_count()
        asked = [serving.begin(f"prompt {n % 2}") for n in range(44)]
        await until(lambda: held.count)
        assert serving.counters[stats.DEPTH] == 40
        assert threading.active_count() <= threads + 1
        held.released.set()
        *answered, refused = await asyncio.gather(*asked, return_exceptions=True)
        assert isinstance(refused, QueueFull)
        assert [text_of(made) for [made] in answered] == ([alone("prompt 0"), alone("prompt 1")] * 22)[:43]
        for kind, column in stats.TOKENS.items():
            assert serving.counters[column] == sum(getattr(made, f"{kind}_tokens") for [made] in answered) > 0

    serve(main, max_runs=3, max_queue=40)


def test_a_request_with_many_prompts_keeps_nobody_out(serve):
    async def main(serving):
        many, one = serving.begin(*["a"] * 40), serving.begin("b")
        await one
        assert not many.done()
        assert {generation.new_tokens for generation in await many} == {4}

    serve(main, max_runs=2)


def test_a_step_that_nobody_wants_is_stopped_and_the_others_go_on(serve, held):
    async def main(serving):
        held.when = lambda rows, tokens: tokens > 20
        staying, leaving = serving.begin("short", tokens=30), serving.begin("long " * 30)
        await until(lambda: held.count)
        leaving.cancel()
        [made] = await staying
        assert (held.stopped, text_of(made)) == (1, alone("short", 30))

    serve(main)


def test_a_shared_step_goes_on_for_those_that_stay(serve, held):
    async def main(serving):
        held.when = lambda rows, tokens: rows == 2
        first, second = (serving.begin(prompt, tokens=200) for prompt in "ab")
        await until(lambda: held.count)
        first.cancel()
        await asyncio.wait([first])
        held.released.set()
        [made] = await second
        assert (held.stopped, text_of(made)) == (0, alone("b", 200))

    serve(main)


def test_a_deadline_stops_a_step_and_what_was_read_is_remembered(serve, held):
    async def main(serving):
        held.when, history = lambda rows, tokens: False, "so far " * 10
        [first] = await serving.ask(history)
        held.when = lambda rows, tokens: tokens > 20
        with pytest.raises(TimeoutError):
            await serving.ask(history + "more " * 10, timeout=0.1)
        await serving.settle()
        held.released.set()
        [again] = await serving.ask(history + "else")
        assert again.cached_tokens >= first.prompt_tokens - 1
        assert text_of(again) == alone(history + "else")

    serve(main)


def test_an_error_of_one_who_listens_ends_only_that_request(serve):
    def refuse():
        raise fbmodel.LimitError("too large")

    async def main(serving):
        asked = serving.ask(*"abc", tokens=500, on_output=refuse), serving.ask("d")
        error, [made] = await asyncio.gather(*asked, return_exceptions=True)
        assert (type(error), text_of(made)) == (fbmodel.LimitError, alone("d"))

    serve(main)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (RuntimeError("Failed to allocate memory"), MemoryError, "--working-memory"),
        (SystemExit("a panic"), fbmodel.ExecutionError, "interrupted"),
    ],
)
def test_a_failed_step_is_explained_and_the_next_request_is_answered(serve, monkeypatch, fault, kind, words):
    def fail(*_):
        raise fault

    async def main(serving):
        with monkeypatch.context() as patch:
            patch.setattr(Decoder, "step", fail)
            with pytest.raises(kind, match=words):
                await serving.ask("a")
        assert text_of(*await serving.ask("a")) == alone("a")

    serve(main)


def test_every_step_takes_a_turn_at_the_cores(serve, monkeypatch):
    taken = []
    monkeypatch.setattr(CpuAccount, "in_turn", lambda account, run: taken.append(account) or run())
    serve(lambda serving: serving.ask("a", tokens=7))
    assert len(taken) == 7


@pytest.mark.parametrize(
    ("is_contended", "seconds", "pieces"),
    [(False, 0.0029, [256]), (True, 0.0029, [32, 20, 20]), (True, 1, [32, 16, 16]), (True, 1e-5, [32, 256])],
)
def test_beside_another_model_a_prompt_is_read_in_pieces_that_fit_a_turn(
    serve, monkeypatch, is_contended, seconds, pieces
):
    read, real, prompt = [], Decoder.step, "a long one " * 30

    async def main(serving):
        def step(decoder, store, ids, *others):
            logits = real(decoder, store, ids, *others)
            read.append(ids.size)
            serving.scheduler._queues["chat"].account.last_run = seconds * ids.size
            return logits

        serving.scheduler._cores.last_wait = math.inf if is_contended else -math.inf
        with monkeypatch.context() as patch:
            patch.setattr(Decoder, "step", step)
            [made] = await serving.ask(prompt)
        assert (read[: len(pieces)], text_of(made)) == (pieces, alone(prompt))

    serve(main)


def test_a_replaced_model_ends_its_generations_and_is_then_let_go(serve, held, tmp_path):
    async def main(serving):
        steps = weakref.ref((await serving.scheduler.model("chat", Auto.TASK_MODEL))._generator.steps)
        old = serving.begin("the same start")
        await until(lambda: held.count)
        model = fbmodel.load(BUILT["chat"]).model
        model.metadata["note"] = "new"
        fbmodel.save(model, tmp_path / "chat.fbm")
        new = serving.begin("the same start")
        await until(lambda: held.count == 2)
        held.released.set()
        assert [made.cached_tokens for [made] in await asyncio.gather(old, new)] == [0, 0]
        del old
        await serving.settle()
        await until(lambda: steps() is None)

    gc.disable()
    try:
        serve(main)
    finally:
        gc.enable()


def test_the_tokens_before_an_error_are_delivered_though_both_arrive_at_once(serve, monkeypatch):
    step, steps, delivered = Decoder.step, itertools.count(), []
    monkeypatch.setattr(Decoder, "step", lambda *given: step(*given) if next(steps) < 2 else 1 / 0)

    async def main(serving):
        async with serving.scheduler.admit("chat", Auto.TASK_MODEL, 0, None) as admitted:
            generation = admitted.model._generator.start("Hello", max_tokens=9, **SETTINGS)

            def hold_the_loop():
                while not generation.is_over:
                    threading.Event().wait(0.001)

            asyncio.get_running_loop().call_soon(hold_the_loop)
            with pytest.raises(ZeroDivisionError):
                await admitted.generate([generation], lambda: delivered.append(len(generation.outputs)))

    serve(main)
    assert delivered == [2]
