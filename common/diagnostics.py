"""Describe a machine in a few lines, for a bug report."""

import importlib.metadata
import os
import platform

from common import runtime
from common.runtime import hardware

__all__ = ["report"]

_PACKAGES = (
    *("tpu-notebooks", "jax", "jaxlib", "libtpu", "keras", "numpy", "transformers"),
    *("tensorflow", "tensorflow-cpu", "tensorflow-tpu"),
)
# Settings that change which device is used. None of them holds a secret.
_VARIABLES = ("TPU_ACCELERATOR_TYPE", "JAX_PLATFORMS", "XLA_FLAGS", "LIBTPU_INIT_ARGS")


def report(machine: runtime.Runtime, *findings: str) -> str:
    """Return the machine, its packages and its evidence of a TPU, with no paths or names."""
    found = (
        (name, next(iter(importlib.metadata.distributions(name=name)), None)) for name in _PACKAGES
    )
    versions = ", ".join(f"{name} {each.version}" for name, each in found if each)
    settings = [f"{name}={os.environ[name]}" for name in _VARIABLES if os.environ.get(name)]
    lines = [
        str(machine),
        f"System:    {platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        f"Packages:  {versions}",
        f"TPU signs: {len(hardware.tpu_devices())} devices, variables {hardware.tpu_variables()}",
        f"Settings:  {', '.join(settings) or 'none'}",
        *(f"Check:     {finding}" for finding in findings),
    ]
    return "\n".join(lines)
