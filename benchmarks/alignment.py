"""Measure forced alignment on real speech.

    python -m benchmarks.alignment [STEP ...]

`librispeech` and `sonnets` score the cuts, `hour` times them, and `bengali` trains on them.
If `$TORCHAUDIO_PYTHON` names a Python that has torchaudio, `hour` times its aligner too.
Results go to `outputs/alignment`. The data is read from `$TPU_NOTEBOOKS_REAL_DATA`.
"""

import functools
import json
import os
import subprocess
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pysubs2
import soundfile

from benchmarks import support
from benchmarks.support import DATA
from common.speech import audio

RESULTS = support.OUTPUTS / "alignment"
execute = functools.partial(support.execute_afresh, RESULTS)
ENGLISH = "facebook/wav2vec2-base-960h"
_TORCHAUDIO = """
import json, sys, time, numpy, torch, torchaudio
stored = numpy.load(sys.argv[1])
logs, labels = torch.tensor(stored["logits"]).log_softmax(-1), torch.tensor(stored["labels"])
started = time.perf_counter()
torchaudio.functional.forced_align(logs[None], labels[None])
print(json.dumps({"seconds": time.perf_counter() - started, "version": torchaudio.__version__}))
"""


def clips_of(corpus: str, split: str) -> pd.DataFrame:
    """Return a corpus's table, with each clip's full `path`."""
    table = pd.read_csv(DATA / corpus / f"{split}.csv")
    return table.assign(path=[DATA / corpus / "clips" / name for name in table["path"]])


def join(clips: pd.DataFrame, file: Path, written: Sequence[str]) -> np.ndarray:
    """Write the clips end to end, with a transcript beside them. Return their edges in seconds."""
    parts = list(map(audio.load, clips["path"]))
    file.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(file, np.concatenate(parts), audio.SAMPLE_RATE)
    file.with_suffix(".txt").write_text(" ".join(written), "utf-8")
    return np.cumsum([0, *map(len, parts)]) / audio.SAMPLE_RATE


def flawed(sentences: Sequence[str], omitted: int, added: str, place: int) -> list[tuple[int, str]]:
    """Return the sentences of a flawed transcript, each with its clip's number, or -1."""
    written = [(number, text) for number, text in enumerate(sentences) if number != omitted]
    return [*written[:place], (-1, added), *written[place:]]


def score_cuts(
    segments: pd.DataFrame, written: Sequence[tuple[int, str]], edges: np.ndarray
) -> dict[str, float]:
    """Compare segments with the clips that were joined.

    A word is outside if nobody says it, or if under 0.3 s of its clip is in its segment.
    """
    words = [(word, clip) for clip, text in written for word in text.split()]
    texts, place, kept, outside = [word for word, _ in words], 0, 0, 0
    for row in segments.itertuples():
        own = row.sentence.split()
        place = next(n for n in range(place, len(texts)) if texts[n : n + len(own)] == own)
        for _, clip in words[place : (place := place + len(own))]:
            kept += 1
            outside += clip < 0 or min(row.end, edges[clip + 1]) - max(row.start, edges[clip]) < 0.3
    (omitted,) = set(range(len(edges) - 1)) - {clip for clip, _ in written}
    overlaps = segments["end"].clip(upper=edges[omitted + 1]) - segments["start"].clip(
        edges[omitted]
    )
    return {
        "kept": kept / sum(clip >= 0 for _, clip in words),
        "outside": outside / kept,
        "omitted_seconds_kept": float(overlaps.clip(0).sum()),
    }


def librispeech() -> dict[str, Any]:
    """Align the 20 validation clips as one recording, and transcribe each segment by itself."""
    clips, added = clips_of("en_librispeech", "validation"), clips_of("en_librispeech", "train")
    written = flawed(clips["sentence"].tolist(), 6, added["sentence"][1], 13)
    edges = join(clips, RESULTS / "english/joined.flac", [text for _, text in written])
    table = execute("09", "librispeech", AUDIO_DIR=str(RESULTS / "english")) / "segments.csv"
    heard = execute("03", "librispeech_heard", TABLE=str(table), BATCH_SIZE=2)
    return score_cuts(pd.read_csv(table), written, edges) | {"wer": _metric(heard, "wer")}


