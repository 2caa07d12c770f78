"""Compile an XLS-R-shaped training step as it is, and with a scan over its blocks.

    python -m benchmarks.compile_time

The compiler is this machine's. The two programs then take turns at a step of two clips of 5 s.
"""

import json
import statistics
import time
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import tpu_report
from common import runtime

ROWS, SAMPLES, ROUNDS = 2, 80_000, 3


def _scanned(model: Any, hidden: Any, bias: Any, key: Any) -> Any:
    """Run the first block once for each, with that block's weights and dropout key."""
    import jax
    import keras

    from common.models import randomness

    first, values = model.blocks[0], [[w.value for w in block.weights] for block in model.blocks]
    stacked = [jax.numpy.stack(alike) for alike in zip(*values, strict=True)]
    bits = jax.numpy.stack([randomness.fold_in(key, 4 + n).bits for n in range(len(values))])

    def one_block(hidden: Any, own: Any) -> tuple[Any, None]:
        with keras.StatelessScope(list(zip(first.weights, own[0], strict=True))):
            return first.run(hidden, bias, key=randomness.Key(own[1], key.rows)), None

    # Otherwise the scan would store every value that unrolled code fuses away.
    policy = jax.checkpoint_policies.dots_saveable
    body = jax.checkpoint(one_block, policy=policy, prevent_cse=False)
    return jax.lax.scan(body, hidden, (stacked, bits))[0]


def measure() -> dict[str, Any]:
    """Return each form's seconds and scratch memory, and the scan's speeds as ratios."""
    runtime.setup(accelerator="cpu")
    import jax

    jax.config.update("jax_enable_compilation_cache", False)
    from common import compiled, training
    from common.speech.model import wav2vec2

    config = tpu_report.config("xls-r-300m")
    model = wav2vec2.Wav2Vec2ForCTC(config, for_cpu=True)
    model.feature_encoder.trainable = False
    sound = np.random.default_rng(0).normal(size=(ROWS, SAMPLES)).astype("float32")
    inputs = {"audio": sound, "num_samples": np.full(ROWS, SAMPLES, "int32")}
    targets = {"labels": np.ones((ROWS, 40), "int32"), "num_labels": np.full(ROWS, 30, "int32")}
    batch = inputs, targets, np.full(ROWS, 1 / ROWS, "float32")
    model.compile(training.AdamW(1e-4, weight_decay=0.01, global_clipnorm=1.0), jit_compile=True)
    program = compiled.training_step(model, batch)
    state = program.state

    found: dict[str, Any] = {}
    programs = {}
    for form, way in {"scanned": _scanned, "ours": type(model)._through_blocks}.items():
        jax.clear_caches()
        wall, processor = time.perf_counter(), time.process_time()
        with mock.patch.object(type(model), "_through_blocks", way):
            programs[form] = program.jitted.lower(state, batch).compile()
        found[form] = {
            "compile_seconds": time.perf_counter() - wall,
            "compile_cpu_seconds": time.process_time() - processor,
            "scratch_gib": programs[form].memory_analysis().temp_size_in_bytes / 2**30,
            "step_seconds": [],
        }
    for _ in range(1 + ROUNDS):
        for form, program in programs.items():
            started = time.perf_counter()
            _, state = jax.block_until_ready(program(state, batch))
            found[form]["step_seconds"].append(time.perf_counter() - started)
    steps = [statistics.median(found[form]["step_seconds"][1:]) for form in programs]
    compiling = [found[form]["compile_seconds"] for form in programs]
    return found | {"scan_compiles": compiling[1] / compiling[0], "scan_steps": steps[1] / steps[0]}


if __name__ == "__main__":
    print(json.dumps(measure()))
