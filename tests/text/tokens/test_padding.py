import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import runtime
from common.text import encoding, survey, t5_pretrained
from common.text.tokens import padding
from tests.text import helpers

SIZES = st.lists(st.tuples(st.integers(1, 300), st.integers(1, 90)), min_size=1, max_size=60)


def choose(sizes, count):
    rows = Counter(padding.Shape(*map(padding.rounded, size)) for size in sizes)
    return padding.choose(rows, sum(map(sum, sizes)), count)


def padded_total(sizes, shapes):
    return sum(min(a + b for a, b in shapes if a >= x and b >= y) for x, y in sizes)


@given(SIZES, st.integers(0, 5), st.integers(1, 9))
def test_every_row_is_in_one_batch_that_holds_it(sizes, count, batch_size):
    shapes = choose(sizes, count)
    rows = [SimpleNamespace(tokens=[0] * x, targets=[0] * y) for x, y in sizes]
    plan = padding.plan([(len(r.tokens), len(r.targets)) for r in rows], shapes, batch_size)
    assert len(shapes) == len(set(shapes)) <= (count or 8)
    assert len(plan) == -(-len(sizes) // batch_size)
    assert sorted(row for _, places in plan for row in places) == list(range(len(sizes)))
    for shape, places in plan:
        assert shape in shapes
        assert all(sizes[r][0] <= shape.tokens and sizes[r][1] <= shape.targets for r in places)


@given(st.lists(st.tuples(*[st.sampled_from([2, 4, 10, 16, 40])] * 2), min_size=1, max_size=30))
def test_two_shapes_are_as_good_as_an_exhaustive_search(sizes):
    largest = tuple(map(max, zip(*sizes, strict=True)))
    others = itertools.product(range(1, largest[0] + 1), range(1, largest[1] + 1))
    best = min(padded_total(sizes, [other, largest]) for other in others)
    assert padded_total(sizes, choose(sizes, 2)) == best


def test_one_long_target_does_not_pad_the_others():
    assert choose([(64, 4)] * 99 + [(64, 512)], 0) == [(64, 4), (64, 512)]


@pytest.mark.parametrize(
    ("on_cpu", "pairs", "training", "asked", "count"),
    # A second shape saves 54 tokens a pair, and a CPU wants 3,000.
    [
        (True, 55, False, 0, 1),
        (True, 56, False, 0, 2),
        (False, 56, False, 0, 1),
        (False, 1, False, 2, 2),
        (False, 1, True, 0, 2),
    ],
)
def test_a_small_set_is_scored_in_one_shape(
    tmp_path, monkeypatch, on_cpu, pairs, training, asked, count
):
    monkeypatch.setattr(runtime, "on_cpu", lambda: on_cpu)
    data = helpers.pairs(tmp_path, [("a" * 7, "b"), ("a" * 63, "b")] * pairs)
    tiny = t5_pretrained.open_checkpoint("tiny")
    encode = encoding.for_t5(tiny.tokenizer, tiny.config, 64, 8)
    assert len(survey.of(data, encode, training=training).shapes(asked)) == count
