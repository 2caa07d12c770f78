import pandas as pd
import pytest

from common.errors import InputError
from common.speech import corpus, reader, recordings, submission, vocabulary
from tests.speech import helpers

NAMES = ["spk1/001.wav", "spk2/001.wav", "spk2/002.wav"]


@pytest.fixture
def excluded(tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "t.csv").write_text("path,sentence\n" + "".join(f"{name},a\n" for name in NAMES))

    def read(entry):
        clips = corpus.read(tmp_path / "t.csv", exclude=[entry.format(tmp_path)], valid_fraction=0)
        return clips["path"][clips["reason"] == "excluded"].tolist()

    return read


@pytest.mark.parametrize(
    "entry", ["spk1/001.wav", "spk1\\001.mp3", "./spk1/001", "{}/spk1/001.wav", "/old/spk1/001.wav"]
)
def test_a_path_drops_one_speakers_clip(excluded, entry):
    assert excluded(entry) == ["spk1/001.wav"]


def test_an_id_must_fit_one_clip(excluded, capsys):
    assert excluded("002") == ["spk2/002.wav"]
    assert excluded("spk1/002.wav, 002") == ["spk2/002.wav"]
    assert "1 of the ids in EXCLUDE match no clip" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"'001' in EXCLUDE fits 2 different clips.*folder"):
        excluded("001")


@pytest.mark.parametrize("entry", ["spk1/002.wav", "003, 004", "{}/ids.txt", "{}/errors.csv"])
def test_a_list_that_matches_no_clip_stops_the_run(excluded, tmp_path, entry):
    (tmp_path / "ids.txt").write_text("003\n")
    (tmp_path / "errors.csv").write_text("id,cer\n003,0.9\n004,0.1\n")
    with pytest.raises(InputError, match=r"in EXCLUDE matches no clip\. .* such as '001'"):
        excluded(entry)


@pytest.mark.parametrize("rows", ["002,0.1", "002,0.1\ngone,0.9", ""])
def test_a_list_of_errors_may_have_nothing_left_to_exclude(excluded, tmp_path, rows):
    (tmp_path / "errors.csv").write_text(f"id,cer\n{rows}")
    assert excluded("{}/errors.csv") == []


def test_a_list_of_errors_goes_by_its_paths(excluded, tmp_path):
    (tmp_path / "errors.csv").write_text("id,path,cer\n001,spk2/001.wav,0.9\n001,spk1/001.wav,0\n")
    assert excluded("{}/errors.csv") == ["spk2/001.wav"]


def test_errors_leave_validation_and_the_hold_out_as_they_were(real_data, tmp_path, capsys):
    train, valid = (real_data / "bn_openslr53" / name for name in ("train.csv", "validation.csv"))
    errors = pd.concat(map(pd.read_csv, (train, valid)))[["path"]].assign(cer=[0.9, 0.5] * 200)
    errors.to_csv(listed := tmp_path / "errors.csv", index=False)
    for tables in ((train, valid), (train,)):
        before, after = corpus.read(*tables), corpus.read(*tables, exclude=[str(listed)])
        assert after["split"].equals(before["split"]) and (before["split"] == "valid").any()
        wanted = (before["split"] == "train") & (before.index % 2 == 0)
        assert (after["reason"] == "excluded").equals(wanted)
    assert "33 validation clips are above MAX_CER and stay" in capsys.readouterr().out


@pytest.fixture
def stored(tmp_path):
    """Records whose ids repeat, with a/1 and b/1 in training and c/1 and c/2 in validation."""
    rows = [
        f"{name}.wav,{name},{name[0]},{'valid' if 'c' in name else ''}"
        for name in ("a/1", "b/1", "c/1", "c/2")
    ]
    (tmp_path / "t.csv").write_text("\n".join(["path,sentence,speaker,split", *rows]))
    for folder in "abc":
        (tmp_path / folder).mkdir()
    helpers.write_clips(tmp_path, [row.partition(",")[0] for row in rows])
    helpers.write_records(tmp_path / "records", tmp_path / "t.csv")
    splits = reader.index_splits(tmp_path / "records", [])
    return lambda *exclude: [own["text"].tolist() for own in reader.without(*splits, exclude)]


def test_records_are_left_out_by_a_list_that_was_made_from_them(stored, tmp_path):
    clips, tokens = recordings.read(tmp_path / "records"), vocabulary.build(["abc12"])
    said = ["a/1", "wrong", "wrong", "wrong"]
    references = clips["sentence"].map(tokens.clean)
    submission.write_errors(clips, references, said, tokens, tmp_path, [0.5] * len(said))
    for name in ("clip_errors.csv", "clip_errors.xlsx"):
        assert stored(str(tmp_path / name)) == [["a/1"], ["c/1", "c/2"]]


def test_records_are_left_out_by_name(stored):
    assert stored("2") == [["a/1", "b/1"], ["c/1"]]
    assert stored("clips/a/1.wav") == [["b/1"], ["c/1", "c/2"]]
    with pytest.raises(InputError, match=r"'1' in EXCLUDE fits 3 different records.*notebook 03"):
        stored("1")
    with pytest.raises(InputError, match="matches no clip"):
        stored("3")
    with pytest.raises(InputError, match="every validation clip"):
        stored("c/1", "2")
