"""Transcribe every validation clip exactly once, and score the transcripts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from common import batching, callbacks, compiled, paths, progress, runtime
from common.errors import InputError
from common.runtime import processes
from common.speech import audio, batches, inference, metrics
from common.speech.model import ctc, wav2vec2
from common.speech.vocabulary import Vocabulary
from common.speech.windows import MAX_SECONDS, Cutter

__all__ = ["Evaluator"]


class Evaluator:
    """Call it to score the model as it stands. No clip is too short, and none is cut.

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
        longest = clips.iloc[clips["num_samples"].argmax()]
        if (seconds := longest["num_samples"] / audio.SAMPLE_RATE) > MAX_SECONDS:
            raise InputError(
                f"Validation clip {longest['id']} in {longest['shard']} lasts {seconds:.0f} s, and "
                f"the most is {MAX_SECONDS} s. Split it or EXCLUDE it when making VALID_DATA."
            )
        self._model, self._config, self._tokens, self._clips = model, model.config, tokens, clips
        self._batch_size, self._normalise = batch_size, normalise
        self._references = [tokens.clean(text) for text in clips["text"]]
        self._originals = list(clips.get("raw_text", [""] * len(clips)))
        if lacking := self._originals.count(""):
            print(
                f"The records of {lacking:,} validation clips lack the original text, so there is "
                "no raw_wer or raw_cer. Make them again with 01_speech_records to get those."
            )
        frames = len(clips) * wav2vec2.num_frames(model.config, int(longest["num_samples"]))
        self._buckets = batches.buckets(
            clips, batching.scoring_count(num_buckets, frames), model.config
        )
        self._forward = compiled.function(model, model)

    def __call__(self) -> callbacks.Evaluation:
        """Decode greedily: the likeliest token of each frame."""
        texts = [""] * len(self._clips)
        for row, logits in self.logits():
            texts[row] = self._text(logits)
        predictions = pd.DataFrame(
            {"id": self._clips["id"].tolist(), "reference": self._references, "prediction": texts}
        )
        scores = metrics.score(self._references, texts)
        scores |= metrics.raw(self._originals, texts) if all(self._originals) else {}
        return callbacks.Evaluation(scores, predictions)

    def transcribe(self, file: paths.PathLike) -> str:
        """Return what the model hears in an audio file of any length."""
        path, longest = paths.local(file, "The file"), self._buckets[-1]
        if not path.is_file():
            raise InputError(f"There is no file at {path}. Upload or attach it, and give its path.")
        try:
            samples = audio.opening(path, (longest + 1) / audio.SAMPLE_RATE)
            if len(samples) <= longest:  # As its record would have it.
                samples = audio.decode(audio.encode(audio.load(path), "wav"))
        except audio.UnusableClipError as error:
            raise InputError(f"{path} cannot be transcribed ({error}). Try another file.") from None
        if len(samples) <= longest:  # It takes a shape that validation has compiled.
            shape = self._batch_size, next(size for size in self._buckets if size >= len(samples))
            logits = self._forward(batches.as_inputs([samples], shape, self._normalise))[0]
            return self._text(logits[: max(wav2vec2.num_frames(self._config, len(samples)), 0)])
        cutter, rows = Cutter.of(30, 6, self._config), runtime.active and runtime.active.num_devices
        options: dict[str, Any] = {"num_buckets": 1, "normalise": self._normalise, "workers": 1}
        found = inference.run(self._model, [path], cutter, rows or 1, **options)
        if found.reasons:
            raise InputError(
                f"{path} cannot be transcribed ({found.reasons[0]}). Try another file."
            )
        return self._text(found.clips[0])

    def logits(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each clip's position and its `(frames, tokens)` logits, short clips first."""
        size, lengths = self._batch_size, self._clips["num_samples"].to_numpy()
        plan, fetch = batching.one_pass(lengths, self._buckets, size), batches.fetcher(self._clips)

        def load(batch: batching.Batch) -> dict[str, np.ndarray]:
            own = batch.rows[processes.own_rows(size)]  # Other processes load the rest.
            waveforms = [fetch(row) if row in own else np.zeros(0) for row in batch.rows]
            return batches.as_inputs(waveforms, (size, batch.length), self._normalise)

        dataset = batching.dataset(lambda: plan, load, batches.inputs_spec(size))
        shown = progress.track(plan, "Validating", "batches")
        for batch, inputs in zip(shown, batching.arrays(dataset), strict=True):
            frames = wav2vec2.num_frames(self._config, lengths[batch.rows])
            for row, logits, count in zip(batch.rows, self._forward(inputs), frames, strict=False):
                yield int(row), logits[:count]

    def programs(self) -> list[compiled.Program]:
        """Return what scoring compiles."""
        shapes = [(self._batch_size, length) for length in self._buckets]
        return [self._forward.program("evaluate", batches.as_inputs([], s, False)) for s in shapes]

    def _text(self, logits: np.ndarray) -> str:
        labels = ctc.collapse(logits.argmax(axis=-1).tolist(), self._tokens.blank_id)
        return self._tokens.decode(labels)
