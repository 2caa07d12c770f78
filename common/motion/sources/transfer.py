"""Bring rasters from the processes that draw them into whole batches.

A pipe would take them through one thread, 64 kB at a time. So a worker compresses its job's
rasters into one temporary file, and threads decompress each straight into its row of a batch.
"""

import contextlib
import functools
import itertools
import tempfile
import uuid
from collections.abc import Generator, Iterable
from pathlib import Path

import numcodecs
import numpy as np

from common.data import parallel
from common.errors import InputError
from common.motion import examples
from common.motion.examples import Arrays

_CODEC = numcodecs.Zstd(1)  # Five times as fast as the zlib of records, and no larger.
_READERS = 4
_FIELDS = (
    *("target_positions", "target_availabilities", "history_positions"),
    *("world_from_agent", "timestamp", "track_id"),
)


def stream(jobs: Iterable[examples.Job], workers: int) -> Generator[Arrays, None, None]:
    """Yield each job's examples as one array a field. Images are compressed, as objects."""
    with tempfile.TemporaryDirectory(prefix="rasters-") as folder:
        send = functools.partial(_send, folder)
        sent = parallel.ordered_map(send, jobs, workers=workers, chunk_size=1)
        with contextlib.closing(sent):
            yield from parallel.threaded_map(_receive, sent, _READERS)


def inflate(batch: Arrays, shape: tuple[int, ...]) -> Arrays:
    """Return a batch with its images decompressed."""
    images = np.empty((len(batch["image"]), *shape), np.uint8)
    for compressed, image in zip(batch["image"], images, strict=True):
        _CODEC.decode(compressed, image)
    return {**batch, "image": images}


def _draw(job: examples.Job) -> tuple[list[bytes], Arrays]:
    made = [{**example, "image": _CODEC.encode(example["image"])} for example in examples.draw(job)]
    columns = {name: np.array([example[name] for example in made]) for name in _FIELDS}
    return [example["image"] for example in made], columns


def _send(folder: str, job: examples.Job) -> tuple[str, list[int], Arrays]:
    images, columns = _draw(job)
    try:
        (path := Path(folder, uuid.uuid4().hex)).write_bytes(b"".join(images))
    except OSError as error:
        raise InputError(
            f"Rasters cannot pass through {folder}: {error.strerror}. Make room there, or set the "
            "environment variable TMPDIR to a larger disk."
        ) from None
    return str(path), list(map(len, images)), columns


def _receive(sent: tuple[str, list[int], Arrays]) -> Arrays:
    name, sizes, columns = sent
    content = memoryview((path := Path(name)).read_bytes())
    path.unlink()
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return {**columns, "image": np.fromiter((content[a:b] for a, b in bounds), object)}
