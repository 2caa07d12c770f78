import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from common import batching, compiled
from common.models import programs

LENGTHS = st.lists(st.integers(1, 30), min_size=1, max_size=40)


def padded_total(lengths, buckets):
    return sum(min(size for size in buckets if size >= length) for length in lengths)


@given(LENGTHS, st.integers(1, 3))
def test_buckets_are_as_good_as_an_exhaustive_search(lengths, count):
    smaller = sorted(set(lengths))[:-1]
    choices = itertools.combinations(smaller, min(count - 1, len(smaller)))
    best = min(padded_total(lengths, [*choice, max(lengths)]) for choice in choices)
    buckets = batching.choose_buckets(lengths, count)
    assert len(buckets) <= count
    assert padded_total(lengths, buckets) == best


@given(LENGTHS, st.integers(1, 4), st.integers(1, 9), st.integers(0, 99))
def test_each_pass_holds_every_row_once_and_cuts_none(lengths, count, batch_size, seed):
    buckets = batching.choose_buckets(lengths, count, multiple=4)
    plan = batching.shuffled_passes(lengths, buckets, batch_size, seed)
    for _ in range(2):
        batches = list(itertools.islice(plan, -(-len(lengths) // batch_size)))
        assert sorted(np.concatenate([b.rows for b in batches])) == list(range(len(lengths)))
        assert all(lengths[row] <= batch.length for batch in batches for row in batch.rows)


def test_the_order_depends_on_the_seed_and_the_pass():
    def orders(seed):
        plan = batching.shuffled_passes([1] * 20, [1], 20, seed)
        return [next(plan).rows.tolist() for _ in range(2)]

    assert orders(0) == orders(0) != orders(1)
    assert orders(0)[0] != orders(0)[1]


def test_padding_share_counts_filler_rows():
    assert batching.padding_share([2, 4, 4], [4], batch_size=2) == 1 - 10 / 16


def test_the_short_batch_has_the_cheapest_bucket():
    plan = batching.one_pass([9, 9, 2, 2, 2], [2, 9], batch_size=2)
    assert [(b.length, b.rows.tolist()) for b in plan] == [(2, [2]), (2, [3, 4]), (9, [0, 1])]


def test_twenty_lengths_in_three_buckets_compile_three_times():
    import keras

    lengths, traced = np.arange(1, 21), []
    run = compiled.function(keras.Sequential(), lambda x: traced.append(x.shape) or x)
    plan = batching.shuffled_passes(lengths, batching.choose_buckets(lengths, 3), 2, seed=0)
    for batch in itertools.islice(plan, 40):
        run(batching.pad([np.ones(lengths[row]) for row in batch.rows], (2, batch.length), "f"))
    assert len(traced) == 3


def test_a_bucket_is_added_only_if_it_saves_more_than_its_compiling_costs():
    lengths = [10] * 50 + [60] * 25 + [100] * 25  # Padded: 10,000, then 5,500, then 4,500.

    def chosen(share, count=0):
        return batching.choose_buckets(lengths, batching.Budget(count, share))

    assert [chosen(share) for share in (0.46, 0.44, 0.19, 0.18)] == [
        *([100], [10, 100], [10, 100], [10, 60, 100])
    ]
    assert chosen(0.46, count=3) == batching.choose_buckets(lengths, 0) == [10, 60, 100]


def test_later_batches_are_started_before_one_is_read():
    events = []

    def start(item):
        events.append(f"start {item}")
        return lambda: events.append(f"read {item}") or -item

    assert list(programs.in_flight(start, range(4))) == [(item, -item) for item in range(4)]
    assert ", ".join(events) == "start 0, start 1, start 2, read 0, start 3, read 1, read 2, read 3"
