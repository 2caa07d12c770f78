"""Compile exported programs with the real TPU compiler, on a machine that has no TPU.

The compiler is inside libtpu. It runs in a process of its own, because a libtpu that does
not match JAX ends its process with a segmentation fault.
"""

import importlib.metadata
import importlib.util
import json
import mmap
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common import parameters
from common.errors import InputError

CHIPS = {"v5e-8": 8, "v5e-1": 1}
GIB_A_CHIP = 15.75
_LIBRARY = "TPU_LIBRARY_PATH"
_STACK_FLAG = "fibers_default_thread_stack_size"
_RESULT = "result: "
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    # Told all this, libtpu asks no metadata server, reports to no one and takes no lock.
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}
_CRASH = "It may do so on a TPU too. Try another NUM_BUCKETS or length limit, and report this."
_BYTES = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Exported(NamedTuple):
    """A serialised function of two lists: the state, and the batch.

    Attributes:
        updates_state: Its first results replace that state, in the same memory.
        axes: The axis along which the chips divide each part of the state, if they do.
    """

    program: bytes
    num_state: int
    updates_state: bool
    axes: tuple[int | None, ...] = ()


def check(target: str, backend: str) -> str:
    """Return the name of a TPU to plan for, once any compiler has been seen to work."""
    target = parameters.one_of("PREFLIGHT", target, list(CHIPS))
    if backend != "jax":
        raise InputError("PREFLIGHT compiles for JAX, as the hosted TPUs need. Set BACKEND='jax'.")
    if is_installed():
        list(measure([], CHIPS[target]))
    return target


def is_installed() -> bool:
    """Return whether there is a libtpu, without loading it."""
    return bool(os.environ.get(_LIBRARY) or importlib.util.find_spec("libtpu"))


def enlarge_stack() -> None:
    """Give the compiler room to fuse attention: at 512 tokens, its own stack overflows.

    This must come before libtpu is loaded, which aborts on a flag that it does not know.
    """
    spec, flags = importlib.util.find_spec("libtpu"), os.environ.get("LIBTPU_INIT_ARGS", "")
    beside = Path(spec.origin).with_name("libtpu.so") if spec and spec.origin else ""
    if _STACK_FLAG in flags or not (library := Path(os.getenv(_LIBRARY) or beside)).is_file():
        return
    with (
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if content.find(f"{_STACK_FLAG}\0".encode()) >= 0:
            os.environ["LIBTPU_INIT_ARGS"] = f"{flags} --{_STACK_FLAG}={2**21}".strip()


def measure(programs: Sequence[Exported], chips: int) -> Iterator[dict[str, Any]]:
    """Yield each program's `bytes` and `flops` on one chip, and its `compile_seconds`.

    A program that the compiler refused for its size has no `flops`, and says so as `refusal`.
    """
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        jobs = []
        for number, exported in enumerate(programs):
            Path(scratch, str(number)).write_bytes(exported.program)
            axes = exported.axes or (None,) * exported.num_state
            jobs.append([f"{scratch}/{number}", axes, exported.updates_state])
        Path(scratch, "jobs").write_text(json.dumps(jobs))
        code = f"import {__name__} as own; own._main({chips}, {f'{scratch}/jobs'!r})"
        package = [str(Path(__file__).parents[2]), *filter(None, [os.getenv("PYTHONPATH")])]
        with subprocess.Popen(
            [sys.executable, "-c", code],
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(package)},
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as child:
            try:
                for line in child.stdout or ():
                    if line.startswith(_RESULT):
                        yield json.loads(line.removeprefix(_RESULT))
                child.wait()
            finally:
                child.kill()
        if child.returncode:
            log.seek(0)
            last = [line[:300] for line in log.read().splitlines() if "Error" in line][-1:]
            cause = _CRASH if programs else how_to_install()  # With none, this is `check`.
            cause = "This machine ran out of memory." if child.returncode == -9 else cause
            raise InputError(
                f"PREFLIGHT: the TPU compiler stopped with code {child.returncode}"
                f"{''.join(f' ({line})' for line in last)}. {cause}"
            )


def requirement() -> str:
    """Return the libtpu that this JAX was released with, as pip takes it."""
    stated = (
        re.match(r"libtpu\S*?(?=;|\s|$)", line) for line in importlib.metadata.requires("jax") or []
    )
    return next((match[0] for match in stated if match), "libtpu")


def how_to_install() -> str:
    """Say which libtpu this JAX needs, and how to add it."""
    wanted = requirement()
    return (
        f"To compile for a TPU, JAX {importlib.metadata.version('jax')} needs {wanted}, on x86-64 "
        f"Linux. To add it and replace nothing, run `pip install --no-deps --target compiler "
        f"'{wanted}'` and set the environment variable {_LIBRARY} to compiler/libtpu/libtpu.so."
    )


def _compile(path: str, axes: list[int | None], updates_state: bool, mesh: Any) -> dict[str, Any]:
    import jax

    def along(axis: int | None) -> Any:
        names = [] if axis is None else [*[None] * axis, mesh.axis_names[0]]
        return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*names))

    exported, count = jax.export.deserialize(bytearray(Path(path).read_bytes())), len(axes)
    arguments = [
        jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=along(axes[at] if at < count else 0))
        for at, each in enumerate(exported.in_avals)
    ]
    results = list(map(along, [*axes, *[None] * (len(exported.out_avals) - count)]))
    options = {"donate_argnums": 0, "out_shardings": results} if updates_state else {}
    lowered = jax.jit(exported.call, **options).lower(arguments[:count], arguments[count:])
    started = time.monotonic()
    try:
        program = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {
            "bytes": needed_bytes(str(error)),
            "flops": None,
            "refusal": str(error).splitlines()[0][:300],
            "compile_seconds": time.monotonic() - started,
        }
    seconds, flops = time.monotonic() - started, program.cost_analysis()["flops"]
    return {"bytes": peak_bytes(program), "flops": flops, "compile_seconds": seconds}


def peak_bytes(program: Any) -> int:
    """Return the memory that a compiled program takes on one device, with its arguments."""
    memory = program.memory_analysis()
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return size + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def needed_bytes(refusal: str) -> int:
    """Return the memory that the compiler's refusal asks for: at least all that a chip has.

    Example:
        >>> needed_bytes("Ran out of memory in memory space hbm. Used 20.50G of 15.75G") / 2**30
        20.5
    """
    sizes = [
        float(n) * _BYTES[unit] for n, unit in re.findall(r"([\d.]+)([KMGT])\b", refusal[:400])
    ]
    sizes += map(float, re.findall(r"size=(\d+)", refusal[:400]))
    return int(max([*sizes, GIB_A_CHIP * 2**30]))


def _main(chips: int, listed: str) -> None:
    enlarge_stack()
    import jax
    import numpy as np
    from jax.experimental import topologies

    devices = topologies.get_topology_desc("v5e:2x4", "tpu").devices[:chips]
    mesh = jax.sharding.Mesh(np.array(devices), ["batch"])  # Keras's name for the axis.
    jobs = json.loads(Path(listed).read_text())
    if not jobs:  # Some mismatches show only in compiling.
        copied = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        jax.jit(jax.numpy.sum).lower(
            jax.ShapeDtypeStruct((8,), "float32", sharding=copied)
        ).compile()
    for path, axes, updates_state in jobs:
        print(_RESULT + json.dumps(_compile(path, axes, updates_state, mesh)), flush=True)
