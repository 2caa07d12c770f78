"""Measure each family of models on this machine, with no data and no download."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import Any

import joblib
import numpy as np

from common import diagnostics, outputs, paths, progress, runtime
from common.errors import InputError
from common.models.capacity import GIB
from common.runtime import compilation_cache, precisions, tpu_compiler
from common.self_test import arithmetic, families, trials

__all__ = ["run"]

NAME = "self_test.json"
_LOSS_GAPS = {"float32": 1e-3, "bfloat16": 0.015}  # The most, as a share of the first loss.
_GPU_RESUME_GAP = 0.05  # A GPU adds some gradients up in no fixed order. Elsewhere it must be 0.
# A step at a fifth of the peak is timed for this long.
_TIMED_SECONDS, _FEWEST_TIMED, _MOST_TIMED = 5, 4, 200
Findings = dict[str, Any]


def run(machine: runtime.Runtime, output_dir: paths.PathLike, only: Sequence[str] = ()) -> Findings:
    """Print a table to paste into a report, and write and return `self_test.json`.

    An accelerator trains each model at its full run's size, and a CPU a tiny one. If one family
    fails, its error is in the table and the others go on.

    Args:
        only: The names of some rows of the table. By default, all.
    """
    if machine.backend != "jax" or machine.num_processes > 1:
        raise InputError("SELF_TEST runs on JAX, in one process. Set BACKEND='jax'.")
    if unknown := set(only) - set(families.CASES):
        raise InputError(f"There is no {min(unknown)!r}. Choose from {', '.join(families.CASES)}.")
    precisions.check_trainable(machine.precision)
    folder = outputs.prepare(output_dir, [NAME])
    started, peak = time.monotonic(), arithmetic.peak(machine)
    found: dict[str, Findings] = {name: {} for name in only or families.CASES}
    report = {"format_version": 1, "machine": dataclasses.asdict(machine), "families": found}
    report |= {"size": "tiny" if machine.accelerator == "cpu" else "full"}
    report |= {"peak_flops": peak.flops, "peak_source": peak.source}

    with compilation_cache.unused():
        programs = _compile_all(machine, found)
    for name in progress.track(list(programs), "Training", "families"):
        with _noting_failure(found[name]):
            _measure(machine, peak, families.CASES[name], programs.pop(name), found[name])
        outputs.write_json(folder / NAME, report)  # The next may take the kernel with it.

    failed = [name for name, own in found.items() if not _has_passed(own)]
    report |= {"passed": not failed, "seconds": round(time.monotonic() - started)}
    outputs.write_json(folder / NAME, report)
    outputs.release()
    verdict = f"FAILED for {', '.join(failed)}" if failed else "passed"
    summary = f"the self-test {verdict}, at {report['size']} size, in {report['seconds']} s"
    rate = f"the peak is {peak.flops / 1e12:.3g} TFLOP/s ({peak.source})"
    errors = [f"{name}: {own['error']}" for name, own in found.items() if "error" in own]
    print(_table(found), "", diagnostics.report(machine, summary, rate, *errors), sep="\n")
    return report


def _compile_all(machine: runtime.Runtime, found: dict[str, Findings]) -> dict[str, Any]:
    """Return the small and the full step of each family, compiled side by side."""

    def compile_(lowered: trials.Lowered) -> tuple[Any, Findings]:
        started = time.perf_counter()
        executable = lowered.program.compile()
        times = {"trace_seconds": lowered.seconds, "compile_seconds": time.perf_counter() - started}
        return executable, {"flops": lowered.flops, **times}

    pool, started, programs = futures.ThreadPoolExecutor(joblib.cpu_count()), {}, {}
    try:
        for name in progress.track(list(found), "Tracing", "families"):
            case = families.CASES[name]
            sizes = [case.small()] if machine.accelerator == "cpu" else [case.small(), case]
            with _noting_failure(found[name]):
                lowered = [trials.lower(size, machine.num_devices) for size in sizes]
                started[name] = [pool.submit(compile_, each) for each in lowered]
        for name in progress.track(list(started), "Compiling", "families"):
            with _noting_failure(found[name]):
                (small, _), (full, figures) = (started[name][at].result() for at in (0, -1))
                found[name] |= figures | {"peak_bytes": tpu_compiler.peak_bytes(full)}
                programs[name] = small, full
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # The stop button must not wait for XLA.
    return programs


def _measure(
    machine: runtime.Runtime,
    peak: arithmetic.Peak,
    case: families.Case,
    executables: Sequence[Any],
    found: Findings,
) -> None:
    small, full = executables
    losses, expected = trials.losses(case.small(), machine.num_devices, small)
    gap = float(np.abs(np.subtract(losses, expected)).max() / expected[0])
    found |= {"losses": losses, "cpu_losses": expected, "loss_gap": gap}
    found["losses_agree"] = gap <= _LOSS_GAPS[machine.precision]

    timed = math.ceil(_TIMED_SECONDS * peak.flops / 5 / found["flops"])
    timed = min(max(timed, _FEWEST_TIMED), _MOST_TIMED)
    if machine.accelerator == "cpu":
        case, timed = case.small(), _FEWEST_TIMED
    found |= {"batch_size": case.batch_size(machine.num_devices), "row": case.row}
    found |= trials.pace_and_resuming(case, machine.num_devices, full, timed)
    found["peak_share"] = found["flops"] / found["step_seconds"] / peak.flops
    found["resumes"] = found["resume_gap"] <= _GPU_RESUME_GAP * (machine.accelerator == "gpu")


@contextlib.contextmanager
def _noting_failure(found: Findings) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever it is, it is what a report should say.
        found["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _has_passed(found: Findings) -> bool:
    return bool(found.get("losses_agree") and found.get("resumes"))


def _table(found: dict[str, Findings]) -> str:
    """Return Markdown that lines up as plain text too. A dash is what an error left unmeasured."""
    columns: dict[str, Any] = {
        "Losses agree": lambda f: f"{'yes' if f['losses_agree'] else 'NO'}, {f['loss_gap']:.0e}",
        "Step, ms": lambda f: f"{1000 * f['step_seconds']:,.1f}",
        "Of peak": lambda f: f"{f['peak_share']:.1%}",
        "Compile, s": lambda f: f"{f['trace_seconds'] + f['compile_seconds']:.0f}",
        "Waiting": lambda f: f"{f['waiting_share']:.0%}",
        "GiB a device": lambda f: f"{f['peak_bytes'] / GIB:.3f}",
        "Resumes": lambda f: f"{'yes' if f['resumes'] else 'NO'}, {f['resume_gap']:.1g}",
    }

    def cell(show: Any, own: Findings) -> str:
        try:
            return show(own)
        except KeyError:
            return "-"

    rows = [["Model", *columns], ["---"] * (1 + len(columns))]
    rows += [[name, *(cell(show, own) for show in columns.values())] for name, own in found.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
