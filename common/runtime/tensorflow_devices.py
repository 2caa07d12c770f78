"""Start TensorFlow on its devices, under the strategy that suits them."""

import importlib.metadata
from typing import Any

from common.errors import InputError
from common.runtime import hardware, processes


def start(accelerator: str, cpu_devices: int) -> tuple[str, str, int]:
    """Make the strategy that of the whole process. Return the platform, its kind and its count."""
    if processes.is_planned():
        raise InputError(
            "BACKEND='tensorflow' runs on one host, and not under MultiWorkerMirroredStrategy. "
            "Set BACKEND='jax'."
        )
    wants_tpu = accelerator == "tpu" or (accelerator == "auto" and hardware.tpu_devices())
    if wants_tpu and not _has_tpu_runtime():
        raise InputError(
            "BACKEND='tensorflow' cannot reach this TPU: only the tensorflow-tpu build has a TPU "
            "runtime, and Kaggle and Colab do not have it. Set BACKEND='jax', or "
            "ACCELERATOR='cpu' to leave the TPU idle."
        )
    import tensorflow as tf

    if wants_tpu:
        if not tf.distribute.has_strategy():
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
            tf.tpu.experimental.initialize_tpu_system(resolver)
            tf.distribute.experimental_set_strategy(tf.distribute.TPUStrategy(resolver))
        return "tpu", "TPU", tf.distribute.get_strategy().num_replicas_in_sync

    gpus = [] if accelerator == "cpu" else tf.config.list_physical_devices("GPU")
    show(gpus)
    if not gpus:
        _simulate(cpu_devices)
    devices = tf.config.list_logical_devices("GPU" if gpus else "CPU")
    if len(devices) > 1 and not tf.distribute.has_strategy():
        tf.get_logger().setLevel("ERROR")  # It logs every reduction.
        reduction = None if gpus else tf.distribute.ReductionToOneDevice()
        tf.distribute.experimental_set_strategy(tf.distribute.MirroredStrategy(devices, reduction))
    if not gpus:
        return "cpu", "cpu", len(devices)
    kind = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "gpu")
    return "gpu", kind, len(devices)


def show(gpus: list[Any]) -> None:
    """Let TensorFlow use these GPUs and no others."""
    import tensorflow as tf

    if tf.config.get_visible_devices("GPU") != gpus:
        tf.config.set_visible_devices(gpus, "GPU")


def without_autotune(batches: Any) -> Any:
    """Turn off `tf.data`'s tuning thread, which can take a minute to notice that it must stop."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return batches.with_options(options)


def _has_tpu_runtime() -> bool:
    return any(importlib.metadata.distributions(name="tensorflow-tpu"))


def _simulate(count: int) -> None:
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    if (present := len(tf.config.get_logical_device_configuration(cpu) or [cpu])) == count:
        return
    try:
        parts = [tf.config.LogicalDeviceConfiguration()] * count
        tf.config.set_logical_device_configuration(cpu, parts)
    except RuntimeError:
        raise InputError(
            f"CPU_DEVICES={count}, but TensorFlow has already started with {present}. Restart "
            "the kernel to change the number."
        ) from None
