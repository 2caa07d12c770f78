import itertools

import numpy as np

from common.training import feeding, pace


def batch(lengths, width, target_lengths, target_width):
    inputs = {"tokens": np.zeros((2, width)), "num_tokens": np.array(lengths)}
    return inputs, None, np.arange(target_width) < np.array(target_lengths)[:, None]


def test_the_throughput_by_hand_with_the_targets_padding():
    short, other = batch([4, 2], 4, [2, 1], 2), batch([4, 0], 4, [4, 0], 4)
    meter = feeding.ThroughputMeter(("tokens", "num_tokens"), account := pace.Pace(), lambda: False)
    with meter.measuring([short, other, short, other]) as stream:
        for _ in stream:
            meter.step_took(1)
    account.add("train", 4)
    # 9 of 12 places are real in one batch, and 8 of 16 in the other.
    assert str(meter) == "Trained on 1.5 rows a second. Padding was 39% of the batches."


def test_waiting_counts_only_while_the_devices_are_idle(monkeypatch):
    idle = iter([True, False, True])
    meter = feeding.ThroughputMeter(None, account := pace.Pace(), lambda: next(idle))
    with (
        monkeypatch.context() as patch,
        meter.measuring([batch([1, 1], 1, [1, 1], 1)] * 3) as given,
    ):
        patch.setattr(feeding, "time", type("", (), {"monotonic": itertools.count().__next__}))
        assert len(list(given)) == 3
    assert account.seconds("input_wait") == 2
