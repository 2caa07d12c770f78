"""Count the FLOPs of each family's full run, and estimate its hours on a TPU v5e.

    python -m benchmarks.hours

Each step is traced from shapes alone and lowered for a TPU. Nothing is compiled or run.
"""

import functools

from common import runtime
from common.cli import catalogue

# Of a chip's peak: what has been published for models like these, on other chips.
LOW_SHARE, HIGH_SHARE = 0.10, 0.26
CHIP_FLOPS = 197e12
# For the runs whose length follows the data.
STEPS = {"t5-base": 5000, "roberta-base": 3000, "qwen-1.5b-lora": 2000, "resnet-50": 350_000}


@functools.cache
def flops(name: str) -> float:
    """Return the FLOPs of one chip's step, on the longest rows."""
    import jax

    from common import compiled
    from common.models import keras_internals
    from common.self_test import arithmetic, families

    case = families.CASES[name]
    with keras_internals.unallocated():
        model = case.build()
    case.compile(model)
    with keras_internals.unallocated():
        model.optimizer.build(model.trainable_variables)
    step = compiled.training_step(model, case.full_batch(devices=1))
    traced = jax.jit(step.function).trace(step.state, step.batch)
    traced.lower(lowering_platforms=("tpu",))
    return arithmetic.count(traced.jaxpr)


def main() -> None:
    """Print the table that docs/pace.md holds."""
    runtime.setup(accelerator="cpu", precision="bfloat16")
    from common.self_test import families

    print("| Run | Steps | Rows a chip | GFLOP a step | A step, ms | Hours of steps |")
    print("|---" * 6 + "|")
    for name, case in families.CASES.items():
        steps = STEPS.get(name) or int(catalogue.read_values(name)["STEPS"])
        times = [flops(name) / (share * CHIP_FLOPS) for share in (HIGH_SHARE, LOW_SHARE)]
        step = " to ".join(f"{1000 * each:,.0f}" for each in times)
        hours = " to ".join(f"{steps * each / 3600:.2g}" for each in times)
        cells = f"{steps:,}", case.batch_size(1), f"{flops(name) / 1e9:,.0f}", step, hours
        print(f"| `{name}` |", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
