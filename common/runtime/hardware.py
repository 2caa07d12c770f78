"""Tell what this machine has, from local evidence only.

Asking a framework instead can stall for minutes on a cloud metadata server.
"""

import contextlib
import os
import re
import tempfile
import time
from pathlib import Path

_ROOT = Path("/")
_GOOGLE_PCI_VENDOR = "0x1ae0"
# v2 and v3, an unnamed chip, v4, v5p, v5e, v6e. Google's disks and network cards
# have the same vendor, so the vendor alone proves nothing.
_TPU_PCI_DEVICES = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f"}
_TPU_VARIABLES = ("TPU_ACCELERATOR_TYPE", "TPU_NAME", "TPU_WORKER_ID", "COLAB_TPU_1VM")
_HOST = r"[\w.:/\[\]-]+"


def tpu_devices() -> list[str]:
    """Return the device files and PCI entries that belong to TPU chips."""
    found = sorted(_ROOT.glob("dev/accel[0-9]*"))
    for vendor in sorted(_ROOT.glob("sys/bus/pci/devices/*/vendor")):
        if _read(vendor) == _GOOGLE_PCI_VENDOR and (
            _read(vendor.with_name("device")) in _TPU_PCI_DEVICES
        ):
            found.append(vendor.parent)
    return [str(path) for path in found]


def tpu_variables() -> list[str]:
    """Return the names of the environment variables that announce a TPU."""
    return [name for name in _TPU_VARIABLES if os.environ.get(name)]


def has_tpu() -> bool:
    """Return whether there is any sign of a TPU."""
    return bool(tpu_devices() or tpu_variables())


def mend_tpu_variables() -> None:
    """Clear warning text that Kaggle can leave where the TPU's hosts belong. It stops libtpu."""
    for name in ("TPU_WORKER_HOSTNAMES", "TPU_WORKER_ADDRS"):
        hosts = os.environ.get(name, "").strip()
        if hosts and not all(re.fullmatch(_HOST, each.strip()) for each in hosts.split(",")):
            print(f"{name} holds {hosts[:40]!r}, which is no list of hosts. Using this host alone.")
            del os.environ[name]
            os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")


def has_nvidia_gpu() -> bool:
    """Return whether an NVIDIA device file exists."""
    return any(_ROOT.glob("dev/nvidia[0-9]*"))


def has_accelerator() -> bool:
    """Return whether there is any sign of a TPU or a GPU."""
    return has_tpu() or has_nvidia_gpu()


def kernel_variables() -> dict[str, str]:
    """Return the environment to start a notebook's kernel with.

    glibc keeps a large freed block only in its main arena. In any other, XLA's threads have
    the system clear a step's scratch memory anew for every step on a CPU.
    """
    return ({} if has_accelerator() else {"MALLOC_ARENA_MAX": "1"}) | dict(os.environ)


def host() -> str:
    """Return `kaggle`, `colab` or `local`."""
    # Kaggle comes first: its images are built on Colab's and keep Colab's variables.
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "kaggle"
    return "colab" if "COLAB_RELEASE_TAG" in os.environ else "local"


def is_google_cloud() -> bool:
    """Return whether this is a virtual machine of the user's own on Google Cloud."""
    return host() == "local" and "Google" in _read(_ROOT / "sys/class/dmi/id/product_name")


def cache_folder() -> Path:
    """Return the user's own folder for what can be fetched or made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tpu-notebooks"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def kaggle_hours() -> int:
    """Return how long Kaggle lets a session like this one run."""
    return 9 if has_tpu() else 12


def session_start() -> float:
    """Return when the session began, on the monotonic clock. A restarted kernel is in the same."""
    now = time.monotonic()
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE") != "Interactive":
        return now
    marker = Path(tempfile.gettempdir(), "tpu-notebooks-session")  # It ends with the session.
    with contextlib.suppress(OSError):
        if (
            marker.exists()
            and 0 <= (age := time.time() - marker.stat().st_mtime) < 3600 * kaggle_hours()
        ):
            return now - age
        marker.touch()
    return now
