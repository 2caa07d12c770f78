"""Count this process's compilations, and the time during which at least one was going on."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import Any

_STAGES, _LAST_STAGE = "/jax/core/compile/", "backend_compile_duration"
_lock = threading.Lock()
_spans: list[tuple[float, float]] = []  # In order, and none overlaps another.
count, seconds = 0, 0.0


@functools.cache
def watch_jax() -> None:
    """Have JAX report its tracing, lowering and compiling. A stored program counts as well."""
    import jax

    def listen(event: str, began: float, ended: float, **_: Any) -> None:
        if event.startswith(_STAGES):
            note(began, ended, programs=int(event.endswith(_LAST_STAGE)))

    jax.monitoring.register_event_time_span_listener(listen)


def note(began: float, ended: float, programs: int = 1) -> None:
    """Add work that has just ended, with times from `time.time`."""
    global count, seconds
    with _lock:
        while _spans and _spans[-1][1] >= began:
            first, last = _spans.pop()
            seconds -= last - first
            began, ended = min(began, first), max(ended, last)
        _spans.append((began, ended))
        count, seconds = count + programs, seconds + ended - began


@contextlib.contextmanager
def timing() -> Iterator[None]:
    """Count the enclosed call as a compilation: TensorFlow reports none."""
    began = time.time()
    yield
    note(began, time.time())
