"""Read JSON within stated limits, and refuse what a later release wrote."""

import json
from pathlib import Path
from typing import Any

from common.errors import InputError

MAX_BYTES = 2**27  # Parsed, a file may take sixteen times its size.


def parse(text: str | bytes) -> Any:
    """Return the value of `text`, or raise a `ValueError` that gives the cause."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested over 900 levels deep") from None


def check_size(path: Path, parameter: str, unpacked: int = 0) -> None:
    """Refuse a file that is too large to be read whole."""
    if (unpacked or path.stat().st_size) > MAX_BYTES:
        raise InputError(
            f"{path} has over {MAX_BYTES // 2**20} MiB, the most for one JSON document. Save rows "
            f"as JSON Lines, which may be of any size, or check {parameter}."
        )


def read_object(path: Path, parameter: str = "MODEL") -> dict[str, Any]:
    """Return the JSON object in `path`."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Check {parameter}.")
    check_size(path, parameter)
    try:
        content = parse(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Check {parameter}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Check {parameter}.")
    return content


def check_version(version: Any, latest: int, path: Path) -> None:
    """Refuse a format version that this release does not know."""
    if str(version) not in map(str, range(latest + 1)):
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {latest}. "
            "Upgrade tpu-notebooks."
        )
