"""Choose the number format in which models compute. Losses and all that trains are float32."""

import os

from common import parameters
from common.errors import InputError

_FIRST_WITH_BFLOAT16 = 8  # NVIDIA's compute capability. A T4 has 7.5, and an A100 8.0.


def parse(name: str) -> str:
    """Return `PRECISION` without Keras's `mixed_`, or refuse it."""
    known = ["auto", "float32", "bfloat16", "float16"]
    return parameters.one_of("PRECISION", name.strip().lower().removeprefix("mixed_"), known)


def use(asked: str, accelerator: str, backend: str) -> str:
    """Set the precision of the models that are built from now on, and return it."""
    import keras

    if asked == "float16" and accelerator == "tpu":
        raise InputError("A TPU has no float16 units. Set PRECISION='auto', which is bfloat16.")
    has_bfloat16 = accelerator == "tpu" or (accelerator == "gpu" and _gpu_has_bfloat16(backend))
    chosen = asked if asked != "auto" else "bfloat16" if has_bfloat16 else "float32"
    keras.config.set_dtype_policy("float32" if chosen == "float32" else f"mixed_{chosen}")
    _multiply_exactly(asked == "float32", backend)
    if accelerator == "gpu" and not has_bfloat16 and chosen != "float16":
        slower = ", so that is slower here than float32" if chosen == "bfloat16" else ""
        print(
            f"This GPU has no bfloat16 units{slower}. To predict faster, with any model but T5, "
            "set PRECISION='float16'."
        )
    return chosen


def check_trainable(precision: str) -> None:
    """Refuse to train in float16, in which small gradients would round to zero."""
    if precision == "float16":
        raise InputError(
            "PRECISION='float16' is only for predicting, and this run would train. Set "
            "PRECISION='auto'. To predict alone, set MODEL to a trained model, and give no "
            "TRAIN_DATA or set STEPS=0."
        )


def _gpu_has_bfloat16(backend: str) -> bool:
    if backend == "jax":
        import jax

        major = str(getattr(jax.devices()[0], "compute_capability", "")).partition(".")[0]
        return major.isdecimal() and int(major) >= _FIRST_WITH_BFLOAT16

    import tensorflow as tf

    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    return bool(details.get("compute_capability", (0, 0))[0] >= _FIRST_WITH_BFLOAT16)


def _multiply_exactly(is_exact: bool, backend: str) -> None:
    """Unless it is told not to, a TPU multiplies float32 as bfloat16, and a newer GPU as TF32."""
    if backend == "jax":
        import jax

        usual = os.environ.get("JAX_DEFAULT_MATMUL_PRECISION")
        jax.config.update("jax_default_matmul_precision", "highest" if is_exact else usual)
    else:
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(not is_exact)
