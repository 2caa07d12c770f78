"""Tell when the host's session began. A restarted kernel does not get Kaggle's hours anew."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from common.runtime import hardware


def kaggle_hours() -> int:
    """Return how long Kaggle lets a session like this one run."""
    return 9 if hardware.has_tpu() else 12


def began() -> float:
    """Return the time, on the monotonic clock: now, unless an earlier kernel has left word."""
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
