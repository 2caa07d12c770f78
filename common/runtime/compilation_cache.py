"""Keep JAX's compiled programs on disk, so that a resumed run does not compile them again.

An entry is machine code. For a CPU or GPU it runs on the host, so those are kept in the
user's own cache and never taken from an output folder, which may be a stranger's.
"""

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from common.runtime import hardware

_USERS_CHOICE = "JAX_COMPILATION_CACHE_DIR"
MAX_BYTES = 2 * 10**9


def use_local() -> None:
    """Keep programs in the user's cache, unless the environment names a place."""
    # An entry that a kill cut short is only compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    _use(hardware.cache_folder() / "compiled")


def use_output_folder(folder: Path, earlier: Path | None) -> None:
    """Keep a TPU's programs in `folder`, starting from those of an `earlier` run.

    A hosted TPU is a new machine each time, and only the output folder outlives it.
    """
    if _USERS_CHOICE in os.environ:
        return
    folder.mkdir(exist_ok=True)
    for entry in earlier.glob("*-*") if earlier else []:
        if entry.is_file() and not (folder / entry.name).exists():
            shutil.copyfile(entry, folder / entry.name)
    _use(folder)


@contextlib.contextmanager
def unused() -> Iterator[None]:
    """Neither read nor store any program for a while, so that compiling can be timed."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    was_enabled = jax.config.jax_enable_compilation_cache
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


def _use(folder: Path) -> None:
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if _USERS_CHOICE not in os.environ:
        compilation_cache.reset_cache()
        compilation_cache.set_cache_dir(str(folder.absolute()))
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        # Otherwise the folder's own path is part of every key, and a moved entry never matches.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
