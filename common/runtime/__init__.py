"""Find the devices, and set the backend, data parallelism, precision and seeds."""

import ctypes
import math
import os
import platform
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from common import parameters
from common.errors import InputError
from common.runtime import (
    compilation_cache,
    hardware,
    jax_devices,
    libtpu,
    precisions,
    processes,
    tensorflow_devices,
    tpu_compiler,
)

__all__ = ["Runtime", "from_parameters", "setup"]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_HOW_TO_GET_A_TPU = (
    "On Kaggle, choose Settings > Accelerator > TPU. If you did, the likely cause is an account "
    "that is not verified, which gets a CPU without being told: verify your phone number and "
    "identity in your account's settings. "
    "On Colab, choose Runtime > Change runtime type > TPU. "
    "To go on without one, set ACCELERATOR='auto'."
)


@dataclass(frozen=True)
class Runtime:
    """What `setup` found and chose.

    Attributes:
        num_devices: In all the processes together.
        preflight: The TPU that is planned for, in place of a run. The devices are its chips.
        shard_weights: Whether each device holds only a slice of the weights and optimizer state.
    """

    backend: str
    accelerator: str
    device_kind: str
    num_devices: int
    precision: str
    seed: int
    host: str
    versions: dict[str, str]
    num_processes: int = 1
    preflight: str = ""
    shard_weights: bool = False

    def __str__(self) -> str:
        simulated = " (simulated)" if self.accelerator == "cpu" and self.num_devices > 1 else ""
        note = " (planned for, and not run on)" if self.preflight else simulated
        note += f" in {self.num_processes} processes" if self.num_processes > 1 else ""
        note += ", each with a slice of the weights" * self.shard_weights
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return (
            f"Devices:   {self.num_devices} x {self.device_kind}{note}\n"
            f"Backend:   {self.backend}\n"
            f"Precision: {self.precision}\n"
            f"Seed:      {self.seed}\n"
            f"Host:      {self.host} ({versions})"
        )

    def batch_size(self, asked: int, max_device_rows: int, accumulation_steps: int = 1) -> int:
        """Return the global batch: `asked`, unless a device would hold over `max_device_rows`.

        Args:
            max_device_rows: In each pass of a step. 0 means no limit.
        """
        size = min(asked, max_device_rows * self.num_devices * accumulation_steps or asked)
        if size < asked:
            print(
                f"BATCH_SIZE={asked} is cut to {size}, since MAX_DEVICE_ROWS={max_device_rows} and "
                f"the devices are {self.num_devices}. The same steps now see fewer rows."
            )
        print(f"Each device takes {self.rows_per_device(size, accumulation_steps)} rows a step.")
        return size

    def rows_per_device(self, batch_size: int, accumulation_steps: int = 1) -> int:
        """Return each device's share of a global batch, or say why there is none."""
        parts = self.num_devices * accumulation_steps
        if batch_size < 1 or batch_size % parts:
            passes = f" and {accumulation_steps} ACCUMULATION_STEPS" * (accumulation_steps > 1)
            raise InputError(
                f"BATCH_SIZE={batch_size} cannot be shared equally among {self.num_devices} "
                f"devices{passes}. Set it to a multiple of {parts}, such as "
                f"{max(1, math.ceil(batch_size / parts)) * parts}."
            )
        return batch_size // self.num_devices


active: Runtime | None = None  # The result of the latest `setup`.
started = hardware.session_start()  # MAX_HOURS counts from then, however often `setup` is called.


