"""Find where a recording can be cut: in the quiet between two words, and never at a spike."""

import numpy as np
import pandas as pd
import scipy.ndimage

from common.speech import audio, windows

# In seconds. A spike marks a letter's middle or end, so a word outlasts its spikes.
_SHORTEST, _SURE = 0.14, 0.4  # A gap between those two is a pause only if it is quiet.
_NEAREST, _LEAD, _TAIL = 0.14, 0.36, 0.44  # How far a cut lies from its word.
_SMOOTHING, _CONTEXT = 0.1, 2.0  # The first outlasts the silence in a p or a t.
_SILENCE = 2.0  # What a segment may keep of the pause after it. A model must learn silence too.
_QUIET_DB = 15  # Below the loudest speech nearby.


def loudness(file: audio.Recording, cutter: windows.Cutter) -> np.ndarray:
    """Return the decibels of each of the model's frames."""
    import librosa

    levels, size = [], cutter.stride
    for window in cutter.cut(audio.blocks(file)):
        rms = librosa.feature.rms(
            y=window.samples, frame_length=size, hop_length=size, center=False
        )
        levels.append(rms[0, window.first : window.stop])
    width = max(round(_SMOOTHING * audio.SAMPLE_RATE / cutter.stride), 1)
    power = scipy.ndimage.uniform_filter1d(np.concatenate(levels).astype(float) ** 2, width)
    return librosa.power_to_db(np.maximum(power, 0), top_db=None)


def mark(
    words: pd.DataFrame, omitted: np.ndarray, decibels: np.ndarray, frame_seconds: float
) -> pd.DataFrame:
    """Add the frames `cut_before` and `cut_after` to the words that have a pause on that side.

    A segment may run on from the second to `quiet_until`.

    Args:
        words: From `word_times.find`.
        omitted: From `word_times.omitted`.
    """
    shortest, sure, nearest, lead, tail, context, silence = (
        round(seconds / frame_seconds)
        for seconds in (_SHORTEST, _SURE, _NEAREST, _LEAD, _TAIL, _CONTEXT, _SILENCE)
    )
    quiet_levels = scipy.ndimage.maximum_filter1d(decibels, context) - _QUIET_DB
    is_quiet = decibels < quiet_levels

    def quietest(first: int, last: int) -> int:
        first, last = np.clip([first, last], 0, len(decibels) - 1)
        return int(first + decibels[first : last + 1].argmin())

    def cuts(end: int, start: int) -> tuple[float, float]:
        """Return where the sound before a gap is cut, and where the one after it is."""
        if start - end < shortest:
            return np.nan, np.nan
        margin = min(nearest, (start - end) // 3)
        after = quietest(end + margin, min(end + tail, start - margin))
        before = quietest(max(start - lead, end + margin), start - margin)
        if before < after:
            after = before = min(after, before, key=decibels.__getitem__)
        is_pause = start - end >= sure or (is_quiet[after] and is_quiet[before])
        return (after, before) if is_pause else (np.nan, np.nan)

    said = words[words["reason"] == ""]
    starts, ends = said["start"].to_numpy(int), said["end"].to_numpy(int)
    # A word's neighbour is a word or omitted speech. The recording's own edges are pauses.
    far = len(decibels) + sure
    all_starts = np.sort([*starts, *omitted[:, 0], far])
    all_ends = np.sort([-far, *ends, *omitted[:, 1]])
    previous = all_ends[all_ends.searchsorted(starts, "right") - 1]
    following = all_starts[all_starts.searchsorted(ends)]
    closes = np.diff(said["passage"], append=-1) != 0
    befores = [cuts(*gap)[1] for gap in zip(previous, starts, strict=True)]
    afters = [cuts(*gap)[0] for gap in zip(ends, following, strict=True)]
    untils = list(afters)
    for word in np.flatnonzero(~closes & ~np.isnan(afters)):
        first = int(afters[word])
        pause = decibels[first : min(int(befores[word + 1]), first + silence)]
        sounds_at = np.flatnonzero(pause >= quiet_levels[ends[word]])
        untils[word] += max(sounds_at[0] - nearest, 0) if len(sounds_at) else len(pause)
    marks = {"cut_before": befores, "cut_after": afters, "quiet_until": untils}
    return words.join(pd.DataFrame(marks, said.index, dtype=float))
