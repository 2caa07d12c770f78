"""Every pipeline, started at a later step, gives what it would have given and decodes no more."""

import itertools

import keras
import numpy as np
import pytest
import transformers

from common import batching, paths
from common.data import parallel
from common.motion import data, examples
from common.speech import batches as speech_batches
from common.speech import noises, reader, vocabulary
from common.speech.augmentation import Augmentation
from common.text import batches, corpus, encoding, roberta_pretrained, survey, tasks
from common.text.targets import Targets
from tests.motion import helpers


def take(stream, start, stop):
    return [keras.tree.flatten(batch) for batch in itertools.islice(stream, start, stop)]


def assert_goes_on(make, starts):
    expected = take(make(0), 0, max(starts) + 3)
    assert len(expected) == max(starts) + 3
    for start in starts:
        # Otherwise a pipeline that ignores `start` would pass.
        assert not all(map(np.array_equal, expected[start], expected[0]))
        np.testing.assert_equal(take(make(start), 0, 3), expected[start : start + 3])


def test_speech(speech_records, monkeypatch):
    clips = reader.index(speech_records, "valid")
    config, tokens = transformers.Wav2Vec2Config(), vocabulary.build(clips["text"])
    clips = speech_batches.screen(clips, tokens, config, 15)
    lengths = speech_batches.buckets(clips, 2, config)

    def make(start):
        background = noises.read(paths.samples("english/clips/synthetic_en_0*"))
        augment = Augmentation(0.1, 6, 0.1, 0.5, background)
        options = {"normalise": True, "seed": 1, "augment": augment}
        return batching.arrays(
            speech_batches.for_training(clips, lengths, 5, start=start, **options)
        )

    assert_goes_on(make, [3, 5, 9])
    decoded, waveform = [], reader.waveform
    monkeypatch.setattr(reader, "waveform", lambda clip: decoded.append(1) or waveform(clip))
    monkeypatch.setattr(batching, "THREADS", 1)
    inputs, _, _ = next(make(500))
    # Its own clips, and at most those of the few batches that are loaded ahead.
    assert 0 < np.count_nonzero(inputs["num_samples"]) <= len(decoded) <= 5 * 5


def test_text(tmp_path, monkeypatch):
    rows = "".join(f"{n} {'a' * (n % 20)},{n % 2}\n" for n in range(1500))
    (tmp_path / "rows.csv").write_text(f"text,label\n{rows}")
    monkeypatch.setattr(batches, "_MAX_LIST_ROWS", 400)
    train = corpus.read(tmp_path / "rows.csv", tasks.classification("text", "label"), "DATA")
    tiny = roberta_pretrained.open_checkpoint("tiny")
    encode = encoding.for_roberta(
        tiny.tokenizer, tiny.config, Targets.of(["0", "1"]), 32, paired=False
    )
    shapes = survey.of(train, encode, training=True).shapes(2)

    def make(start):
        options = {"rows": 1500, "seed": 1, "start": start}
        return batching.arrays(batches.for_training(train, encode, shapes, 7, **options))

    assert_goes_on(make, [5, 64, 130, 214, 215, 300])


@pytest.mark.parametrize("kind", ["records", "zarr", "public"])
def test_motion(tmp_path, motion_records, monkeypatch, kind):
    options = {"fallback": helpers.SMALL, "stride": 60, "workers": 1}
    given = {
        "records": motion_records,
        "zarr": helpers.SCENES / "validate.zarr",
        "public": tmp_path,
    }
    if kind == "public":
        for number, batch in enumerate(data.batches(data.open_splits([], motion_records)[1], 30)):
            helpers.write_public(tmp_path / f"shard{number}.tfrecord", batch, validation=False)
    source = data.open_splits([], given[kind], **options)[1]
    assert_goes_on(lambda start: data.batches(source, 8, 1, start), [2, 31])
    if kind == "zarr":
        # Without reading ahead, which would go on into the next pass as far as time allowed.
        monkeypatch.setattr(parallel, "prefetched", lambda items, _: items)
        monkeypatch.setattr(parallel, "threaded_map", lambda work, items, _: map(work, items))
        drawn, make = [], examples.Maker.example
        monkeypatch.setattr(examples.Maker, "example", lambda *row: drawn.append(1) or make(*row))
        next(data.batches(source, 8, 1, 1000))
        count = len(drawn)  # Its own rows, and at most one pass to shuffle them with.
        assert 8 <= count <= sum(len(batch["image"]) for batch in data.batches(source, 8))
