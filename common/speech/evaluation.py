"""Transcribe every validation clip exactly once, and score the transcripts."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from common import batching, callbacks, compiled, paths, progress
from common.errors import InputError
from common.models import backends
from common.models.programs import in_flight
from common.runtime import processes
from common.speech import audio, batches, inference, metrics
from common.speech.model import ctc, wav2vec2
from common.speech.vocabulary import Vocabulary
from common.speech.windows import MAX_SECONDS

__all__ = ["Evaluator"]


class Judge:
    """Call it on a text for each validation clip, to score those.

    Args:
        tokens: Both sides are compared in its spelling.
    """

    def __init__(self, tokens: Vocabulary, clips: pd.DataFrame) -> None:
        self._clean, self._ids = tokens.clean, clips["id"].tolist()
        self.references = list(map(tokens.clean, clips["text"]))
        self._originals = list(clips.get("raw_text", [""] * len(clips)))
        if lacking := self._originals.count(""):
            print(
                f"The records of {lacking:,} validation clips lack the original text, so there is "
                "no raw_wer or raw_cer. Make them again with 01_speech_records to get those."
            )

    def __call__(self, texts: Sequence[str]) -> callbacks.Evaluation:
        """Return the scores, and each clip's reference beside its prediction."""
        cleaned = list(map(self._clean, texts))
        table = {"id": self._ids, "reference": self.references, "prediction": cleaned}
        scores = metrics.score(self.references, cleaned)
        scores |= metrics.raw(self._originals, texts) if all(self._originals) else {}
        return callbacks.Evaluation(scores, pd.DataFrame(table))

    def baselines(
        self, texts: Collection[str], spell: Callable[[str], str]
    ) -> dict[str, dict[str, float]]:
        """Return the scores of writing nothing, and the commonest text as a model would `spell`."""
        written = {"writing nothing": ""}
        for commonest, _ in Counter(texts).most_common(1):
            written["the commonest transcript"] = spell(commonest)
        return {name: self([text] * len(self._ids)).scores for name, text in written.items()}


