"""Resuming: from which checkpoint, and after which accidents."""

import errno
import functools
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from common import hub, outputs, runtime
from common.errors import InputError
from common.files import fingerprints
from common.runtime import compilation_cache
from common.training import divergence
from tests import support
from tests.resumable import results, run, saved_steps

interrupt = functools.partial(signal.raise_signal, signal.SIGINT)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("whole"))
    assert pd.read_csv(folder / "history.csv")["learning_rate"].nunique() == 5
    return results(folder)


@pytest.fixture(scope="module")
def first_half(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("half"), 6)
    return folder


@pytest.fixture
def half(tmp_path, first_half):
    return shutil.copytree(first_half, tmp_path / "half")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.both_backends
def test_more_steps_go_on_in_the_same_folder(half, whole):
    run(half)
    assert results(half) == whole and saved_steps(half) == [8, 10, 12]
    assert not (half / "previous").exists()
    with pytest.raises(InputError, match=r"STEPS=0, but .* is at step 12"):
        run(half, 0)


def test_shapes_are_the_same_shapes_after_being_stored(tmp_path):
    for steps in (2, 4):
        run(tmp_path, steps, identity={"NUM_BUCKETS": [(8, 2), (16, 4)]})
    with pytest.raises(InputError, match="NUM_BUCKETS was"):
        run(tmp_path / "next", identity={"NUM_BUCKETS": [(8, 4), (16, 4)]}, RESUME_FROM=tmp_path)


def test_resume_from_only_reads_and_the_later_checkpoint_wins(tmp_path, half, whole, capsys):
    before = contents(half)
    for steps in (8, 12):
        run(tmp_path / "next", steps, RESUME_FROM=half)
    assert "Resuming after step 8" in capsys.readouterr().out
    assert results(tmp_path / "next") == whole and contents(half) == before
    with pytest.raises(InputError, match=r"RESUME_FROM.*holds no checkpoint"):
        run(tmp_path / "other", RESUME_FROM=half / "model")


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    assert [run(tmp_path, steps, PATIENCE=2).step for steps in (6, 12, 12)] == [6, 8, 8]


def test_another_number_of_devices_may_go_on(half, whole):
    with support.devices(8):
        made = run(half)
    expected = [float(line.split(",")[2]) for line in whole[0].splitlines()[2:]]
    np.testing.assert_allclose(made.history["loss"][1:], expected, rtol=1e-5)


def test_a_different_run_is_refused_by_name_and_costs_nothing(tmp_path):
    def go(folder, rows, **values):
        data = {"TRAIN_DATA": fingerprints.of_values(f"{len(rows)} rows", rows)}
        run(tmp_path / folder, 2, identity=data, **values)

    go("first", "abc")
    before = contents(first := tmp_path / "first")
    with pytest.raises(InputError, match="BATCH_SIZE was 8 and is now 16"):
        go("next", "abc", BATCH_SIZE=16, RESUME_FROM=first)
    with pytest.raises(InputError, match=r"TRAIN_DATA was 3 rows .* and is now 3 rows"):
        go("next", "abd", RESUME_FROM=first)
    assert contents(first) == before


def test_a_discarded_run_is_used_only_if_it_is_named(tmp_path, half):
    (half / "model/config.json").write_text("{}")
    with pytest.raises(FloatingPointError):  # The new run dies before it has saved anything.
        run(half, RESTART=True, poison=1)
    for named in (half, tmp_path, half / "*" / "1"):
        with pytest.raises(InputError, match=r"holds no checkpoint.*previous/"):
            run(tmp_path / "next", RESUME_FROM=named)
    with pytest.raises(InputError, match=r"previous/1/model"):
        hub.locate(str(half))
    assert hub.locate(str(half / "previous")) == half / "previous/1/model"
    assert run(tmp_path / "next", 6, RESUME_FROM=half / "previous/1").step == 6


@pytest.mark.both_backends
@pytest.mark.parametrize("cause", ["interrupted", "MAX_HOURS"])
def test_a_run_that_is_cut_short_exports_and_goes_on_exactly(
    tmp_path, whole, monkeypatch, capsys, cause
):
    monkeypatch.setattr(runtime, "started", time.monotonic())
    late = functools.partial(monkeypatch.setattr, runtime, "started", runtime.started - 3600)
    made = run(tmp_path, MAX_HOURS=1, at={2: interrupt if cause == "interrupted" else late})
    printed = capsys.readouterr().out
    assert made.step == made.best_step == 3
    assert "Stopped at step 3 of 12" in printed and cause in printed and "RESUME_FROM" in printed
    np.testing.assert_array_equal(np.load(tmp_path / "model/kernel.npy"), made.model.kernel.numpy())
    run(tmp_path)
    assert results(tmp_path) == whole


