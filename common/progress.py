"""Show how far slow work has come: as a bar in a browser, and as a few plain lines in a log.

A thread does the drawing, so it goes on through a compilation and costs the work itself nothing.
"""

import contextlib
import html
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any, TypeVar

__all__ = ["track"]

Item = TypeVar("Item")

MARK = "... "  # Starts each plain line.
_TICK_SECONDS, _BAR_AFTER_SECONDS = 1.0, 2.0
_LINE_AFTER_SECONDS, _MOST_SECONDS_BETWEEN_LINES = 5.0, 600.0
_MOST_PARTS_LOGGED = 50  # A long run may have thousands of validations.


@dataclass(eq=False)
class Activity:
    """Some work in hand.

    Attributes:
        count: Returns how many units are done.
        note: Returns a few words on what is going on.
        picture: Returns HTML to show under the bar.
    """

    label: str
    total: int | None = None
    unit: str = ""
    count: Callable[[], int] = lambda: 0
    note: Callable[[], str] = lambda: ""
    picture: Callable[[], str] | None = None
    _began: float = field(default_factory=time.monotonic, init=False)
    _first: tuple[float, int] | None = field(default=None, init=False)
    _paced_from: tuple[float, int] | None = field(default=None, init=False)

    @property
    def seconds(self) -> float:
        """Since it began."""
        return time.monotonic() - self._began

    def line(self, *, is_over: bool = False) -> str:
        """Say what is done, and at the pace since the first unit, how long the rest will take."""
        now = seconds, done = self.seconds, self.count()
        self._first = self._first or now
        if not self._paced_from and done > self._first[1]:
            self._paced_from = now
        of_total = f" of {self.total:,}" if self.total else ""
        parts = [f"{done:,}{of_total} {self.unit}"] * bool(self.unit) + [duration(seconds)]
        then, before = self._paced_from or now
        if self.total and before < done < self.total and not is_over:
            left = (self.total - done) * (seconds - then) / (done - before)
            parts.append(f"about {duration(left)} left")
        note = "" if is_over else self.note()
        return f"{self.label}: {', '.join(parts)}" + f" ({note})" * bool(note)

    def as_html(self, *, is_over: bool = False) -> str:
        """Return the line behind a bar. Without a total, the bar only shows that work goes on."""
        known = f' value="{self.count()}" max="{self.total}"' if self.total else ""
        known = known or ' value="1"' * is_over
        text = html.escape(self.line(is_over=is_over))
        return f'<div class="tex2jax_ignore"><progress{known}></progress> {text}</div>'


def track(
    items: Iterable[Item], label: str, unit: str = "items", total: int | None = None
) -> Iterator[Item]:
    """Yield `items`, and show the progress if they take more than a few seconds."""
    done = 0
    if total is None and isinstance(items, Sized):
        total = len(items)
    with showing(Activity(label, total, unit, lambda: done)):
        for item in items:
            yield item
            done += 1


@contextlib.contextmanager
def waiting(label: str) -> Iterator[None]:
    """Show the time taken by work that cannot be counted. This decorates a function too."""
    with showing(Activity(label)):
        yield


@contextlib.contextmanager
def showing(task: Activity) -> Iterator[None]:
    """Show `task` for a while, under any that it is a part of."""
    global _display
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    task.line()
    if _display is None or not _display.is_alive() or _display.is_over.is_set():
        _display = _Display(task)
    (display := _display).tasks.append(task)
    try:
        yield
    finally:
        display.tasks.remove(task)
        if task is display.outermost:
            display.close()


def duration(seconds: float) -> str:
    """Return a time in the units that suit it.

    Example:
        >>> duration(12.3), duration(200), duration(7500)
        ('12 s', '3 min', '2 h 5 min')
    """
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{hours} h " * bool(hours) + f"{minutes} min"


class _Display(threading.Thread):
    """Draws one task and its parts until it is over."""

    def __init__(self, outermost: Activity) -> None:
        super().__init__(daemon=True)
        self.outermost, self.is_over = outermost, threading.Event()
        self.tasks: list[Activity] = []
        self._bar: Any = None
        self._due: dict[Activity, float] = {}
        request = _request()
        # A browser offers the keyboard to the cell that it runs, and papermill does not.
        self._is_browser = bool(request.get("allow_stdin"))
        # nbval runs a cell outside the history, to compare what it prints.
        self._is_silent = not request.get("store_history", True)
        if self._is_browser and not self._is_silent and outermost.picture:
            self._draw([outermost])
        self.start()

    def run(self) -> None:
        while not self.is_over.wait(_TICK_SECONDS):
            if self._is_silent or not (tasks := list(self.tasks)):
                continue
            if not self._is_browser:
                self._print(tasks)
            elif self._bar or self.outermost.seconds > _BAR_AFTER_SECONDS:
                self._draw(tasks)

    def close(self) -> None:
        self.is_over.set()
        if threading.current_thread() is not self:  # Garbage is collected in any thread.
            self.join(_TICK_SECONDS)
        if self._bar:
            self._draw([self.outermost], is_over=True)

    def _print(self, tasks: list[Activity]) -> None:
        tasks = tasks if len(self._due) <= _MOST_PARTS_LOGGED else tasks[:1]
        lines = [task.line() for task in tasks]
        for task, line in zip(tasks, lines, strict=True):
            if (seconds := task.seconds) >= self._due.get(task, _LINE_AFTER_SECONDS):
                self._due[task] = seconds + min(2 * seconds, _MOST_SECONDS_BETWEEN_LINES)
                print(f"{MARK}{line}\n", end="", flush=True)
                return

    def _draw(self, tasks: list[Activity], *, is_over: bool = False) -> None:
        from IPython.display import display

        bars = "".join(task.as_html(is_over=is_over) for task in tasks)
        picture = self.outermost.picture() if self.outermost.picture else ""
        shown = {"text/html": picture + bars, "text/plain": tasks[0].line(is_over=is_over)}
        if self._bar:
            self._bar.update(shown, raw=True)
        else:
            self._bar = display(shown, raw=True, display_id=True)


_display: _Display | None = None


def _request() -> dict[str, Any]:
    """Return what the kernel was asked to run the present cell with, if this is a kernel."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return getattr(shell, "parent_header", {}).get("content", {})
