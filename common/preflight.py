"""Learn on a CPU whether a run will compile for a TPU and fit in its memory.

Every step is lowered: traced, and written as the StableHLO that the TPU's compiler takes. That
needs only JAX. Compiling it, which gives the peak memory, needs libtpu.
"""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import keras

from common import compiled, outputs, paths, progress, runtime
from common.compiled import TRAIN, training_step
from common.files import kaggle_mounts
from common.models import capacity, sharding
from common.runtime import layouts, tpu_compiler
from common.training import disk

__all__ = ["finish"]

NAME = "preflight.json"
_GIB = capacity.GIB
_HEADER = f"{'Step':<12}{'Batch':<32}{'GiB a chip':>11}{'GFLOP a chip':>14}{'Compile s':>11}  Fits"
_UNMEASURED = dict.fromkeys(("memory_gib", "fits", "flops", "compile_seconds"))


def finish(
    machine: runtime.Runtime,
    model: keras.Model,
    batches: Iterable[Any],
    others: Sequence[compiled.Program],
    output_dir: paths.PathLike,
    *,
    shrink: str,
) -> NoReturn:
    """Write the report, and end the notebook here."""
    report(machine, model, batches, others, outputs.prepare(output_dir, [NAME]), shrink=shrink)
    outputs.end_notebook("Nothing was trained. To train, clear PREFLIGHT and restart the kernel.")


def report(
    machine: runtime.Runtime,
    model: keras.Model,
    batches: Iterable[Any],
    others: Sequence[compiled.Program],
    folder: Path,
    *,
    shrink: str,
) -> dict[str, Any]:
    """Lower every step of a run, compile it if possible, and write and return `preflight.json`.

    Args:
        model: With its optimizer.
        batches: A training batch of each shape.
        others: The programs that evaluate and predict.
        shrink: The parameter that makes each row smaller.
    """
    programs = [*(training_step(model, batch) for batch in batches), *others]
    is_trained = programs[0].name == TRAIN  # With no rows to train on, there is no such step.
    weights = sharding.bytes_per_device(model.weights)
    optimizer = sharding.bytes_per_device(model.optimizer.variables) if is_trained else 0
    print(
        f"Each chip holds {weights + optimizer:,} bytes of state: {weights / _GIB:.2f} GiB of "
        f"weights and {optimizer / _GIB:.2f} GiB for the optimizer."
    )
    limit, peak = tpu_compiler.GIB_A_CHIP, None
    too_large = capacity.shortfall(model, machine, limit * _GIB, will_train=is_trained)
    if tpu_compiler.is_installed():
        rows = _compile(machine, programs, optimizer)
        fits: bool | None = all(row["fits"] for row in rows)
        peak = max(row["memory_gib"] for row in rows)
        verdict = f"It {'fits' if fits else 'does NOT fit'}: the peak is {peak:.2f} of {limit} GiB"
        verdict += " a chip."
    else:
        rows = _lower_only(machine, programs)
        fits = False if too_large else None
        verdict = "Peak memory is unchecked, because the TPU compiler (libtpu) is not installed."
        if fits is False:
            verdict = f"It does NOT fit: the state alone fills a chip. {verdict}"

    fixed_gib = capacity.needed(model, will_train=is_trained) / _GIB
    advice = (
        [too_large] if too_large and not fits else _advise(machine, model, rows, fixed_gib, shrink)
    )
    if is_trained and machine.preflight == "v5e-8":
        advice += _about_the_disk(model)
    found: dict[str, Any] = {
        "format_version": 1,
        "target": machine.preflight,
        "precision": machine.precision,
        "fits": fits,
        "peak_gib": peak,
        "limit_gib": limit,
        "weights_bytes": weights,
        "optimizer_bytes": optimizer,
        "state_bytes_per_device": weights + optimizer,
        "advice": advice if peak is not None else [*advice, tpu_compiler.how_to_install()],
        "shapes": rows,
    }
    outputs.write_json(folder / NAME, found)
    print(verdict, *(f"- {line}" for line in found["advice"]), sep="\n")
    return found


@progress.waiting("Lowering")
def lower(program: compiled.Program) -> tpu_compiler.Exported:
    """Lower a program for a TPU. One that uses anything which a TPU lacks raises an error."""
    import jax

    (state, state_tree), (batch, batch_tree) = map(jax.tree.flatten, (program.state, program.batch))

    def flat(state: list[Any], batch: list[Any]) -> list[Any]:
        results = program.function(state_tree.unflatten(state), batch_tree.unflatten(batch))
        return jax.tree.leaves(results)

    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in state]
    exported = jax.export.export(jax.jit(flat), platforms=["tpu"])(shapes, batch)
    axes = tuple(layouts.axis(each, sharding.devices()) for each in shapes)
    content = bytes(exported.serialize())
    return tpu_compiler.Exported(content, len(state), program.name == TRAIN, axes)


