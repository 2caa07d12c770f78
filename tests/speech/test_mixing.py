import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from common import batching
from common.errors import InputError
from common.speech import batches, mixing, reader, vocabulary
from common.speech.model import ctc, wav2vec2

CONFIG = transformers.Wav2Vec2Config()
TOKENS = vocabulary.build(["ab"])


def made_up(sizes, weights=(), seed=0):
    """Return screened clips of 0.1 to 2 s, some with as many labels as they have frames."""
    chance, count = np.random.default_rng(seed), sum(sizes)
    samples = chance.integers(1600, 32_000, count)
    texts = ["abab"[: chance.integers(1, 5)] if n % 3 else "ab" * (n // 700) for n in samples]
    clips = pd.DataFrame({"num_samples": samples, "text": texts, "crc32": range(count)})
    if weights:
        names = pd.Categorical(np.repeat(range(len(sizes)), sizes))
        clips = clips.assign(record_set=names, weight=np.repeat(weights, sizes))
    return batches.screen(clips, TOKENS, CONFIG, 2)


def steps(mix, buckets, count, batch_size=4, seed=0, start=0):
    plan = mix.plan(mix.label_lengths(buckets), batch_size, seed, start)
    return [(b.length, b.rows.tolist(), b.step) for b in itertools.islice(plan, count)]


def test_without_weights_or_joining_the_order_is_the_plain_one():
    buckets = batches.buckets(clips := made_up([30]), 3, CONFIG)
    plain = itertools.islice(batching.shuffled_passes(clips["num_samples"], buckets, 4, 7), 20)
    expected = [(b.length, b.rows.tolist(), b.step) for b in plain]
    assert steps(mix := mixing.Mix(clips, TOKENS), buckets, 20, seed=7) == expected
    assert mix.fingerprint()._replace(details={}) == reader.fingerprint(clips)


@pytest.mark.parametrize(
    ("weights", "expected"), [((1, 3), [10, 30]), ((0.5, 0.5), [20, 20]), ((1, 1e-9), [39, 1])]
)
def test_each_set_fills_its_share_and_goes_round_its_clips(weights, expected):
    mix = mixing.Mix(made_up([36, 4], weights), TOKENS)
    plan = steps(mix, batches.buckets(mix.typical, 2, CONFIG), 70)
    for passes in (1, 7):
        uses = Counter(row for _, rows, _ in plan[: 10 * passes] for row in rows)
        for own, count in zip((range(36), range(36, 40)), expected, strict=True):
            times = [uses[row] for row in own]
            assert sum(times) == passes * count and max(times) - min(times) <= 1


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 12), st.floats(0.01, 9)), min_size=1, max_size=3),
    st.sampled_from([0, 0.5, 1]),
    st.integers(0, 30),
    st.integers(0, 99),
)
def test_rows_fit_static_shapes_and_a_later_start_gives_the_same_ones(sets, join, start, seed):
    clips = made_up(*zip(*sets, strict=True), seed)
    mix = mixing.Mix(clips, TOKENS, join, max_seconds=3)
    shapes = mix.label_lengths(buckets := batches.buckets(mix.typical, 3, CONFIG))
    plan = steps(mix, buckets, 40, seed=seed)
    assert steps(mix, buckets, 40 - start, seed=seed, start=start) == plan[start:]
    for length, rows, _ in plan:
        for row in np.reshape(rows, (-1, mix.width)):
            own = clips.iloc[row[row >= 0]]
            silent = [np.zeros(count, np.float32) for count in own["num_samples"]]
            samples, labels, shortest = mix.joined(row[row >= 0], silent)
            assert TOKENS.decode(labels) == " ".join(own["text"])
            assert shortest <= len(samples) <= min(length, 48_000) and len(labels) <= shapes[length]
            assert wav2vec2.num_frames(CONFIG, shortest) >= ctc.frames_needed(labels)


def test_the_chance_of_joining():
    mix = mixing.Mix(made_up([2000]), TOKENS, 0.3)
    plan = steps(mix, batches.buckets(mix.typical, 2, CONFIG), 1, batch_size=2000, seed=5)
    sizes = Counter((np.reshape(plan[0][1], (-1, 4)) >= 0).sum(axis=1))
    assert [sizes[n] / 2000 for n in (1, 2, 3, 4)] == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.025)


@pytest.mark.parametrize("closes", [False, True])
def test_a_joined_row_holds_the_audio_of_its_transcript(speech_records, closes):
    clips = reader.index(speech_records, "valid").drop_duplicates("text")[:4]
    tokens = vocabulary.build(clips["text"], "bn")
    tokens = vocabulary.Vocabulary(tokens.tokens, 0, ends_with_delimiter=closes)
    mix = mixing.Mix(usable := batches.screen(clips, tokens, CONFIG, 30), tokens, 1, 30)
    buckets = batches.buckets(mix.typical, 1, CONFIG)
    dataset = batches.for_training(usable, buckets, 4, normalise=False, seed=0, mix=mix)
    inputs, targets, weights = next(batching.arrays(dataset))
    (dummy,) = batches.dummy_batches(usable, buckets, 4, mix)
    assert (inputs["audio"].shape, targets["labels"].shape) == (
        dummy[0]["audio"].shape,
        dummy[1]["labels"].shape,
    )
    assert weights.tolist() == [0.25] * 4
    for place, row in enumerate(np.reshape(steps(mix, buckets, 1)[0][1], (4, 4))):
        own, at = clips.iloc[row[row >= 0]], 0
        labels = targets["labels"][place, : targets["num_labels"][place]]
        assert len(own) > 1 and labels.tolist() == tokens.labels(" ".join(own["text"]))
        loudness = reader.waveform(own.iloc[0]).std()
        for _, clip in own.iterrows():
            wanted = reader.waveform(clip)
            found = inputs["audio"][place, at : at + len(wanted)]
            np.testing.assert_allclose(found, wanted * loudness / wanted.std(), atol=1e-5)
            at += len(wanted) + 1600
        assert inputs["num_samples"][place] == at - 1600


def test_weights_and_joining_make_another_run():
    clips = made_up([6, 4], (1, 1))
    mixes = [mixing.Mix(made_up([10])), mixing.Mix(clips), mixing.Mix(made_up([6, 4], (1, 4)))]
    mixes += [mixing.Mix(clips, TOKENS, 0.5), mixing.Mix(clips, TOKENS, 0.5, 3)]
    assert len({mix.fingerprint().checksum for mix in mixes}) == 5
    assert mixing.Mix(made_up([6, 4], (2, 2))).fingerprint() == mixes[1].fingerprint()
    with pytest.raises(InputError, match="None of the clips of 1 is usable"):
        mixing.Mix(clips[:6])


def test_weights_go_with_the_entries_of_train_data(speech_records, capsys):
    both = [speech_records / "train", speech_records / "unverified"]
    train, _ = reader.index_splits([*both, both[1]], [], weights=[3, 0.5, 0.5])
    assert train["weight"].value_counts().to_dict() == {3: 205, 1: 14}
    assert len(reader.index_splits(both, [], weights=[0, 1])[0]) == 14
    assert len(reader.index_splits([*both, both[1]], [])[0]) == 219
    assert "unverified again. They count once. To draw a set" in capsys.readouterr().out
    for weights in ([1], [0, 0], [2, -1]):
        with pytest.raises(InputError, match="TRAIN_WEIGHTS"):
            reader.index_splits(both, [], weights=weights)
