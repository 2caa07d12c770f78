"""Transcribe audio of any length with Whisper, in batches that span recordings.

No window is told the text of the one before, so one mistake cannot run on through a recording.
"""

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from common import batching, compiled, kernel, parameters
from common.errors import InputError
from common.models import generation, programs
from common.models.decoding import Decoding
from common.speech import audio, batches, input_files, silence
from common.speech.decoding import Transcript, Word
from common.speech.model import whisper
from common.speech.silence import Stretch
from common.speech.tables import rejected_rows
from common.speech.whisper import word_times
from common.speech.whisper.tokenizer import Tokenizer

# One phrase, four times or more in a row. Repeated tokens would prove nothing: Bengali's bytes do.
_REPEATS = re.compile(r"(.+?)\1{3,}", re.DOTALL)
_SHORTEST_LOOP = 30  # Characters. "No, no, no, no" is shorter.
_SHORTEST_TO_SPLIT = 2 * audio.SAMPLE_RATE
# Whisper's own rule for no speech. A short word often meets it, and after fine-tuning so may plain
# speech, so it is asked only about a window that is long enough and faint throughout.
_UNSURE, _NO_SPEECH = np.exp(-1), 0.6
_SHORTEST_NOISE, _FAINT_DB = 2 * audio.SAMPLE_RATE, -40
_SILENT = "silent clip"


class Transcripts(NamedTuple):
    """Each clip's transcript, and why some have none."""

    clips: list[Transcript]
    reasons: dict[int, str]
    frame_seconds: float = whisper.FRAME_SAMPLES / audio.SAMPLE_RATE


class _Part(NamedTuple):
    """A window's words, and the probability of its typical token."""

    start: int
    words: list[Word]
    confidence: float


