import itertools
from collections import Counter

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies

from common import batching
from common.errors import InputError
from common.speech import reader, whisper
from common.speech.augmentation import Augmentation
from common.speech.whisper import packing
from tests.speech.whisper import helpers


@pytest.fixture(scope="module")
def tokenizer():
    return helpers.published()


def table(texts, seconds):
    lengths = np.round(np.multiply(seconds, 16_000)).astype(int)
    return pd.DataFrame({"text": texts, "num_samples": lengths, "crc32": 0})


def take(dataset, count):
    return list(itertools.islice(batching.arrays(dataset), count))


def test_no_label_is_cut_and_every_clip_is_counted(tokenizer, capsys):
    texts = ["a " * 443, "a " * 444, "say <|en|> or <|1.00|>", "long", "", "edge"]
    screened = whisper.screen(table(texts, [9, 9, 9, 30.001, 1, 30]), tokenizer, 30)
    verdicts = ["usable", "more", "text", "too", "no", "usable"]
    assert screened["verdict"].str.split().str[0].tolist() == verdicts
    kept = whisper.usable(screened, will_train=True)
    assert kept["num_tokens"].tolist() == [444, 2]
    assert capsys.readouterr().out.count("Left out") == 4
    packed = whisper.Packing(kept, tokenizer, 1)
    assert max(len(packed.labels(row)) for row in itertools.islice(packed.plan(0), 20)) == 1 + 444


def test_losing_much_or_asking_for_more_than_the_window_stops(tokenizer):
    clips = table(["জল " * 200] * 30 + ["জল"], [40] + [5] * 30)
    with pytest.raises(InputError, match=r"over 30 s.*MAX_SECONDS=30 to leave them out\.$"):
        whisper.screen(clips, tokenizer)
    with pytest.raises(InputError, match=r"MAX_SECONDS=40 must be.*at most 30"):
        whisper.screen(clips, tokenizer, 40)
    with pytest.raises(InputError, match=r"(?s)decoder holds \(29\).*TOKENIZER.*MAX_REJECTED"):
        whisper.usable(whisper.screen(clips, tokenizer, 30), will_train=True)


@hypothesis.settings(max_examples=20)
@hypothesis.given(
    strategies.lists(
        strategies.tuples(strategies.integers(1, 443), strategies.floats(0.1, 20)), min_size=1
    ),
    strategies.sampled_from([0, 0.5, 0.85, 1]),
    strategies.sampled_from([20, None]),
)
def test_each_pass_has_each_clip_once_within_both_limits(tokenizer, sizes, join, longest):
    counts, seconds = zip(*sizes, strict=True)
    clips = whisper.screen(table(["a " * count for count in counts], seconds), tokenizer)
    packed = whisper.Packing(clips, tokenizer, join, longest)
    plan, seen = packed.plan(3), Counter()
    for passes in (1, 2):
        while seen.total() < passes * len(clips):
            seen.update((row := next(plan)).clips)
            samples = clips["num_samples"][row.clips].sum() + packing.GAP * (len(row.clips) - 1)
            assert samples <= 16_000 * (longest or 30) and (join or len(row.clips) == 1)
            assert len(packed.labels(row)) - 1 <= packed.label_length <= 444
        assert seen == dict.fromkeys(range(len(clips)), passes)


@pytest.mark.parametrize("corpus", ["bn_openslr53", "en_fsdd", "en_librispeech"])
def test_real_clips_fill_seven_tenths_of_the_window_and_some_rows_stay_short(real_data, corpus):
    listed = pd.read_csv(path := real_data / corpus / "train.csv")
    chosen = helpers.published("bn", texts := helpers.sentences(path))
    clips = whisper.screen(table(texts, listed["duration_s"]), chosen)
    packed = whisper.Packing(clips, chosen, 0.85)
    rows = list(itertools.islice(packed.plan(7), 400))
    padding = 1 - np.mean([listed["duration_s"][row.clips].sum() / 30 for row in rows])
    assert padding < 0.3 and packed.padding == pytest.approx(padding, abs=0.02)
    assert 0.12 < np.mean([len(row.clips) == 1 for row in rows]) < 0.25
    assert 0.55 < np.mean([row.is_timed for row in rows]) < 0.7


def test_weights_share_a_pass_among_record_sets(tokenizer):
    clips = table(["a"] * 100, [2] * 100).assign(weight=1)
    clips["record_set"] = pd.Categorical(["few"] * 10 + ["many"] * 90)
    plan = whisper.Packing(whisper.screen(clips, tokenizer), tokenizer, 0.85).plan(0)
    first = list(itertools.islice((clip for row in plan for clip in row.clips), 100))
    assert sum(clip < 10 for clip in first) == 50


def test_timestamps_follow_the_clips_and_their_speed(tokenizer):
    packed = whisper.Packing(whisper.screen(table(["a", "b"], [1, 2]), tokenizer), tokenizer, 1)
    timed, plain = packing.JoinedRow([1, 0], is_timed=True), packing.JoinedRow([1, 0])
    spelt = ["".join(tokenizer.pieces(packed.labels(*given))) for given in ([plain], [timed, 0.5])]
    assert spelt == [
        "<|notimestamps|> b a<|endoftext|>",
        "<|0.00|> b<|1.00|><|1.02|> a<|1.52|><|endoftext|>",
    ]


def test_batches_train_on_the_first_end_token_and_resume_exactly(tokenizer, speech_records):
    clips = whisper.screen(reader.index(speech_records)[:40], tokenizer)
    packed, options = whisper.Packing(clips, tokenizer, 0.7), {"augment": Augmentation(speed=0.1)}
    whole = take(packed.for_training(3, seed=1, **options), 4)
    for inputs, targets, weights in whole:
        assert inputs["audio"].shape == (3, 480_000) and weights.sum() == pytest.approx(1)
        for samples, length, opening, ids, shares in zip(
            inputs["audio"], inputs["num_samples"], inputs["opening"], targets, weights, strict=True
        ):
            end = ids.tolist().index(tokenizer.end)
            assert (shares > 0).tolist() == [place <= end for place in range(len(ids))]
            assert not samples[length:].any()
            if opening != tokenizer.prompt[-1]:
                assert tokenizer.times.index(ids[end - 1]) == pytest.approx(length / 320, abs=0.51)
    resumed = take(packed.for_training(3, seed=1, start=2, **options), 2)
    np.testing.assert_equal(resumed, whole[2:])
