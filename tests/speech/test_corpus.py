import csv

import pytest

from common.errors import InputError
from common.speech import corpus
from tests.speech.helpers import write_clips


def table(folder, text, name="table.csv"):
    (folder / "a.wav").touch()
    (folder / name).write_text(text)
    return folder / name


def test_votes_decide_the_split(tmp_path):
    path = table(tmp_path, "path,sentence,up_votes,down_votes\na,x,2,1\nb,x,1,1\nc,x,0,2\nd,x,,\n")
    assert corpus.read(path)["split"].tolist() == ["train", *["unverified"] * 3]


def test_kaggles_split_column_and_ids(tmp_path):
    clips = corpus.read(table(tmp_path, "id,sentence,split\na,x,train\n007,x,Valid\nc,x,test\n"))
    assert clips["id"].tolist() == ["a", "007", "c"]
    assert clips["split"].tolist()[:2] == ["train", "valid"]
    assert clips["reason"].tolist() == ["", "", "split is 'test', neither train nor valid"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("column", ["client_id", "sentence"])
def test_a_hold_out_takes_whole_speakers_or_whole_sentences(tmp_path, seed, column):
    rows = [f"{'a' if n == 0 else n},g{n % 23},s{n % 31}" for n in range(300)]
    header = f"path,sentence,{'client_id' if column == 'client_id' else 'other'}"
    clips = corpus.read(table(tmp_path, "\n".join([header, *rows])), valid_fraction=0.1, seed=seed)
    groups = clips.groupby("split")["speaker" if column == "client_id" else "sentence"].agg(set)
    assert not groups["train"] & groups["valid"]
    assert 20 <= (clips["split"] == "valid").sum() <= 30


def test_two_speakers_are_enough_for_a_hold_out(tmp_path):
    clips = corpus.read(table(tmp_path, "path,sentence,speaker\na,x,p\nb,x,p\nc,x,q\n"))
    assert clips["split"].tolist() == ["train", "train", "valid"]


def test_exclusions_come_from_lists_and_files(tmp_path, capsys):
    path = table(tmp_path, "path,sentence\na.mp3,x\nb.mp3,x\nc.mp3,x\nd.mp3,x\n")
    (tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbfb\r\ntypo\r\n\r\n")
    listed = table(tmp_path, "ID,cer\nc,0.9\n", "worst.csv")
    clips = corpus.read(path, exclude=["a.mp3", str(tmp_path / "ids.txt"), str(listed)])
    assert clips["reason"].tolist() == ["excluded"] * 3 + [""]
    assert "match no clip, such as 'typo'" in capsys.readouterr().out


def test_a_clip_in_both_tables_is_only_validated_on(tmp_path):
    for speaker in ("p", "q"):
        (tmp_path / speaker).mkdir()
        write_clips(tmp_path / speaker, ["1.wav"])
    train = table(tmp_path, "path,sentence\na.mp3,x\np/1.wav,x\nq/1.wav,x\n")
    clips = corpus.read(train, table(tmp_path, "id,sentence\na,x\n", "dev.csv"))
    assert clips["reason"].tolist() == ["duplicate of a clip in valid", "", "", ""]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,sentence\nz.mp3,x\n", "such as 'z.mp3', are not in .* Set AUDIO_DIR"),
        ("path,sentence,up_votes\na,x,many\n", "line 2: up_votes must be a whole number"),
        ("path,sentence\n", "no rows"),
    ],
)
def test_mistakes_stop_before_any_audio_is_decoded(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        corpus.read(table(tmp_path, text))


@pytest.mark.parametrize(
    ("name", "quoting"),
    [
        ("en/validated.tsv", csv.QUOTE_MINIMAL),
        ("as/validated.tsv", csv.QUOTE_MINIMAL),
        ("en_tsv_only/validated.tsv", csv.QUOTE_NONE),
        ("en_tsv_only/invalidated.tsv", csv.QUOTE_NONE),
    ],
)
def test_no_common_voice_sentence_is_altered_by_quoting(real_data, tmp_path, name, quoting):
    path = real_data / "common_voice" / name
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=quoting))
    (tmp_path / rows[0]["path"]).touch()
    sentences = corpus.read(path, audio_dir=tmp_path)["sentence"].tolist()
    assert sentences == [row["sentence"] for row in rows]
    assert any('"' in sentence for sentence in sentences)
