"""Find the devices, and set the backend, data parallelism, precision and seeds."""

import contextlib
import math
import os
import platform
import sys
from dataclasses import dataclass
from typing import Any

from common import hardware, parameters
from common.errors import InputError

_HOW_TO_GET_A_TPU = (
    "On Kaggle, choose Settings > Accelerator > TPU (it needs a verified account). "
    "On Colab, choose Runtime > Change runtime type > TPU. "
    "To go on without one, set ACCELERATOR='auto'."
)


@dataclass(frozen=True)
class Runtime:
    """What `setup` found and chose."""

    backend: str
    accelerator: str
    device_kind: str
    num_devices: int
    precision: str
    seed: int
    host: str
    versions: dict[str, str]

    def __str__(self) -> str:
        simulated = " (simulated)" if self.accelerator == "cpu" and self.num_devices > 1 else ""
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return (
            f"Devices:   {self.num_devices} x {self.device_kind}{simulated}\n"
            f"Backend:   {self.backend}\n"
            f"Precision: {self.precision}\n"
            f"Seed:      {self.seed}\n"
            f"Host:      {self.host} ({versions})"
        )

    def rows_per_device(self, batch_size: int) -> int:
        """Return each device's share of a global batch, or say why there is none."""
        if batch_size < 1 or batch_size % self.num_devices:
            nearest = max(1, math.ceil(batch_size / self.num_devices)) * self.num_devices
            raise InputError(
                f"BATCH_SIZE={batch_size} cannot be shared equally among {self.num_devices} "
                f"devices. Set it to a multiple of {self.num_devices}, such as {nearest}."
            )
        return batch_size // self.num_devices


def setup(
    *,
    backend: str = "jax",
    accelerator: str = "auto",
    cpu_devices: int = 1,
    precision: str = "auto",
    seed: int = 0,
) -> Runtime:
    """Prepare this process for training, and print what was found.

    Call it before importing Keras.

    Args:
        backend: `jax` or `tensorflow`.
        accelerator: `auto` takes the best there is; `tpu`, `gpu` and `cpu` insist.
        cpu_devices: How many devices to simulate when running on the CPU.
        precision: `auto` is `bfloat16` on a TPU and `float32` elsewhere. Weights
            and losses are float32 in both.
        seed: Seeds Python, NumPy and the backend.
    """
    backend = parameters.one_of("BACKEND", backend, ["jax", "tensorflow"])
    accelerator = parameters.one_of("ACCELERATOR", accelerator, ["auto", "tpu", "gpu", "cpu"])
    if precision in ("float16", "mixed_float16"):
        raise InputError(
            f"PRECISION={precision!r} overflows in these models, and a TPU has no use for it. "
            "Set PRECISION='bfloat16': the same size, with the range of float32."
        )
    precision = parameters.one_of(
        "PRECISION", precision.removeprefix("mixed_"), ["auto", "float32", "bfloat16"]
    )
    parameters.at_least(0, CPU_DEVICES=cpu_devices, SEED=seed)
    if accelerator == "tpu" and not (hardware.tpu_devices() or hardware.tpu_variables()):
        raise InputError(f"ACCELERATOR='tpu', but this machine has no TPU. {_HOW_TO_GET_A_TPU}")

    _choose_backend(backend)
    start = _start_jax if backend == "jax" else _start_tensorflow
    found, device_kind, num_devices = start(accelerator, max(cpu_devices, 1))
    _refuse_fallback(accelerator, found, backend)

    import keras

    if precision == "auto":
        precision = "bfloat16" if found == "tpu" else "float32"
    keras.config.set_dtype_policy("mixed_bfloat16" if precision == "bfloat16" else "float32")
    keras.utils.set_random_seed(seed)
    if backend == "jax":
        keras.distribution.set_distribution(
            keras.distribution.DataParallel() if num_devices > 1 else None
        )

    versions = {"python": platform.python_version(), "keras": keras.__version__}
    versions[backend] = sys.modules[backend].__version__
    runtime = Runtime(
        backend, found, device_kind, num_devices, precision, seed, hardware.host(), versions
    )
    print(runtime)
    if accelerator == "auto" and found == "cpu":
        print("No TPU or GPU is in use, so this runs on the CPU.")
        if hardware.has_nvidia_gpu():
            print(f"There is an NVIDIA GPU, but this build of {backend} has no CUDA support.")
    return runtime


