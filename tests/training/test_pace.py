"""The loop keeps the devices busy. These tests count and order events, and time nothing."""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from common import callbacks, compiled, runs, runtime, training
from common.errors import InputError
from common.runtime import compilations
from common.training import in_flight, pace, stopping
from tests import resumable, support, test_runs
from tests.resumable import DEFAULTS, Line, saved_steps


def batch(step, rows=8):
    x, y = np.random.default_rng(step).normal(size=(2, rows, 4)).astype("float32")
    return x, y, np.full((rows, 1), 1 / rows, "float32")


def fit(folder, *, make=batch, extra=lambda run: [], export=None, dummies=(), rate=None, **values):
    settings, model = DEFAULTS | {"OUTPUT_DIR": str(folder)} | values, Line()
    model.compile(training.AdamW(rate or training.warmup_cosine(0.1, settings["STEPS"], 2)))
    forward = compiled.function(model, model)

    def evaluate():
        seen = pd.DataFrame({"weight": forward(np.ones((8, 4), "float32"))[0].tolist()})
        return callbacks.Evaluation({"error": abs(run.step - 4)}, seen)

    def save(target):
        (export or int)()
        np.save(target / "kernel.npy", model.kernel.numpy())

    options = {"evaluate": evaluate, "export": save, "dummies": dummies, "must_match": {}}
    options["higher_is_better"] = False
    options["programs"] = lambda: [forward.program("evaluate", batch(0)[0])]
    run = runs.Run(model, settings, rows=8, batch_size=8, **options)
    listed = [run, callbacks.EarlyStopping(run, 0), *run.loggers, *extra(run)]
    run.begin()
    with run.feeding(map(make, itertools.count(1))) as stream:
        model.fit(stream, callbacks=listed, **run.fit_options)
    run.restore_best()
    return run


def before_each_step(action):
    return lambda run: [
        keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: action(run))
    ]


