"""The compiled inner loops of CTC decoding: prefix beam search, and forced alignment.

A hypothesis is a prefix of the transcript. It carries the probability of all the
alignments that spell it so far, split by whether they end in a blank, and the language
model's score of its finished words. Prefixes are nodes of a tree, and are told apart by
a hash of their labels.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from common.speech.ngram.ngrams import EMPTY_HASH, Table, extend, kernel, slot
from common.speech.ngram.variants import Variants, score

# An unknown word costs <unk>'s probability and this much more, in log10. Without the cost
# for each character, one long unknown word would be a cheap way to hide several.
UNKNOWN_COST, CHARACTER_COST = -2.0, -1.0
_NEVER = -1e30

_HYPOTHESIS = np.dtype(
    [
        ("key", np.uint64),  # Of all its labels.
        ("spelling", np.uint64),  # Of the characters of its unfinished word.
        ("word", np.uint64),  # The model's hash of the word that its last label finished.
        ("blank", np.float64),
        ("label", np.float64),
        ("finished", np.float64),  # The weighted score of its finished words.
        ("hope", np.float64),  # The same for the best word that its unfinished one could become.
        ("node", np.int32),  # Its own if `token` is -1, or else its parent's.
        ("token", np.int32),
        ("characters", np.int32),
    ],
    align=True,
)


class Alphabet(NamedTuple):
    """The tokens. Token t is `characters[starts[t] : starts[t + 1]]`, decomposed.

    Attributes:
        is_mark: Whether each is punctuation. Where no known word goes on with such a token, it
            parts two words as a space does, and the language model never sees it.
    """

    characters: np.ndarray
    starts: np.ndarray
    blank: int
    delimiter: int
    is_mark: np.ndarray


class Lexicon(NamedTuple):
    """By the hash of each prefix of a word: its best word's log10, and the word that it is."""

    keys: np.ndarray
    best: np.ndarray
    words: np.ndarray
    variants: Variants


class Settings(NamedTuple):
    """`floor` is the least log-probability of a token to try; `gap` the most to trail the best."""

    weight: float
    bonus: float
    width: int
    floor: float
    gap: float
    end: np.uint64  # The hash of </s>, or 0 if the transcript goes on after these frames.
    external: bool  # Whether to ask the callback, in place of the table and the lexicon.


@kernel
def build_lexicon(
    characters: np.ndarray, starts: np.ndarray, hashes: np.ndarray, table: Table, variants: Variants
) -> Lexicon:
    """Return the lexicon of these spellings. The likeliest of its variants stands for a word."""
    size = len(characters) + len(characters) // 8 + 8
    lexicon = Lexicon(
        np.zeros(size, np.uint64), np.zeros(size, np.float32), np.zeros(size, np.uint64), variants
    )
    for number, word in enumerate(hashes):
        log10, key, at = table.values[slot(table.keys, word), 0], EMPTY_HASH, 0
        for character in characters[starts[number] : starts[number + 1]]:
            key = extend(key, character)
            at = slot(lexicon.keys, key)
            lexicon.best[at] = max(lexicon.best[at], log10) if lexicon.keys[at] else log10
            lexicon.keys[at] = key
        rival = lexicon.words[at]
        if rival == 0 or log10 > table.values[slot(table.keys, rival), 0]:
            lexicon.words[at] = word
    return lexicon


@kernel
def look_up(lexicon: Lexicon, characters: np.ndarray) -> Any:
    """Return the word that has this spelling, or 0."""
    key = EMPTY_HASH
    for character in characters:
        key = extend(key, character)
    return lexicon.words[slot(lexicon.keys, key)]


@kernel
def _add(first: float, second: float) -> float:
    high, low = max(first, second), min(first, second)
    return high if low <= _NEVER else high + math.log1p(math.exp(low - high))