def _lower_only(machine: runtime.Runtime, programs: list[compiled.Program]) -> list[dict[str, Any]]:
    print(f"Lowering {len(programs)} programs for a {machine.preflight}.\n{'Step':<12}Batch")
    for program in programs:
        lower(program)
        print(f"{program.name:<12}{_describe(program):<32}lowered", flush=True)
    return [{"step": each.name, "shape": _describe(each), **_UNMEASURED} for each in programs]


def _compile(
    machine: runtime.Runtime, programs: list[compiled.Program], optimizer_bytes: int
) -> list[dict[str, Any]]:
    results = tpu_compiler.measure(list(map(lower, programs)), machine.num_devices)
    print(f"Compiling {len(programs)} programs for a {machine.preflight}.\n{_HEADER}")
    rows = []
    for program, result in zip(
        progress.track(programs, "Compiling", "programs"), results, strict=True
    ):
        # The optimizer's state stays on the chips while the other programs run.
        gib = (result.pop("bytes") + (0 if program.name == TRAIN else optimizer_bytes)) / _GIB
        row = {"step": program.name, "shape": _describe(program), "memory_gib": round(gib, 3)}
        row |= {"fits": "refusal" not in result and gib <= tpu_compiler.GIB_A_CHIP, **result}
        flops = f"{row['flops'] / 1e9:,.1f}" if row["flops"] else "-"
        print(
            f"{row['step']:<12}{row['shape']:<32}{gib:>11.2f}{flops:>14}"
            f"{row['compile_seconds']:>11.0f}  {'yes' if row['fits'] else 'NO'}",
            flush=True,
        )
        rows.append(row)
    return rows


def _describe(program: compiled.Program) -> str:
    """Return the shapes of the batch's matrices, largest first."""
    shapes = dict.fromkeys(each.shape for each in keras.tree.flatten(program.batch))
    shown = sorted((shape for shape in shapes if shape[1:] > (1,)), key=math.prod, reverse=True)
    return ", ".join("x".join(map(str, shape)) for shape in shown[:2])


def _advise(
    machine: runtime.Runtime,
    model: keras.Model,
    rows: list[dict[str, Any]],
    fixed_gib: float,
    shrink: str,
) -> list[str]:
    """Say how to save memory. No smaller batch saves any of `fixed_gib`."""
    limit = tpu_compiler.GIB_A_CHIP
    if not (failed := [row for row in rows if row["fits"] is False]):
        return []
    worst = max(row["memory_gib"] for row in failed)
    factor = 2 ** max(math.ceil(math.log2(max(worst - fixed_gib, 1) / (limit - fixed_gib))), 1)
    advice = []
    if all(row["step"] == TRAIN for row in failed):
        if not model.rematerialise:
            advice.append("Set REMATERIALISE=True: the same result, for about a third more work.")
        if model.can_accumulate:
            passes = model.accumulation_steps * factor
            advice.append(f"Set ACCUMULATION_STEPS={passes}: the same result, in smaller passes.")
    advice.append(f"Divide BATCH_SIZE by {factor}, or lower {shrink}.")
    if model.padded and fixed_gib > limit / 4:  # Notebook 07 has neither parameter.
        advice.append(
            f"The state takes {fixed_gib:.1f} GiB of each chip. SHARD_WEIGHTS=True divides it "
            "among the chips, and LORA_RANK=16 does without most of it."
        )
    if machine.precision == "float32":
        advice.append("Set PRECISION='bfloat16', which halves most activations.")
    return advice


def _about_the_disk(model: keras.Model) -> list[str]:
    """Say what becomes of checkpoints that are too large for Kaggle to hold two."""
    sizes = disk.Sizes.of(model)
    if sizes.needed(sizes.checkpoint) <= kaggle_mounts.OUTPUT_BYTES:
        return []
    outcome = "Those that do not fit will be compact, with an estimate of the optimizer's state."
    if sizes.needed(sizes.compact) > kaggle_mounts.OUTPUT_BYTES:
        outcome = "So do two compact ones. Set LORA_RANK, or choose a smaller MODEL."
    return [
        f"Two checkpoints of {sizes.checkpoint / 1e9:.1f} GB and a model of "
        f"{sizes.export / 1e9:.1f} GB exceed Kaggle's 20 GB of output. {outcome}"
    ]
