import itertools

import numpy as np
import pytest
import scipy.special

from common.speech.align import band, viterbi

IS_LETTER = np.array([False, False, True, True])  # The blank, the space, a and b.


def everywhere(frames, lattice):
    return np.zeros(len(frames.heard), int), np.full(len(frames.heard), len(lattice.emits))


def spelling(row):
    return [token for token, _ in itertools.groupby(row) if token]


def best_by_search(logs, words, detour):
    """Try every row of a blank, a, b and `x`, which is a frame away from the text."""
    best = -np.inf
    for row in itertools.product(" abx", repeat=len(logs)):
        runs = "".join(token for token, _ in itertools.groupby(row)).replace(" ", "")
        passages = runs.split("x")
        # Each passage is whole words, in order. Any may be skipped where the path is away.
        for cuts in itertools.combinations_with_replacement(
            range(len(words) + 1), 2 * len(passages) - 2
        ):
            edges = [0, *cuts, len(words)]
            spelt = ["".join(words[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
            if spelt == passages:
                score = sum(log[token] for log, token in zip(logs, row, strict=True))
                best = max(best, score + 2 * detour * (len(passages) - 1))
    return best


@pytest.mark.parametrize("seed", range(24))
def test_the_path_is_the_best_of_all_rows(seed):
    generator = np.random.default_rng(seed)
    words = ["".join(generator.choice(["a", "b"], n)) for n in generator.integers(1, 3, 2)]
    logits = generator.normal(0, 1.5, (6, 4)).astype("float32")
    detour = generator.choice([-0.25, -1, -50])
    logs = []
    for chances in scipy.special.softmax(logits.astype(float), axis=1):
        blank, a, b = np.log([chances[:2].sum(), *chances[2:]])
        log = {" ": blank, "a": a, "b": b, "x": max(blank, max(a, b) + viterbi.OFF_LETTER)}
        logs.append({token: max(value, viterbi.FLOOR) for token, value in log.items()})

    frames = viterbi.Frames.of(logits, IS_LETTER)
    lattice = viterbi.Lattice.of([[" _ab".index(c) for c in word] for word in words], [detour] * 3)
    emitted = lattice.emits[viterbi.best_path(frames, lattice, *everywhere(frames, lattice))]
    row = [{viterbi.BLANK: " ", viterbi.OFF: "x", 2: "a", 3: "b"}[token] for token in emitted]
    score = sum(log[token] for log, token in zip(logs, row, strict=True))
    score += 2 * detour * spelling(row).count("x")
    assert score == pytest.approx(best_by_search(logs, words, detour))


def talk(generator, count, error_rate):
    """Return random words, and the logits of a model that mishears some of their letters."""
    words = [generator.integers(1, 27, n).tolist() for n in generator.integers(2, 8, count)]
    letters = np.concatenate(words)
    is_wrong = generator.random(len(letters)) < error_rate
    heard = np.where(is_wrong, generator.integers(1, 27, len(letters)), letters)
    logits = np.zeros((3 * len(letters), 27), "float32")
    logits[:, 0] = 8
    logits[np.arange(1, len(logits), 3), letters] = 10
    logits[np.arange(1, len(logits), 3), heard] = 12
    return words, viterbi.Frames.of(logits, np.arange(27) > 0)


@pytest.mark.parametrize("seed", range(6))
def test_the_band_holds_the_path_of_the_whole_table(seed):
    generator = np.random.default_rng(seed)
    said, frames = talk(generator, 700, error_rate=0.4 * (seed % 2))
    omitted, added = generator.integers(0, 500, 2)
    written = said[:omitted] + said[omitted + 150 :]
    written[added:added] = talk(generator, 200, 0)[0]
    lattice = viterbi.Lattice.of(written, [-12] * (len(written) + 1))
    lows, highs = band.around_anchors(frames, lattice)
    assert (highs - lows).mean() < len(lattice.emits) / 3
    np.testing.assert_array_equal(
        viterbi.best_path(frames, lattice, lows, highs),
        viterbi.best_path(frames, lattice, *everywhere(frames, lattice)),
    )


@pytest.mark.parametrize("text", ["true", "another", "repeated"])
def test_the_band_is_no_wider_for_ten_times_the_recording(text):
    def width(times):
        generator = np.random.default_rng(0)
        said, frames = talk(generator, 1000 * (1 if text == "repeated" else times), 0.1)
        if text == "repeated":
            said *= times
            frames = viterbi.Frames.of(np.tile(frames.logits, (times, 1)), np.arange(27) > 0)
        written = talk(generator, len(said), 0)[0] if text == "another" else said
        lattice = viterbi.Lattice.of(written, [-12] * (len(written) + 1))
        lows, highs = band.around_anchors(frames, lattice)
        path = viterbi.best_path(frames, lattice, lows, highs)
        assert ((lows <= path) & (path < highs)).all() and (np.diff(path) >= 0).all()
        assert (lattice.emits[path] == viterbi.OFF).any() == (text == "another")
        return (highs - lows).mean()

    assert width(10) < (1.25 * band.MEAN_STATES if text == "another" else 1.1 * width(1))
