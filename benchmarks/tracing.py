"""Time the tracing and lowering of XLS-R 300M's training step for a TPU, in three lengths.

    python -m benchmarks.tracing

A run does this for one shape after another, before the compiler can start on any.
"""

import json
import statistics
import time
from typing import Any

import numpy as np

from common import runtime


def measure() -> dict[str, Any]:
    """Return each shape's CPU-seconds, their median, and the lines of StableHLO."""
    runtime.setup(accelerator="cpu", precision="bfloat16")
    from common import compiled
    from common.self_test import families

    case, seconds = families.CASES["xls-r-300m"], []
    model = case.model(initialise=False)
    for shape in ((80_000, 40), (160_000, 80), case.row):
        step = compiled.training_step(model, case.batch(np.tile(shape, (16, 1)), shape))
        started = time.process_time()
        lowered = step.jitted.trace(step.state, step.batch).lower(lowering_platforms=("tpu",))
        seconds.append(time.process_time() - started)
    lines = lowered.as_text().count("\n")
    return {"cpu_seconds": seconds, "median": statistics.median(seconds), "lines": lines}


if __name__ == "__main__":
    print(json.dumps(measure()))
