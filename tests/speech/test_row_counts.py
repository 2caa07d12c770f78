"""Every row of a table of clips is used or counted, and losing many stops the run."""

import re

import numpy as np
import pandas as pd
import pytest
import soundfile

from common import submissions
from common.errors import InputError
from common.speech import audio, corpus, inference, reader, recordings, submission, writer

# What a row can be, as its file, times, sentence and split, and whether notebook 01 loses it.
KINDS = {
    "good": ("a.wav,{n},{n}.5,word{n},", False),
    "valid": ("b.wav,{n},{n}.5,word{n},valid", False),
    "unlabelled": ("a.wav,{n},{n}.5,,", False),
    "test": ("a.wav,{n},{n}.5,word{n},test", False),
    "backwards": ("a.wav,{n}.5,{n},word{n},", True),
    "missing": ("gone{n}.wav,,,word{n},", True),
    "nameless": (",,,word{n},", True),
    "broken": ("broken.wav,{n},{n}.5,word{n},", True),
    "repeat": ("a.wav,0,0.5,word0,", True),
}


@pytest.fixture
def table(tmp_path):
    for seed, name in enumerate("ab"):
        sound = np.random.default_rng(seed).uniform(-0.5, 0.5, 32 * 16_000)
        soundfile.write(tmp_path / f"{name}.wav", sound, 16_000)
    (tmp_path / "broken.wav").write_text("Not audio.")

    def write(kinds):
        rows = [kind and f"id{n}," + KINDS[kind][0].format(n=n) for n, kind in enumerate(kinds)]
        (tmp_path / "t.csv").write_text("\n".join(["id,path,start,end,sentence,split", *rows]))
        return tmp_path / "t.csv"

    return write


def make_records(path, limit):
    clips = corpus.read(path, valid_fraction=0, max_rejected=limit)
    options = {"language": "en", "workers": 1, "max_rejected": limit}
    return writer.write(clips.assign(text=clips["sentence"]), path.parent, **options)


def advised(error):
    return float(re.search(r"^MAX_REJECTED = (\S+)$", str(error.value), re.MULTILINE)[1])


@pytest.mark.parametrize("seed", range(4))
def test_rows_add_up_and_each_is_predicted_under_its_own_id(tmp_path, table, seed):
    kinds = ["good", *np.random.default_rng(seed).choice([*KINDS, ""], 30)]
    lines = [line for line, kind in enumerate(kinds, 2) if kind]
    manifest = make_records(path := table(kinds), 0.1)
    rejected = pd.read_csv(tmp_path / "rejected.csv")
    texts = [text for split in corpus.SPLITS for text in reader.index(tmp_path, split)["text"]]
    used = sorted(int(text.removeprefix("word")) + 2 for text in texts)
    assert used == [line for line in lines if kinds[line - 2] in ("good", "valid")]
    assert sorted([*used, *rejected["line"]]) == lines and manifest["rows"] == len(lines)
    assert rejected["reason"].notna().all()

    clips = recordings.read([], path, max_rejected=0.1)
    planned = submission.plan(submissions.read_sample(""), clips)
    said = [f"line {line}" for line in clips["line"]]
    submission.write(clips, said, {}, ["id", "sentence"], tmp_path, planned)
    written = pd.read_csv(tmp_path / "submission.csv").to_numpy().tolist()
    assert written == [[f"id{line - 2}", f"line {line}"] for line in lines]


@pytest.mark.parametrize("kind", [kind for kind, (_, is_lost) in KINDS.items() if is_lost])
def test_many_losses_stop_the_run_at_once_and_its_advice_goes_on(table, monkeypatch, kind):
    path = table(["good"] * 4 + [kind] * 21 + ["broken", "good"])
    with monkeypatch.context() as patch, pytest.raises(InputError, match="line 6 of") as error:
        if kind != "broken":
            patch.delattr(audio, "blocks")
        make_records(path, 0.1)
    assert "21 of the 27 rows" in str(error.value)
    assert make_records(path, advised(error))["rejected"] == 22


def test_a_few_losses_and_rows_that_were_never_meant_do_not(table):
    kinds = ["good"] + ["missing"] * 20 + ["unlabelled", "test"] * 25
    assert make_records(table(kinds), 0.1)["rejected"] == 70
    path = table(["valid"] + ["repeat"] * 30)
    assert (corpus.read(path, exclude=["a"], max_rejected=0.1)["reason"] == "excluded").sum() == 30


def test_inference_stops_before_the_model_runs(table):
    with pytest.raises(InputError, match="21 of the 23 rows of TABLE") as error:
        recordings.read([], path := table(["good", "broken"] + ["missing"] * 21), max_rejected=0.1)
    files = recordings.read([], path, max_rejected=advised(error))["file"].tolist()
    with pytest.raises(InputError, match=r"22 of the 23 .* undecodable audio \(1\)"):
        inference.run(
            None, files, None, 8, num_buckets=1, normalise=True, workers=1, max_rejected=0.1
        )


def test_files_of_one_name_in_different_folders_have_their_paths_as_ids(tmp_path, table):
    (tmp_path / "t.csv").write_text("path\na.wav\nother/a.wav\nb.wav\nb\n")
    assert recordings.read([], tmp_path / "t.csv")["id"].tolist() == [
        "a.wav",
        "other/a.wav",
        "b",
        "b",
    ]
