import itertools
import os
import signal

import pytest

from common.data import parallel
from common.errors import InputError


def test_results_keep_their_order_and_input_is_not_read_far_ahead():
    numbers = itertools.count()
    results = parallel.ordered_map(str, numbers, workers=2, chunk_size=5)
    assert list(itertools.islice(results, 100)) == [str(number) for number in range(100)]
    results.close()
    assert next(numbers) <= 100 + 2 * 2 * 5


def dies(item):
    """Kill this worker on 13 every time, and on 20 only the first time."""
    number, flag = item
    if number == 13 or (number == 20 and not flag.exists()):
        flag.touch() if number == 20 else None
        os.kill(os.getpid(), signal.SIGKILL)
    return number


def test_a_dead_workers_items_are_done_again(tmp_path):
    items = [(number, tmp_path / "died") for number in range(30)]
    found = parallel.ordered_map(dies, items, workers=2, chunk_size=3, if_fatal=-1)
    assert list(found) == [-1 if number == 13 else number for number in range(30)]
    assert (tmp_path / "died").exists()
    with pytest.raises(InputError, match=r"dies every time on \(13,.*WORKERS"):
        list(parallel.ordered_map(dies, items[12:15], workers=2, chunk_size=1))


def test_threads_keep_the_order_and_take_only_so_much_ahead():
    taken = []
    items = (taken.append(number) or number for number in range(100))
    ahead = parallel.prefetched(items, 3)
    assert [next(ahead), next(ahead)] == [0, 1]
    ahead.close()
    assert len(taken) <= 5
    assert list(parallel.prefetched([None, 0, []], 9)) == [None, 0, []]
    assert list(parallel.threaded_map(str, range(50), 4)) == list(map(str, range(50)))
    with pytest.raises(ZeroDivisionError):
        list(parallel.prefetched((1 / number for number in (1, 0)), 2))
