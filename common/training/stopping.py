"""Notice that a run should stop early and cleanly: its time is nearly up, or it is interrupted."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from common import runtime
from common.runtime import hardware

KAGGLE_HOURS = 8.5  # Kaggle ends a session at 9, and starting one takes some of that.
_MARGIN = 1.5
_SLOW_DISK_BYTES_A_SECOND = 10**8


class Deadline:
    """Knows how long ending a run takes, from having timed each part of it.

    Args:
        hours: Since `runtime.setup`. 0 means no limit, or on Kaggle, Kaggle's.
        stored_bytes: What ending the run writes, to go by until a save has been timed.
    """

    def __init__(self, hours: float, stored_bytes: int) -> None:
        self.hours = hours or (KAGGLE_HOURS if hardware.host() == "kaggle" else math.inf)
        self._guess = stored_bytes / _SLOW_DISK_BYTES_A_SECOND
        self.longest: dict[str, float] = {}

    def note(self, part: str, seconds: float) -> None:
        """Remember how long a `step`, a `validation` with its export, or a `save` took."""
        self.longest[part] = max(self.longest.get(part, 0), seconds)

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Note how long the enclosed part takes."""
        started = time.monotonic()
        yield
        self.note(part, time.monotonic() - started)

    def is_near(self) -> bool:
        """Return whether one more step could leave too little time to finish."""
        longest = self.longest.get
        # The second validation stands for the predictions that follow training.
        needed = longest("step", 0) + longest("save", self._guess) + 2 * longest("validation", 0)
        return time.monotonic() + _MARGIN * needed > runtime.started + 3600 * self.hours


class Interruption:
    """Turns the first Ctrl-C or stop button into a request. The second acts as usual."""

    def __init__(self) -> None:
        self.requested = False

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Catch interrupts for a while. Only the main thread receives any."""
        self.requested = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _handle(self, number: int, frame: Any) -> None:
        if self.requested:
            raise KeyboardInterrupt
        self.requested = True
