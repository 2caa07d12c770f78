"""On Kaggle, the latest submission is also in the current directory."""

from pathlib import Path

import pytest

from common import outputs, submissions
from common.files import kaggle_mounts
from common.text import attempts

NAME = Path("submission.csv")


@pytest.fixture(autouse=True)
def working(tmp_path, monkeypatch):
    (folder := tmp_path / "working").mkdir()
    (tmp_path / "sample.csv").write_text("id,text\na,x\n")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(kaggle_mounts, "WORKING", folder)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    yield folder
    outputs.release()


def submit(text, output_dir="final", *, keep=False):
    folder = outputs.prepare(output_dir, [NAME.name], keep=keep)
    sample = submissions.read_sample(kaggle_mounts.WORKING.parent / "sample.csv")
    sample.plan(["a"], attempts.offer(1)).write([[text]], folder)


def kept():
    return [path.read_text().split(",")[-1].strip() for path in sorted(Path().glob("*.bak"))]


@pytest.mark.parametrize("later", ["final", "other", ".", "../outside"])
def test_it_is_the_latest_whatever_the_output_folder(later):
    submit("old")
    submit("new", later)
    assert NAME.read_text() == Path(later, NAME).read_text() == "id,text\na,new\n" and not kept()
    submit("newest")
    assert "newest" in NAME.read_text() and kept() == ["new"] * (later == ".")


def test_off_kaggle_there_is_no_copy(monkeypatch):
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE")
    submit("a")
    assert [path.name for path in Path().iterdir()] == ["final"]


def test_after_a_change_of_folder_the_top_of_the_output_has_it_too(working, monkeypatch):
    Path("code").mkdir()
    monkeypatch.chdir("code")
    submit("new")
    assert NAME.read_text() == (working / NAME).read_text() == "id,text\na,new\n"


def test_the_users_own_file_and_an_edited_copy_are_kept():
    NAME.write_text("mine")
    outputs.prepare("final", [NAME.name])
    assert NAME.read_text() == "mine"  # It may be their fallback.
    submit("one")
    NAME.write_text("edited")
    submit("two")
    assert "two" in NAME.read_text() and kept() == ["mine", "edited"]


def test_a_copy_whose_original_is_gone_is_kept():
    submit("only")
    outputs.remove(Path("final"))
    submit("new")
    assert kept() == ["only"]


@pytest.mark.parametrize(
    "go_on",
    [
        lambda: outputs.prepare("other", [NAME.name], keep=True),
        lambda: outputs.mark_outdated(Path("final"), [NAME.name]),
        lambda: submissions.Submission().write([], Path("final")),
    ],
)
def test_no_stale_copy_is_left_to_be_scored(go_on):
    submit("old")
    outputs.prepare("kit", ["wheels"])
    assert NAME.exists()
    go_on()
    assert not NAME.exists() and not kept() and len(list(Path("final").rglob(NAME.name))) == 1