@kernel
def _word(found: Any, recent: np.ndarray, table: Table, lexicon: Lexicon) -> tuple[Any, float]:
    """Return a hypothesis's unfinished word as the model knows it, and its log10 probability."""
    word = lexicon.words[slot(lexicon.keys, found.spelling)]
    if word:
        return word, score(table, lexicon.variants, recent, word)
    spelling = UNKNOWN_COST + CHARACTER_COST * found.characters
    return table.unknown, score(table, lexicon.variants, recent, table.unknown) + spelling


@kernel
def _remember(recent: np.ndarray, source: int, target: int, word: Any) -> None:
    """Copy one node's recent words to another, with `word` added unless it is 0."""
    shift = 1 if word else 0
    for place in range(recent.shape[1] - 1, -1, -1):
        recent[target, place] = recent[source, place - shift] if place >= shift else word


@kernel
def search(
    logs: np.ndarray,
    alphabet: Alphabet,
    table: Table,
    lexicon: Lexicon,
    settings: Settings,
    history: np.ndarray,
    tree: np.ndarray,
    callback: Any,
) -> tuple[int, np.ndarray]:
    """Return the node of the best transcript, and its recent words.

    Args:
        logs: Log-probabilities `(frames, tokens)`.
        history: The words before these frames, latest first.
        tree: Room for each node's parent and token, `(frames * width + 1, 2)`. Node 0 is the root.
        callback: Gives the log10 of a node's unfinished word, and if asked, of ending there.
    """
    weight, width = settings.weight * math.log(10), settings.width
    recent = np.zeros((len(tree) + 1, len(history)), np.uint64)
    recent[0], tree[0], num_nodes = history, (0, alphabet.delimiter), 1
    beam, size = np.zeros(width, _HYPOTHESIS), 1
    beam[0].key, beam[0].spelling, beam[0].label = EMPTY_HASH, EMPTY_HASH, _NEVER
    pool = np.zeros(width * (logs.shape[1] + 1), _HYPOTHESIS)
    unknown = table.values[slot(table.keys, table.unknown), 0] + UNKNOWN_COST

    for frame in logs:
        tokens = np.flatnonzero(frame >= min(settings.floor, frame.max()))
        keys = np.zeros(2 * size * (len(tokens) + 1) + 1, np.uint64)
        places = np.zeros(len(keys), np.int32)
        for number in range(size):  # First each prefix as it is, so that others can merge into it.
            old, last = beam[number], tree[beam[number].node, 1]
            pool[number] = old
            same, total = pool[number], _add(old.blank, old.label)
            same.token, same.blank, same.label = -1, total + frame[alphabet.blank], _NEVER
            if last == alphabet.delimiter:  # A second space changes nothing, as a blank does not.
                same.blank = _add(same.blank, total + frame[last])
            else:
                same.label = old.label + frame[last]
            at = slot(keys, old.key)
            keys[at], places[at] = old.key, number

        count = size
        for number in range(size):
            old, last = beam[number], tree[beam[number].node, 1]
            total = _add(old.blank, old.label)
            for token in tokens:
                if token == alphabet.blank or token == last == alphabet.delimiter:
                    continue
                added = frame[token] + (old.blank if token == last else total)
                if added <= _NEVER:
                    continue
                key = extend(old.key, token)
                at = slot(keys, key)
                if keys[at]:
                    pool[places[at]].label = _add(pool[places[at]].label, added)
                    continue
                pool[count] = old
                new, count = pool[count], count + 1
                new.key, new.token, new.word, new.blank, new.label = key, token, 0, _NEVER, added
                for character in alphabet.characters[
                    alphabet.starts[token] : alphabet.starts[token + 1]
                ]:
                    new.spelling, new.characters = (
                        extend(new.spelling, character),
                        new.characters + 1,
                    )
                at = slot(lexicon.keys, new.spelling)
                if token == alphabet.delimiter or (
                    alphabet.is_mark[token] and not lexicon.keys[at]
                ):
                    if old.characters:
                        if settings.external:
                            log10 = callback(old.node, 0)
                        else:
                            new.word, log10 = _word(old, recent[old.node], table, lexicon)
                        new.finished += weight * log10 + settings.bonus
                    new.spelling, new.characters, new.hope = EMPTY_HASH, 0, 0.0
                    continue
                # Charging a word as it grows keeps unfinished ones from crowding out the rest.
                log10 = (
                    lexicon.best[at]
                    if lexicon.keys[at]
                    else unknown + CHARACTER_COST * new.characters
                )
                new.hope = 0.0 if settings.external else settings.bonus + weight * log10

        ranks = np.empty(count)
        for number in range(count):
            each = pool[number]
            ranks[number] = -(_add(each.blank, each.label) + each.finished + each.hope)
        near = np.flatnonzero(ranks <= ranks.min() + settings.gap)
        size = 0
        for number in near[np.argsort(ranks[near])[:width]]:
            beam[size] = pool[number]
            kept, size = beam[size], size + 1
            if kept.token >= 0:
                tree[num_nodes] = kept.node, kept.token
                _remember(recent, kept.node, num_nodes, kept.word)
                kept.node, num_nodes = num_nodes, num_nodes + 1

    # A transcript with a closing space and one without are the same.
    totals = np.full(size, _NEVER)
    closed = np.zeros(size, np.uint64)
    for number in range(size):
        each = beam[number]
        is_open = tree[each.node, 1] != alphabet.delimiter
        closed[number] = extend(each.key, alphabet.delimiter) if is_open else each.key
        first = np.argmax(closed == closed[number])
        log10, word = 0.0, np.uint64(0)
        if settings.external:
            log10 = callback(each.node, 1 if settings.end else 0)
        else:
            if each.characters:
                word, log10 = _word(each, recent[each.node], table, lexicon)
            _remember(recent, each.node, len(tree), word)
            if settings.end:
                log10 += score(table, lexicon.variants, recent[len(tree)], settings.end)
        each.word = word
        language = each.finished + weight * log10 + (settings.bonus if each.characters else 0.0)
        totals[first] = _add(totals[first], _add(each.blank, each.label) + language)
    # By column: numba frees an array after its last mention, even if a record points into it.
    best = np.argmax(totals)
    node = beam["node"][best]
    _remember(recent, node, len(tree), beam["word"][best])
    return node, recent[len(tree)].copy()


