import pytest

from common.errors import InputError
from common.speech import corpus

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
    assert excluded("spk1/002.wav") == [] and "match no clip" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"'001' in EXCLUDE fits 2 different clips.*folder"):
        excluded("001")


def test_a_list_of_errors_goes_by_its_paths(excluded, tmp_path):
    (tmp_path / "errors.csv").write_text("id,path,cer\n001,spk2/001.wav,0.9\n001,spk1/001.wav,0\n")
    assert excluded("{}/errors.csv") == ["spk2/001.wav"]
