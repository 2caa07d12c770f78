"""Notebooks 01 and 03 pair each sentence with its own clip, or say why they cannot."""

import gzip

import pandas as pd
import pytest

from common.errors import InputError
from common.speech import audio, corpus, recordings

SENTENCES = ["one", "two", "three"]
FILES = ["1.wav", "2.wav", "3.wav"]


def for_records(table, **named):
    clips = corpus.read(table, valid_fraction=0, **named)
    return list(map(audio.find, clips["path"], clips["folders"])), clips["sentence"].tolist()


def for_inference(table, **named):
    clips = recordings.read([], table, **named)
    return clips["file"].tolist(), clips["sentence"].tolist()


@pytest.fixture(params=[for_records, for_inference])
def read(request, tmp_path):
    for name in [*FILES, "a.wav", "b.wav", "c.wav"]:
        (tmp_path / name).touch()

    def names_and_sentences(table, **named):
        if isinstance(table, dict):
            pd.DataFrame(table).to_csv(table := tmp_path / "table.csv", index=False)
        files, sentences = request.param(table, **named)
        return [file and file.name for file in files], sentences

    return names_and_sentences


@pytest.mark.parametrize("column", ["file_name", "Filename", "audio_filepath", "my recording"])
def test_a_column_of_files_beats_ids_that_happen_to_fit(read, capsys, column):
    assert read({"id": [0, 1, 2], column: FILES, "text": SENTENCES}) == (FILES, SENTENCES)
    assert f"from column {column!r}, and the sentences from 'text'" in capsys.readouterr().out


def test_ids_serve_when_no_other_column_finds_a_clip(read):
    assert read({"id": [1, 2, 3], "file": "book.txt", "text": SENTENCES}) == (FILES, SENTENCES)


def test_ids_do_not_stand_in_for_other_files_that_are_missing(read):
    table = {"id": [1, 2, 3], "file_name": [f"/old/{name}" for name in FILES], "text": SENTENCES}
    assert read(table) == (FILES, SENTENCES)
    with pytest.raises(InputError, match=r"such as '/old/1\.wav', are not in"):
        read(table | {"id": [0, 1, 2]})


def test_two_columns_of_clips_need_a_choice(read):
    table = {"noisy": ["a.wav", "b.wav", "c.wav"], "clean": FILES, "said": SENTENCES}
    with pytest.raises(
        InputError, match=r"'noisy' and 'clean' name different clips\. Set AUDIO_COL"
    ):
        read(table, sentence_column="said")
    for column in ("Clean", "2"):
        assert read(table, audio_column=column, sentence_column="said") == (FILES, SENTENCES)


@pytest.mark.parametrize(
    ("table", "parameter"),
    [({"clip": [1], "text": "a"}, "AUDIO_COLUMN"), ({"path": FILES, "said": "a"}, "SENTENCE_COL")],
)
def test_a_missing_column_names_its_parameter(tmp_path, table, parameter):
    pd.DataFrame(table).to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(InputError, match=f"Set {parameter}") as error:
        corpus.read(tmp_path / "table.csv")
    assert "rename" not in str(error.value).lower()


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.jsonl.gz", "manifest.json"])
def test_parquet_and_json_with_a_nested_path(read, tmp_path, name):
    clips = [{"bytes": None, "path": file} for file in FILES]
    table = pd.DataFrame({"id": [0, 1, 2], "audio": clips, "transcription": SENTENCES})
    if name.endswith("parquet"):
        table.to_parquet(tmp_path / name)
    else:
        table.to_json(tmp_path / name, orient="records", lines=True)
    assert read(tmp_path / name) == (FILES, SENTENCES)


@pytest.mark.parametrize("reader", [for_records, for_inference])
def test_audio_inside_a_table_is_written_out(tmp_path, monkeypatch, reader):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    names = ["../../z.wav", "other/z.mp3", None]
    clips = [{"bytes": text.encode(), "path": n} for text, n in zip(SENTENCES, names, strict=True)]
    table = pd.DataFrame({"path": "/stale/z.wav", "audio": clips, "text": SENTENCES})
    table.to_parquet(tmp_path / "a.parquet")
    files, sentences = reader(tmp_path / "a.parquet")
    assert [file.read_text() for file in files] == sentences == SENTENCES
    assert files[0].name == "z.wav" and len({file.stem for file in files}) == 3
    assert {file.parent.parent for file in files} == {tmp_path / "cache/tpu-notebooks/clips"}

    table[["audio"]].to_parquet(tmp_path / "a.parquet")
    assert [file.read_text() for file in for_inference(tmp_path / "a.parquet")[0]] == SENTENCES


