"""Run a function over a stream on several cores, in order and in bounded memory."""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import joblib
from joblib.externals import loky
from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each worker has a core to itself, so its libraries' own thread pools would only compete.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")


def ordered_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    workers: int = 0,
    chunk_size: int = 16,
) -> Iterator[Result]:
    """Yield `function(item)` for each item, with at most two chunks a worker in hand.

    Args:
        workers: The number of processes. 0 means one a core; 1 stays in this process.
    """
    stream = iter(items)
    chunks = chunked(stream, chunk_size)
    first = list(itertools.islice(chunks, workers or joblib.cpu_count()))
    if len(first) <= 1:
        yield from map(function, itertools.chain(*first, stream))
        return

    # loky starts fresh processes: forking one that has loaded JAX or TensorFlow can hang.
    pool = loky.ProcessPoolExecutor(len(first), env=_ONE_THREAD)
    pending: deque[Future[list[Result]]] = deque()
    try:
        for chunk in itertools.chain(first, chunks):
            pending.append(pool.submit(_apply, function, chunk))
            if len(pending) >= 2 * len(first):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        # This waits for the chunks in hand: killing workers races with loky's own thread.
        pool.shutdown()


def progress(
    items: Iterable[Item], total: int | None, unit: str, *, after_seconds: float = 0
) -> Iterable[Item]:
    """Show a text progress bar, which needs no widgets and so works in every log."""
    style = {"file": sys.stdout, "mininterval": 2, "ncols": 80}
    return tqdm(items, total=total, unit=f" {unit}", delay=after_seconds, **style)


def chunked(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield lists of `size` items, and then of what is left."""
    stream = iter(items)
    return iter(lambda: list(itertools.islice(stream, size)), [])


def _apply(function: Callable[[Any], Any], chunk: list[Any]) -> list[Any]:
    return [function(item) for item in chunk]
