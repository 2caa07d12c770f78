"""Start JAX on its devices, real or simulated."""

import contextlib
import importlib.util

from common.errors import InputError
from common.runtime import compilations, hardware, processes, tensorflow_devices


def start(accelerator: str, cpu_devices: int) -> tuple[str, str, int]:
    """Start JAX, and return its platform, the kind of its devices and their count."""
    import jax

    # With no chips to drive, a libtpu that does not match JAX could only crash the kernel.
    is_bare = not hardware.has_accelerator()
    if accelerator == "cpu" or (is_bare and importlib.util.find_spec("libtpu")):
        jax.config.update("jax_platforms", "cpu")
    if jax.config.jax_num_cpu_devices != cpu_devices:
        # This fails once JAX has started. The count below shows whether that matters.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    compilations.watch_jax()
    processes.join()
    try:
        devices = jax.devices()
    except RuntimeError as error:
        raise InputError(
            f"JAX could not start its devices: {error}\nOnly one process can hold a TPU, so "
            "stop any other kernel. If libtpu is at fault, set UPGRADE_LIBTPU=True and restart "
            "the kernel. Or set ACCELERATOR='cpu'."
        ) from error
    found = devices[0].platform
    if found == "cpu" and (present := jax.local_device_count()) != cpu_devices:
        raise InputError(
            f"CPU_DEVICES={cpu_devices}, but JAX has already started with {present}. "
            "Restart the kernel to change the number."
        )
    if found == "gpu":
        # TensorFlow only feeds the data here, and would otherwise claim the GPU's memory.
        with contextlib.suppress(RuntimeError):  # An earlier notebook has started it.
            tensorflow_devices.show([])
    return found, devices[0].device_kind, len(devices)