@kernel
def labels_of(tree: np.ndarray, node: int, most: int) -> np.ndarray:
    """Return the last `most` labels on the way from the root to `node`."""
    labels, count = np.empty(most, np.int32), 0
    while node and count < most:
        labels[count], node, count = tree[node, 1], tree[node, 0], count + 1
    return labels[:count][::-1].copy()


@kernel
def align(logs: np.ndarray, labels: np.ndarray, blank: int, delimiter: int) -> np.ndarray:
    """Return the likeliest token for each frame, among the alignments that spell `labels`."""
    states = np.full(2 * len(labels) + 1, blank, np.int32)
    states[1::2] = labels
    moves = np.zeros((len(logs), len(states)), np.int8)
    totals = np.full(len(states), _NEVER)
    totals[0] = 0.0
    for time, frame in enumerate(logs):
        for state in range(min(len(states) - 1, 2 * time + 1), -1, -1):
            token, move = states[state], 0
            for back in (1, 2):
                is_allowed = state >= back and (back == 1 or token != states[state - 2])
                if is_allowed and totals[state - back] > totals[state - move]:
                    move = back
            # The search passed over spaces that change nothing, so a blank may stand for one.
            own = max(frame[blank], frame[delimiter] - 1) if token == blank else frame[token]
            totals[state], moves[time, state] = totals[state - move] + own, move
    state = len(states) - 1
    if state and totals[state - 1] > totals[state]:
        state -= 1
    path = np.empty(len(logs), np.int32)
    for time in range(len(logs) - 1, -1, -1):
        path[time], state = states[state], state - moves[time, state]
    return path
