import pytest
import soundfile

from common.errors import InputError
from common.speech import corpus, recordings
from tests.speech import helpers

CUES = [((0.5, 2.0), "Good morning, Zoë & co"), ((2.25, 4.0), "room 101"), ((61.0, 62.5), "7")]
SUBRIP = """1
00:00:00,500 --> 00:00:02,000
Good morning,
Zoë & co

2
00:00:02,250 --> 00:00:04,000
room
101

3
00:01:01,000 --> 00:01:02,500
7
"""
WEBVTT = """WEBVTT - a title
Language: en

STYLE
::cue { color: red }

first
00:00.500 --> 00:02.000 align:start position:10%
<v Ann>Good <c.loud>morning,</c></v>
Zoë &amp; co

NOTE checked
twice

a name
00:00:02.250 --> 00:00:04.000
room<00:00:03.000><c> 101</c>

01:01.000 --> 01:02.500
7
"""
ROLLING = """WEBVTT

00:00:00.500 --> 00:00:02.000
\x20
Good<00:00:01.000><c> morning, Zoë &amp; co</c>

00:00:02.000 --> 00:00:02.010
Good morning, Zoë &amp; co
\x20

00:00:02.250 --> 00:00:04.000
Good morning, Zoë &amp; co
room<00:00:03.000><c> 101</c>

00:00:04.000 --> 00:00:04.010
room 101
\x20

00:01:01.000 --> 00:01:02.500
room 101
7
"""


@pytest.fixture
def read(tmp_path):
    soundfile.write(tmp_path / "talk.wav", helpers.tone(1000, 70, 100), 1000)

    def cues(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        clips = corpus.read(tmp_path, valid_fraction=0)
        assert set(clips["recording"]) == {tmp_path / "talk.wav"}
        return list(zip(clips["span"], clips["sentence"], strict=True))

    return cues


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("talk.srt", SUBRIP, "utf-8"),
        ("talk.SRT", SUBRIP.replace("\n", "\r\n"), "utf-16"),
        ("talk.en-GB.srt", "\n\n" + SUBRIP.replace(",500", ".500").strip(), "utf-8-sig"),
        ("talk.wav.srt", SUBRIP.replace("\n\n", "\n").replace("\n", "\r"), "utf-8"),
        (
            "talk.srt",
            SUBRIP.replace("Good", r'{\an8}<font color="red"><i>Good</i></font>'),
            "utf-8",
        ),
        ("talk.srt", SUBRIP + "\n4\n00:01:03,000 --> 00:01:04,000\n\n\n", "utf-8"),
        ("talk.vtt", WEBVTT, "utf-8-sig"),
        ("talk.vtt", WEBVTT.replace("\n", "\r\n"), "utf-8"),
        ("talk.en.vtt", ROLLING, "utf-8"),
    ],
)
def test_subtitles_as_people_save_them_give_the_same_segments(read, name, text, encoding):
    assert read(name, text, encoding) == CUES


def test_cues_that_stay_while_the_next_is_said_end_where_it_starts(read):
    lingering = SUBRIP.replace("00:00:02,000", "00:01:01,000").replace("00:00:04,0", "00:01:02,5")
    assert [span for span, _ in read("talk.srt", lingering)] == [
        (0.5, 2.25),
        (2.25, 61),
        (61, 62.5),
    ]


def test_notebook_03_takes_them_as_its_table(read, tmp_path):
    read("talk.srt", SUBRIP)
    clips = recordings.read([], tmp_path / "talk.srt")
    assert list(zip(clips["span"], clips["sentence"], strict=True)) == CUES


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("talk.srt", SUBRIP.replace("00:00:04,000", "4 s"), r"talk.srt \(TRAIN_TABLE\), line 7,"),
        ("talk.vtt", WEBVTT.replace("01:02.500", "1:2"), "line 19,"),
        ("talk.srt", "Just words.", "has no cues"),
        ("other.srt", SUBRIP, r"no recording of its name.*AUDIO_DIR"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


def test_a_translation_is_not_taken_for_a_second_transcript(read):
    read("talk.en.srt", SUBRIP)
    with pytest.raises(InputError, match=r"Both .*talk.en.srt and .*talk.fr.srt"):
        read("talk.fr.srt", SUBRIP.replace("Good morning", "Bonjour"))
