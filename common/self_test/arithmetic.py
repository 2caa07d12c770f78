"""Count a program's floating-point operations (FLOPs), and say how many a device can do."""

import math
import time
from typing import Any, NamedTuple

import jax.numpy as jnp

from common import runtime

# Dense bfloat16 TFLOP/s, as the makers state them. The first that is in a device's name counts.
PUBLISHED_PEAKS = {
    **{"TPU v5 lite": 197, "TPU v5e": 197, "TPU v6": 918, "TPU v5": 459, "TPU v4": 275},
    **{"A100": 312, "H100 80GB HBM3": 989, "H100 PCIe": 756},
}


class Peak(NamedTuple):
    """The FLOPs a second of all the devices together, and where that figure comes from."""

    flops: float
    source: str


def count(jaxpr: Any) -> float:
    """Return the FLOPs in the products and convolutions of a traced program, on all devices.

    Work that is done again for the gradient counts. XLA's own figure takes a loop's body once.

    Example:
        >>> import jax
        >>> int(count(jax.make_jaxpr(jnp.matmul)(jnp.ones((2, 3)), jnp.ones((3, 5)))))
        60
    """
    return sum(map(_of_operation, getattr(jaxpr, "jaxpr", jaxpr).eqns))


def _of_operation(operation: Any) -> float:
    name, details = operation.primitive.name, operation.params
    if name in ("dot_general", "conv_general_dilated"):
        left, right = (each.aval.shape for each in operation.invars)
        results, axes = math.prod(operation.outvars[0].aval.shape), details["dimension_numbers"]
        if name == "dot_general":
            return 2 * results * math.prod(left[axis] for axis in axes[0][0])
        # The gradient of a stride spreads its input out with zeros, which need no work.
        terms = math.prod(right) / right[axes.rhs_spec[0]] / math.prod(details["lhs_dilation"])
        return 2 * results * terms
    if name == "cond":
        return max(map(count, details["branches"]))
    inner = [each for each in details.values() if hasattr(getattr(each, "jaxpr", each), "eqns")]
    repeats = details["mesh"].size if name == "shard_map" else details.get("length", 1)
    return repeats * sum(map(count, inner))


def peak(machine: runtime.Runtime) -> Peak:
    """Return the published peak of the devices, or else their rate on one large product."""
    for kind, teraflops in PUBLISHED_PEAKS.items():
        if kind in machine.device_kind and machine.precision == "bfloat16":
            return Peak(teraflops * 1e12 * machine.num_devices, "published")
    # Simulated devices share the same cores.
    side, devices = (1024, 1) if machine.accelerator == "cpu" else (8192, machine.num_devices)
    matrix, times = jnp.ones((side, side), machine.precision), []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        times.append(time.perf_counter() - started)
    return Peak(2 * side**3 / min(times) * devices, "measured on one large product")