@pytest.mark.parametrize(
    "damage", [lambda old: old[:-9], lambda old: b"", lambda old: old[:-1] + bytes([old[-1] ^ 1])]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(half, whole, capsys, damage):
    newest = max(half.glob("checkpoints/*"))
    newest.write_bytes(damage(newest.read_bytes()))
    run(half)
    printed = capsys.readouterr().out
    assert f"{newest} is damaged" in printed and "Resuming after step 4" in printed
    assert results(half) == whole


def test_with_every_checkpoint_damaged_nothing_starts_afresh_unasked(half):
    for path in half.glob("checkpoints/*"):
        path.write_bytes(b"x")
    with pytest.raises(InputError, match=r"Every checkpoint .* is damaged.*RESTART"):
        run(half)
    assert run(half, 2, RESTART=True).step == 2


def test_a_full_disk_keeps_the_last_good_checkpoint(half, whole, monkeypatch):
    def half_write(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.numpy, "save_file", half_write)
        with pytest.raises(
            InputError, match=r"No space left.*step-000000006.safetensors is intact"
        ):
            run(half)
    assert [path.name for path in (half / "checkpoints").iterdir()] == [
        "step-000000006.safetensors"
    ]
    run(half)
    assert results(half) == whole


def test_checkpoints_keep_to_their_budget_but_one_always_stays(half):
    size = 4 * (4 * 4 + 3)  # The weights, the best ones, two moments, a count and dropout's seed.
    run(half, 9, CHECKPOINT_EVERY=1, CHECKPOINT_GB=2.4 * size / 1e9)
    assert saved_steps(half) == [8, 9]
    run(half, CHECKPOINT_GB=0)
    assert saved_steps(half) == [12]


def test_a_loss_that_is_not_finite_is_named_and_never_saved(half, whole):
    with pytest.raises(FloatingPointError, match="nan at step 8"):
        run(half, CHECKPOINT_EVERY=1, poison=8)
    assert max(saved_steps(half)) == 7
    run(half)
    assert results(half) == whole


def test_a_tpus_programs_travel_with_a_resumed_run(tmp_path, monkeypatch):
    script = (
        "import jax, pathlib; from common.runtime import compilation_cache as cache\n"
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)\n"
        "jax.monitoring.register_event_listener(lambda name, **_: print(name))\n"
        "cache.use_output_folder(pathlib.Path({!r}), pathlib.Path({!r}))\n"
        "jax.jit(jax.numpy.sin)(1.0)"
    )
    monkeypatch.delenv(compilation_cache._USERS_CHOICE, raising=False)
    folders = [str(tmp_path / name) for name in ("absent", "first", "second")]
    first, second = (
        support.python(script.format(*pair), JAX_PLATFORMS="cpu").stdout
        for pair in zip(folders[1:], folders, strict=False)
    )
    assert "cache_misses" in first and "cache_hits" not in first
    assert "cache_hits" in second and "cache_misses" not in second


def diverge(folder, wrecked_at):
    """Leave finite but useless weights in the checkpoints, and then overflow."""
    rates = iter([0.1] * (wrecked_at - 1) + [1e4] * 99)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FloatingPointError, match="LEARNING"):
        set_rate = lambda own, *_, **__: own._run.set_rate(next(rates))  # noqa: E731
        patch.setattr("common.callbacks.ReduceOnPlateau.on_train_batch_begin", set_rate)
        run(folder, CHECKPOINT_EVERY=1, poison=wrecked_at + 3)


def test_after_divergence_the_wrecked_weights_are_never_resumed(tmp_path, whole, capsys):
    diverge(folder := tmp_path / "run", wrecked_at=2)
    assert saved_steps(folder) == [2, 3, 4]
    with pytest.raises(InputError, match=r"had diverged by its checkpoints\. Clear RESUME_FROM"):
        run(tmp_path / "next", RESUME_FROM=folder)
    run(folder)
    assert "Resuming" not in capsys.readouterr().out and results(folder) == whole
    assert saved_steps(folder / "previous/1") == [4]


def test_a_checkpoint_from_before_the_damage_is_resumed(half, whole, capsys):
    losses = [np.nan, 2, 2, 1, 1, 1, 1, 50, 90, np.inf]
    pd.DataFrame({"step": range(10), "loss": losses}).to_csv(half / "history.csv", index=False)
    run(half)
    assert "Resuming after step 2" in capsys.readouterr().out and results(half) == whole
    assert saved_steps(half / "previous/1") == [6]


def test_weights_that_overflow_before_any_loss_count_as_divergence(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.resumable.SCORES", [9, 5, np.nan])
    with pytest.raises(FloatingPointError, match="scores at step 4"):
        run(tmp_path)
    assert divergence.losses_if_diverged(tmp_path).index.tolist() == [1, 2, 3, 4]


def test_what_the_user_put_in_the_model_folder_stays(half, whole):
    (half / "model/lm").mkdir()
    for name in ("model/README.md", "model/lm/5gram.bin", "checkpoints/.notes"):
        (half / name).write_text("mine")
    run(half)
    assert results(half) == whole
    assert list(contents(half).values()).count(b"mine") == 3


@pytest.mark.parametrize("name", ["kernel.npy", "predictions.csv", "metrics.json", "history.csv"])
def test_a_full_disk_at_any_output_leaves_the_results_in_agreement(half, whole, monkeypatch, name):
    before, flush = results(half), outputs.flush

    def fails_at_that_file(path):
        if name in path.name or any(path.rglob(name)):
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(path)

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "flush", fails_at_that_file)
        with pytest.raises(InputError, match=r"cannot be written: No space left.*OUTPUT_DIR"):
            run(half)
    assert results(half)[1:] == before[1:] and not list(half.glob(".*partial"))
    run(half)
    assert results(half) == whole


@pytest.mark.parametrize("name", ["kernel.npy", "metrics.json", "predictions.csv"])
def test_a_kill_in_an_export_never_leaves_a_model_beside_other_scores(
    half, whole, monkeypatch, name
):
    def stored():
        names = ("model/kernel.npy", "metrics.json", "predictions.csv")
        return {each: (half / each).read_bytes() for each in names if (half / each).exists()}

    def die_at_that_file(source, target):
        if target.name == name and ".results.partial" not in target.parts:
            raise SystemExit
        return replace(source, target)

    before, replace = stored(), Path.replace
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", die_at_that_file)
        run(half)
    assert len({content == before[each] for each, content in stored().items()}) == 1
    run(half)
    assert results(half) == whole
