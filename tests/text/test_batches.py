import itertools
from collections import Counter

import numpy as np
import pytest

from common.text import batches, corpus, encoding, survey, t5_pretrained, tasks
from tests.text import helpers


@pytest.mark.parametrize("seed", range(4))
def test_each_pass_has_the_directly_tokenised_ids_of_every_row(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(batches, "POOL_BATCHES", 3)
    chance = np.random.default_rng(seed)
    rows = [
        (f"{number}" + "ক" * chance.integers(20), "y" * chance.integers(1, 20))
        for number in range(chance.integers(1, 90))
    ]
    data, checkpoint = helpers.pairs(tmp_path, rows), t5_pretrained.open_checkpoint("tiny")
    encode = encoding.for_t5(checkpoint.tokenizer, checkpoint.config, 512, 512)
    shapes = survey.of(data, encode, training=True).shapes(3)
    dataset = batches.for_training(data, encode, shapes, 4, rows=len(rows), seed=seed)
    direct = checkpoint.tokenizer.original
    expected = Counter(tuple(tuple(direct(text).input_ids) for text in row) for row in rows)

    stream = dataset.as_numpy_iterator()
    for _ in range(2):
        seen = Counter()
        for inputs, targets, weights in itertools.islice(stream, -(-len(rows) // 4)):
            assert (inputs["tokens"].shape[1], targets.shape[1]) in shapes
            assert weights.sum() == pytest.approx(1) and len(set(weights[weights > 0])) == 1
            for row in np.flatnonzero(inputs["num_tokens"]):
                tokens = inputs["tokens"][row, : inputs["num_tokens"][row]]
                seen[tuple(tokens), tuple(targets[row, weights[row] > 0])] += 1
        assert seen == expected

    found = batches.in_order(data, encode, shapes, 4, lambda arrays: arrays["positions"].copy)
    assert [(row.text, at) for row, at in found] == [(row[0], n) for n, row in enumerate(rows)]


def test_a_pool_whose_answers_are_all_cut_off_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "POOL_BATCHES", 1)
    rows = [
        {"question": "?", "context": context, "answers": {"text": ["z"]}}
        for context in ("z", *["x" * 99 + "z"] * 5)
    ]
    data = corpus.read(helpers.write_lines(tmp_path / "a.jsonl", rows), tasks.squad(), "X")
    checkpoint = t5_pretrained.open_checkpoint("tiny")
    encode = encoding.for_t5(checkpoint.tokenizer, checkpoint.config, 32, 8)
    found = survey.of(data, encode, training=True)
    dataset = batches.for_training(data, encode, found.shapes(2), 2, rows=found.rows, seed=0)
    assert [x["num_tokens"].numpy().tolist() for x, _, _ in dataset.take(3)] == [[24, 0]] * 3
