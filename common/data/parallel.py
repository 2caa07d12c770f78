"""Run a function over a stream on several cores, in order and in bounded memory."""

import contextlib
import itertools
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import joblib
from joblib.externals import loky

from common.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each worker has a core to itself, so its libraries' own thread pools would only compete.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
_FATAL_DEATHS = 2  # One more could still be chance.


def ordered_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    workers: int = 0,
    chunk_size: int = 16,
    if_fatal: Any = None,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, with at most two chunks a worker in hand.

    If a worker dies, the work in hand is done again, an item at a time.

    Args:
        workers: The number of processes. 0 means one a core; 1 stays in this process.
        if_fatal: The result for an item that kills its worker even when alone. By
            default, that is an error.
    """
    stream = iter(items)
    chunks = chunked(stream, chunk_size)
    first = list(itertools.islice(chunks, workers or joblib.cpu_count()))
    if len(first) <= 1:
        yield from map(function, itertools.chain(*first, stream))
        return

    chunks = itertools.chain(first, chunks)
    while True:
        in_hand: deque[list[Item]] = deque()
        futures: deque[Future[list[Result]]] = deque()
        # Leaving waits for the chunks in hand: killing workers races with loky's own thread.
        with contextlib.suppress(BrokenExecutor), _pool(len(first)) as pool:
            while True:
                for chunk in itertools.islice(chunks, 2 * len(first) - len(in_hand)):
                    in_hand.append(chunk)
                    futures.append(pool.submit(_apply, function, chunk))
                if not futures:
                    return
                yield from futures.popleft().result()
                in_hand.popleft()
        print("A worker died. Its work is being done again.")
        yield from _one_at_a_time(function, deque(itertools.chain(*in_hand)), if_fatal)


def threaded_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item, for a function that releases Python's lock."""
    with ThreadPoolExecutor(threads) as pool:
        started: deque[Future[Result]] = deque()
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for many files. Kaggle's inputs are slow to answer, one at a time."""
    for results in threaded_map(lambda chunk: _apply(function, chunk), chunked(items, 128), 32):
        yield from results


def prefetched(items: Iterable[Item], count: int) -> Generator[Item, None, None]:
    """Yield `items`, which a thread takes up to `count` ahead."""
    stream, pool = iter(items), ThreadPoolExecutor(1)

    def take() -> list[Item]:
        return list(itertools.islice(stream, 1))

    started = deque(pool.submit(take) for _ in range(max(count, 1)))
    try:
        while found := started.popleft().result():
            started.append(pool.submit(take))
            yield found[0]
    finally:
        pool.shutdown(cancel_futures=True)


def chunked(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield lists of `size` items, and then of what is left."""
    stream = iter(items)
    return iter(lambda: list(itertools.islice(stream, size)), [])


def _apply(function: Callable[[Any], Any], chunk: list[Any]) -> list[Any]:
    return [function(item) for item in chunk]


def _one_at_a_time(
    function: Callable[[Any], Any], items: deque[Any], if_fatal: Any
) -> Iterator[Any]:
    deaths = 0
    while items:
        with contextlib.suppress(BrokenExecutor), _pool(1) as pool:
            while items:
                yield pool.submit(function, items[0]).result()
                items.popleft()
                deaths = 0
        if items and (deaths := deaths + 1) == _FATAL_DEATHS:
            if if_fatal is None:
                raise InputError(
                    f"A worker dies every time on {str(items[0])[:300]}. If the machine is out of "
                    "memory, lower WORKERS."
                )
            items.popleft()
            deaths = 0
            yield if_fatal


def _pool(workers: int) -> loky.ProcessPoolExecutor:
    # loky starts fresh processes: forking one that has loaded JAX or TensorFlow can hang.
    return loky.ProcessPoolExecutor(
        workers, initializer=_start_worker, initargs=(os.getpid(),), env=_ONE_THREAD
    )


def _start_worker(parent: int) -> None:
    """Leave interrupts to the parent, and do not outlive it if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