def _choose_backend(backend: str) -> None:
    if "keras" in sys.modules and (current := sys.modules["keras"].backend.backend()) != backend:
        raise InputError(
            f"BACKEND={backend!r}, but Keras is already running on {current}. Restart the "
            "kernel, and call runtime.setup before importing Keras."
        )
    os.environ["KERAS_BACKEND"] = backend
    if not hardware.tpu_devices():
        # Without chips, an installed libtpu would ask a cloud metadata server about them.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] = "0"


def _start_jax(accelerator: str, cpu_devices: int) -> tuple[str, str, int]:
    import jax

    if accelerator == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if jax.config.jax_num_cpu_devices != cpu_devices:
        # This fails once JAX has started. The count below shows whether that matters.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    try:
        devices = jax.devices()
    except RuntimeError as error:
        raise InputError(
            f"JAX could not start its devices: {error}\nOnly one process can hold a TPU, so "
            "stop any other kernel, or set ACCELERATOR='cpu'."
        ) from error
    found = devices[0].platform
    if found == "cpu" and len(devices) != cpu_devices:
        raise InputError(
            f"CPU_DEVICES={cpu_devices}, but JAX has already started with {len(devices)}. "
            "Restart the kernel to change the number."
        )
    if found == "gpu":
        # TensorFlow only feeds the data here, and would otherwise claim the GPU's memory.
        _show_tensorflow([])
    return found, devices[0].device_kind, len(devices)


def _start_tensorflow(accelerator: str, cpu_devices: int) -> tuple[str, str, int]:
    if accelerator == "tpu" or (accelerator == "auto" and hardware.tpu_devices()):
        raise InputError(
            "BACKEND='tensorflow' cannot reach the TPUs of Kaggle or Colab. Set BACKEND='jax', "
            "or ACCELERATOR='cpu' to leave the TPU idle."
        )
    if cpu_devices > 1:
        raise InputError(
            f"CPU_DEVICES={cpu_devices}, but BACKEND='tensorflow' runs on one device. "
            "Set BACKEND='jax' or CPU_DEVICES=1."
        )
    import tensorflow as tf

    gpus = [] if accelerator == "cpu" else tf.config.list_physical_devices("GPU")
    _show_tensorflow(gpus[:1])
    if not gpus:
        return "cpu", "cpu", 1
    if len(gpus) > 1:
        print(f"TensorFlow uses one of the {len(gpus)} GPUs. BACKEND='jax' uses them all.")
    return "gpu", tf.config.experimental.get_device_details(gpus[0]).get("device_name", "gpu"), 1


def _show_tensorflow(gpus: list[Any]) -> None:
    import tensorflow as tf

    if tf.config.get_visible_devices("GPU") != gpus:
        tf.config.set_visible_devices(gpus, "GPU")


def _refuse_fallback(asked: str, found: str, backend: str) -> None:
    if found != "tpu" and (asked == "tpu" or (asked == "auto" and hardware.tpu_devices())):
        evidence = (hardware.tpu_devices() or hardware.tpu_variables())[0]
        raise InputError(
            f"{evidence} points to a TPU, but JAX found only a {found.upper()}. Check that "
            "libtpu matches JAX and that JAX_PLATFORMS is unset, or set ACCELERATOR='cpu'. "
            + _HOW_TO_GET_A_TPU
        )
    if asked not in ("auto", found):
        raise InputError(
            f"ACCELERATOR={asked!r}, but {backend} is running on a {found.upper()}. Attach that "
            "device and restart the kernel, or set ACCELERATOR='auto'."
        )
