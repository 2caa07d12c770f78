"""Get libtpu, the TPU's driver and compiler, ready for JAX to load."""

import importlib.metadata
import os
import subprocess
import sys

from packaging.requirements import Requirement

from common import progress
from common.errors import InputError
from common.runtime import tpu_compiler


def prepare(*, upgrade: bool) -> None:
    """Report a libtpu that does not match JAX, or replace it if asked to. Then set its flags."""
    wanted, found = Requirement(tpu_compiler.requirement()), _version()
    if not (os.environ.get("TPU_LIBRARY_PATH") or (found and wanted.specifier.contains(found))):
        mismatch = (
            f"JAX {importlib.metadata.version('jax')} was released with {wanted}, and this machine "
            f"has {found or 'none'}."
        )
        if not upgrade:
            print(
                f"WARNING: {mismatch} That often works. If the TPU fails to start or to compile, "
                "turn the internet on, set UPGRADE_LIBTPU=True and restart the kernel."
            )
        elif _has_jax_started():
            raise InputError(f"{mismatch} It is loaded: restart the kernel for UPGRADE_LIBTPU.")
        else:
            _install(str(wanted))

    flags = os.environ.get("LIBTPU_INIT_ARGS")
    tpu_compiler.enlarge_stack()
    if _has_jax_started() and os.environ.get("LIBTPU_INIT_ARGS") != flags:
        print(
            "WARNING: JAX had started already, so our flag for the TPU compiler's stack has no "
            "effect, and long inputs may crash the kernel. Restart the kernel, and use JAX only "
            "after runtime.setup."
        )


def _version() -> str:
    names = ("libtpu", "libtpu-nightly")
    found = (each for name in names for each in importlib.metadata.distributions(name=name))
    return next((each.version for each in found), "")


def _has_jax_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")  # Any public way to ask would start it.
    return bool(bridge and bridge.backends_are_initialized())


def _install(wanted: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--retries=1", wanted]
    with progress.waiting(f"Installing {wanted}"):
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise InputError(
            f"pip could not install {wanted}:\n{result.stderr[-600:]}\nTurn the internet on, or "
            "set UPGRADE_LIBTPU=False."
        )
    importlib.invalidate_caches()
    print(f"Installed {wanted}.")