def setup(
    *,
    backend: str = "jax",
    accelerator: str = "auto",
    cpu_devices: int = 1,
    precision: str = "auto",
    seed: int = 0,
    preflight: str = "",
    upgrade_libtpu: bool = False,
    shard_weights: bool = False,
) -> Runtime:
    """Prepare this process for training, and print what was found.

    Call it before importing Keras.

    Args:
        backend: `jax` or `tensorflow`.
        accelerator: `auto` takes the best there is; `tpu`, `gpu` and `cpu` insist.
        cpu_devices: How many devices to simulate when running on the CPU.
        precision: `auto` is `bfloat16` on a TPU, or a GPU that has it, and `float32` elsewhere.
            `float16` is only for predicting. Losses and all that trains are float32.
        seed: Seeds Python, NumPy and the backend.
        preflight: `v5e-8` or `v5e-1` builds the model on the CPU as that TPU would have
            it, for `common.preflight`.
        upgrade_libtpu: On a TPU, first install the libtpu that this JAX asks for.
        shard_weights: Divide the variables of any model that is built later among the devices.
    """
    global active
    backend = parameters.one_of("BACKEND", backend, ["jax", "tensorflow"])
    accelerator = parameters.one_of("ACCELERATOR", accelerator, ["auto", "tpu", "gpu", "cpu"])
    precision = precisions.parse(precision)
    parameters.at_least(0, CPU_DEVICES=cpu_devices, SEED=seed)
    if shard_weights and backend != "jax":
        raise InputError(
            "SHARD_WEIGHTS needs JAX's partitioner, and TensorFlow keeps a whole copy on each "
            "device. Set BACKEND='jax', or SHARD_WEIGHTS=False and save memory with LORA_RANK."
        )
    if preflight:
        preflight = tpu_compiler.check(preflight, backend)
        accelerator, cpu_devices = "cpu", tpu_compiler.CHIPS[preflight] if shard_weights else 1
    if accelerator == "tpu" and not hardware.has_tpu():
        raise InputError(f"ACCELERATOR='tpu', but this machine has no TPU. {_HOW_TO_GET_A_TPU}")

    _choose_backend(backend)
    hardware.mend_tpu_variables()
    if backend == "jax" and accelerator != "cpu" and hardware.has_tpu():
        libtpu.prepare(upgrade=upgrade_libtpu)
    start = jax_devices.start if backend == "jax" else tensorflow_devices.start
    found, device_kind, num_devices = start(accelerator, max(cpu_devices, 1))
    _refuse_fallback(accelerator, found, backend)

    if found == "cpu" and not preflight:
        _keep_freed_memory()

    import keras

    precision = precisions.use(precision, "tpu" if preflight else found, backend)
    keras.utils.set_random_seed(seed)
    if backend == "jax":
        kind = keras.distribution.DataParallel
        if shard_weights:
            from common.runtime import layouts

            kind = layouts.ShardedDataParallel
        # Each process loads its own rows, so Keras must not divide them again.
        layout = kind(auto_shard_dataset=False)
        keras.distribution.set_distribution(layout if num_devices > 1 else None)
        compilation_cache.use_local()
    if preflight:
        device_kind, num_devices = "TPU v5e", tpu_compiler.CHIPS[preflight]

    versions = {"python": platform.python_version(), "keras": keras.__version__}
    versions[backend] = sys.modules[backend].__version__
    devices = found, device_kind, num_devices
    extent = processes.count, preflight, shard_weights and num_devices > 1
    active = Runtime(backend, *devices, precision, seed, hardware.host(), versions, *extent)
    print(active)
    if shard_weights and num_devices == 1:
        print("SHARD_WEIGHTS saves nothing on one device. LORA_RANK does.")
    if accelerator == "auto" and found == "cpu":
        print("No TPU or GPU is in use, so this runs on the CPU.")
        if hardware.host() == "kaggle":
            print("If you chose an accelerator, Kaggle may have withheld it: verify your account.")
        if hardware.has_nvidia_gpu():
            print(f"There is an NVIDIA GPU, but this build of {backend} has no CUDA support.")
    return active


def from_parameters(settings: Mapping[str, Any]) -> Runtime:
    """Call `setup` with those of its arguments that a notebook has, as `BACKEND` for `backend`."""
    is_half = precisions.parse(settings.get("PRECISION", "auto")) == "float16"
    if is_half and settings.get("TRAIN_DATA") and (settings["STEPS"] != 0 or settings["EPOCHS"]):
        precisions.check_trainable("float16")  # `runs.Run` would, but after reading the data.
    return setup(
        **{name.lower(): settings[name] for name in parameters.MACHINE if name in settings}
    )


def on_cpu() -> bool:
    """Return whether programs are compiled for a CPU. A model is told so when it is built."""
    return active is None or (active.accelerator == "cpu" and not active.preflight)


def _choose_backend(backend: str) -> None:
    if "keras" in sys.modules and (current := sys.modules["keras"].backend.backend()) != backend:
        if active or "common.models.keras_internals" in sys.modules:
            raise InputError(
                f"BACKEND={backend!r}, but Keras is already running on {current}. Restart the "
                "kernel, and call runtime.setup before importing Keras."
            )
        # TensorFlow imports Keras even to write records. Nothing of ours holds that copy.
        with warnings.catch_warnings(action="ignore"):
            sys.modules["keras"].config.set_backend(backend)
    os.environ["KERAS_BACKEND"] = backend
    if not hardware.tpu_devices():
        # Without chips, an installed libtpu would ask a cloud metadata server about them.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] = "0"


def _keep_freed_memory() -> None:
    """Have glibc reuse a step's scratch memory, and not fault it in afresh for every step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)  # Never trim: a step can free more than any `int` of bytes.


def _refuse_fallback(asked: str, found: str, backend: str) -> None:
    if found != "tpu" and (asked == "tpu" or (asked == "auto" and hardware.tpu_devices())):
        evidence = (hardware.tpu_devices() or hardware.tpu_variables())[0]
        raise InputError(
            f"{evidence} points to a TPU, but JAX found only a {found.upper()}. Check that "
            "JAX_PLATFORMS is unset, or set UPGRADE_LIBTPU=True and restart the kernel. "
            + _HOW_TO_GET_A_TPU
        )
    if asked not in ("auto", found):
        raise InputError(
            f"ACCELERATOR={asked!r}, but {backend} is running on a {found.upper()}. Attach that "
            "device and restart the kernel, or set ACCELERATOR='auto'."
        )
