"""Hold the steps that the devices have been given, and read their results a few steps late."""

from collections import UserDict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from common.runtime import processes

# Their batches wait on the devices, so a pause of the host as long as these steps costs nothing.
AHEAD = 4
_SLOW_STEP_SECONDS = 0.1  # One such step is cover enough, and more would delay the stop button.


class Logs(UserDict[str, Any]):
    """A step's logs. The host waits for the step only if one of them is read."""

    def __getitem__(self, name: str) -> Any:
        value = self.data[name]
        return float(value) if getattr(value, "shape", None) == () else value


class Signals(NamedTuple):
    """What any process may have noticed, and all must act on at the same step."""

    is_late: bool = False
    is_interrupted: bool = False
    is_unsaved: bool = False
    has_failed: bool = False


class InFlight:
    """A queue of steps.

    Attributes:
        agreed: The signals of all processes at the last step that was read.
    """

    def __init__(self) -> None:
        self._steps: deque[tuple[int, Logs, Callable[[], list[int]]]] = deque()
        self._step_seconds = 1.0
        self.agreed = Signals()

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def depth(self) -> int:
        """How many steps to leave unread. Several processes must all leave the same."""
        return AHEAD if processes.count > 1 or self._step_seconds < _SLOW_STEP_SECONDS else 1

    def add(self, number: int, logs: Logs, signals: Signals) -> None:
        """Note a step that has been started."""
        self._steps.append((number, logs, processes.largest_later(*signals)))

    def took(self, seconds: float) -> None:
        """Note a step's time. One that finds room in the queue takes none, so forget slowly."""
        self._step_seconds = max(seconds, min(self._step_seconds, 1) / 2)

    def read(self, spared: int = 0) -> Iterator[tuple[int, float, float]]:
        """Wait for all but the last `spared` steps, and yield each one's number, loss and rate."""
        while len(self._steps) > spared:
            number, logs, agreed = self._steps[0]
            loss, self.agreed = logs["batch_loss"], Signals(*map(bool, agreed()))
            self._steps.popleft()
            yield number, loss, logs["learning_rate"]

    def clear(self) -> None:
        """Forget the steps that have not been read."""
        self._steps.clear()
        self.agreed = Signals()

    def is_idle(self) -> bool:
        """Return whether the devices have run out of steps. TensorFlow never leaves them one."""
        loss: Any = self._steps[-1][1].data["batch_loss"] if self._steps else None
        return not hasattr(loss, "is_ready") or loss.is_ready()
