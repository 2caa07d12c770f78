"""Learn on a CPU whether a run will compile for a TPU and fit in its memory."""

import math
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import keras

from common import compiled, model_state, outputs, paths, runtime, tpu_compiler

__all__ = ["finish"]

NAME = "preflight.json"
_TRAIN = "train"
_HEADER = f"{'Step':<12}{'Batch':<32}{'GiB a chip':>11}{'GFLOP a chip':>14}{'Compile s':>11}  Fits"


def finish(
    machine: runtime.Runtime,
    model: keras.Model,
    batches: Iterable[Any],
    others: Sequence[compiled.Program],
    output_dir: paths.PathLike,
    *,
    shrink: str,
) -> NoReturn:
    """Write the report, and end the notebook here. papermill counts that as success."""
    report(machine, model, batches, others, outputs.prepare(output_dir, [NAME]), shrink=shrink)
    print("Nothing was trained. To train, clear PREFLIGHT and restart the kernel.")
    warnings.filterwarnings("ignore", "To exit: use")
    raise SystemExit(0)


def report(
    machine: runtime.Runtime,
    model: keras.Model,
    batches: Iterable[Any],
    others: Sequence[compiled.Program],
    folder: Path,
    *,
    shrink: str,
) -> dict[str, Any]:
    """Compile every step of a run, print a table, and write and return `preflight.json`.

    Args:
        model: With its optimizer.
        batches: A training batch of each shape.
        others: The programs that evaluate and predict.
        shrink: The parameter that makes each row smaller.
    """
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    programs = [*(_training_step(model, batch) for batch in batches), *others]
    # The optimizer's state stays on the chips while the other programs run.
    idle = model_state.size(model.optimizer.variables) if programs[0].name == _TRAIN else 0
    results = tpu_compiler.measure(list(map(_export, programs)), machine.num_devices)
    print(f"Compiling {len(programs)} programs for a {machine.preflight}.\n{_HEADER}")
    rows = []
    for program, result in zip(programs, results, strict=True):
        gib = (result.pop("bytes") + (0 if program.name == _TRAIN else idle)) / 2**30
        row = {"step": program.name, "shape": _describe(program), "memory_gib": round(gib, 3)}
        row |= {"fits": "refusal" not in result and gib <= tpu_compiler.GIB_A_CHIP, **result}
        flops = f"{row['flops'] / 1e9:,.1f}" if row["flops"] else "-"
        print(
            f"{row['step']:<12}{row['shape']:<32}{gib:>11.2f}{flops:>14}"
            f"{row['compile_seconds']:>11.0f}  {'yes' if row['fits'] else 'NO'}",
            flush=True,
        )
        rows.append(row)

    found = {
        "format_version": 1,
        "target": machine.preflight,
        "precision": machine.precision,
        "fits": all(row["fits"] for row in rows),
        "peak_gib": max(row["memory_gib"] for row in rows),
        "limit_gib": tpu_compiler.GIB_A_CHIP,
        "advice": _advise(machine, model, rows, shrink),
        "shapes": rows,
    }
    outputs.write_json(folder / NAME, found)
    verdict = "It fits" if found["fits"] else "It does NOT fit"
    print(f"{verdict}: the peak is {found['peak_gib']:.2f} of {found['limit_gib']} GiB a chip.")
    print(*(f"- {line}\n" for line in found["advice"]), sep="", end="")
    return found


def _training_step(model: keras.Model, batch: Any) -> compiled.Program:
    groups = (model.trainable_variables, model.non_trainable_variables)
    groups += (model.optimizer.variables, model.metrics_variables)  # type: ignore[assignment]
    state = tuple([variable.value for variable in group] for group in groups)
    return compiled.Program(_TRAIN, lambda *both: model.train_step(*both)[::-1], state, batch)


def _export(program: compiled.Program) -> tpu_compiler.Exported:
    import jax

    (state, state_tree), (batch, batch_tree) = map(jax.tree.flatten, (program.state, program.batch))

    def flat(state: list[Any], batch: list[Any]) -> list[Any]:
        results = program.function(state_tree.unflatten(state), batch_tree.unflatten(batch))
        return jax.tree.leaves(results)

    exported = jax.export.export(jax.jit(flat), platforms=["tpu"])(state, batch)
    return tpu_compiler.Exported(bytes(exported.serialize()), len(state), program.name == _TRAIN)


def _describe(program: compiled.Program) -> str:
    """Return the shapes of the batch's matrices, largest first."""
    shapes = dict.fromkeys(each.shape for each in keras.tree.flatten(program.batch))
    shown = sorted((shape for shape in shapes if shape[1:] > (1,)), key=math.prod, reverse=True)
    return ", ".join("x".join(map(str, shape)) for shape in shown[:2])


def _advise(
    machine: runtime.Runtime, model: keras.Model, rows: list[dict[str, Any]], shrink: str
) -> list[str]:
    if not (failed := [row for row in rows if not row["fits"]]):
        return []
    limit = tpu_compiler.GIB_A_CHIP
    fixed = (
        model_state.size([*model.variables, *model.optimizer.variables, *model.trainable_variables])
        / 2**30
    )
    if fixed > 0.9 * limit:
        return [
            f"Weights, gradients and optimizer alone take {fixed:.1f} GiB. Choose a smaller MODEL."
        ]
    worst = max(row["memory_gib"] for row in failed)
    factor = 2 ** max(math.ceil(math.log2(max(worst - fixed, 1) / (limit - fixed))), 1)
    advice = []
    if all(row["step"] == _TRAIN for row in failed):
        if not model.rematerialise:
            advice.append("Set REMATERIALISE=True: the same result, for about a third more work.")
        if model.can_accumulate:
            passes = model.accumulation_steps * factor
            advice.append(f"Set ACCUMULATION_STEPS={passes}: the same result, in smaller passes.")
    advice.append(f"Divide BATCH_SIZE by {factor}, or lower {shrink}.")
    if machine.precision == "float32":
        advice.append("Set PRECISION='bfloat16', which halves most activations.")
    return advice