def test_compilations_do_not_grow_with_the_steps(tmp_path):
    def count(steps):
        fit(folder := tmp_path / str(steps), STEPS=steps, EVALUATE_EVERY=steps // 2)
        return json.loads((folder / "pace.json").read_text())["compilations"]

    count(10)  # Some programs serve every run of a process.
    assert count(20) == count(400) > 0


@pytest.mark.parametrize("devices", [1, 8])
def test_no_shape_compiles_inside_the_loop(tmp_path, devices):
    def counts(folder, **options):
        seen = []
        extra = before_each_step(lambda run: seen.append(compilations.count))
        make = lambda step: batch(step, 8 * (1 + step // 3))  # noqa: E731
        with support.devices(devices):
            fit(folder, make=make, extra=extra, EVALUATE_EVERY=8, **options)
        return seen[-1] - seen[1]

    assert counts(tmp_path / "lazy") == 2
    assert counts(tmp_path / "ahead", dummies=[batch(0, rows) for rows in (8, 16, 24)]) == 0


@pytest.mark.both_backends
def test_losses_are_read_late_and_none_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(in_flight.InFlight, "depth", 3)
    behind, losses = [], []
    watch = before_each_step(lambda run: behind.append(run.step - run.finished_rows[-1]["step"]))
    late = fit(tmp_path / "late", extra=watch, EVALUATE_EVERY=6, TENSORBOARD=True)
    assert behind == [0, 1, 2, 3, 3, 3, 0, 1]

    def note(batch, logs):
        assert type(logs["batch_loss"]) is float
        losses.append(logs["batch_loss"])

    listener = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    fit(tmp_path / "prompt", extra=lambda run: [listener])
    assert late.history["loss"].tolist()[1:] == losses


def test_no_step_is_waited_for_unless_a_callback_reads_its_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(in_flight.InFlight, "depth", 8)
    read, reads = in_flight.Logs.__getitem__, []
    monkeypatch.setattr(in_flight.Logs, "__getitem__", lambda *both: reads.append(1) or read(*both))
    counts = []
    listener = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: counts.append(len(reads))
    )
    fit(tmp_path, extra=lambda run: [listener], EVALUATE_EVERY=8, TENSORBOARD=True)
    assert counts[:7] == [0] * 7 < counts[7:]


def test_the_throughput_by_hand_with_the_targets_padding():
    def padded(lengths, width, target_lengths, target_width):
        inputs = {"tokens": np.zeros((2, width)), "num_tokens": np.array(lengths)}
        return inputs, np.arange(target_width) < np.array(target_lengths)[:, None]

    meter = pace.Throughput(("tokens", "num_tokens"), account := pace.Pace())
    for each in [padded([4, 2], 4, [2, 1], 2), padded([4, 0], 4, [4, 0], 4)] * 2:
        with meter.counting(*each):
            account.add("train", 1)
    # 9 of 12 places are real in one batch, and 8 of 16 in the other.
    assert str(meter) == "Trained on 1.5 rows a second. Padding was 39% of the batches."


def test_waiting_for_input_counts_only_while_the_devices_are_idle(tmp_path, monkeypatch):
    idle, waits = itertools.cycle([True, False]), []
    monkeypatch.setattr(in_flight.InFlight, "is_idle", lambda queue: next(idle))
    monkeypatch.setattr(pace.Pace, "add", lambda account, part, seconds: waits.append(part))
    fit(tmp_path)
    assert waits.count("input_wait") == 4


def test_a_save_holds_the_state_once_and_frozen_weights_are_never_copied_again(tmp_path):
    run = resumable.run(tmp_path, 2, shape=(2**10, 2**12))
    tracemalloc.start()
    run.save()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The state is three such matrices. On a CPU, the host's one copy is the variables themselves.
    assert peak < run.model.kernel.value.nbytes / 2

    frozen = test_runs.TwoLines()
    frozen.fixed = frozenset([frozen.layer.kernel.path])
    run = test_runs.fit(tmp_path / "run", test_runs.compiled(frozen))
    assert list(run.state.best_weights) == [frozen.kernel.path]
    assert np.load(tmp_path / "run/model/kernel.npy")[1:].tolist() == [1] * 4


@pytest.mark.both_backends
@pytest.mark.parametrize("poison", [5, 7, 8])
def test_a_late_nan_is_named_by_its_step_and_never_saved(tmp_path, monkeypatch, poison):
    monkeypatch.setattr(in_flight.InFlight, "depth", 4)

    def make(step):
        x, y, weights = batch(step)
        return x * np.float32(np.nan if step == poison else 1), y, weights

    with pytest.raises(FloatingPointError, match=f"is nan at step {poison},"):
        fit(tmp_path, make=make, STEPS=20, EVALUATE_EVERY=20, CHECKPOINT_EVERY=4)
    assert saved_steps(tmp_path) == [4]
    assert pd.read_csv(tmp_path / "history.csv")["step"].tolist() == list(range(poison + 1))


@pytest.mark.both_backends
def test_training_goes_on_while_the_weights_of_an_earlier_step_are_written(tmp_path):
    has_gone_on = threading.Event()

    def export():
        assert has_gone_on.wait(60)

    release = before_each_step(lambda run: run.step == 7 and has_gone_on.set())
    fit(tmp_path, export=export, extra=release, EVALUATE_EVERY=4)
    best = pd.read_csv(tmp_path / "predictions.csv")["weight"].to_numpy("float32")
    early, last = map(safetensors.numpy.load_file, sorted(tmp_path.glob("checkpoints/*")))
    (name,) = (name for name in early if name.startswith("model/") and name.endswith("kernel"))
    np.testing.assert_array_equal(np.load(tmp_path / "model/kernel.npy"), best)
    np.testing.assert_array_equal(early[name], best)
    assert not np.array_equal(last[name], best)


@pytest.mark.parametrize("steps", [4, 100_000])
def test_a_failed_write_stops_the_run(tmp_path, steps):
    def export():
        raise OSError(28, "No space left on device")

    reached = []
    watch = before_each_step(lambda run: reached.append(run.step))
    with pytest.raises(InputError, match="cannot be written: No space left"):
        fit(tmp_path, export=export, extra=watch, STEPS=steps, EVALUATE_EVERY=4)
    assert reached[-1] < 8 and not (tmp_path / "model").exists()


def test_the_report_has_every_figure(tmp_path, capsys):
    fit(tmp_path)
    found = json.loads((tmp_path / "pace.json").read_text())
    times = [f"{n}_seconds" for n in ("compile", "train", "input_wait", "validation", "save")]
    assert set(found) == {"format_version", "compilations", "state_bytes_per_device", *times}
    # Four weights, Adam's two moments of each, and its count of steps.
    assert found["state_bytes_per_device"] == 4 * (3 * 4 + 1)
    assert "of which training" in capsys.readouterr().out


def test_each_second_goes_to_one_part(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pace.time, "monotonic", lambda: now[0])
    for name, value in {"_spans": [], "count": 0, "seconds": 0.0}.items():
        monkeypatch.setattr(compilations, name, value)
    account = pace.Pace()
    with account.timing("train"):
        account.add("input_wait", 2)
        compilations.note(1, 4)
        compilations.note(0, 5)  # Side by side with the first.
        with account.timing("validation"), account.timing("save"):
            now[0] += 1
        with account.timing("validation"):
            now[0] += 30
        now[0] += 69
    monkeypatch.undo()
    assert list(account.as_json(0).values()) == [1, 2, 62, 5, 2, 30, 1, 0]
    assert "training 62%" in str(account) and "validating. Raise EVALUATE_EVERY" in str(account)


_TWO_PROCESSES = """
import pathlib, signal, sys
from common import runtime
runtime.setup()
from common.errors import InputError
from common.runtime import processes
from tests.training.test_pace import batch, before_each_step, fit

def fail():
    raise OSError(28, "No space left on device")

def press(run):
    if processes.index == 1 and run.step == 5:
        signal.raise_signal(signal.SIGINT)

folder = pathlib.Path(sys.argv[1])
options = {"STEPS": 10_000, "make": lambda step: batch(step, 4)}
for every in (1, 1000):
    values = {"CHECKPOINT_EVERY": every, "EVALUATE_EVERY": 1000, "extra": before_each_step(press)}
    print("ended at", fit(folder / str(every), **values, **options).step)
try:
    fit(folder / "full", export=fail, EVALUATE_EVERY=4, **options)
except InputError as error:
    print("failed with", "No space" in str(error))
"""


def test_two_processes_agree_late_on_a_stop_and_on_a_failed_write(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free.getsockname()[1]}"}
    shared |= {"JAX_NUM_PROCESSES": "2"}

    def run(number):
        command = [sys.executable, "-c", _TWO_PROCESSES, tmp_path]
        options = {"env": os.environ | shared | {"JAX_PROCESS_ID": number}, "cwd": support.ROOT}
        return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)

    with ThreadPoolExecutor() as pool:
        for result in pool.map(run, "01"):
            found = re.findall(r"(?:ended at|failed with) (\w+)", result.stdout)
            # Stop is pressed in step 6. That step is read at its save, or else four steps later.
            assert found == ["7", "10", "True"], result.stdout + result.stderr


@pytest.mark.parametrize(("hours", "is_cut"), [(0, False), (1, True)])
def test_a_run_says_once_when_it_will_end(monkeypatch, capsys, hours, is_cut):
    now = [0.0]
    monkeypatch.setattr(pace.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(pace, "_FORECAST_SECONDS", 20)
    monkeypatch.setattr(runtime, "started", 0)
    account, deadline = pace.Pace(), stopping.Deadline(hours, 0)
    forecast = pace.Forecast(account, deadline)
    for step in range(1, 30):
        now[0] += 2
        forecast.note(step, 3011, 1000)
        if step == 3:
            with account.timing("validation"), deadline.timing("validation"):
                now[0] += 400
    monkeypatch.undo()
    (line,) = capsys.readouterr().out.splitlines()
    # After step 11, there are 3,000 steps of 2 s left, and three validations.
    assert line.startswith("At 2 s a step, the run will end in about 2 h 0 min.")
    assert ("past this session's limit" in line) == is_cut
