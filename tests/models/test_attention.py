from functools import partial

import numpy as np
import pytest
from keras import ops

from common.models import attention, layers


@pytest.mark.both_backends
def test_steps_with_a_cache_equal_the_whole_with_rotary_positions_and_grouped_heads():
    norm, chance = partial(layers.RMSNorm, epsilon=1e-6), np.random.default_rng(0)
    sizes = {"width": 10, "heads": 6, "key_heads": 2, "head_size": 4}
    layer = attention.Attention("attention", norm, **sizes, norms_heads=True, for_cpu=True)
    for weight in layer.weights:
        weight.assign(chance.normal(size=weight.shape))
    hidden = ops.convert_to_tensor(chance.normal(size=(3, 5, 10)), "float32")
    bias = attention.bias_of(attention.offsets(5) <= 0)
    angles = attention.rotary_angles(attention.rotary_frequencies(4, 10), 5)
    whole, cache = layer(hidden, bias, angles), (ops.zeros((3, 2, 5, 4)),) * 2
    for position in range(5):
        here = slice(position, position + 1)
        output, cache = layer.step(hidden[:, here], bias[here], cache, position, angles[here])
        np.testing.assert_allclose(output, whole[:, here], atol=1e-4)
