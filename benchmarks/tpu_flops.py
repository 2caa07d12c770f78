"""Count the TPU compiler's FLOPs for XLS-R 300M on real clips: in buckets, and at one length.

Compiling all 24 blocks for every length would take half an hour. They are alike, so each length
is compiled with one block and with two, and the difference stands for each further one.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import transformers

from benchmarks import support, tpu_report
from benchmarks.contenders.speech import FIXED_SAMPLES
from common import runtime
from common.speech import audio, corpus, vocabulary

BATCH_SIZE = 128


def measure(scratch: Path) -> dict[str, Any]:
    """Return the FLOPs on a chip for each second of real audio, and those of each step."""
    machine = runtime.setup(preflight="v5e-8")
    from common import preflight, training
    from common.speech import batches
    from common.speech.model import wav2vec2

    table = corpus.read(support.DATA / "bn_openslr53/train.csv", valid_fraction=0)
    files = map(audio.find, table["path"], table["folders"])
    lengths = [len(audio.load(file)) for file in files if file]
    clips = pd.DataFrame({"num_samples": lengths, "text": table["sentence"]})
    tokens, flops = vocabulary.build(clips["text"]), []
    depth = tpu_report.XLS_R["num_hidden_layers"]
    for blocks in (1, 2):
        sizes = tpu_report.XLS_R | {"num_hidden_layers": blocks, "vocab_size": len(tokens)}
        model = wav2vec2.Wav2Vec2ForCTC(config := transformers.Wav2Vec2Config(**sizes))
        model.feature_encoder.trainable = False
        model.compile(training.AdamW(1e-4, global_clipnorm=1.0))
        buckets = batches.buckets(clips, 0, config)
        screened = batches.screen(clips, tokens, config, audio.MAX_SECONDS)
        dummies = batches.dummy_batches(screened, [*buckets, FIXED_SAMPLES], BATCH_SIZE)
        found = preflight.report(machine, model, dummies, [], scratch, shrink="MAX_SECONDS")
        flops.append(np.array([shape["flops"] for shape in found["shapes"]]))
    *steps, fixed = flops[0] + (depth - 1) * (flops[1] - flops[0])
    seconds = BATCH_SIZE / machine.num_devices * np.mean(lengths) / audio.SAMPLE_RATE
    ours = np.mean(np.array(steps)[np.searchsorted(buckets, lengths)])
    by_length = dict(zip(map(str, [*buckets, FIXED_SAMPLES]), [*steps, fixed], strict=True))
    return {"ours": ours / seconds, "fixed_padding": fixed / seconds, "steps": by_length}
