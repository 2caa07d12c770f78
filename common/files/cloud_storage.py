"""Copy what a `gs://` URL names to the local disk, once.

Training fetches single records in a random order, which is far too slow over a network.
"""

import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import progress
from common.errors import InputError
from common.runtime import hardware

SCHEME = "gs://"
_CREDENTIALS = "GOOGLE_APPLICATION_CREDENTIALS"
# Files that change the meaning of the data beside or below them.
_COMPANIONS = ("manifest.json", "unfinished.json", "mask.npz", "gt.csv")
_THREADS = 32


@functools.cache
def mirror(url: str, parameter: str) -> Path:
    """Copy a file, folder or glob, and return the same name on the local disk."""
    note = _sign_in()
    import tensorflow as tf

    url = url.rstrip("/")
    try:
        with ThreadPoolExecutor(_THREADS) as pool:
            if not (files := list(_files(tf.io.gfile, url))):
                raise InputError(f"{parameter}: nothing exists at {url}. Check {parameter}.")
            files += filter(tf.io.gfile.exists, _companions(url, files))
            stats = dict(zip(files, pool.map(tf.io.gfile.stat, files), strict=True))
            wanted = {name: stat for name, stat in stats.items() if not _is_copied(name, stat)}
            _check_room(url, sum(stat.length for stat in wanted.values()), parameter)
            copied = pool.map(functools.partial(_copy, tf.io.gfile), wanted, wanted.values())
            list(progress.track(copied, f"Copying {url}", "files", len(wanted)))
    except tf.errors.OpError as error:
        raise InputError(
            f"{parameter}={url!r} cannot be read ({error.message[:200]}). {note} Check "
            f"{parameter}, and that the internet is on."
        ) from None
    return _local(url)


def _sign_in() -> str:
    """Point TensorFlow at a credential, and return what to say if access is refused."""
    if not hardware.is_google_cloud():
        os.environ["NO_GCE_CHECK"] = "true"  # Or it would wait for a metadata server.
    if hardware.host() != "kaggle" or _CREDENTIALS in os.environ:
        return f"A private bucket needs {_CREDENTIALS}, or on Colab auth.authenticate_user()."
    try:
        import kaggle_secrets

        credential = kaggle_secrets.UserSecretsClient().get_gcloud_credential()
    except Exception:  # A public bucket needs none, and the client has a family of errors.
        return "For a private bucket, attach your account under Add-ons > Google Cloud SDK."
    # Kaggle's own helper needs a package that its TPU image lacks. This file is private,
    # and outside the folder that Kaggle publishes.
    descriptor, path = tempfile.mkstemp(".json")
    with os.fdopen(descriptor, "w") as file:
        file.write(credential)
    os.environ[_CREDENTIALS] = path
    return "Check that the attached Google Cloud account may read it."


def _files(gfile: Any, url: str) -> Iterator[str]:
    for match in gfile.glob(url) if re.search(r"[*?\[]", url) else filter(gfile.exists, [url]):
        if gfile.isdir(match):
            for folder, _, names in gfile.walk(match):
                yield from (f"{folder.rstrip('/')}/{name}" for name in names)
        else:
            yield match


def _companions(url: str, files: list[str]) -> set[str]:
    parts = url.removeprefix(SCHEME).split("/")
    above = ["/".join(parts[:-up]) for up in (1, 2) if parts[:-up]]
    found = {f"{SCHEME}{folder}/{name}" for folder in above for name in _COMPANIONS}
    found |= {re.sub(r"\.tfrecord$", ".index.json", name) for name in files}
    return found.difference(files)


def _local(url: str) -> Path:
    name = url.removeprefix(SCHEME)
    if ".." in name.split("/") or name.startswith("/"):
        raise InputError(f"{url} would be copied outside its folder. Rename it in the bucket.")
    return hardware.cache_folder() / "gs" / name


def _is_copied(name: str, stat: Any) -> bool:
    if not (path := _local(name)).is_file():
        return False
    return (path.stat().st_size, path.stat().st_mtime_ns) == (stat.length, stat.mtime_nsec)


def _check_room(url: str, size: int, parameter: str) -> None:
    (folder := hardware.cache_folder()).mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{url} holds {size / 1e9:.1f} GB, and {folder} has room for {free / 1e9:.1f}. Set "
            f"{parameter} to a part of it, or XDG_CACHE_HOME to a larger disk."
        )
    if size:
        print(f"Copying {size / 1e6:,.0f} MB from {url}.")


def _copy(gfile: Any, name: str, stat: Any) -> None:
    (path := _local(name)).parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    gfile.copy(name, str(partial), overwrite=True)
    os.utime(partial, ns=(stat.mtime_nsec, stat.mtime_nsec))
    partial.replace(path)
