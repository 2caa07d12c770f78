"""Work out from its shapes whether a model's state fits a device, before any weight is read."""

from collections.abc import Callable
from typing import TypeVar

import keras

from common import runtime
from common.errors import InputError
from common.models import keras_internals, sharding
from common.runtime import tpu_compiler

Model = TypeVar("Model", bound=keras.Model)

GIB = 2**30
USABLE = 0.9  # The state may take this share of a device. The smallest batch needs the rest.
_COPIES = 3  # Of a weight that trains: its gradient, and Adam's two moments.


def outline(make: Callable[[], Model], *, has_weights: bool, will_train: bool) -> Model | None:
    """Refuse a model that cannot fit. Return it without values, if that is all that is needed.

    Args:
        make: Builds the model, frozen as it will be, and gives it no weights.
        has_weights: Whether there are any to load, which `PREFLIGHT` then tries.
    """
    machine = runtime.active
    if not (machine and (limit := _limit(machine))):
        return None
    with keras_internals.unallocated():
        model = make()
    problem = shortfall(model, machine, limit, will_train=will_train)
    if machine.preflight:  # Its report has the verdict.
        if problem or not has_weights:
            print("For PREFLIGHT, the model is built from its shapes alone, with no weights.")
            return model
    elif problem:
        raise InputError(problem)
    return None


def needed(model: keras.Model, *, will_train: bool, devices: int | None = None) -> int:
    """Return the bytes of weights, gradients and optimizer state on one of `devices` that shard."""
    trained = sharding.bytes_per_device(model.trainable_weights, devices) * will_train
    return sharding.bytes_per_device(model.weights, devices) + _COPIES * trained


def shortfall(
    model: keras.Model, machine: runtime.Runtime, limit: float, *, will_train: bool
) -> str:
    """Say why the state is too much for a device of `limit` bytes, and what to change, if it is."""
    if (size := needed(model, will_train=will_train)) <= USABLE * limit:
        return ""
    shared = needed(model, will_train=will_train, devices=machine.num_devices) / GIB
    frozen = needed(model, will_train=False) / GIB
    sharded = f"SHARD_WEIGHTS=True leaves {shared:.2g} GiB on each of the {machine.num_devices}"
    if machine.num_devices == 1:
        sharded = "SHARD_WEIGHTS divides that among several, but there is only one"
    elif sharding.is_on():
        sharded = "SHARD_WEIGHTS is on already"
    lora = f"LORA_RANK=16 freezes the weights, and leaves little more than their {frozen:.2g} GiB"
    if frozen > USABLE * limit / GIB or getattr(model, "fixed", None):
        lora = "LORA_RANK cannot save enough"
    what = "weights, their gradients and the optimizer's state" if will_train else "weights"
    return (
        f"MODEL's {model.count_params():,} {what} take {size / GIB:.1f} of a device's "
        f"{limit / GIB:.2f} GiB, which leaves no room for a batch. {sharded}. {lora}. Or choose "
        "a smaller MODEL."
    )


def _limit(machine: runtime.Runtime) -> float:
    """Return the bytes of one device, or 0 where that is not known, as on a CPU."""
    if machine.preflight:
        return tpu_compiler.GIB_A_CHIP * GIB
    if machine.backend != "jax":
        return 0
    import jax

    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
