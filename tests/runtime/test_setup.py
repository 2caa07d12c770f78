import platform

import pytest

from common import runtime
from common.errors import InputError
from common.runtime import hardware, jax_devices
from tests import support


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An empty /dev and /sys, and an environment that names no TPU."""
    monkeypatch.setattr(hardware, "_ROOT", tmp_path)
    for name in hardware._TPU_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def add_pci(root, slot, vendor, device):
    folder = root / "sys/bus/pci/devices" / slot
    folder.mkdir(parents=True)
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "device").write_text(f"{device}\n")


def test_only_a_cpu_kernel_gets_one_arena_and_the_users_choice_stands(machine, monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "4")
    assert hardware.kernel_variables()["MALLOC_ARENA_MAX"] == "4"
    monkeypatch.delenv("MALLOC_ARENA_MAX")
    assert hardware.kernel_variables()["MALLOC_ARENA_MAX"] == "1"
    add_pci(machine, "0000:00:04.0", "0x1ae0", "0x0063")
    assert "MALLOC_ARENA_MAX" not in hardware.kernel_variables()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is set.")
def test_scratch_memory_of_over_2_gib_is_faulted_in_only_once():
    code = """
import ctypes, resource
from common import runtime
runtime.setup(accelerator="cpu")
libc, size = ctypes.CDLL(None), 3 * 2**30
libc.malloc.restype = ctypes.c_void_p
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    block = libc.malloc(ctypes.c_size_t(size))
    for at in range(0, size, size // 100):
        ctypes.memset(block + at, 1, 1)
    libc.free(ctypes.c_void_p(block))
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
"""
    done = support.python(code, MALLOC_ARENA_MAX="1")
    assert done.returncode == 0, done.stderr
    first, second = map(int, done.stdout.split()[-2:])
    assert first > 90
    assert second < 10


def test_a_tpu_is_told_from_googles_other_devices(machine):
    add_pci(machine, "0000:00:04.0", "0x1ae0", "0x0042")  # A network card.
    assert hardware.tpu_devices() == []
    add_pci(machine, "0000:00:05.0", "0x1ae0", "0x0063")
    assert len(hardware.tpu_devices()) == 1


def test_an_absent_tpu_stops_before_any_framework_starts(machine, monkeypatch):
    monkeypatch.setattr(jax_devices, "start", lambda *_: pytest.fail("JAX was started"))
    with pytest.raises(InputError, match=r"no TPU.*Kaggle.*Colab.*ACCELERATOR='auto'"):
        runtime.setup(accelerator="tpu")


def test_a_tpu_that_jax_cannot_see_is_not_swapped_for_the_cpu(machine):
    add_pci(machine, "0000:00:05.0", "0x1ae0", "0x0063")
    with pytest.raises(InputError, match="points to a TPU, but JAX found only a CPU"):
        runtime.setup(cpu_devices=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"accelerator": "gpu", "cpu_devices": 8},
            "ACCELERATOR='gpu', but jax is running on a CPU",
        ),
        ({"accelerator": "tpus"}, "Did you mean tpu"),
        ({"precision": "float61"}, "Did you mean float16"),
        ({"backend": "tensorflow"}, "Restart the kernel"),
        ({"cpu_devices": 4}, "already started with 8"),
    ],
)
def test_impossible_settings_name_their_parameter(options, message):
    with pytest.raises(InputError, match=message):
        runtime.setup(**options)


def test_batch_size_must_divide_among_the_devices():
    eight = runtime.Runtime("jax", "cpu", "cpu", 8, "float32", 0, "local", {})
    assert eight.rows_per_device(128) == 16
    with pytest.raises(InputError, match=r"BATCH_SIZE=12.*such as 16"):
        eight.rows_per_device(12)
