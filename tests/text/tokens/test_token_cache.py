import struct
import zlib

import numpy as np
import pytest

from common.errors import InputError
from common.files import tables
from common.text import batches, corpus, encoding, problems, roberta_pretrained, survey, tasks
from common.text.targets import Targets
from common.text.tokens import token_cache
from common.text.tokens.tokenizer import Tokenizer

TASK = tasks.classification("text", "label")


@pytest.fixture
def work(tmp_path, monkeypatch):
    """Count the rows that are parsed and the texts that are tokenised, with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    done, values, encode = {"parsed": 0, "tokenised": 0}, tables.UserTable.values, Tokenizer.encode

    def counted_values(*arguments, **options):
        for row in values(*arguments, **options):
            done["parsed"] += 1
            yield row

    def counted_encode(self, texts):
        done["tokenised"] += len(texts)
        return encode(self, texts)

    monkeypatch.setattr(tables.UserTable, "values", counted_values)
    monkeypatch.setattr(Tokenizer, "encode", counted_encode)
    return done


def write(path, word="row", count=300):
    path.write_text("text,label\n" + "".join(f"{word} {n},{n % 3}\n" for n in range(count)))
    return path


def start(path, limit=32):
    """Do as notebook 05 does, for three passes and validations. Return all that the model sees."""
    train, valid = corpus.splits(path, [], TASK)
    tiny = roberta_pretrained.open_checkpoint("tiny")
    targets = problems.choose(train, valid, "label")
    encode = encoding.for_roberta(tiny.tokenizer, tiny.config, targets, limit, paired=False)
    found = survey.of(train, encode, training=True)
    dataset = batches.for_training(train, encode, found.shapes(2), 90, rows=found.rows, seed=0)
    seen = [inputs["tokens"].tolist() for inputs, _, _ in dataset.take(9).as_numpy_iterator()]
    shapes = survey.of(valid, encode, training=False).shapes(1)
    for _ in range(3):
        rows = batches.in_order(valid, encode, shapes, 8, lambda arrays: arrays["tokens"].tolist)
        seen.append([row for _, row in rows])
    return found.fingerprint, seen


def test_a_file_is_parsed_once_and_tokenised_once_and_a_resumed_run_tokenises_nothing(
    tmp_path, work
):
    first = start(write(tmp_path / "a.csv"))
    assert work == {"parsed": 300, "tokenised": 300}
    assert start(write(tmp_path / "moved.csv")) == first
    assert work == {"parsed": 600, "tokenised": 300}


def test_no_entry_is_stale_and_a_damaged_one_is_made_again(tmp_path, work):
    first = start(path := write(tmp_path / "a.csv"))
    assert start(path, limit=8)[0] != first[0] != start(write(path, "Row"))[0]
    for ids in tmp_path.glob("cache/*/tokens/*/ids"):
        ids.write_bytes(ids.read_bytes()[:-4])
    assert start(write(path)) == first and work["tokenised"] == 4 * 300


def test_the_cache_keeps_to_its_budget(tmp_path, work, monkeypatch):
    monkeypatch.setattr(token_cache, "MAX_BYTES", 0)
    first = start(write(tmp_path / "a.csv"))
    assert start(tmp_path / "a.csv") == first
    assert len(list(tmp_path.glob("cache/*/tokens/*"))) == 1


def test_a_cache_that_cannot_be_written_is_named(tmp_path, work):
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match=r"cannot be cached in .*XDG_CACHE_HOME"):
        start(write(tmp_path / "a.csv"))


def test_the_fingerprint_is_that_of_the_ids(tmp_path, work):
    data = corpus.read(write(tmp_path / "a.csv", count=2500), TASK, "X")
    tiny = roberta_pretrained.open_checkpoint("tiny")
    encode = encoding.for_roberta(tiny.tokenizer, tiny.config, Targets.of("012"), 32, paired=False)
    ids = [each for row in encode(list(data)) for each in (*row.tokens, -1, *row.targets)]
    expected = zlib.crc32(struct.pack(f"<{len(ids)}i", *ids))
    assert survey.of(data, encode, training=True).checksum == expected


def test_the_shuffle_is_a_full_one_at_any_size():
    first, again, second = (batches.shuffled(2_000_000, 0, epoch) for epoch in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, second)
    assert np.array_equal(np.sort(first), np.arange(2_000_000))
    # The first 10,000 rows come evenly from each tenth of the file.
    assert np.abs(np.bincount(first[:10_000] // 200_000) - 1000).max() < 150


@pytest.mark.parametrize(
    ("rows", "checksum"),
    [(24, 2654976926), (50_000, 3368279365), (50_001, 56860051), (120_000, 966336814)],
)
def test_a_stored_run_keeps_its_order(rows, checksum):
    """The checksums are from release 29f687f. Up to 50,000 rows, ab351d8 had the same order."""
    assert zlib.crc32(batches.shuffled(rows, 3, 1).astype("<i8")) == checksum
