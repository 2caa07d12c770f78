import numpy as np
import pytest
from keras import ops

from common.models import randomness

pytestmark = pytest.mark.both_backends


def key(number):
    return randomness.Key(ops.convert_to_tensor(number, "int32"))


def test_values_equal_murmur_hash_in_plain_integers():
    def expected(position):
        bits = (position * 0x9E3779B9) % 2**32 ^ 12345
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return ((bits ^ bits >> 16) >> 8) / 2**24

    values = ops.convert_to_numpy(randomness.uniform(key(12345), (2, 3, 4)))
    assert values.ravel().tolist() == [expected(position) for position in range(24)]


def test_dropout_has_its_rate_keeps_the_mean_and_repeats_no_pattern():
    source = randomness.KeySource(0)
    first, second = source.draw(True), source.draw(True)
    keys = [first, second, randomness.fold_in(first, 0), randomness.fold_in(first, 1)]
    masks = np.stack([randomness.dropout(ops.ones((400, 250)), 0.25, each) for each in keys])
    np.testing.assert_allclose((masks == 0).mean(axis=(1, 2)), 0.25, atol=0.005)
    np.testing.assert_allclose(masks.mean(axis=(1, 2)), 1, atol=0.01)
    shifted = [np.roll(masks[0], 1, axis) for axis in (0, 1)]
    correlations = np.corrcoef(np.reshape([*masks, *shifted], (6, -1)))
    assert np.abs(correlations - np.eye(6)).max() < 0.015
    assert source.draw(False) is None
