import pytest

from common import outputs
from common.errors import InputError


def test_an_earlier_run_is_moved_aside(tmp_path):
    for content in ("first", "second"):
        (outputs.prepare(tmp_path, ["result"]) / "result").write_text(content)
    outputs.prepare(tmp_path, ["result"])
    assert [path.read_text() for path in sorted(tmp_path.rglob("result"))] == ["first", "second"]
    assert not (tmp_path / "result").exists()


def test_the_users_own_files_are_left_alone(tmp_path):
    (tmp_path / "train").mkdir()
    with pytest.raises(InputError, match=r"not written by these notebooks.*OUTPUT_DIR"):
        outputs.prepare(tmp_path, ["train"])
    assert [path.name for path in tmp_path.iterdir()] == ["train"]


def test_a_run_cannot_replace_its_own_input(tmp_path):
    (outputs.prepare(tmp_path, ["model"]) / "model").mkdir()
    with pytest.raises(InputError, match="This run reads"):
        outputs.prepare(tmp_path, ["model"], [tmp_path / "model"])


def test_an_exported_file_that_the_user_has_edited_is_kept_beside_the_new_one(tmp_path):
    def export():
        with outputs.replacing_together(tmp_path) as staged:
            (staged / "model").mkdir()
            (staged / "model/config.json").write_text("ours")

    export()
    (tmp_path / "model/config.json").write_text("edited")
    export()
    export()
    found = {path.name: path.read_text() for path in tmp_path.glob("model/*")}
    assert found == {"config.json": "ours", "config.json.1.bak": "edited"}


def test_a_failed_write_keeps_the_previous_folder(tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "weights").write_text("good")
    with pytest.raises(OSError, match="full"), outputs.replacing(model) as partial:
        partial.mkdir()
        (partial / "weights").write_text("half")
        raise OSError("The disk is full")
    assert [path.read_text() for path in tmp_path.rglob("weights")] == ["good"]
