"""Turn a clip's logits into text: greedily, or by beam search with a word n-gram model.

Either way the result is a path, one token for each frame, from which both the text and
the times of its words are read.
"""

import ctypes
import functools
import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import scipy.special

from common import progress
from common.errors import InputError
from common.speech import transcripts
from common.speech.ngram import beam_search, kenlm_package, ngrams, variants
from common.speech.vocabulary import Vocabulary

__all__ = ["BeamSearch", "confidence", "greedy", "words"]

SEGMENT_FRAMES = 3000  # A minute. Longer audio is searched in parts, cut between two words.
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_int64)
_NO_CALLBACK = _CALLBACK(lambda node, ends: 0.0)
_LONGEST_WORD = 50


class Word(NamedTuple):
    """A word, with its first frame and the one after its last."""

    text: str
    start: int
    stop: int


class Timed(NamedTuple):
    """A word or a cue, with its times in seconds."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Transcript:
    """What a model that writes whole words, such as Whisper, gives in place of a path.

    Its length is that of its recording in frames, as a path's is.
    """

    words: list[Word]
    num_frames: int
    confidence: float

    def __len__(self) -> int:
        return self.num_frames

    @property
    def text(self) -> str:
        """Its words, with spaces between them."""
        return " ".join(word.text for word in self.words)


Reading = np.ndarray | Transcript


def greedy(logits: np.ndarray) -> np.ndarray:
    """Return the likeliest token of each frame."""
    return np.asarray(logits.argmax(axis=-1))


def words(path: Reading, tokens: Vocabulary) -> list[Word]:
    """Read a path: merge runs, drop blanks, and split at the delimiter."""
    if isinstance(path, Transcript):
        return path.words
    found: list[Word] = []
    labels: list[int] = []
    start = stop = 0
    edges = np.flatnonzero(np.diff(path, prepend=-1, append=-1)).tolist()
    for first, after in [*itertools.pairwise(edges), (len(path), 0)]:
        piece = tokens.pieces[path[first]] if first < len(path) else " "
        if tokens.phonemes:  # Each is a word, as transformers writes them.
            found += [Word(piece, first, after)] if piece.strip() else []
        elif piece == " ":
            found += [Word(word, start, stop) for word in tokens.decode(labels).split()]
            labels = []
        elif piece:
            start, stop = start if labels else first, after
            labels.append(int(path[first]))
    return found


def timed_words(
    paths: Sequence[Reading], tokens: Vocabulary, language: str, frame_seconds: float
) -> list[list[Timed]]:
    """Return the words of each path, normalised, which may leave one empty."""
    read = [words(path, tokens) for path in paths]
    written = [word.text for word in itertools.chain.from_iterable(read)]
    texts = iter(transcripts.normalise(written, language).sentences)
    return [
        [Timed(next(texts), word.start * frame_seconds, word.stop * frame_seconds) for word in clip]
        for clip in read
    ]


def text(path: Reading, tokens: Vocabulary) -> str:
    """Return what a path spells."""
    return " ".join(word.text for word in words(path, tokens))


def confidence(logits: np.ndarray, path: Reading, tokens: Vocabulary) -> float:
    """Return the geometric mean probability of a path's tokens, in the frames that write one.

    Example:
        >>> tokens = Vocabulary(("<pad>", "a"), blank_id=0)
        >>> logits = np.log([[0.1, 0.9], [0.7, 0.3], [0.6, 0.4]])
        >>> round(confidence(logits, np.array([1, 0, 1]), tokens), 6)
        0.6
    """
    if isinstance(path, Transcript):
        return path.confidence
    writes = np.array([bool(piece.strip()) for piece in tokens.pieces])[path]
    if not writes.any():
        return 0.0
    logs = scipy.special.log_softmax(logits[writes], axis=-1)
    return float(np.exp(np.take_along_axis(logs, path[writes, None], axis=-1).mean()))


class BeamSearch:
    """Finds the text with the best sum of three scores.

    They are the log-probability of all its alignments, `weight` times the language model's
    log-probability, and `bonus` for each word. Punctuation that the language model has not seen
    at that place in a word is left to the audio alone.

    Args:
        path: An ARPA file, or one of KenLM's binaries.
        floor: A frame's tokens below this log-probability are not tried.
        gap: Prefixes this far behind the best are dropped, even if the beam has room.

    Attributes:
        words: Those of the language model, unless it is a binary.
    """

    def __init__(
        self, path: Path, tokens: Vocabulary, width: int = 64, *, floor: float = -7, gap: float = 15
    ) -> None:
        if " " not in tokens.pieces or tokens.phonemes:
            raise InputError(
                "This MODEL writes phonemes or no spaces, so it has no words. Clear LM and LM_TEXT."
            )
        self.path, self.tokens, self._limits = path, tokens, (width, float(floor), float(gap))
        self.words: list[str] = []
        spelled = _code_points(tokens.pieces)
        self._marks = "".join(tokens.punctuation)
        self._as_spaces = str.maketrans(self._marks, " " * len(self._marks))
        is_mark = np.isin(tokens.pieces, tokens.punctuation)
        self._alphabet = beam_search.Alphabet(
            *spelled, tokens.blank_id, tokens.pieces.index(" "), is_mark
        )
        self._silent = [
            n for n, piece in enumerate(tokens.pieces) if not piece and n != tokens.blank_id
        ]
        self._kenlm: Any = kenlm_package.open_binary(path) if ngrams.is_binary(path) else None
        if self._kenlm:
            # With no list of words, a word is charged only once it is finished.
            self._table = ngrams.Table(
                np.zeros(1, np.uint64), np.zeros((1, 2), np.float32), np.uint64(1)
            )
            self._lexicon = beam_search.build_lexicon(
                *_code_points([]), np.zeros(0, np.uint64), self._table, variants.group([], [])
            )
            self.order, self.description = (
                self._kenlm.order,
                f"A {self._kenlm.order}-gram model in KenLM's format.",
            )
            return

        model = ngrams.read(path)
        self._table, self.order = model.table, model.order
        special = (ngrams.START, ngrams.END, ngrams.UNKNOWN, ngrams.UNKNOWN.upper())
        self.words = [word for word in model.words if word not in special]
        spellings = [
            "" if word in special else tokens.clean(word).lstrip(self._marks)
            for word in model.words
        ]
        usable = [
            bool(word) and " " not in word and not tokens.outside([word]) for word in spellings
        ]
        if not any(usable):
            raise InputError(
                f"MODEL can write none of the words in {path}, such as {model.words[-1]!r}. Set LM "
                "or LM_TEXT to one in the model's language."
            )
        known, hashes = list(itertools.compress(spellings, usable)), model.hashes[usable]
        alike = variants.group(known, hashes)
        # A word that the text has only before a mark is still a word without it.
        bare, listed = [word.rstrip(self._marks) for word in known], set(known)
        is_new = [word not in listed for word in bare]
        spelled = _code_points([*known, *itertools.compress(bare, is_new)])
        hashes = np.concatenate([hashes, hashes[is_new]])
        self._lexicon = beam_search.build_lexicon(*spelled, hashes, self._table, alike)
        self.description = (
            f"A {model.order}-gram model with {sum(model.counts):,} n-grams. The speech model can "
            f"write {sum(usable):,} of its {len(self.words):,} words."
        )

    def __call__(self, logits: np.ndarray, weight: float, bonus: float) -> np.ndarray:
        """Return the best text's likeliest path through `(frames, tokens)` logits."""
        blank, delimiter = self._alphabet.blank, self._alphabet.delimiter
        path, start = np.full(len(logits), delimiter, np.int32), 0
        extra = variants.EXTRA_CONTEXT if len(self._lexicon.variants.words) else 0
        history = np.zeros(max(self.order - 1, 1) + extra, np.uint64)
        history[0] = ngrams.word_hash(ngrams.START) if self.order > 1 else 0
        before: list[str] = []
        while start < len(logits):
            logs = self._log_probabilities(logits[start : start + SEGMENT_FRAMES])
            if not (is_last := start + SEGMENT_FRAMES >= len(logits)):
                logs = logs[: len(logs) // 2 + logs[len(logs) // 2 :, delimiter].argmax()]
            end = ngrams.word_hash(ngrams.END) if is_last else np.uint64(0)
            settings = beam_search.Settings(
                float(weight), float(bonus), *self._limits, end, bool(self._kenlm)
            )
            tree = np.empty((len(logs) * settings.width + 1, 2), np.int32)
            callback = self._ask_kenlm(tree, before) if self._kenlm else _NO_CALLBACK
            node, history = beam_search.search(
                logs, self._alphabet, self._table, self._lexicon, settings, history, tree, callback
            )
            labels = beam_search.labels_of(tree, node, len(logs))
            path[start : start + len(logs)] = beam_search.align(logs, labels, blank, delimiter)
            if self._kenlm:
                before = [*before, *self._bare_words(labels)][-self.order - 1 :]
            start += len(logs) + 1  # The frame between two parts is a space.
        return path

    def paths(self, clips: Iterable[np.ndarray], weight: float, bonus: float) -> list[np.ndarray]:
        """Search each clip's logits, on every core."""
        with ThreadPoolExecutor(joblib.cpu_count()) as pool:
            found = pool.map(lambda logits: self(logits, weight, bonus), clips := list(clips))
            return list(progress.track(found, "Searching", "clips", len(clips)))

    def has_seen(self, sentence: str) -> bool:
        """Return whether the model holds all of a sentence's n-grams, as if it had been counted.

        Under the third order, the n-grams of new sentences are often all there, so it says no.
        """
        if self.order < 3:
            return False
        if self._kenlm:
            lengths = [each[1] for each in self._kenlm.full_scores(sentence, eos=True)]
            return all(n == min(at, self.order) for at, n in enumerate(lengths, 2))
        readings: set[tuple[np.uint64, ...]] = {(ngrams.word_hash(ngrams.START),)}
        for word in [*map(self._known_as, sentence.split()), ngrams.word_hash(ngrams.END)]:
            choices = variants.of(self._lexicon.variants, word)
            longer = {(*last, choice)[-self.order :] for last in readings for choice in choices}
            readings = {ngram for ngram in longer if ngrams.has(self._table, np.array(ngram))}
        return bool(readings)

    def _known_as(self, word: str) -> np.uint64:
        """Return the model's hash of a word as the speech model writes it, or 0."""
        characters = _code_points([word.lstrip(self._marks)])[0]
        return np.uint64(beam_search.look_up(self._lexicon, characters))

    def _bare_words(self, labels: Iterable[int]) -> list[str]:
        """Return the words of labels, parted at any punctuation."""
        return self.tokens.decode(labels).translate(self._as_spaces).split()

    def _log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        shares = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
        # Tokens that write nothing, such as <s>, act just as the blank does.
        shares[:, self._alphabet.blank] += shares[:, self._silent].sum(axis=-1)
        shares[:, self._silent] = 0
        logs = np.log(np.maximum(shares / shares.sum(axis=-1, keepdims=True), 1e-300))
        logs[:, self._silent] = -np.inf
        return np.ascontiguousarray(logs)

    def _ask_kenlm(self, tree: np.ndarray, before: Sequence[str]) -> Any:
        def log10(node: int, ends: int) -> float:
            labels = beam_search.labels_of(tree, node, _LONGEST_WORD * self.order).tolist()
            is_open = bool(labels) and self.tokens.pieces[labels[-1]] not in f" {self._marks}"
            said = [*before, *self._bare_words(labels)]
            # A cut history is harmless: the model looks back no further than its order.
            scored = list(
                self._kenlm.full_scores(" ".join(said[-self.order - 1 :]), eos=bool(ends))
            )
            total = sum(each[0] for each in scored[len(scored) - is_open - ends :])
            if is_open and scored[-1 - ends][2]:
                characters = len(unicodedata.normalize("NFD", said[-1]))
                total += beam_search.UNKNOWN_COST + beam_search.CHARACTER_COST * characters
            return total

        return _CALLBACK(functools.cache(log10))


def _code_points(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the texts end to end, decomposed so that equal spellings agree, and their starts."""
    decomposed = [unicodedata.normalize("NFD", each) for each in texts]
    joined = np.frombuffer("".join(decomposed).encode("utf-32-le"), np.uint32).copy()
    return joined, np.cumsum([0, *map(len, decomposed)])
