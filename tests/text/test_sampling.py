"""The short cuts through a large vocabulary give what sorting all of it gives."""

import numpy as np
import pytest

from fbmodel.text.sampling import Sampler, largest

SIZE = 5003


def rows():
    draw = np.random.default_rng(0)
    flat = draw.normal(size=SIZE)
    in_one_group = flat + 9 * (np.arange(SIZE) % 1024 == 7) + 9 * (np.arange(SIZE) == SIZE - 1)
    masked = [np.where(draw.random(SIZE) < share, flat, -np.inf) for share in (0.002, 0.7)]
    return np.array([flat, flat * 6, flat.round(), in_one_group, *masked], np.float32)


@pytest.mark.parametrize(("top_k", "top_p"), [(50, 1), (700, 0.9), (0, 1), (0, 0.9), (0, 0.01)])
def test_a_draw_is_that_of_a_plain_sampler(top_k, top_p):
    for logits in rows():
        chances = np.exp(logits.astype(np.float64) / 0.8) * (logits >= np.sort(logits)[-top_k])
        order = np.argsort(-chances, kind="stable")
        if top_p < 1:
            chances[order[np.searchsorted(chances[order].cumsum() / chances.sum(), top_p) + 1 :]] = 0
        sampler = Sampler(np.random.default_rng(1), 0.8, top_k=top_k, top_p=top_p)
        allowed = sampler.allowed(logits)
        assert allowed[np.isfinite(logits[allowed])].tolist() == np.flatnonzero(chances).tolist()
        expected = np.random.default_rng(1).choice(SIZE, 20, p=chances / chances.sum())
        assert [sampler.choose(logits) for _ in expected] == expected.tolist()


@pytest.mark.parametrize("count", [1, 20, 600, SIZE + 1])
def test_the_largest_come_in_order(count):
    for logits in rows():
        assert logits[largest(logits, count)].tolist() == np.sort(logits)[::-1][:count].tolist()
