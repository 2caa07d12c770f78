"""Measure time and memory as data grows: making records, reading them, and a large ARPA file.

    python -m benchmarks.scale [speech] [motion] [workers] [ngrams]

Each figure comes from a new process. The usual sizes are the 334 real Bengali clips, and one frame
in 40 of the sample traffic. Ten times that is those clips under more names, and one frame in 4.
One worker is compared with two on about one and four minutes of work, their start-up included.
"""

import functools
import itertools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import support
from common import paths, runtime
from common.files import tables

NGRAMS, WORDS = 10_000_000, 200_000
SHARED_WORK = [("speech", 50), ("speech", 200), ("motion", 10)]


def write_speech(folder: Path, times: int, workers: int) -> Callable[[], int]:
    """Return the work of making the records."""
    from common.speech import corpus, transcripts, writer

    source, lines = support.DATA / "bn_openslr53", ["id\tsentence"]
    rows = tables.rows(source / "train.csv", {"path": ["path"], "text": ["sentence"]}, parameter="")
    for number, (row, _) in enumerate(itertools.product(rows, range(times))):
        (folder / f"{number}.mp3").symlink_to(source / "clips" / row.cells["path"])
        lines.append(f"{number}\t{row.cells['text']}")
    (folder / "clips.tsv").write_text("\n".join(lines))

    def work() -> int:
        clips = corpus.read(folder / "clips.tsv", valid_fraction=0)
        clips["text"] = transcripts.normalise(clips["sentence"].tolist(), "bn", workers).sentences
        return writer.write(clips, folder, language="bn", workers=workers)["rows"]

    return work


def read_speech(folder: Path) -> Callable[[], int]:
    """Return the work of one pass of training batches, with every augmentation on."""
    import transformers

    from common.speech import augmentation, batches, reader, vocabulary

    config, augment = transformers.Wav2Vec2Config(), augmentation.Augmentation(0.1, 6, 0.1)

    def work() -> int:
        clips = reader.index(folder)
        clips = batches.screen(clips, vocabulary.build(clips["text"]), config, 60)
        lengths = batches.buckets(clips, 0, config)
        dataset = batches.for_training(clips, lengths, 16, normalise=True, seed=0, augment=augment)
        return sum(
            int(np.count_nonzero(sample_weight))
            for *_, sample_weight in dataset.take(-(-len(clips) // 16))
        )

    return work


def write_motion(folder: Path, times: int, workers: int) -> Callable[[], int]:
    """Return the work of making the records."""
    from common.motion import examples, raster, writer

    zarr = paths.samples("motion/scenes/train.zarr")
    recipe = examples.Recipe(zarr, paths.samples("motion"), raster.Geometry(), stride=40 // times)
    return lambda: writer.write(examples.open_scenes(recipe), folder, workers=workers)["examples"]


def read_motion(folder: Path) -> Callable[[], int]:
    """Return the work of one pass of batches."""
    from common.motion import data

    def read() -> int:
        source = data.open_splits([], folder)[1]
        assert source is not None
        return sum(len(batch["image"]) for batch in data.batches(source, 16))

    return read


def read_ngrams(folder: Path) -> Callable[[], int]:
    """Return the work of loading a synthetic 5-gram model, ready to search with."""
    from common.speech import decoding, vocabulary

    chance, counts = np.random.default_rng(0), [WORDS, *[(NGRAMS - WORDS) // 4] * 4]
    words = np.array(["<s>", "</s>", *(f"w{number}" for number in range(WORDS - 2))], object)
    with (folder / "lm.arpa").open("w") as file:
        print(
            "\\data\\",
            *(f"ngram {n}={size}" for n, size in enumerate(counts, 1)),
            sep="\n",
            file=file,
        )
        for order, count in enumerate(counts, 1):
            print(f"\n\\{order}-grams:", file=file)
            for numbers in np.array_split(np.arange(count), 100):
                parts = [
                    numbers % WORDS,
                    numbers // WORDS,
                    *chance.integers(WORDS, size=(3, len(numbers))),
                ]
                rows = zip(*(words[part] for part in parts[:order]), strict=True)
                file.writelines(f"-2.345678\t{' '.join(row)}\t-0.123456\n" for row in rows)
        print("\n\\end\\", file=file)

    def work() -> int:
        search = decoding.BeamSearch(folder / "lm.arpa", vocabulary.build(["w0123456789"]))
        search(chance.normal(size=(100, 14)), 0.5, 1)
        return sum(counts)

    return work


def _timed(make: Callable[[], Callable[[], int]], with_frameworks: bool) -> str:
    if with_frameworks:
        runtime.setup(accelerator="cpu")
    work = make()
    wall, processor = time.perf_counter(), time.process_time()
    count = work()
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.
    return f"{count:>10,} in {wall:5.1f} s, {processor:5.1f} CPU-s itself, peak {peak:,.0f} MiB"


def measure(label: str, make: Any, *arguments: Any) -> None:
    """Print one line."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        line = pool.submit(_timed, functools.partial(make, *arguments), make is not read_ngrams)
        print(f"== {label:<30}{line.result()}", flush=True)


def main() -> None:
    """Measure what the command line names, or everything."""
    kinds = {"speech": (write_speech, read_speech), "motion": (write_motion, read_motion)}
    names = support.chosen(__doc__, [*kinds, "workers", "ngrams"])
    cases = [(name, times, 1, True) for name in kinds if name in names for times in (1, 10)]
    if "workers" in names:
        cases += [(*work, n, False) for work in SHARED_WORK for n in (1, 2)]
    for name, times, workers, is_read in cases:
        write, read = kinds[name]
        with tempfile.TemporaryDirectory() as scratch:
            measure(f"{name} x{times}, write on {workers}", write, Path(scratch), times, workers)
            if is_read:
                measure(f"{name} x{times}, read", read, Path(scratch))
    if "ngrams" in names:
        with tempfile.TemporaryDirectory() as scratch:
            measure("ngrams", read_ngrams, Path(scratch))


if __name__ == "__main__":
    main()
