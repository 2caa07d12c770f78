"""Hold the steps that the devices have been given, and read their results a few steps late."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from common.runtime import processes

# Their batches wait on the devices, so a pause of the host as long as these steps costs nothing.
AHEAD = 4
_SLOW_STEP_SECONDS = 0.1  # One such step is cover enough, and more would delay the stop button.


class Signals(NamedTuple):
    """What any process may have noticed, and all must act on at the same step."""

    is_late: bool = False
    is_interrupted: bool = False
    is_unsaved: bool = False
    has_failed: bool = False


class _Step(NamedTuple):
    number: int
    rate: float
    loss: Any
    agreed: Callable[[], list[int]]


class InFlight:
    """A queue of steps.

    Attributes:
        agreed: The signals of all processes at the last step that was read.
    """

    def __init__(self) -> None:
        self._steps: deque[_Step] = deque()
        self.agreed = Signals()

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, number: int, rate: float, loss: Any, signals: Signals) -> None:
        """Note a step that has been started."""
        self._steps.append(_Step(number, rate, loss, processes.largest_later(*signals)))

    def read(self, spared: int = 0) -> Iterator[tuple[int, float, float]]:
        """Wait for all but the last `spared` steps, and yield each one's number, loss and rate."""
        while len(self._steps) > spared:
            number, rate, loss, agreed = self._steps[0]
            loss, self.agreed = float(loss), Signals(*map(bool, agreed()))
            self._steps.popleft()
            yield number, loss, rate

    def clear(self) -> None:
        """Forget the steps that have not been read."""
        self._steps.clear()
        self.agreed = Signals()

    def is_idle(self) -> bool:
        """Return whether the devices have run out of steps."""
        return all(getattr(s.loss, "is_ready", lambda: True)() for s in list(self._steps)[-1:])


def depth(step_seconds: float) -> int:
    """Return how many steps to leave unread. Several processes must all leave the same."""
    return AHEAD if processes.count > 1 or step_seconds < _SLOW_STEP_SECONDS else 1