class Transcriber:
    """Turns audio into text, and tries again on the halves of a window that fails.

    A window fails if its text reaches the decoder's limit, or repeats itself in a loop.

    Args:
        batch_size: Windows at a time, across all devices.
        seconds: The longest window. None is the model's 30 s.
        beams: 1 is greedy search.
        alignment_heads: The checkpoint's, to find each word's time in a second pass. Without
            them, a window's words share its time evenly.
    """

    def __init__(
        self,
        model: whisper.Whisper,
        tokenizer: Tokenizer,
        batch_size: int,
        *,
        seconds: float | None = None,
        beams: int = 1,
        alignment_heads: Sequence[Sequence[int]] = (),
    ) -> None:
        parameters.at_least(1, BEAMS=beams)
        self._tokenizer, self._shape = tokenizer, (batch_size, whisper.window_samples(model.config))
        if seconds is not None and not 1 <= seconds <= (most := self._shape[1] / audio.SAMPLE_RATE):
            raise InputError(f"WINDOW_SECONDS={seconds} must be from 1 to {most:g}, for Whisper.")
        size = self._shape[1] if seconds is None else round(seconds * audio.SAMPLE_RATE)
        self.cutter = silence.PauseCutter(size - size % silence.FRAME)
        self.generate = generation.Generator(
            model,
            tokenizer.max_tokens,
            Decoding("beam" if beams > 1 else "greedy", beams),
            suppressed=tokenizer.suppressed,
            suppressed_first=tokenizer.suppressed_first,
            is_scored=True,
        )
        self._after_start, self._listening = compiled.function(model, model.after_start), None
        if alignment_heads:
            self._listening = compiled.function(
                model, lambda b: model.listening(b, alignment_heads)
            )
        self._counts = Counter[str]()

    def inputs(self, waveforms: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the model's inputs for up to a batch of windows."""
        return batches.as_inputs(waveforms, self._shape, normalise=False)

    def files(
        self,
        files: Sequence[audio.Recording | audio.Segment | None],
        *,
        workers: int = 0,
        max_rejected: float = rejected_rows.NO_LIMIT,
    ) -> Transcripts:
        """Transcribe every file, and say what had to be skipped or tried again.

        Args:
            max_rejected: The share of the files that may be unreadable.
        """
        kernel.check()
        with input_files.measured(files, workers, max_rejected) as measured:
            transcripts = self._transcribe(measured.windows(self.cutter), len(files))
        reasons = dict(sorted(measured.reasons.items()))
        lost = {row: reason for row, reason in reasons.items() if reason != _SILENT}
        input_files.check_losses(lost, files, max_rejected)
        for outcome, count in self._counts.items():
            print(f"Windows that {outcome}: {count:,}.")
        for row in reasons:
            transcripts[row] = Transcript([], 0, 0.0)
        return Transcripts(transcripts, reasons)

    def streams(self, recordings: Sequence[Iterable[np.ndarray]]) -> list[Transcript]:
        """Transcribe recordings that each come as blocks of samples at 16 kHz."""
        cut = enumerate(map(self.cutter.cut, recordings))
        return self._transcribe(((row, s) for row, own in cut for s in own), len(recordings))

    def _transcribe(self, stretches: Iterable[tuple[int, Stretch]], count: int) -> list[Transcript]:
        self._counts.clear()
        parts: dict[int, list[_Part]] = defaultdict(list)
        waiting: deque[tuple[int, Stretch]] = deque()
        lengths, rows = [0] * count, self._shape[0]

        def sounds() -> Iterator[list[tuple[int, Stretch]]]:
            for row, stretch in stretches:
                lengths[row] = stretch.start + len(stretch.samples)
                if stretch.is_pause:
                    self._counts["are silent, and give no text"] += 1
                else:
                    waiting.append((row, stretch))
                yield from taken(rows)
            yield from taken(1)

        def taken(fewest: int) -> Iterator[list[tuple[int, Stretch]]]:
            while len(waiting) >= fewest:
                yield [waiting.popleft() for _ in range(min(rows, len(waiting)))]

        def start(batch: list[tuple[int, Stretch]]) -> programs.Pending:
            own = [stretch for _, stretch in batch]
            wait = self.generate.start(inputs := self.inputs([each.samples for each in own]))
            return lambda: self._hear(own, inputs, wait()[: len(own)])

        def work_through(planned: Iterator[list[tuple[int, Stretch]]]) -> None:
            for batch, heard in programs.in_flight(start, planned):
                for (row, stretch), part in zip(batch, heard, strict=True):
                    if part:
                        parts[row].append(part)
                        continue
                    halves = stretch.halves()
                    waiting.extend((row, s) for s in halves if not silence.is_silent(s.samples))

        work_through(sounds())
        while waiting:  # The last batches have left halves to try.
            work_through(taken(1))
        return [_joined(sorted(parts[row]), length) for row, length in enumerate(lengths)]

    def _hear(
        self, stretches: Sequence[Stretch], inputs: dict[str, np.ndarray], written: list[list[int]]
    ) -> list[_Part | None]:
        """Return each window's part of its transcript, or None if its halves are to be tried."""
        tokenizer = self._tokenizer
        confidences = np.exp(self.generate.log_probabilities)
        ids = list(map(tokenizer.text_ids, written))
        attention, is_noise = self._attention(inputs, ids), self._are_noise(inputs, confidences)

        parts: list[_Part | None] = []
        for row, stretch in enumerate(stretches):
            if is_noise[row]:
                self._counts["are faint and have no speech, and give no text"] += 1
                parts.append(_Part(stretch.start, [], 0))
                continue
            text = tokenizer.decode(ids[row])
            once = without_loops(text)
            has_failed = once != text or written[row][-1] != tokenizer.end
            if has_failed and len(stretch.samples) >= _SHORTEST_TO_SPLIT:
                self._counts["looped or reached the token limit, and were split"] += 1
                parts.append(None)
                continue
            if has_failed:
                self._counts["failed again, and keep their text with any loop cut out"] += 1
            if has_failed or attention is None:
                words = word_times.spread(once, _frames(len(stretch.samples)))
            else:
                words = word_times.find(ids[row], attention[row], stretch.samples, tokenizer)
            parts.append(_Part(stretch.start, words, 0 if has_failed else float(confidences[row])))
        return parts

    def _are_noise(self, inputs: dict[str, np.ndarray], confidences: np.ndarray) -> np.ndarray:
        """Ask the model whether it hears speech, but only if it was unsure of what it wrote."""
        doubted = (confidences < _UNSURE) & (inputs["num_samples"] >= _SHORTEST_NOISE)
        for row in np.flatnonzero(doubted):
            doubted[row] = silence.levels(inputs["audio"][row]).max() < _FAINT_DB
        if not doubted.any() or (token := self._tokenizer.no_speech) is None:
            return np.zeros_like(doubted)
        return doubted & (self._after_start(inputs)[:, token] > _NO_SPEECH)

    def _attention(self, inputs: dict[str, np.ndarray], ids: list[list[int]]) -> np.ndarray | None:
        if not self._listening:
            return None
        rows, length = self._shape[0], self._tokenizer.max_tokens
        counts = batching.fill([min(len(row) + 1, length) for row in ids], rows, np.int32)
        targets = batching.pad(ids, (rows, length), np.int32, self._tokenizer.end)
        return self._listening(inputs | {"targets": targets, "num_targets": counts})


def without_loops(text: str) -> str:
    """Return `text` with one phrase in place of each long run of its repeats.

    Example:
        >>> without_loops("no, no, no, no." + " Thank you." * 9)
        'no, no, no, no. Thank you.'
    """
    return _REPEATS.sub(lambda run: run[1] if len(run[0]) >= _SHORTEST_LOOP else run[0], text)


def _joined(parts: Sequence[_Part], num_samples: int) -> Transcript:
    """Return a recording's transcript. It is as sure as its least sure window."""
    moved = (
        [Word(text, start + _frames(at), stop + _frames(at)) for text, start, stop in words]
        for at, words, _ in parts
    )
    confidence = min((part.confidence for part in parts if part.words), default=0.0)
    return Transcript(list(itertools.chain(*moved)), _frames(num_samples), confidence)


def _frames(num_samples: int) -> int:
    return -(-num_samples // whisper.FRAME_SAMPLES)
