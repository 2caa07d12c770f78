import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

from common.models import randomness
from common.speech import metrics
from common.speech.model import ctc, spec_augment


def loss(logits, num_frames, labels, blank_id):
    padded = np.array([[*labels, *[0] * (3 - len(labels))]], "int32")
    lengths = np.array([[num_frames], [len(labels)]], "int32")
    logits = logits[None].astype("float32")
    return float(ctc.loss(logits, lengths[0], padded, lengths[1], blank_id=blank_id)[0])


@pytest.mark.both_backends
@pytest.mark.parametrize("blank_id", [0, 1])
def test_two_uniform_frames(blank_id):
    assert loss(np.zeros((2, 2)), 2, [1 - blank_id], blank_id) == pytest.approx(0.28768, abs=1e-5)


@pytest.mark.both_backends
@settings(max_examples=12)
@given(st.integers(0, 2), st.lists(st.integers(1, 2), min_size=1, max_size=3), st.integers(0, 9))
def test_loss_sums_every_alignment_and_ignores_nan_padding(blank_id, offsets, seed):
    labels = [(blank_id + offset) % 3 for offset in offsets]
    logits = np.random.default_rng(seed).normal(size=(7, 3))
    logits[5:] = np.nan
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    total = sum(
        np.prod(shares[range(5), path])
        for path in itertools.product(range(3), repeat=5)
        if ctc.collapse(path, blank_id) == labels
    )
    assert loss(logits, 5, labels, blank_id) == pytest.approx(-np.log(total), abs=1e-4)


@given(st.lists(st.integers(1, 2), max_size=4))
def test_frames_needed_is_the_shortest_alignment(labels):
    paths = (path for size in range(8) for path in itertools.product(range(3), repeat=size))
    assert ctc.frames_needed(labels) == len(next(p for p in paths if ctc.collapse(p, 0) == labels))


def test_error_rates_by_hand():
    scores = metrics.score(["a b c", "de"], ["a x c", ""])
    assert scores == {"examples": 2, "wer": 2 / 4, "cer": 3 / 7, "empty_share": 0.5}


@pytest.mark.both_backends
def test_spec_augment_hides_whole_spans_of_real_frames():
    lengths = ops.convert_to_tensor([200] * 300 + [9], "int32")
    hidden = np.array(
        spec_augment.spans(randomness.Key(ops.cast(1, "int32")), lengths, 250, 0.1, 10)
    )
    assert not hidden[:, 200:].any()
    assert not hidden[-1].any()
    assert hidden[:-1, :200].mean() == pytest.approx(0.1, abs=0.02)
    runs = [len(list(run)) for row in hidden for masked, run in itertools.groupby(row) if masked]
    assert min(runs) == 10