class Evaluator:
    """Call it to score the model as it stands. No clip is too short, and none too long.

    Those of up to two minutes are scored whole, and longer ones through overlapping windows.

    Args:
        clips: From `reader.index`.
        num_buckets: How many lengths to compile for.
    """

    def __init__(
        self,
        model: wav2vec2.Wav2Vec2ForCTC,
        tokens: Vocabulary,
        clips: pd.DataFrame,
        batch_size: int,
        *,
        num_buckets: int,
        normalise: bool,
    ) -> None:
        self._config, self._tokens, self._clips = model.config, tokens, clips
        self._batch_size, self._normalise = batch_size, normalise
        self._devices = backends.jax_devices() * compiled.replicas()
        self._judge = Judge(tokens, clips)
        is_whole = clips["num_samples"].to_numpy() <= MAX_SECONDS * audio.SAMPLE_RATE
        self._whole, self._long = np.flatnonzero(is_whole), np.flatnonzero(~is_whole)
        longest = int(clips["num_samples"].to_numpy()[is_whole].max(initial=0))
        frames = len(self._whole) * wav2vec2.num_frames(model.config, longest)
        self._buckets = batches.buckets(
            clips[is_whole], batching.scoring_budget(num_buckets, frames), model.config
        )
        self._forward = compiled.function(model, model)
        self._windowed = inference.Windowed(self._forward, model.config, self._devices, normalise)

    def __call__(self) -> callbacks.Evaluation:
        """Decode greedily: the likeliest token of each frame."""
        texts = [""] * len(self._clips)
        for row, logits in self.logits():
            texts[row] = self._text(logits)
        return self._judge(texts)

    def transcribe(self, file: paths.PathLike) -> str:
        """Return what the model hears in an audio file of any length."""
        longest = max(self._buckets, default=0)
        with reading(file) as path:
            if len(audio.opening(path, (longest + 1) / audio.SAMPLE_RATE)) > longest:
                return self._text(self._windowed.logits(audio.blocks(path)))
            samples = audio.decode(audio.encode(audio.load(path), "wav"))  # As its record has it.
        # It takes a shape that validation has compiled.
        shape = self._shape(next(size for size in self._buckets if size >= len(samples)))
        logits = self._forward(batches.as_inputs([samples], shape, self._normalise))[0]
        return self._text(logits[: max(wav2vec2.num_frames(self._config, len(samples)), 0)])

    def logits(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each clip's position and its `(frames, tokens)` logits, short clips first."""
        lengths, plan = self._clips["num_samples"].to_numpy(), self._plan()
        fetch = batches.fetcher(self._clips)

        def load(batch: batching.Batch) -> dict[str, np.ndarray]:
            shape = self._shape(batch.length)
            own = batch.rows[processes.own_rows(shape[0])]  # Other processes load the rest.
            waveforms = [fetch(row) if row in own else np.zeros(0) for row in batch.rows]
            return batches.as_inputs(waveforms, shape, self._normalise)

        dataset = batching.dataset(lambda: plan, load, batches.inputs_spec(None))
        shown = progress.track(plan, "Validating", "batches")
        scored = in_flight(self._forward.start, batching.arrays(dataset))
        for batch, (_, found) in zip(shown, scored, strict=True):
            frames = wav2vec2.num_frames(self._config, lengths[batch.rows])
            for row, logits, count in zip(batch.rows, found, frames, strict=False):
                yield int(row), logits[:count]
        for row in progress.track(self._long.tolist(), "Validating", "long recordings"):
            yield row, self._windowed.logits([fetch(row)])

    def programs(self) -> list[compiled.Program]:
        """Return what scoring compiles."""
        inputs = [batches.as_inputs([], self._shape(size), False) for size in self._buckets]
        if len(self._long):
            inputs.append(self._windowed.inputs([]))
        return [self._forward.program("evaluate", batch) for batch in inputs]

    def probe(self) -> dict[str, np.ndarray]:
        """Return the model's inputs for the first batch that validation takes."""
        fetch = batches.fetcher(self._clips)
        if not self._buckets:
            return self._windowed.inputs([fetch(0)[: self._windowed.cutter.size]])
        batch = self._plan()[0]
        waveforms = list(map(fetch, batch.rows))
        return batches.as_inputs(waveforms, self._shape(batch.length), self._normalise)

    def baselines(self, texts: Collection[str]) -> dict[str, dict[str, float]]:
        """Return the scores of writing nothing, and of always the commonest training text."""
        tokens = self._tokens
        return self._judge.baselines(texts, lambda text: tokens.decode(tokens.encode(text)))

    def _shape(self, length: int) -> tuple[int, int]:
        """Return a bucket's shape. The longest have fewer rows, which bounds the memory."""
        rows = wav2vec2.rows_at_once(self._batch_size // self._devices, length)
        return rows * self._devices, length

    def _plan(self) -> list[batching.Batch]:
        plan, lengths = [], self._clips["num_samples"].iloc[self._whole]
        for batch in batching.one_pass(lengths, self._buckets, self._batch_size):
            size = self._shape(batch.length)[0]
            parts = np.split(self._whole[batch.rows], range(size, len(batch.rows), size))
            plan += [batch._replace(rows=rows) for rows in parts]
        return plan

    def _text(self, logits: np.ndarray) -> str:
        labels = ctc.collapse(logits.argmax(axis=-1).tolist(), self._tokens.blank_id)
        return self._tokens.decode(labels)


@contextlib.contextmanager
def reading(file: paths.PathLike) -> Iterator[Path]:
    """Give the path of a user's recording, and name it if it is missing or cannot be decoded."""
    if not (path := paths.local(file, "The file")).is_file():
        raise InputError(f"There is no file at {path}. Upload or attach it, and give its path.")
    try:
        yield path
    except audio.UnusableClipError as error:
        raise InputError(f"{path} cannot be transcribed ({error}). Try another file.") from None
