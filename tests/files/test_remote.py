"""Kaggle's inputs and buckets, both as folders of the test's own."""

import os
import sys
import types
import zipfile
from pathlib import Path

import pytest
import tensorflow as tf

from common import hub, outputs, paths
from common.errors import InputError
from common.files import cloud_storage, kaggle_mounts
from common.hub import downloads
from common.speech import reader

FLAT, NESTED = "clips", "datasets/owner/clips"


@pytest.fixture
def mount(tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLE_CACHE_MOUNT_FOLDER", str(tmp_path / "input"))

    def add(name):
        (path := tmp_path / "input" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
        return path

    return add


@pytest.mark.parametrize("layout", [FLAT, NESTED])
@pytest.mark.parametrize(
    "name",
    [
        FLAT,
        "owner/clips",
        "kaggle://owner/clips",
        f"/kaggle/input/{FLAT}",
        f"/kaggle/input/{NESTED}",
    ],
)
def test_any_name_finds_either_layout(mount, layout, name):
    table = mount(f"{layout}/bn/a b.csv")
    for ending in ("", "/bn/a b.csv", "/*/*.csv"):
        assert paths.find(name + ending, [".csv"], "DATA") == [table]
    with pytest.raises(InputError, match="Did you mean bn"):
        paths.matches(f"{name}/bnn", "DATA")


@pytest.mark.parametrize("layout", ["xls-r", "models/owner/xls-r"])
@pytest.mark.parametrize("name", ["xls-r", "owner/xls-r", "owner/xls-r/pyTorch/bn/2"])
def test_an_attached_model_is_found_without_the_hub(mount, layout, name):
    assert mount(f"{layout}/pytorch/bn/2/config.json").parent == hub.locate(name)


@pytest.fixture
def zipped(mount, tmp_path, monkeypatch):
    """Mount a notebook's output as Kaggle does one of very many files."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    with zipfile.ZipFile(path := mount("notebooks/me/first/_output_.zip"), "w") as archive:
        archive.writestr("out/a.csv", "text")
        archive.writestr(f"kit/{downloads.KIT}", '{"format_version": 1}')
        archive.writestr("kit/models/owner--name/config.json", "{}")
    return path


@pytest.mark.parametrize(
    "name", ["first", "me/first", "/kaggle/input/first", "{}", "{}/_output_.zip"]
)
def test_a_path_leads_into_an_output_that_kaggle_zipped(zipped, name):
    for ending in ("", "/out", "/out/a.csv", "/*/*.csv"):
        (found,) = paths.find(name.format(zipped.parent) + ending, [".csv"], "DATA")
        assert found.read_text() == "text"
    assert list(zipped.parent.iterdir()) == [zipped]
    with pytest.raises(InputError, match="Did you mean out"):
        paths.matches(name.format(zipped.parent) + "/outt", "DATA")


def test_a_zipped_output_is_unpacked_only_for_what_it_holds(zipped, tmp_path):
    assert not list(kaggle_mounts.search("*.whl")) and not list(tmp_path.glob("scratch/*"))
    assert (hub.locate("owner/name") / "config.json").read_text() == "{}"
    zipped.write_bytes(zipped.read_bytes()[:50])
    with pytest.raises(InputError, match=r"very many files into .*_output_\.zip.*Make a dataset"):
        paths.matches("first/out", "RESUME_FROM")


def test_two_owners_are_told_apart_or_named(mount):
    ours, _ = mount(f"{NESTED}/a.csv"), mount("datasets/other/clips/a.csv")
    assert paths.matches("owner/clips/a.csv", "DATA") == [ours]
    with pytest.raises(InputError, match=r"could mean .*other/clips.* or .*owner/clips"):
        paths.matches("clips/a.csv", "DATA")


def test_output_goes_where_kaggle_keeps_it(tmp_path, mount, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setattr(kaggle_mounts, "WORKING", tmp_path)
    assert outputs.place("outputs/a") == tmp_path / "outputs/a"
    with pytest.raises(InputError, match=r"read-only.*RESUME_FROM"):
        outputs.prepare(mount("clips/a.csv").parent / "out", ["model"])


@pytest.fixture
def bucket(tmp_path, monkeypatch, speech_records):
    """Serve the speech records as gs://bucket, and return the names that were copied."""
    real, root, copied = tf.io.gfile, str(speech_records.parent), []

    def inward(function):
        return lambda url, *rest, **options: function(
            url.replace("gs://bucket", root), *rest, **options
        )

    def outward(path):
        return path.replace(root, "gs://bucket")

    fake = types.SimpleNamespace(
        **{name: inward(getattr(real, name)) for name in ("exists", "isdir", "stat")},
        glob=lambda url: list(map(outward, inward(real.glob)(url))),
        walk=lambda url: [(outward(top), *rest) for top, *rest in inward(real.walk)(url)],
        copy=lambda url, *rest, **options: (
            copied.append(url) or inward(real.copy)(url, *rest, **options)
        ),
    )
    monkeypatch.setattr(tf.io, "gfile", fake)
    monkeypatch.setattr(os, "environ", {**os.environ, "XDG_CACHE_HOME": str(tmp_path)})
    os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    cloud_storage.mirror.cache_clear()
    return copied


@pytest.mark.parametrize("name", ["records", "records/train/", "records/train/*.tfrecord"])
def test_a_bucket_is_copied_once_and_reads_as_the_disk_does(bucket, speech_records, name):
    expected = reader.fingerprint(reader.index(speech_records))
    for _ in range(2):
        cloud_storage.mirror.cache_clear()
        assert reader.fingerprint(reader.index(f"gs://bucket/{name}")) == expected
    assert len(bucket) == len(set(bucket)) >= 3
    assert os.environ["NO_GCE_CHECK"] == "true"


def test_kaggles_credential_is_kept_private_and_a_refusal_is_explained(bucket, monkeypatch):
    client = types.SimpleNamespace(get_gcloud_credential=lambda: "a credential")
    monkeypatch.setitem(
        sys.modules, "kaggle_secrets", types.SimpleNamespace(UserSecretsClient=lambda: client)
    )
    os.environ["KAGGLE_KERNEL_RUN_TYPE"] = "Batch"

    def refuse(url):
        raise tf.errors.PermissionDeniedError(None, None, "403")

    tf.io.gfile.exists = refuse
    with pytest.raises(
        InputError, match=r"DATA='gs://bucket/a' cannot be read \(403\).*attached Google"
    ):
        paths.matches("gs://bucket/a", "DATA")
    stored = Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"])
    assert (stored.read_text(), stored.stat().st_mode & 0o777) == ("a credential", 0o600)
    stored.unlink()
