"""Share a run among several processes, one on each host, through JAX's own runtime.

Every process plans the same global batches and loads its own rows of each. The first
process, the leader, is the only one that reads checkpoints or writes results.
"""

import functools
import os
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from common import parameters
from common.errors import InputError
from common.runtime import hardware

Result = TypeVar("Result")

_ADDRESS, _COUNT, _INDEX = "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"
_MESSAGE_BYTES = 2**26  # A message passes through the devices' memory.

index, count = 0, 1


def is_planned() -> bool:
    """Return whether the environment names other processes."""
    return _ADDRESS in os.environ or _is_tpu_slice()


def join() -> None:
    """Meet the other processes, if there are any. This must come before JAX starts."""
    global index, count
    import jax

    if not is_planned():
        return
    if not jax.distributed.is_initialized():
        jax.distributed.initialize(**_stated_place() if _ADDRESS in os.environ else {})
    index, count = jax.process_index(), jax.process_count()


def own_rows(batch_size: int) -> slice:
    """Return this process's part of a global batch."""
    share = batch_size // count
    return slice(index * share, (index + 1) * share)


def largest(*values: int) -> list[int]:
    """Return each value's maximum over the processes, so that all decide alike."""
    return largest_later(*values)()


def largest_later(*values: int) -> Callable[[], list[int]]:
    """Start `largest` on the devices, and return a function that waits for its result."""
    if count == 1:
        return lambda: list(values)
    import jax

    by_device, maximum = _maximum()
    own = np.tile(np.array(values, np.int32), (jax.local_device_count(), 1))
    found = maximum(jax.make_array_from_process_local_data(by_device, own))
    return lambda: np.asarray(found).tolist()


def from_leader(action: Callable[[], Result]) -> Result:
    """Run `action` on the leader alone, and give every process its result or its error."""
    if count == 1:
        return action()
    message = b""
    if index == 0:
        try:
            message = pickle.dumps((action(), None))
        except (InputError, FloatingPointError, OSError) as failure:
            message = pickle.dumps((None, failure))
    result, error = pickle.loads(_broadcast(message))
    if error:
        raise error
    return result


@functools.cache
def _maximum() -> tuple[Any, Any]:
    """Return the layout of a row on each device, and the program that gives all their maximum."""
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["devices"])
    rows, copied = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["devices"], []))
    return rows, jax.jit(lambda values: values.max(axis=0), out_shardings=copied)


def _broadcast(message: bytes) -> bytes:
    from jax.experimental import multihost_utils

    whole, rest = largest(*divmod(len(message), _MESSAGE_BYTES))
    received = []
    for number in range(whole + 1):
        # Each size of message is compiled, so there are only a few.
        size = _MESSAGE_BYTES if number < whole else 4 << (rest // 4).bit_length()
        part = message[number * _MESSAGE_BYTES :][:size].ljust(size, b"\0")
        words = multihost_utils.broadcast_one_to_all(np.frombuffer(part, np.int32))
        received.append(np.asarray(words).tobytes())
    return b"".join(received)


def _is_tpu_slice() -> bool:
    return "," in os.environ.get("TPU_WORKER_HOSTNAMES", "") and bool(hardware.tpu_devices())


def _stated_place() -> dict[str, Any]:
    if missing := [name for name in (_COUNT, _INDEX) if name not in os.environ]:
        raise InputError(f"{_ADDRESS} is set, so set {' and '.join(missing)} too, or unset it.")
    total, own = (parameters.convert(name, os.environ[name], int) for name in (_COUNT, _INDEX))
    if not 0 <= own < total:
        raise InputError(f"{_INDEX}={own} must be from 0 to {_COUNT} - 1, which is {total - 1}.")
    # Left on, JAX's search for a cluster would ask a cloud metadata server.
    return {"num_processes": total, "process_id": own, "cluster_detection_method": "deactivate"}
