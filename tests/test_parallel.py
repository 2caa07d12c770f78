import itertools

from common import parallel


def test_results_keep_their_order_and_input_is_not_read_far_ahead():
    numbers = itertools.count()
    results = parallel.ordered_map(str, numbers, workers=2, chunk_size=5)
    assert list(itertools.islice(results, 100)) == [str(number) for number in range(100)]
    results.close()
    assert next(numbers) <= 100 + 2 * 2 * 5
