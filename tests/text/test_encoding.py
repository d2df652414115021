"""Which texts an encoder runs together."""

import itertools
import random

from fbmodel.text.encoding import _RUN_TOKENS, BATCH_TOKENS, _cheapest_cuts, _runs, batched_rows


def cost(lengths, cuts):
    return sum(
        (end - start) * lengths[start] + _RUN_TOKENS * _runs(end - start, lengths[start])
        for start, end in itertools.pairwise(cuts)
    )


def test_no_other_cuts_between_lengths_cost_less():
    draw = random.Random(0)
    for least, spread, most_alike in itertools.product([1, 40, 500, 1020], [7, 20, 200], [1, 2, 5, 300]):
        sizes = sorted(draw.sample(range(least, least + spread), 7), reverse=True)
        lengths = [size for size in sizes for _ in range(draw.randint(1, most_alike))]
        places = [lengths.index(size) for size in sizes[1:]]
        every = (cuts for count in range(7) for cuts in itertools.combinations(places, count))
        cheapest = min(cost(lengths, [0, *cuts, len(lengths)]) for cuts in every)
        assert cost(lengths, _cheapest_cuts(lengths)) == cheapest


def test_many_texts_whose_lengths_differ_by_little_each_run_once_with_their_kind():
    draw = random.Random(0)
    lengths, kinds = draw.choices(range(20, 60), k=4096), draw.choices([1, 2], k=4096)
    batches = list(batched_rows(lengths, kinds))
    assert sorted(itertools.chain(*batches)) == list(range(4096))
    for batch in batches:
        assert len({kinds[row] for row in batch}) == 1
        assert lengths[batch[0]] == max(lengths[row] for row in batch) <= BATCH_TOKENS / len(batch)
    assert sum(len(batch) * lengths[batch[0]] for batch in batches) < 1.01 * sum(lengths)
