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
