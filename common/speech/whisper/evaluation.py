"""Score Whisper on the text that it generates for every validation clip."""

from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

from common import batching, callbacks, compiled, paths, progress, scoring
from common.data import parallel
from common.models.programs import Pending, in_flight
from common.speech import audio, batches, evaluation, transcripts, vocabulary
from common.speech.model.whisper import Whisper
from common.speech.whisper.tokenizer import Tokenizer
from common.speech.whisper.transcription import Transcriber

_USUAL_CHUNK_SECONDS, _SHORTEST_CHUNK_SECONDS = 30, 5


class GenerationEvaluator:
    """Call it to score the model as it stands.

    A clip of up to 30 s is decoded once, as transformers' `pipeline` will decode it from the
    export. A longer one is cut at its pauses, as in notebook 03.

    Args:
        clips: From `reader.index`.
    """

    def __init__(
        self, model: Whisper, tokenizer: Tokenizer, clips: pd.DataFrame, batch_size: int
    ) -> None:
        self._tokenizer, self._fetch, self._batch_size = (
            tokenizer,
            batches.fetcher(clips),
            batch_size,
        )
        self._judge = evaluation.Judge(
            spelling_for_scores(clips["text"], tokenizer.language), clips
        )
        self._transcriber = Transcriber(model, tokenizer, batch_size)
        # A batch takes as long as its longest transcript, so like lengths go together.
        order = np.argsort(lengths := clips["num_samples"].to_numpy(), kind="stable")
        is_whole = lengths[order] <= self._transcriber.cutter.size
        self._whole, self._long = order[is_whole].tolist(), order[~is_whole].tolist()

    def __call__(self) -> callbacks.Evaluation:
        """Decode greedily. `unfinished_share` is of the clips that ran into the token limit."""
        texts, unfinished = [""] * (len(self._whole) + len(self._long)), 0
        plan = list(parallel.chunked(self._whole, self._batch_size))

        def start(rows: list[int]) -> Pending:
            inputs = self._transcriber.inputs(list(map(self._fetch, rows)))
            return self._transcriber.generate.start(inputs)

        started = in_flight(start, plan)
        for rows, written in progress.track(started, "Validating", "batches", len(plan)):
            for row, ids in zip(rows, written, strict=False):
                texts[row] = self._tokenizer.decode(ids)
                unfinished += ids[-1] != self._tokenizer.end
        streams = [map(self._fetch, [row]) for row in self._long]
        for row, transcript in zip(self._long, self._transcriber.streams(streams), strict=True):
            texts[row] = transcript.text
        judged = self._judge(self._normalised(texts))
        scores = judged.metrics | scoring.lower(unfinished_share=unfinished / len(texts))
        return callbacks.Evaluation(scores, judged.predictions.assign(transcript=texts))

    def transcribe(self, file: paths.PathLike) -> str:
        """Return what the model hears in an audio file of any length."""
        with evaluation.reading(file) as path:
            return self._transcriber.streams([audio.blocks(path)])[0].text

    def programs(self) -> list[compiled.Program]:
        """Return what scoring compiles."""
        return [self._transcriber.generate.program(self._transcriber.inputs([]))]

    def probe(self) -> dict[str, np.ndarray]:
        """Return the model's inputs for one validation clip, with the start of its reference."""
        inputs = self._transcriber.inputs([self._fetch(0)[: self._transcriber.cutter.size]])
        (ids,) = self._tokenizer.encode(self._judge.references[:1])
        return inputs | {"targets": batching.pad([ids[:8]], (self._batch_size, 8), np.int32)}

    def baselines(self, texts: Collection[str]) -> dict[str, dict[str, float]]:
        """Return the scores of writing nothing, and of always the commonest training text."""
        return self._judge.baselines(texts, str)

    def _normalised(self, texts: list[str]) -> list[str]:
        return transcripts.normalise(texts, self._tokenizer.language).sentences


def spelling_for_scores(references: Iterable[str], language: str) -> vocabulary.Vocabulary:
    """Return what puts both sides in lower case and drops punctuation, as for a CTC model.

    Whisper's own normaliser would delete the vowel signs of Bengali and its relatives.
    """
    return vocabulary.build(references, language)


def long_audio_note(clips: pd.DataFrame, tokenizer: Tokenizer) -> str:
    """Return what a model card says of audio over 30 s, for a model trained on screened `clips`."""
    seconds = _USUAL_CHUNK_SECONDS
    if len(clips):  # Brisk speech must not fill the decoder.
        brisk = (clips["num_tokens"] / clips["num_samples"]).quantile(0.95) * audio.SAMPLE_RATE
        seconds = int(np.clip(tokenizer.max_tokens / brisk, _SHORTEST_CHUNK_SECONDS, seconds))
    return (
        "For audio of over 30 s, have transformers cut it into overlapping "
        'chunks: `transformers.pipeline("automatic-speech-recognition", folder)(path, '
        f"chunk_length_s={seconds})`."
    )
