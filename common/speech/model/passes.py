"""Take a batch of audio in more passes than were asked for, where its length calls for that."""

from typing import Any

from common.models import architecture, backends


class SpeechModel(architecture.Architecture):
    """A model of `audio` that accumulates gradients by itself. The update stays the same."""

    padded = "audio", "num_samples"
    _asked_passes, _length_passes = 1, 1

    def rows_in_a_pass(self, rows: int, num_samples: int) -> int:
        """Return how many of a device's `rows` to take at once. It must divide them."""
        raise NotImplementedError

    @property
    def accumulation_steps(self) -> int:
        """The passes that `compile` was given, or more while a batch of long rows is traced."""
        return self._asked_passes * self._length_passes

    @accumulation_steps.setter
    def accumulation_steps(self, passes: int) -> None:
        self._asked_passes = passes

    def length_passes(self, inputs: Any, passes: int) -> int:
        """Return by how much the length of a batch's rows multiplies the `passes` that it takes."""
        rows, num_samples = inputs["audio"].shape
        if not (rows and num_samples):  # On TensorFlow, Keras's own `fit` may leave them unknown.
            return 1
        # JAX is given the rows of all devices, and each of TensorFlow's replicas its own.
        rows = max(rows // (passes * backends.jax_devices()), 1)
        return rows // self.rows_in_a_pass(rows, num_samples)

    def train_step(self, *arguments: Any) -> Any:
        """Make one update from one batch."""
        self._length_passes = self.length_passes(arguments[-1][0], self._asked_passes)
        try:
            return super().train_step(*arguments)
        finally:
            self._length_passes = 1


def largest_divisor(rows: int, most: int) -> int:
    """Return the largest count of up to `most` that divides `rows`, and at least 1."""
    return next((count for count in range(min(rows, most), 0, -1) if rows % count == 0), 1)
