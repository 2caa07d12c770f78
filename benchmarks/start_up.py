"""Measure the CPU-seconds that notebooks 02 and 05 spend on their data before step 1.

    python -m benchmarks.start_up

The notebooks' own cells run, but for those that import, draw or build the model. The rows are
synthetic: real words and sentences, recombined so that no two rows are alike.
"""

import functools
import json
import os
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import nbformat
import numpy as np
import pandas as pd

from benchmarks import support
from common import runtime
from common.cli import catalogue
from common.data import records
from common.runtime import hardware

CLIPS, DISTINCT_WORDS, ROWS = 963_636, 300_000, 200_000
CLIP_BYTES = 80_000
SPEECH_SECONDS, TEXT_TIMES = 30, 1.5  # The targets.


def run_cells(notebook: str, marks: list[str], values: dict[str, Any]) -> float:
    """Return the CPU-seconds of the cells that hold `marks`. Any other mark is code to run."""
    own = catalogue.Notebook(notebook)
    cells = [c.source for c in nbformat.read(own.path, 4).cells if c.cell_type == "code"]
    names: dict[str, Any] = own.defaults | values
    names |= {"settings": dict(names), "batch_size": 128}

    def run(mark: str) -> None:
        exec(next((cell for cell in cells if mark in cell), mark), names)

    run("checkpoints.check_places(")
    started = time.process_time()
    for mark in marks:
        run(mark)
    return time.process_time() - started


def speech(scratch: Path) -> dict[str, float]:
    """Time notebook 02 on the indexes of as many clips as Bengali.AI has. The shards are holes."""
    chance = np.random.default_rng(0)
    real = (support.DATA / "bn_text/openslr53_sentences.txt").read_text().split()
    known = pd.Series(real).value_counts().index.tolist()
    ends = chance.choice(known, (DISTINCT_WORDS - len(known), 2))
    words = np.array(known + [stem + other[-3:] for stem, other in ends], object)
    shares = 1 / np.arange(1, len(words) + 1)  # Zipf's law.
    for split, count in {"train": CLIPS, "valid": 1000}.items():
        (scratch / split).mkdir()
        drawn = chance.choice(words, (count, 8), p=shares / shares.sum())
        texts = [" ".join(row) + "।" for row in drawn]
        clips = pd.DataFrame(
            {"text": texts, "raw_text": texts, "language": "bn", "size": CLIP_BYTES}
        )
        clips = clips.assign(
            id=[f"{split}{n:012x}" for n in range(count)],
            speaker="",
            audio_checksum=chance.integers(1, 2**62, count),
            crc32=zlib.crc32(bytes(CLIP_BYTES)),
        )
        clips["num_samples"] = chance.integers(48_000, 160_000, count)
        for at in range(0, count, 2000):
            shard, part = scratch / split / f"shard-{at:07d}.tfrecord", clips[at : at + 2000]
            shard.touch()
            os.truncate(shard, len(part) * (CLIP_BYTES + records.FRAME_BYTES))
            index = {"format_version": 1, "kind": "speech", "records": part.to_dict("list")}
            records.index_path(shard).write_text(json.dumps(index, ensure_ascii=False))
    values: dict[str, Any] = {
        "TRAIN_DATA": [f"{scratch}/train/*.tfrecord"],
        "OUTPUT_DIR": str(scratch / "run"),
    }
    values |= {"VALID_DATA": [f"{scratch}/valid/*.tfrecord"]}
    values |= {"PRETRAINED": False}  # Trying out a checkpoint costs the same for any clips.
    marks = ["reader.from_parameters(", "choose_vocabulary(", "batches.screen(", "batches.buckets("]
    marks += [
        "tokens.label_counts(texts)  # For a new head.",
        "batches.dummy_batches(usable, buckets, 1, mix)",
        "next(mix.plan(mix.label_lengths(buckets), 128, 0))",
        "batches.for_training(usable, buckets, 128, normalise=True, seed=0, mix=mix)",
    ]
    return {"seconds": run_cells("02", marks, values)}


def text(scratch: Path) -> dict[str, float]:
    """Time notebook 05, twice, and one `encode_batch` of the same rows."""
    from common.text import roberta_pretrained

    real = pd.read_csv(support.DATA / "banking77/train.csv").sample(
        ROWS, replace=True, random_state=0
    )
    real["text"] += [f" Order {number}." for number in range(ROWS)]
    real.to_csv(scratch / "rows.csv", index=False)
    model = catalogue.Notebook("05").defaults["MODEL"]
    core = roberta_pretrained.open_checkpoint(model).tokenizer.original.backend_tokenizer
    texts, started = real["text"].tolist(), time.process_time()
    core.encode_batch(texts)
    found = {"encode_batch_seconds": time.process_time() - started}

    values = {"TRAIN_DATA": [str(scratch / "rows.csv")], "OUTPUT_DIR": str(scratch / "run")}
    marks = ["corpus.splits(", "problems.choose(", "survey.of(", "cross_validation.Folds("]
    marks += [
        "train_survey.shapes(",
        "options = {'rows': train_survey.rows, 'seed': 0}",
        "next(iter(batches.for_training(train, encode, shapes, 128, **options)))",
    ]
    for name in ("seconds", "resumed_seconds"):
        found[name] = run_cells("05", marks, values)
    return found


def measure() -> dict[str, Any]:
    """Return the times, and how many times each target would hold them."""
    os.environ["MPLBACKEND"] = "Agg"
    runtime.setup(accelerator="cpu")
    found: dict[str, Any] = {}
    for work in (speech, text):
        with (
            tempfile.TemporaryDirectory() as scratch,
            mock.patch.object(hardware, "cache_folder", functools.partial(Path, scratch)),
        ):
            found[work.__name__] = work(Path(scratch))
    ratios = {"speech_start_vs_target": SPEECH_SECONDS / found["speech"]["seconds"]}
    allowed = TEXT_TIMES * found["text"]["encode_batch_seconds"]
    return found | {"ratios": ratios | {"text_start_vs_target": allowed / found["text"]["seconds"]}}


if __name__ == "__main__":
    print(json.dumps(measure()))
