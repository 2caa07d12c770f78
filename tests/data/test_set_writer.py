import shutil

import pandas as pd
import pytest

from common import outputs
from common.data import records
from common.errors import InputError
from common.motion import data, examples
from common.motion import writer as motion_writer
from common.speech import audio, corpus, reader, samples, writer
from tests.motion import helpers


class DeathError(BaseException):
    pass


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def counting(monkeypatch, module, name, dies_at=None):
    calls, function = [], getattr(module, name)

    def counted(*arguments):
        calls.append(1)
        if len(calls) == dies_at:
            raise DeathError
        return function(*arguments)

    monkeypatch.setattr(module, name, counted)
    return calls


@pytest.fixture(scope="module")
def clips():
    table = corpus.read(samples.TRAIN_TABLE, samples.VALID_TABLE)
    train = table[table["split"] == "train"]
    chosen = pd.concat([train.tail(10), train.head(20), table[table["split"] == "valid"].head(4)])
    chosen.iloc[2, chosen.columns.get_loc("path")] = "=absent.mp3"
    return chosen.assign(text=chosen["sentence"])


def write(clips, folder, **options):
    folder = outputs.prepare(folder, writer.OUTPUTS)
    return writer.write(clips, folder, language="bn", shard_megabytes=0.1, workers=1, **options)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, clips):
    write(clips, folder := tmp_path_factory.mktemp("whole"))
    return folder


@pytest.fixture
def unfinished(tmp_path, clips, monkeypatch):
    counting(monkeypatch, audio, "load", dies_at=22)
    with pytest.raises(DeathError):
        write(clips, tmp_path)
    monkeypatch.undo()
    return tmp_path


def test_speech_goes_on_from_the_last_whole_shard(unfinished, clips, whole, monkeypatch):
    for source in (unfinished, unfinished / "train", unfinished / "train/*.tfrecord"):
        with pytest.raises(InputError, match="are unfinished"):
            reader.index(source)
    loaded = counting(monkeypatch, audio, "load")
    write(clips, unfinished)
    assert contents(unfinished) == contents(whole) and len(loaded) < 18
    assert "'=absent.mp3,missing file" in (whole / "rejected.csv").read_text()


def test_a_shard_cut_in_between_is_written_again(unfinished, clips, whole):
    (unfinished / "train/shard-00001.tfrecord").write_bytes(b"cut")
    write(clips, unfinished)
    assert contents(unfinished) == contents(whole)


def test_other_settings_do_not_continue_it(unfinished, clips):
    write(clips, unfinished, audio_format="wav")
    first = reader.index(unfinished).iloc[0]
    assert records.fetch(*first[records.PLACE])["audio"].startswith(b"RIFF")
    assert (unfinished / "previous/1/train/shard-00000.tfrecord").exists()


def test_motion_goes_on_from_the_last_whole_shard(tmp_path, motion_records, monkeypatch):
    counting(monkeypatch, examples, "pack", dies_at=70)
    with pytest.raises(DeathError):
        helpers.write_records(tmp_path)
    with pytest.raises(InputError, match="are unfinished"):
        data.open_splits([], tmp_path)
    monkeypatch.undo()
    drawn = counting(monkeypatch, examples, "pack")
    manifest = helpers.write_records(tmp_path)
    assert contents(tmp_path) == contents(motion_records) and len(drawn) < manifest["examples"] - 20


def test_parts_add_up_to_the_whole(tmp_path, motion_records, capsys):
    for part in (1, 2, 3):
        (folder := tmp_path / f"part {part}").mkdir()
        motion_writer.write(helpers.maker(stride=60), folder, workers=1, part=(part, 3))
    parts, entire = (data.open_splits([], given)[1] for given in (tmp_path, motion_records))
    assert parts.index["crc32"].tolist() == entire.index["crc32"].tolist()
    data.open_splits([], tmp_path / "part [13]")
    assert "has parts 1, 3 of 3" in capsys.readouterr().out


def flip(path):
    path.write_bytes(path.read_bytes()[:99] + b"wrong" + path.read_bytes()[104:])


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: records.index_path(path).write_text("{"),
        flip,
    ],
    ids=["missing", "empty", "cut", "index", "corrupt"],
)
def test_a_bad_shard_is_named_and_skipped_only_on_request(tmp_path, whole, capsys, damage):
    folder = shutil.copytree(whole, tmp_path / "আমার records")
    good, shard = reader.index(folder), folder / "train/shard-00001.tfrecord"
    damage(shard)
    with pytest.raises(InputError, match=r"shard-00001.*SKIP_BAD_SHARDS=True"):
        reader.index(folder)
    lost = good["shard"] == str(shard)
    assert reader.index(folder, skip_bad=True)["id"].tolist() == good["id"][~lost].tolist()
    assert (
        f"1 of {good['shard'].nunique()} shards, with {lost.sum()} examples"
        in capsys.readouterr().out
    )
