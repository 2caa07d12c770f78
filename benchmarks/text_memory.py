"""Show that the text pipeline's peak memory does not grow with the file.

    python -m benchmarks.text_memory [FORMAT ...]

Each case is a new process that does all that the classifier notebook does with a synthetic
file, short of building the model: it holds out, finds labels, surveys, and draws batches.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet

FORMATS = ("csv", "tsv", "jsonl", "parquet")
SIZES = (200_000, 2_000_000)
BATCH_SIZE, BATCHES = 128, 1600  # Enough to fill every buffer at both sizes.
WORDS = "my card has not arrived and the fee for this transfer was charged twice last week"


def write(path: Path, rows: int) -> None:
    """Write `rows` different texts of 13 words, with ten labels."""
    chance, words = np.random.default_rng(0), np.array(WORDS.split(), object)
    texts = [f"{n} {' '.join(row)}" for n, row in enumerate(chance.choice(words, (rows, 12)))]
    table = pyarrow.table({"text": texts, "label": chance.integers(10, size=rows)})
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".jsonl":
        table.to_pandas().to_json(path, orient="records", lines=True)
    else:
        options = pyarrow.csv.WriteOptions(delimiter="," if path.suffix == ".csv" else "\t")
        pyarrow.csv.write_csv(table, path, options)


def stream(path: Path) -> None:
    """Run the pipeline, and print this process's peak memory."""
    from common import runtime

    runtime.setup(accelerator="cpu")
    from common.text import batches, corpus, encoding, problems, roberta_pretrained, survey, tasks

    model = roberta_pretrained.open_checkpoint("distilbert/distilroberta-base", pretrained=False)
    started, os.environ["XDG_CACHE_HOME"] = time.monotonic(), str(path.parent)
    train, valid = corpus.splits(path, [], tasks.classification("text", "label"))
    targets = problems.choose(train, valid, "label", "single_label")
    encode = encoding.for_roberta(model.tokenizer, model.config, targets, 128, paired=False)
    found = survey.of(train, encode, training=True)
    dataset = batches.for_training(
        train, encode, found.shapes(3), BATCH_SIZE, rows=found.rows, seed=0
    )
    for _ in dataset.take(BATCHES):
        pass
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.
    mapped = sum(file.stat().st_size for file in path.parent.glob("*/tokens/*/*")) / 2**20
    seconds = time.monotonic() - started
    print(f"peak {peak:.0f} MiB, with up to {mapped:.0f} of mapped cache, {seconds:.0f} s")


def main() -> None:
    """Print a line for each format and size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help=f"any of {', '.join(FORMATS)}; by default, all")
    parser.add_argument("--write", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--stream", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        return write(Path(arguments.write[0]), int(arguments.write[1]))
    if arguments.stream:
        return stream(arguments.stream)
    # Writing has a process of its own too, since a child inherits its parent's peak.
    again = [sys.executable, __file__]
    for name in arguments.formats or FORMATS:
        for rows in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"rows.{name}")
                subprocess.run([*again, "--write", str(path), str(rows)], check=True)
                printed = subprocess.check_output([*again, "--stream", str(path)], text=True)
                size = f"{rows:>9,} rows, {path.stat().st_size / 2**20:>3.0f} MiB"
                print(f"{name:<8}{size}: {printed.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    main()
