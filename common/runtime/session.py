"""Tell when the host's session began. A restarted kernel does not get Kaggle's nine hours anew."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

_LONGEST_SECONDS = 9 * 3600


def began() -> float:
    """Return the time, on the monotonic clock: now, unless an earlier kernel has left word."""
    now = time.monotonic()
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE") != "Interactive":
        return now
    marker = Path(tempfile.gettempdir(), "tpu-notebooks-session")  # It ends with the session.
    with contextlib.suppress(OSError):
        if (
            marker.exists()
            and 0 <= (age := time.time() - marker.stat().st_mtime) < _LONGEST_SECONDS
        ):
            return now - age
        marker.touch()
    return now
