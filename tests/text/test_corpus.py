from common import paths
from common.text import corpus, tasks
from common.text.rows import splitting
from tests.text import helpers

TASK = tasks.classification("text", "label")


def labelled(path, names):
    return helpers.write_lines(
        path, [{"text": f"{path.name} {n}", "label": x} for n, x in enumerate(names)]
    )


def test_held_out_questions_share_no_context_with_training():
    train, valid = corpus.splits(paths.samples("text", "squad_train.json"), [], tasks.squad())
    assert (len(list(train)), len(list(valid))) == (1080, 120)
    assert not {row.group for row in train} & {row.group for row in valid}


def test_the_held_out_part_stops_growing(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_HELD_OUT", 10)
    train, valid = corpus.splits(labelled(tmp_path / "a.jsonl", "ab" * 250), [], TASK)
    assert (len(list(train)), len(list(valid))) == (490, 10)


def test_a_folder_does_not_leak_its_validation_file(tmp_path):
    labelled(tmp_path / "train.jsonl", "ab")
    train, _ = corpus.splits(tmp_path, labelled(tmp_path / "valid.jsonl", "aab"), TASK)
    assert len(list(train)) == 2
