"""A run on a disk that is too small. The disks are mocked, and count the files that are written."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from common import outputs
from common.errors import InputError
from common.files import kaggle_mounts
from common.training import checkpoint_format, disk
from tests.resumable import results, run, saved_steps

SHAPE, WEIGHTS = (512, 512), 2**20  # The model's one matrix, and its bytes.
GB = 10**9


def used(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Give the folder so many times the weights' size, and check it as each file is written."""
    usage, flush = shutil.disk_usage(tmp_path), outputs.flush

    def set_to(times):
        def checked(path):
            assert used(tmp_path) <= times * WEIGHTS
            flush(path)

        free = lambda path: usage._replace(free=times * WEIGHTS - used(tmp_path))  # noqa: E731
        monkeypatch.setattr(shutil, "disk_usage", free)
        monkeypatch.setattr(outputs, "flush", checked)

    return set_to


def is_exact(folder):
    names = safetensors.numpy.load_file(max(folder.glob("checkpoints/*")))
    return not any(name.startswith("rows/") for name in names)


@pytest.mark.parametrize("every", [0, 1])
def test_without_room_for_two_it_saves_compact_ones_and_always_has_one(
    tmp_path, limit, monkeypatch, capsys, every
):
    expected = run(tmp_path, 14, shape=SHAPE).history["loss"]
    shutil.rmtree(tmp_path)
    limit(5.2)  # As for a billion weights on Kaggle.
    remove = outputs.remove

    def never_the_last(path):
        remove(path)
        assert saved_steps(tmp_path) or not path.name.startswith("step-")

    monkeypatch.setattr(outputs, "remove", never_the_last)
    run(tmp_path, 8, shape=SHAPE, CHECKPOINT_EVERY=every)
    assert "are compact" in capsys.readouterr().out and not is_exact(tmp_path)
    losses = run(tmp_path, 14, shape=SHAPE, CHECKPOINT_EVERY=every).history["loss"]
    assert "Resuming after step 8" in capsys.readouterr().out
    np.testing.assert_array_equal(losses[:10], expected[:10])  # Step 9 has the same weights.
    np.testing.assert_allclose(losses, expected, rtol=0.15)


def test_a_compact_checkpoint_estimates_the_second_moment_and_drops_the_first(tmp_path):
    generator = np.random.default_rng(0)
    second = np.float32(generator.random((5, 3, 1)) * generator.random(4))
    arrays = {"optimizer/v": second, "optimizer/m": second - 0.1, "optimizer/none": 0 * second}
    arrays |= {"optimizer/bias": second[0, 0], "model/kernel": second - 0.1}
    checkpoint_format.write(
        path := tmp_path / "a", checkpoint_format.compact(arrays), {"progress": 0}
    )
    restored = checkpoint_format.read(path)[0]
    assert restored.keys() == arrays.keys()
    for name, array in (arrays | {"optimizer/m": 0 * second}).items():
        np.testing.assert_allclose(restored[name], array, rtol=1e-5, err_msg=name)


def test_a_second_run_stays_exact_and_a_later_one_says_what_to_delete(tmp_path, limit):
    limit(20 / 1.26)  # As for XLS-R 300M on Kaggle.
    for _ in range(2):
        run(tmp_path, shape=SHAPE, RESTART=True)
        assert is_exact(tmp_path)
    assert results(tmp_path / "previous/1") == results(tmp_path)
    assert saved_steps(tmp_path / "previous/1") == [12]
    with pytest.raises(InputError, match=r"delete .*previous/1 \(.* GB\), .*previous/2"):
        for _ in range(3):
            run(tmp_path, shape=SHAPE, RESTART=True)
    assert saved_steps(tmp_path)[-1] == 12  # The refusal moved nothing.


def test_the_compilation_cache_goes_first(tmp_path, limit):
    run(tmp_path, 4, shape=SHAPE)
    (tmp_path / "compiled").mkdir()
    (tmp_path / "compiled/program").write_bytes(bytes(4 * WEIGHTS))
    limit(14)
    run(tmp_path, shape=SHAPE, RESTART=True)
    assert is_exact(tmp_path) and not (tmp_path / "compiled").exists()
    assert saved_steps(tmp_path / "previous/1") == [4]


def test_a_discarded_run_keeps_its_last_whole_checkpoint(tmp_path):
    run(tmp_path)
    max(tmp_path.glob("checkpoints/*")).write_bytes(b"cut")
    run(tmp_path, 2, RESTART=True)
    assert saved_steps(tmp_path / "previous/1") == [10, 12]


def test_kaggles_limit_counts_whatever_the_disk_says(tmp_path, monkeypatch, capsys):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**12)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(kaggle_mounts, "WORKING", tmp_path)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")

    def plan(weights):
        return disk.plan(tmp_path, disk.Sizes(16 * weights, 8 * weights, 4 * weights), is_new=True)

    assert plan(0.315 * GB) and not capsys.readouterr().out
    assert not plan(0.965 * GB)
    assert "Kaggle's 20 GB of output. So those that do not fit" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"Kaggle's 20 GB.*LORA_RANK"):
        plan(2 * GB)
