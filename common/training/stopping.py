"""Notice that a run should stop early and cleanly: its time is nearly up, or it is interrupted."""

import contextlib
import math
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

from common import runtime
from common.runtime import hardware

_STARTING_HOURS = 0.5  # What starting a session on Kaggle may take of its limit.
_ANSWER = (
    "Stopping after this step, to save, validate and export. Press stop again to give up the "
    "steps since the last checkpoint."
)
_MARGIN = 1.5
_SLOW_DISK_BYTES_A_SECOND = 10**8


class Deadline:
    """Knows how long ending a run takes, from having timed each part of it.

    Args:
        hours: Since the session began. 0 means no limit, or on Kaggle, Kaggle's.
        stored_bytes: What ending the run writes, to go by until a save has been timed.
    """

    def __init__(self, hours: float, stored_bytes: int) -> None:
        limit = hardware.kaggle_hours() if hardware.host() == "kaggle" else math.inf
        self.hours = hours or limit - _STARTING_HOURS
        self._guess = stored_bytes / _SLOW_DISK_BYTES_A_SECOND
        self.longest: dict[str, float] = {}

    def __str__(self) -> str:
        return f"the limit of {self.hours:g} hours for this session (MAX_HOURS) is near"

    @property
    def seconds_left(self) -> float:
        """Until the limit."""
        return runtime.started + 3600 * self.hours - time.monotonic()

    def note(self, part: str, seconds: float) -> None:
        """Remember how long a `step`, a `validation`, a `save` or some writing took."""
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
        # In the background, the last files may have to queue behind earlier ones.
        needed += 2 * (longest("background checkpoint", 0) + longest("background best", 0))
        return _MARGIN * needed > self.seconds_left


class Interruption:
    """Turns the first Ctrl-C or stop button into a request. The second raises as usual.

    Args:
        must_wait: Says that raising now would lose the model's weights.
    """

    def __init__(self, must_wait: Callable[[], object]) -> None:
        self._must_wait = must_wait
        self.requested = self._is_overdue = False

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Catch interrupts for a while. Only the main thread receives any."""
        self.requested = self._is_overdue = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # Python runs a handler only after a compilation or a step, but writes here at once.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        listener = threading.Thread(target=self._answer, args=(reader,), daemon=True)
        listener.start()
        wakeup = signal.set_wakeup_fd(writer.fileno())
        handler = signal.signal(signal.SIGINT, lambda *_: self._handle(reader))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            signal.set_wakeup_fd(wakeup)
            with reader, writer:
                writer.shutdown(socket.SHUT_WR)
                listener.join()

    def act_on_second_press(self) -> None:
        """Raise the interrupt that had to wait, if there is one."""
        if self._is_overdue:
            raise KeyboardInterrupt

    def _answer(self, reader: socket.socket) -> None:
        """Acknowledge the first press, and leave it in the socket for `_handle` to count."""
        while (number := reader.recv(1, socket.MSG_PEEK)) and number[0] != signal.SIGINT:
            reader.recv(1)
        if number:
            print(f"{_ANSWER}\n", end="", flush=True)

    def _handle(self, reader: socket.socket) -> None:
        # Python calls this once for all the presses that came while it was busy.
        presses = reader.recv(4096, socket.MSG_PEEK).count(signal.SIGINT)
        self._is_overdue, self.requested = self.requested or presses > 1, True
        if not self._must_wait():
            self.act_on_second_press()
