"""Measure each input pipeline alone, and the cores that would keep a v5e-8 busy.

    python -m benchmarks.input_speed

Busy means 40% of the peak. A row's FLOPs come from `benchmarks.tpu_report`, so run that first.
"""

import functools
import itertools
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks import scale, support
from common import paths, runtime
from common.speech import audio

BUSY_FLOPS, ROWS_A_CHIP = 0.4 * 8 * 197e12, 16
BATCH_SIZE = 32


def report(label: str, run: str, units_a_row: float, unit: str, work: Callable[[], float]) -> None:
    """Print the units that `work` makes a CPU-second. A row of the full `run` has `units_a_row`."""
    shapes = json.loads((support.OUTPUTS / "tpu_report" / run / "preflight.json").read_text())[
        "shapes"
    ]
    wanted = BUSY_FLOPS / (shapes[0]["flops"] / ROWS_A_CHIP) * units_a_row
    started = time.process_time()
    rate = work() / (time.process_time() - started)
    need = f"{run} takes {wanted:,.0f} a second, so {math.ceil(wanted / rate)} cores"
    print(f"== {label}: {rate:,.0f} {unit} a CPU-second; {need}", flush=True)


def text(data: Any, encode: Any) -> Callable[[], float]:
    """Return the work of drawing 1,000 batches, counted in input tokens."""
    from common.text import batches, survey

    found = survey.of(data, encode, training=True)
    options: dict[str, Any] = {"rows": found.rows, "unused": found.unused, "seed": 0}
    dataset = batches.for_training(data, encode, found.shapes(0), BATCH_SIZE, **options).take(1000)
    return lambda: sum(
        int(inputs["num_tokens"].sum()) for inputs, _, _ in dataset.as_numpy_iterator()
    )


def rasters(batches: Iterable[Any]) -> float:
    """Draw about 10,000 rasters: over twice what a zarr's shuffling reads ahead."""
    return sum(len(batch["image"]) for batch in itertools.islice(batches, 10_000 // BATCH_SIZE))


def main() -> None:
    """Print a line for each pipeline."""
    runtime.setup(accelerator="cpu")
    from common.motion import data
    from common.speech import reader
    from common.text import corpus, encoding, labels, roberta_pretrained, t5_pretrained, tasks

    with tempfile.TemporaryDirectory() as scratch:
        scale.write_speech(folder := Path(scratch), 3, 1)()
        read, seconds = (
            scale.read_speech(folder),
            reader.index(folder)["num_samples"].mean() / audio.SAMPLE_RATE,
        )
        report(
            "Speech, augmented", "xls-r-300m", 15.4, "seconds of audio", lambda: read() * seconds
        )

    squad = corpus.read(support.DATA / "squad/train-v1.1.json", tasks.squad(), "DATA")
    t5 = t5_pretrained.open_checkpoint("google-t5/t5-small", pretrained=False)
    report(
        "SQuAD",
        "t5-base",
        250,
        "tokens",
        text(squad, encoding.for_t5(t5.tokenizer, t5.config, 250, 54)),
    )
    rows = corpus.read(
        support.DATA / "banking77/train.csv", tasks.classification("text", "label"), "DATA"
    )
    model = roberta_pretrained.open_checkpoint("distilbert/distilroberta-base", pretrained=False)
    encode = encoding.for_roberta(
        model.tokenizer, model.config, labels.choose(rows, rows), 512, paired=False
    )
    report("BANKING77", "roberta-base", 512, "tokens", text(rows, encode))

    with tempfile.TemporaryDirectory() as scratch:
        scale.write_motion(folder := Path(scratch), 1, 1)()
        for label, given in {
            "Motion records": folder,
            "A zarr": paths.samples("motion/scenes/train.zarr"),
        }.items():
            source = data.open_splits([], given, workers=1)[1]
            assert source is not None
            batches = data.batches(source, BATCH_SIZE, 0)
            report(label, "resnet-50", 1, "rasters", functools.partial(rasters, batches))


if __name__ == "__main__":
    main()
