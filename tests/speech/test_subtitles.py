import itertools

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from common.speech import subtitles, vocabulary

WORDS = st.tuples(
    st.text("abক\u09c7.", min_size=1, max_size=60), st.integers(0, 60), st.integers(1, 500)
)


@settings(derandomize=True, deadline=None)
@given(st.lists(WORDS, max_size=30))
def test_cues_keep_every_letter_in_order_and_within_the_limits(drawn):
    words, frame = [], 0
    for text, gap, length in drawn:
        start, frame = frame + gap, frame + gap + length + len(text)
        words.append(subtitles.Timed(text, start / 50, frame / 50))
    cues = subtitles.cues(words, frame / 50)
    assert "".join("".join(cue.text.split()) for cue in cues) == "".join(w.text for w in words)
    for cue in cues:
        lines = cue.text.split("\n")
        assert 0 < cue.end - cue.start <= 7 + 1e-9 and len(lines) <= 2
        assert all(0 < len(line) <= 42 for line in lines)
    assert all(cue.end <= later.start for cue, later in itertools.pairwise(cues))


def test_a_long_cue_breaks_in_its_longest_pause_and_its_lines_are_even():
    starts = [0.3 * number + 0.4 * (number >= 12) for number in range(20)]
    first, second = subtitles.cues([subtitles.Timed("word", t, t + 0.2) for t in starts], 10)
    assert first.text == "\n".join([" ".join(["word"] * 6)] * 2) and second.start == starts[12]


def test_each_clip_gets_a_file_of_its_own_inside_the_folder(tmp_path):
    tokens = vocabulary.Vocabulary(("<pad>", "|", "a"), 0)
    clips = pd.DataFrame({"id": ["talk", "Talk", "../../up", "ক" * 200, "silent"]})
    paths = [np.array([0] * 50 + [2, 0, 2, 1, 2] + [0] * 50)] * 4 + [np.zeros(0, int)]
    files = subtitles.write(clips, paths, tokens, "en", 0.02, tmp_path)
    assert [file.stem for file in files] == ["talk", "Talk_2", "_._.._up", "ক" * 66, "silent"]
    assert sorted(tmp_path.glob("**/*.srt")) == sorted(files) and not files[-1].read_text()
    assert files[0].read_text() == "1\n00:00:01,000 --> 00:00:01,600\naa a\n\n"
