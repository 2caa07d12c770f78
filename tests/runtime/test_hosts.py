"""What Kaggle and Colab do that an ordinary machine does not, with mocks."""

import os
import time
import types

import pytest

from common import runtime
from common.errors import InputError
from common.runtime import hardware, jax_devices, libtpu, processes, tpu_compiler
from common.training import stopping
from tests import resumable, support

WARNING = "WARNING: could not determine TPU worker hostnames or IP addresses, please set it"


@pytest.fixture
def tpu(monkeypatch):
    """A machine with chips and Kaggle's libtpu. It gives the commands that would have run."""
    commands = []
    monkeypatch.setattr(hardware, "tpu_devices", lambda: ["/dev/accel0"])
    monkeypatch.setattr(jax_devices, "start", lambda *_: ("tpu", "Mock chip", 1))
    monkeypatch.setattr(runtime, "active", runtime.active)
    monkeypatch.setattr(tpu_compiler, "requirement", lambda: "libtpu==0.0.42.*")
    monkeypatch.setattr(tpu_compiler, "enlarge_stack", lambda: None)
    monkeypatch.setattr(libtpu, "_version", lambda: "0.0.17")
    done = types.SimpleNamespace(returncode=0)
    pip = types.SimpleNamespace(run=lambda command, **_: commands.append(command) or done)
    monkeypatch.setattr(libtpu, "subprocess", pip)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    with support.bfloat16():  # Restores the policy afterwards.
        yield commands


@pytest.mark.parametrize(
    ("given", "left"), [(WARNING, "localhost"), ("a-0.b,10.0.0.2", None), ("h:8471:10.0.0.1", None)]
)
def test_warning_text_is_no_list_of_hosts(tpu, monkeypatch, given, left):
    for name in ("TPU_WORKER_HOSTNAMES", "TPU_WORKER_ADDRS"):
        monkeypatch.setenv(name, given)
    runtime.setup()
    assert os.environ["TPU_WORKER_HOSTNAMES"] == (left or given)
    assert os.environ.get("TPU_WORKER_ADDRS") == (None if left else given)
    assert processes.is_planned() == (given == "a-0.b,10.0.0.2")


def test_a_mismatched_libtpu_is_reported_and_replaced_only_on_request(tpu, monkeypatch, capsys):
    runtime.setup()
    printed = capsys.readouterr().out
    assert (
        "libtpu==0.0.42.*, and this machine has 0.0.17" in printed and "UPGRADE_LIBTPU" in printed
    )
    with pytest.raises(InputError, match="restart the kernel for UPGRADE_LIBTPU"):
        runtime.setup(upgrade_libtpu=True)
    assert not tpu
    monkeypatch.setattr(libtpu, "_has_jax_started", lambda: False)
    runtime.setup(upgrade_libtpu=True)
    monkeypatch.setattr(libtpu, "_version", lambda: "0.0.42.1")
    runtime.setup(upgrade_libtpu=True)
    (command,) = tpu
    assert "--no-deps" in command and command[-1] == "libtpu==0.0.42.*"
    assert "WARNING" not in capsys.readouterr().out


def test_a_flag_that_comes_after_jax_has_started_is_reported(tpu, monkeypatch, capsys):
    flag = lambda: monkeypatch.setenv("LIBTPU_INIT_ARGS", "--stack")  # noqa: E731
    monkeypatch.setattr(tpu_compiler, "enlarge_stack", flag)
    for is_late in (True, False):  # The second time, the flag is there already.
        runtime.setup()
        assert ("JAX had started already" in capsys.readouterr().out) == is_late


def test_no_tpu_names_an_unverified_account(monkeypatch):
    monkeypatch.setattr(hardware, "has_tpu", lambda: False)
    with pytest.raises(InputError, match="not verified, which gets a CPU without being told"):
        runtime.setup(accelerator="tpu")


def test_torch_xla_and_xet_are_off_before_their_libraries_look(monkeypatch):
    for name in ("USE_TORCH_XLA", "HF_HUB_DISABLE_XET"):
        monkeypatch.delenv(name)
    result = support.python(
        "import common, os, huggingface_hub.constants as hub\n"
        "print(os.environ['USE_TORCH_XLA'], hub.HF_HUB_DISABLE_XET)"
    )
    assert result.stdout == "0 True\n"


@pytest.mark.parametrize(("has_tpu", "limit"), [(True, 9), (False, 12)])
def test_a_restarted_kernel_on_kaggle_keeps_the_sessions_clock(
    tmp_path, monkeypatch, has_tpu, limit
):
    monkeypatch.setattr(hardware, "has_tpu", lambda: has_tpu)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    hardware.session_start()
    assert stopping.Deadline(0, 0).hours == limit - 0.5
    for hours, counted in [(limit - 1, limit - 1), (limit + 1, 0)]:
        os.utime(*tmp_path.iterdir(), (time.time() - 3600 * hours,) * 2)
        assert round((time.monotonic() - hardware.session_start()) / 3600) == counted


@pytest.mark.parametrize(("chips", "passes", "size"), [(8, 1, 128), (1, 1, 16), (1, 8, 128)])
def test_a_full_run_sizes_its_batch_to_the_chips(chips, passes, size):
    machine = runtime.Runtime("jax", "tpu", "TPU v5e", chips, "bfloat16", 0, "colab", {})
    assert (machine.batch_size(128, 16, passes), machine.batch_size(128, 0, passes)) == (size, 128)


def test_nothing_large_goes_to_drives_trash(tmp_path, monkeypatch):
    (trash := tmp_path / "trash").mkdir()

    def keeping(act, place):
        def call(*given, dir_fd=None, **options):
            if (path := given[place]) and os.access(path, os.F_OK, dir_fd=dir_fd):
                name = f"{len(list(trash.iterdir()))}-{os.path.basename(path)}"  # noqa: PTH119
                os.link(path, trash / name, src_dir_fd=dir_fd)
            return act(*given, **options, **({"dir_fd": dir_fd} if dir_fd else {}))

        return call

    monkeypatch.setenv("COLAB_RELEASE_TAG", "test")
    monkeypatch.setattr(os, "unlink", keeping(os.unlink, 0))
    monkeypatch.setattr(os, "replace", keeping(os.replace, 1))
    resumable.run(folder := tmp_path / "drive/MyDrive/run")
    large = [path for path in trash.iterdir() if path.suffix in (".safetensors", ".npy")]
    assert len(large) >= 3 + 3 and not any(path.stat().st_size for path in large)
    assert resumable.saved_steps(folder) == [8, 10, 12]
