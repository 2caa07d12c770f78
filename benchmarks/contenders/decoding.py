"""Beam search on one core, over the same Bengali logits with the same ARPA file and width.

Each side picks its two weights from one grid on the first clips, and is scored on the rest.
"""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jiwer
import numpy as np

WIDTH, TUNING_CLIPS = 64, 16
GRID = list(itertools.product((0.25, 0.5, 1.0), (0.0, 3.0)))


def prepare(data: Path, scratch: Path) -> None:
    """Store the logits of the model that `benchmarks.quality` fine-tunes, and the ARPA file."""
    from benchmarks import quality
    from benchmarks.contenders import shared

    if not (folder := quality.RESULTS / "openslr53/model").is_dir():
        quality.run("openslr53")
    shared.start()
    from common.speech import (
        inference,
        language_model,
        pretrained,
        recordings,
        transcripts,
        windows,
    )

    checkpoint = pretrained.open_checkpoint(str(folder))
    tokens = pretrained.own_vocabulary(checkpoint)
    clips = recordings.read([], data / "bn_openslr53/validation.csv")
    model, cutter = (
        pretrained.build_model(checkpoint, tokens),
        windows.Cutter.of(30, 6, checkpoint.config),
    )
    found = inference.run(model, clips["file"].tolist(), cutter, 2, num_buckets=0, normalise=True)
    np.savez(scratch / "logits", *found.clips)
    references = transcripts.as_scored(clips["sentence"].tolist(), tokens, "bn")
    text = language_model.read_text(data / "bn_text/openslr53_sentences.txt", tokens, "bn")
    language_model.build(text, 5, references, scratch)
    (scratch / "text").write_text(json.dumps([tokens.tokens, references]))


def ours(data: Path, scratch: Path) -> Any:
    """Search with our defaults for pruning."""
    from common.speech import decoding, vocabulary

    tokens = vocabulary.Vocabulary(tuple(json.loads((scratch / "text").read_text())[0]), 0)
    search = decoding.BeamSearch(scratch / "lm.arpa", tokens, WIDTH)
    return _tuned(scratch, lambda logits, *weights: decoding.text(search(logits, *weights), tokens))


def pyctcdecode_(data: Path, scratch: Path) -> Any:
    """Search with its defaults for pruning, and KenLM."""
    import pyctcdecode

    labels = json.loads((scratch / "text").read_text())[0]
    decoder = pyctcdecode.build_ctcdecoder(labels, str(scratch / "lm.arpa"))

    def decode(logits: np.ndarray, weight: float, bonus: float) -> str:
        decoder.reset_params(alpha=weight, beta=bonus)
        return decoder.decode(logits, beam_width=WIDTH)

    return _tuned(scratch, decode)


def _tuned(scratch: Path, decode: Callable[..., str]) -> Any:
    clips = list(np.load(scratch / "logits.npz").values())
    references = json.loads((scratch / "text").read_text())[1]

    def rates(rows: slice, weights: tuple[float, float]) -> tuple[float, float]:
        texts = [decode(logits, *weights) for logits in clips[rows]]
        return jiwer.wer(references[rows], texts), jiwer.cer(references[rows], texts)

    best, scored = (
        min(GRID, key=lambda pair: rates(slice(TUNING_CLIPS), pair)),
        slice(TUNING_CLIPS, None),
    )
    names = ("wer", "cer", "weight", "bonus")
    return lambda: (
        len(clips[scored]),
        dict(zip(names, (*rates(scored, best), *best), strict=True)),
    )
