"""Measure the stage of each input pipeline that more cores cannot speed up.

    python -m benchmarks.input_speed

The work that runs on all cores is stubbed out: decoding and augmenting audio, and drawing,
checking, parsing and decompressing rasters. What is left is counted in CPU-seconds of the training
process, over all its threads, as if none of it overlapped. The demand is that of a v5e-8 at the
highest share of its peak that `benchmarks.hours` expects.
"""

import functools
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import hours, scale, support
from common import batching, runtime
from common.data import records
from common.motion import examples, raster
from common.motion.sources import transfer
from common.speech import audio

CHIPS, BATCH_SIZE = 8, 128
# The seconds, tokens or rasters in a chip's step.
UNITS = {"xls-r-300m": 16 * 15.4, "t5-base": 16 * 256, "roberta-base": 16 * 512, "resnet-50": 16}
SCENE = support.DATA / "lyft/scenes/single_scene.zarr"


def demand(run: str) -> float:
    """Return the seconds of audio, input tokens or rasters that a full run takes a second."""
    return CHIPS * hours.HIGH_SHARE * hours.CHIP_FLOPS / hours.flops(run) * UNITS[run]


def rate(batches: Iterable[Any], units: Callable[[Any], float], count: int) -> float:
    """Return the units a CPU-second in `count` batches, once the pipeline has filled."""
    stream = iter(batches)
    for _ in itertools.islice(stream, count // 4):
        pass
    started = time.process_time()
    return sum(map(units, itertools.islice(stream, count))) / (time.process_time() - started)


def speech(scratch: Path) -> dict[str, float]:
    """Read real Bengali records."""
    import transformers

    from common.speech import augmentation, batches, noises, reader, vocabulary

    scale.write_speech(scratch, 3, 1)()
    clips, config = reader.index(scratch), transformers.Wav2Vec2Config()
    clips = batches.screen(clips, vocabulary.build(clips["text"]), config, 60)

    def measured(count: int, **options: Any) -> float:
        lengths = batches.buckets(clips, 0, config)
        dataset = batches.for_training(
            clips, lengths, BATCH_SIZE, normalise=True, seed=0, **options
        )
        samples = rate(batching.arrays(dataset), lambda batch: batch[0]["num_samples"].sum(), count)
        return float(samples) / audio.SAMPLE_RATE

    whole = measured(16, augment=augmentation.Augmentation(0.1, 6, 0.1))
    background = noises.read(support.DATA / "en_sonnets")
    in_a_room = measured(16, augment=augmentation.Augmentation(0.1, 6, 0.1, 0.5, background))
    with mock.patch.object(audio, "decode", functools.cache(audio.decode)):
        rates = {"serial": measured(200), "whole": whole, "in_a_room": in_a_room}
    return rates | {"demand": demand("xls-r-300m")}


def text(scratch: Path, run: str) -> dict[str, float]:
    """Gather SQuAD's long rows, or BANKING77's short ones. No stage is left to stub out."""
    from common.text import batches, corpus, encoding, problems, survey, tasks
    from common.text import roberta_pretrained as roberta
    from common.text import t5_pretrained as t5

    if run == "t5-base":
        rows = corpus.read(support.DATA / "squad/train-v1.1.json", tasks.squad(), "DATA")
        model: Any = t5.open_checkpoint("google-t5/t5-small", pretrained=False)
        encode = encoding.for_t5(model.tokenizer, model.config, 250, 54)
    else:
        task = tasks.classification("text", "label")
        rows = corpus.read(support.DATA / "banking77/train.csv", task, "DATA")
        model = roberta.open_checkpoint("distilbert/distilroberta-base", pretrained=False)
        targets = problems.choose(rows, rows, "label", "single_label")
        encode = encoding.for_roberta(model.tokenizer, model.config, targets, 512, paired=False)
    found = survey.of(rows, encode, training=True)
    made = batches.for_training(rows, encode, found.shapes(0), BATCH_SIZE, rows=found.rows, seed=0)
    tokens = float(rate(batching.arrays(made), lambda batch: batch[0]["num_tokens"].sum(), 4000))
    return {"serial": tokens, "whole": tokens, "demand": demand(run)}


def motion(scratch: Path, kind: str) -> dict[str, float]:
    """Read a real scene, or its records. It is listed 128 times, to fill a block of the shuffle."""
    import tensorflow as tf

    from common.motion import data, writer
    from common.motion.sources import reader

    recipe = examples.Recipe(SCENE, support.DATA / "lyft", raster.Geometry())
    source: Any
    if kind == "records":
        writer.write(examples.open_scenes(recipe), scratch, workers=1)
        source = data.open_splits([], scratch)[1]
    else:
        source = reader.open_scenes([recipe], workers=1)

    def measured(given: Any, count: int) -> float:
        return rate(data.batches(given, BATCH_SIZE, 0), lambda batch: len(batch["image"]), count)

    whole = measured(source, 36)
    if kind == "zarr":
        source = reader.replace(source, places=source.places * 128, workers=2)
    with (
        mock.patch.object(records.zlib, "crc32", lambda record: mock.ANY),
        mock.patch.object(reader, "parse", lambda batch, _: {"image": tf.strings.length(batch)}),
        mock.patch.object(transfer, "inflate", lambda batch, shape: batch),
        mock.patch.object(transfer, "_send", _send_again),
    ):
        return {"serial": measured(source, 600), "whole": whole, "demand": demand("resnet-50")}


_SEND, _DRAW = transfer._send, transfer._draw
_drawn: list[Any] = []


def _send_again(folder: str, job: examples.Job) -> Any:
    """In a worker, hand over as many real rasters as the job has, but draw them only once."""
    assert job.picks is not None
    _drawn[:] = _drawn or _DRAW(job._replace(picks=np.arange(2 * examples.JOB_ROWS)))
    (images, columns), rows = _drawn, slice(len(job.picks))
    found = images[rows], {name: column[rows] for name, column in columns.items()}
    with mock.patch.object(transfer, "_draw", lambda _: found):
        return _SEND(folder, job)


PIPELINES: dict[str, dict[str, Callable[[Path], dict[str, float]]]] = {
    "speech": {"records": speech},
    "text": {run: functools.partial(text, run=run) for run in ("t5-base", "roberta-base")},
    "motion": {kind: functools.partial(motion, kind=kind) for kind in ("records", "zarr")},
}


def measure() -> dict[str, Any]:
    """Return each pipeline's rates, and for each task the lowest ratio of supply to demand."""
    runtime.setup(accelerator="cpu")
    found: dict[str, Any] = {"ratios": {}}
    for task, cases in PIPELINES.items():
        for case, work in cases.items():
            with tempfile.TemporaryDirectory() as scratch:
                found[f"{task} {case}"] = work(Path(scratch))
        ratios = [found[f"{task} {c}"]["serial"] / found[f"{task} {c}"]["demand"] for c in cases]
        found["ratios"][f"{task}_serial_vs_demand"] = min(ratios)
    return found


if __name__ == "__main__":
    from benchmarks import input_speed  # By this name, workers can find the stand-in.

    print(json.dumps(input_speed.measure()))
