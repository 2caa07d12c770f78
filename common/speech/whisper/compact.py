"""Give a script that Whisper spells in bytes a vocabulary of its letters, syllables and words.

The new tokens take the ids of the rarest old ones, so the special ids and the model's shape stay.
They are stored as added tokens, which are matched, longest first, before the text is split. Merges
could not do this: transformers' Whisper tokenizer always splits a word at each vowel sign.
"""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence

import numpy as np
import regex
import tokenizers
import transformers

from common.errors import InputError
from common.speech.whisper.tokenizer import Tokenizer

MOST_TOKENS = 4000
_FEWEST_USES = 4  # Of a token that is longer than a letter.
_BYTES = 256
# Letters and marks past the Latin ones. A byte-level vocabulary spells its bytes with those.
_RUN = regex.compile(r" ?[[\p{L}\p{M}\u200c\u200d]--[\x00-\u024f]]+", regex.V1)


def byte_share(tokenizer: Tokenizer, texts: Sequence[str]) -> float:
    """Return the share of the texts' tokens that hold only a part of a character."""
    ids, uses = np.unique(np.concatenate(tokenizer.encode(texts)), return_counts=True)
    return float(np.average(["\ufffd" in piece for piece in tokenizer.pieces(ids)], weights=uses))


def learn(texts: Sequence[str], most: int) -> list[str]:
    """Return the letters of `texts` and their common runs, found by byte-pair encoding.

    Example:
        >>> learn(["মা মা মা", "মা ও"], most=10)
        [' ম', ' মা', 'ও', 'ম', 'া']
    """
    words = Counter(word for text in texts for word in text.split())
    runs = (run for word, uses in words.items() for run in _RUN.findall(f" {word}") * uses)
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=most, limit_alphabet=most, min_frequency=_FEWEST_USES, show_progress=False
    )
    learner.train_from_iterator(runs, trainer)
    return sorted(learner.get_vocab().keys() - {" "})


def for_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> Tokenizer:
    """Return `tokenizer` with tokens learned from `texts`, in place of its rarest."""
    old, end = tokenizer.inner, tokenizer.end
    if end < 2 * _BYTES or min(tokenizer.controls.values()) < end:
        raise InputError("MODEL's ids leave no room for new tokens. Set TOKENIZER='checkpoint'.")
    if not (pieces := learn(texts, min(MOST_TOKENS, end - _BYTES))):
        raise InputError("The text is all in Latin letters. Set TOKENIZER='checkpoint'.")
    if old.get_added_vocab().keys() - tokenizer.controls.keys():
        raise InputError("MODEL has added tokens already. Set TOKENIZER='checkpoint'.")

    slots = range(end - len(pieces), end)
    stored = json.loads(old.backend_tokenizer.to_str())["model"]
    ids = {token: number for token, number in stored["vocab"].items() if number not in slots}
    merges = [(a, b) for a, b in stored["merges"] if ids.keys() >= {a, b, a + b}]
    ids |= dict(zip(pieces, slots, strict=True)) | tokenizer.controls
    added = dict(old.added_tokens_decoder)
    added |= {ids[piece]: tokenizers.AddedToken(piece, normalized=False) for piece in pieces}
    inner = transformers.WhisperTokenizer(
        ids,
        merges,
        added_tokens_decoder=dict(sorted(added.items())),
        additional_special_tokens=old.all_special_tokens,
    )
    return dataclasses.replace(tokenizer, inner=inner, new_tokens=slots)


def first_rows(table: np.ndarray, old: Tokenizer, new: Tokenizer) -> np.ndarray:
    """Return the embeddings with each new token at the mean of the old ones that spelt it."""
    started, spell = table.astype(np.float32), old.inner.backend_tokenizer.encode
    for number, piece in zip(new.new_tokens, new.pieces(new.new_tokens), strict=True):
        ids = spell(piece, add_special_tokens=False).ids
        started[number] = table[ids].mean(axis=0, dtype=np.float32)
    return started