def sonnets() -> dict[str, Any]:
    """Compare where each line's segment starts with the stored subtitles."""
    folder = execute("09", "sonnets", AUDIO_DIR=str(DATA / "en_sonnets"))
    segments = pd.read_csv(folder / "segments.csv").query("file_name == 'sonnet1.mp3'")
    late = {
        cue.text: round(row.start - cue.start / 1000, 2)
        for cue in pysubs2.load(str(DATA / "en_sonnets/sonnet1.srt"))
        for row in segments.itertuples()
        if row.sentence.startswith(cue.text)
    }
    return {"lines": len(late), "seconds_late": late}


def hour() -> dict[str, Any]:
    """Time the model and the alignment on six minutes of speech, and on ten times that."""
    from common import runtime

    runtime.setup(accelerator="cpu")
    from common import compiled
    from common.speech import alignment, inference, pretrained

    clips = clips_of("en_librispeech", "train")
    clips = clips[clips["duration_s"].cumsum() <= 365]
    checkpoint = pretrained.open_checkpoint(ENGLISH)
    tokens = pretrained.own_vocabulary(checkpoint)
    model = pretrained.build_model(checkpoint, tokens)
    windowed = inference.Windowed(compiled.function(model, model), model.config, 1, True)
    windowed.logits([np.zeros(audio.SAMPLE_RATE, np.float32)])  # Compiling is not timed.
    figures = {}
    for times in (1, 10):
        shuffled = pd.concat([clips.sample(frac=1, random_state=seed) for seed in range(times)])
        edges = join(shuffled, file := RESULTS / "hour/joined.flac", [])
        started = time.perf_counter()
        logits = windowed.logits(audio.blocks(file))
        seconds = {"audio_seconds": edges[-1], "model_seconds": time.perf_counter() - started}
        text = " ".join(shuffled["sentence"])
        arguments = logits, file, text, tokens, windowed.cutter
        words = alignment.align(*arguments).words  # Nor is it here.
        started = time.perf_counter()
        alignment.align(*arguments)
        seconds["align_seconds"] = time.perf_counter() - started
        tracemalloc.start()
        alignment.align(*arguments)
        peak = {"peak_mib": tracemalloc.get_traced_memory()[1] / 2**20}
        tracemalloc.stop()
        figures[f"x{times}"] = seconds | peak | {"aligned": (words["reason"] == "").mean()}
        np.savez(
            stored := file.with_name(f"x{times}.npz"), logits=logits, labels=tokens.encode(text)
        )
        if python := os.environ.get("TORCHAUDIO_PYTHON"):
            peer = subprocess.run([python, "-c", _TORCHAUDIO, stored], stdout=subprocess.PIPE)
            figures[f"torchaudio_x{times}"] = json.loads(peer.stdout or b"{}") | {
                "exit_code": peer.returncode
            }
    return figures


def bengali() -> dict[str, Any]:
    """Train on half of the clips, and align the other half. Train on those, aligned and true."""
    clips = clips_of("bn_openslr53", "train")
    halves, figures = (clips[::2], clips[1::2]), {}

    def train(name: str, table: Path) -> Path:
        valid = str(DATA / "bn_openslr53/validation.csv")
        records = execute("01", f"{name}_records", TRAIN_TABLE=str(table), VALID_TABLE=valid)
        options = {"STEPS": 150, "BATCH_SIZE": 4, "EVALUATE_EVERY": 75, "NUM_BUCKETS": 2}
        folder = execute("02", name, TRAIN_DATA=str(records), **options)
        figures[name] = _metric(folder, "cer")
        return folder

    RESULTS.mkdir(parents=True, exist_ok=True)
    for name, half in zip(("aligner", "true"), halves, strict=True):
        half.to_csv(RESULTS / f"{name}.csv", index=False)
        train(name, RESULTS / f"{name}.csv")
    for number in range(4):
        part = halves[1][number::4]
        join(part, RESULTS / f"bengali/{number}.flac", [f"{text}\n" for text in part["sentence"]])
    model = str(RESULTS / "aligner/model")
    table = execute("09", "cut", MODEL=model, AUDIO_DIR=str(RESULTS / "bengali")) / "segments.csv"
    train("aligned", table)
    kept, spoken = (len(" ".join(t["sentence"]).split()) for t in (pd.read_csv(table), halves[1]))
    return figures | {"kept": kept / spoken}


def _metric(folder: Path, name: str) -> float:
    return json.loads((folder / "metrics.json").read_text())[name]


STEPS: dict[str, Callable[[], dict[str, Any]]] = {
    step.__name__: step for step in (librispeech, sonnets, hour, bengali)
}

if __name__ == "__main__":
    for chosen in support.chosen(__doc__, list(STEPS)):
        print(f"== {chosen}: {STEPS[chosen]()}")
