"""The order of turns at the cores, with runs that take made-up time."""

import heapq
import itertools
import math
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from fbmodel.serving import fair_share
from fbmodel.serving.fair_share import LONGEST_GAP, LONGEST_TURN, CoreScheduler, CpuAccount, FairQueue

SECONDS = 6


class Model:
    """Each client asks for a run, and for the next when `gap` has passed after it."""

    def __init__(self, run, gap, clients=1, start=0, until=math.inf):
        self.run, self.gap, self.clients, self.start, self.until = run, gap, clients, start, until
        self.account, self.waits = CpuAccount(None), []
        self.account.usual_run = min(run, LONGEST_TURN)

    @property
    def kept(self):
        """Of the rate that it has alone."""
        return len(self.waits) / (self.clients * (SECONDS - self.start) / (self.run + self.gap))


def play(*models, places=1):
    """Gives the most models that ran at once."""
    fair_queue, order, events, most, now = FairQueue(places), itertools.count(), [], 0, 0

    def at(time, action):
        heapq.heappush(events, (time, next(order), action))

    def ask(model):
        def end():
            fair_queue.end(turn, now)
            if now < model.until:
                at(now + model.gap, lambda: ask(model))

        turn, asked = fair_queue.ask(model.account, now), now
        turn.wake = lambda: (model.waits.append(now - asked), at(now + model.run, end))

    for model in models:
        for _ in range(model.clients):
            at(model.start, lambda model=model: ask(model))
    again = math.inf
    while (now := min(events[0][0], again)) < SECONDS:
        if events[0][0] == now:
            heapq.heappop(events)[2]()
        again = fair_queue.advance(now)
        most = max(most, sum(bool(model.account.running) for model in models))
    return most


@pytest.mark.parametrize("step", [0.014, 0.04, 0.09])
@pytest.mark.parametrize(("run", "gap"), [(0.004, 0.001), (0.004, 0.01), (0.03, 0.0005)])
def test_an_embedder_and_generations_each_keep_about_half(step, run, gap):
    assert play(generator := Model(step, 0.001), embedder := Model(run, gap)) == 1
    assert min(embedder.kept, generator.kept) > 0.43
    assert max(embedder.waits) <= max(step, run) + step + 0.002


def test_many_runs_of_one_model_get_it_no_more_of_the_time():
    assert play(generator := Model(0.02, 0.001), Model(0.01, 0.001, clients=8)) == 1
    assert 0.43 < generator.kept < 0.55


def test_a_model_that_is_alone_never_waits():
    play(model := Model(0.02, 0.001, clients=8))
    assert set(model.waits) == {0}


def test_a_rare_request_waits_for_one_step_and_the_cores_do_not_wait_for_it():
    play(generator := Model(0.02, 0.001), rare := Model(0.004, 3 * LONGEST_GAP))
    assert max(rare.waits) <= 0.0201
    assert max(generator.waits) <= 0.0041


def test_models_of_short_runs_fill_each_others_gaps():
    play(*(models := [Model(0.002, 0.003), Model(0.002, 0.003)]))
    assert min(model.kept for model in models) > 0.99


def test_a_run_without_end_holds_the_others_up_once():
    play(Model(math.inf, 0, clients=4), other := Model(0.004, 0.001, start=0.01))
    assert other.waits[0] <= LONGEST_TURN
    assert set(other.waits[1:]) == {0}


def test_time_alone_is_neither_owed_nor_saved_up():
    early, late = Model(0.02, 0.001), Model(0.02, 0.001, start=SECONDS / 2)
    play(early, late)
    assert max(early.waits + late.waits) < 0.05


def test_models_run_side_by_side_where_there_are_cores_for_all():
    models = [Model(0.02, 0.001), Model(0.004, 0.001)]
    assert play(*models, places=2) == 2
    assert {wait for model in models for wait in model.waits} == {0}
    assert play(*(models := [Model(0.02, 0.001) for _ in range(4)]), places=2) == 2
    assert min(model.kept for model in models) > 0.47


def test_threads_of_different_models_never_run_together_and_all_get_their_turns(monkeypatch):
    monkeypatch.setattr(fair_share, "LONGEST_TURN", 600)
    monkeypatch.setattr(fair_share, "SHORTEST_TURN", 0)
    cores, inside = CoreScheduler(1), []

    def run(account):
        inside.append(account)
        threading.Event().wait(0.0002)
        together = set(inside)
        inside.remove(account)
        return together == {account}

    def client(account):
        return all(account.in_turn(lambda: run(account)) for _ in range(50))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(client, [CpuAccount(cores) for _ in range(3)] * 2))


def test_a_thread_goes_on_beside_a_run_that_is_stuck():
    cores = CoreScheduler(1)
    stuck = cores.wait_for_turn(CpuAccount(cores))
    assert cores.wait_for_turn(CpuAccount(cores)).began >= stuck.began + LONGEST_TURN


def test_a_model_knows_for_a_while_that_it_held_another_up(monkeypatch):
    clock = [0]
    monkeypatch.setattr(fair_share, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(fair_share, "SHORTEST_TURN", 0)
    slow, other = CpuAccount(cores := CoreScheduler(1)), CpuAccount(cores)

    def long_run():
        assert not slow.is_contended
        waiting = pool.submit(other.in_turn, int)
        while not other.waiting:
            threading.Event().wait(0.001)
        clock[0] += 5
        return waiting

    with ThreadPoolExecutor(1) as pool:
        slow.in_turn(long_run).result()
    assert (slow.last_run, slow.is_contended) == (5, True)
    clock[0] += 2
    assert not slow.is_contended
