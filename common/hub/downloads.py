"""Get files by a model's hub name: from an attached offline kit, or from the hub."""

import contextlib
import functools
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any

from common import progress
from common.errors import InputError
from common.files import json_files, kaggle_mounts

KIT, KIT_MODELS, KIT_VERSION = "offline_kit.json", "models", 1


def kit_name(model: str) -> str:
    """Return the folder that a hub name has in an offline kit. The hub ignores letter case."""
    return model.lower().replace("/", "--")


def in_kit(model: str) -> Path | None:
    """Return the model's folder in an attached kit, if one has it."""
    for kit in kaggle_mounts.search(KIT):
        json_files.check_version(json_files.read_object(kit)["format_version"], KIT_VERSION, kit)
        if (folder := kit.with_name(KIT_MODELS) / kit_name(model)).is_dir():
            return folder
    return None


@functools.cache
def download(name: str, patterns: tuple[str, ...], parameter: str) -> Path:
    """Return the cached folder of a hub model, with the files that match `patterns` in it."""
    import huggingface_hub.constants
    import huggingface_hub.utils

    # Its bars need notebook widgets, and leave debris in a saved notebook.
    huggingface_hub.utils.disable_progress_bars()
    # The client reads this as it is imported, which a host's kernel may have done before us.
    huggingface_hub.constants.HF_HUB_DISABLE_XET |= os.environ.get("HF_HUB_DISABLE_XET") == "1"
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    task = progress.Activity(f"Downloading {name}", unit="MB", count=lambda: _megabytes(cache))
    try:
        inner = None if "/" in patterns[0] else "*/*"  # A star would reach into folders.
        options = {"allow_patterns": list(patterns), "ignore_patterns": inner}
        with progress.showing(task):
            return Path(huggingface_hub.snapshot_download(name, **options))
    except Exception as error:  # The hub's client, its HTTP library and the disk all raise.
        raise InputError(
            f"{parameter}={name!r} is not a folder here, and the hub did not supply it "
            f"({type(error).__name__}). {_download_advice(error)}. Or attach an 08_offline_kit "
            f"that holds it, or set {parameter} to an attached folder."
        ) from error


def download_part(name: str, part: str, parameter: str) -> Path:
    """Return the folder called `part` of a model in an attached kit, or on the hub."""
    if (packed := in_kit(name)) and (packed / part).is_dir():
        return packed / part
    if not (folder := download(name, (f"{part}/*",), parameter) / part).is_dir():
        raise InputError(f"{name} on the hub has no {part} folder. Check {parameter}.")
    return folder


def _download_advice(error: Any) -> str:
    """Say what to do about the client's `error`, which may wrap the hub's answer."""
    import huggingface_hub.errors

    while error and not isinstance(error, huggingface_hub.errors.HfHubHTTPError):
        error = error.__cause__
    status = error.response.status_code if error else None
    token = "put a Hugging Face token in os.environ['HF_TOKEN'], from a secret"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"The hub is limiting the rate of requests. Wait a few minutes, or {token}"
    if isinstance(error, huggingface_hub.errors.GatedRepoError):
        return f"It is gated. Accept its terms on its page, and {token}"
    if isinstance(error, huggingface_hub.errors.RepositoryNotFoundError):
        return f"Check the spelling. If it is private, {token}"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"Access was refused. If it is gated or private, {token}"
    return "Check the spelling and that the internet is on"


def _megabytes(cache: Path) -> int:
    size = 0
    for path in cache.glob("blobs/*"):
        with contextlib.suppress(FileNotFoundError):  # A whole download takes another name.
            size += path.stat().st_size
    return size // 10**6