@pytest.mark.parametrize(
    ("lines", "files", "sentences"),
    [
        (
            ['x|he said."|he said."', 'z|"In 1, 2, 3,|"In one, two, three,'],
            ["x.wav", None],
            ['he said."', '"In one, two, three,'],
        ),
        (["one;1.wav", "two;2.wav"], FILES[:2], SENTENCES[:2]),
        (["1.wav\tone", "2.wav\ttwo"], FILES[:2], SENTENCES[:2]),
        (['1,"one, two",7', "2,two,8"], FILES[:2], ["one, two", "two"]),
    ],
)
def test_a_table_without_a_header_keeps_its_first_row(read, tmp_path, lines, files, sentences):
    (tmp_path / "wavs").mkdir()
    (tmp_path / "wavs/x.wav").touch()
    (path := tmp_path / "metadata.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert read(path) == (files, sentences)


def test_the_reported_table_without_a_header(read, real_data):
    table = real_data / "reported/table_no_header/metadata.csv"
    assert read(table) == (["clip.wav"], ["open the window"])


def test_an_unclear_first_line_is_asked_about(read, tmp_path):
    (path := tmp_path / "metadata.csv").write_text("Chapter one\nz|In one\nb|he said")
    with pytest.raises(InputError, match="HAS_HEADER = False"):
        read(path)
    assert read(path, has_header=False) == ([None, "b.wav"], ["In one", "he said"])


def test_unnamed_columns_of_text_are_asked_about(read, tmp_path):
    (path := tmp_path / "list.txt").write_text("1.wav|Anastasia|no\n2.wav|Maximilian|yes\n")
    with pytest.raises(InputError, match=r"""SENTENCE_COLUMN = "3"  # 'no'"""):
        read(path)
    assert read(path, sentence_column="3") == (FILES[:2], ["no", "yes"])


@pytest.mark.parametrize(
    ("named", "column"), [({}, 3), ({"audio_column": "2", "sentence_column": "3"}, 2)]
)
def test_the_reported_fleurs_table(read, real_data, named, column):
    expected = pd.read_csv(
        path := real_data / "reported/fleurs_tsv/train.tsv", sep="\t", header=None
    )
    assert len(expected) == 6
    assert read(path, **named) == (expected[1].tolist(), expected[column].tolist())


def test_the_reported_kaldi_folder(read, real_data):
    files, sentences = read(path := real_data / "reported/kaldi_folder/data/text")
    assert files == ["s0-u0.wav", "s0-u2.wav", "s1-u1.wav", "s1-u3.wav"]
    assert sentences == [line.partition(" ")[2] for line in path.read_text().splitlines()]
    assert corpus.read(path)["speaker"].tolist() == ["s0", "s0", "s1", "s1"]


@pytest.mark.parametrize("name", ["1-1.trans.txt", "prompts.txt", "text"])
def test_an_id_and_its_words_on_each_line(read, tmp_path, name):
    (path := tmp_path / name).write_bytes(b'\xef\xbb\xbf1 "one", he said\r\n\r\n9 x\r\nb  two \r\n')
    assert read(path) == (["1.wav", None, "b.wav"], ['"one", he said', "x", "two"])


def test_kaldis_recordings_are_found_from_its_recipe_and_no_command_is_run(read, tmp_path):
    (data := tmp_path / "data/train").mkdir(parents=True)
    (data / "text").write_text("first one\nsecond two\n")
    (data / "wav.scp").write_text("second 2.wav\nfirst 1.wav\n")
    assert read(data / "text") == (FILES[:2], SENTENCES[:2])
    with pytest.raises(InputError, match=r"TABLE = \['.*text'\]"):
        read(data / "wav.scp")
    (data / "wav.scp").write_text("second /old/2.wav\nfirst /old/1.wav\n")
    assert read(data / "text") == (FILES[:2], SENTENCES[:2])
    (data / "wav.scp").write_text("first sox 1.wav -t wav - |\n")
    with pytest.raises(InputError, match="commands, which are never run"):
        read(data / "text")


def test_one_file_with_different_sentences_needs_times(read):
    table = {"path": ["1.wav", "2.wav", "1"], "duration": 1, "text": SENTENCES}
    with pytest.raises(InputError, match=r"no times: 'one' on line 2 .* 'three' on line 4"):
        read(table)
    assert len(read(table | {"text": ["One.", "two", "one"]})[0]) == 3
