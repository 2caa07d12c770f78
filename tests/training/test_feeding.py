import numpy as np

from common.training import feeding


def batch(lengths, width, target_lengths, target_width):
    inputs = {"tokens": np.zeros((2, width)), "num_tokens": np.array(lengths)}
    return inputs, None, np.arange(target_width) < np.array(target_lengths)[:, None]


def test_the_pace_by_hand_with_targets_padding_and_compilations_apart():
    short, other = batch([4, 2], 4, [2, 1], 2), batch([4, 0], 4, [4, 0], 4)
    meter = feeding.ThroughputMeter(("tokens", "num_tokens"))
    with meter.measuring([short, other, short, other]) as stream:
        for _, seconds in zip(stream, [30, 40, 1, 1], strict=True):
            meter.step_took(seconds)
    # 9 of 12 places are real in one batch, and 8 of 16 in the other.
    assert "Trained on 1.5 rows a second" in str(meter)
    assert "Padding was 39% of the batches" in str(meter) and "took 70 s" in str(meter)
