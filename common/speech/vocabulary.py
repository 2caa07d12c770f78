"""The tokens that a CTC head scores, and the way between them and text."""

import dataclasses
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from common.errors import InputError
from common.files import json_files
from common.speech import languages
from common.speech.normalise import spelling, words

__all__ = ["Vocabulary"]

LOST = "\ufffd"  # Stands for a character that an older record stored as its unknown token.
SPECIAL = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


@dataclass(frozen=True)
class Vocabulary:
    """A CTC vocabulary.

    Attributes:
        tokens: In the order of the head's outputs.
        delimiter: The token that stands for a space.
        do_lower_case: The transformers tokenizer's flag, kept for the export.
        language: The code of the language whose letter case and marks the text follows.
        phonemes: Whether the tokens are phonemes, which a text parts with spaces.
        ends_with_delimiter: Whether the model writes one after its last word. None is unknown.
        is_blank_detected: Whether the model proved to have another blank than its config names.
        is_inherited: Whether its conventions are not the model's, but those of a resumed run.
    """

    tokens: tuple[str, ...]
    # Vocabularies are equal if one head serves both, whichever conventions it is trained under.
    blank_id: int = field(compare=False)
    delimiter: str = "|"
    do_lower_case: bool = False
    language: str = field(default=languages.UNDETERMINED, compare=False)
    phonemes: bool = False
    ends_with_delimiter: bool | None = field(default=None, compare=False)
    is_blank_detected: bool = field(default=False, compare=False, repr=False)
    is_inherited: bool = field(default=False, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def conventions(self) -> dict[str, Any]:
        """What a run's labels must keep to, beside the tokens."""
        blank = self.tokens[self.blank_id] if self.is_blank_detected else "as in the config"
        return {"the blank": blank, "the closing delimiter": bool(self.ends_with_delimiter)}

    def for_language(self, language: str) -> "Vocabulary":
        """Return this vocabulary with the rules of `language`, unless that is undetermined."""
        code = languages.code_of(language)
        is_same = code in (languages.UNDETERMINED, self.language)
        return self if is_same else dataclasses.replace(self, language=code)

    def with_characters(self, characters: str) -> "Vocabulary":
        """Return this vocabulary with any of `characters` that it lacks added at its end.

        Example:
            >>> Vocabulary(("<pad>", "|", "a", "?"), 0).with_characters("? ! ।").tokens[3:]
            ('?', '!', '।')
        """
        if characters.strip() and (self.phonemes or "|" in characters):
            cause = "MODEL writes phonemes" if self.phonemes else "| stands for the space"
            raise InputError(
                f"KEEP_CHARACTERS={characters!r} cannot be kept: {cause}. "
                + ("Clear it." if self.phonemes else f"For a danda, put {spelling.DANDA} in it.")
            )
        # One at a time, or two would be read as a pair of quotation marks or a noise tag.
        new = [each for each in "".join(map(self._fold, characters)) if each not in self._ids]
        return dataclasses.replace(self, tokens=(*self.tokens, *dict.fromkeys(new)))

    def clean(self, text: str) -> str:
        """Return `text` as this vocabulary would write it, which is what gets scored.

        It takes the vocabulary's letter case and spelling, and loses the unspoken punctuation
        that the vocabulary lacks. Other characters that it lacks stay, and count as errors.
        """
        if self.phonemes:
            return " ".join(each for each in self._pieces_of(text) if each != self.delimiter)
        pieces = (self._spellings.get(piece, piece) for piece in self._kept(self._pieces_of(text)))
        return "".join(pieces)

    def encode(self, text: str) -> list[int]:
        """Return the label ids of `text`, without the characters that `outside` counts."""
        if self.phonemes:
            return [self._ids[piece] for piece in self._pieces_of(text) if piece in self._ids]
        return self._encode_all([text], [self._fold(text)])[0]

    def labels(self, text: str) -> list[int]:
        """Return what to train on for `text`: its ids, and any closing delimiter."""
        ids = self.encode(text)
        return [*ids, self._ids[" "]] if ids and self.ends_with_delimiter else ids

    def all_labels(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the `labels` of many texts in one array, and where each text's start and stop."""
        parts, is_cut = self._words(texts), self._can_cut

        def joined() -> Any:
            if not is_cut:
                return parts.joined(list(map(self.labels, parts.distinct)), [])
            ids = self._encode_all(parts.distinct, self._folded_words(parts))
            return parts.joined(ids, [self._ids[" "]])

        found = parts.once(("labels", repr(self)), joined)
        starts, stops = found.offsets.to_numpy()[:-1], found.offsets.to_numpy()[1:]
        has_spare_gap = is_cut and not self.ends_with_delimiter
        return found.values.to_numpy(), starts, np.maximum(stops - has_spare_gap, starts)

    def label_counts(self, texts: Iterable[str]) -> list[int]:
        """Return how often `encode` gives each id for `texts`."""
        ids, starts, stops = self.all_labels(texts)
        counts = np.bincount(ids, minlength=len(self))
        if self._can_cut or self.ends_with_delimiter:  # One follows each text's last word.
            counts[self._ids[" "]] -= np.count_nonzero(stops > starts)
        return counts.tolist()

    def decode(self, label_ids: Iterable[int]) -> str:
        """Return the text of labels. Repeats stay: collapse a model's frames first."""
        return self.clean(
            (" " if self.phonemes else "").join(self.pieces[label] for label in label_ids)
        )

    def outside(self, texts: Iterable[str]) -> Counter[str]:
        """Count the characters of `texts` that have no token, punctuation included."""
        parts, counts = self._words(texts), Counter[str]()
        for pieces, uses in zip(self._lacking(parts), parts.uses(), strict=True):
            for piece in pieces:
                counts[piece] += uses
        return counts

    def unspelled(self, texts: Iterable[str]) -> list[str]:
        """Return each text's characters that are spoken and have no token, so `labels` lacks them.

        Example:
            >>> Vocabulary(("<pad>", "|", "a"), 0).unspelled(["a, a!", "a 25%"])
            ['', '25%']
        """
        parts = self._words(texts)
        spoken = ("".join(filter(spelling.SPOKEN.search, lack)) for lack in self._lacking(parts))
        codes = parts.joined([list(map(ord, characters)) for characters in spoken], [])
        return ["".join(map(chr, text)) for text in codes.to_pylist()]

    def coverage(self, texts: Sequence[str]) -> float:
        """Return the share of the letters and their marks in `texts` that have a token."""
        if self.phonemes:
            return 1 - self.outside(texts).total() / max(sum(len(t.split()) for t in texts), 1)
        letters = sum(n for char, n in _count(map(self._fold, texts)).items() if _is_letter(char))
        lacking = sum(n for char, n in self.outside(texts).items() if _is_letter(char))
        return 1 - lacking / max(letters, 1)

    @cached_property
    def pieces(self) -> list[str]:
        """What each token writes: a space for the delimiter, and nothing for special ones."""
        texts = ["" if SPECIAL.fullmatch(token) else token for token in self.tokens]
        texts[self.blank_id] = ""
        return [" " if text == self.delimiter else text for text in texts]

    @property
    def punctuation(self) -> list[str]:
        """The tokens that are punctuation, but for the marks that lie inside words."""
        marks = [p for p in self.pieces if len(p) == 1 and unicodedata.category(p)[0] == "P"]
        return [mark for mark in marks if not spelling.lies_in_word(mark, "l")]

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Ids by canonical spelling, so that equivalent spellings find the same token."""
        numbered = reversed(list(enumerate(self.pieces)))
        ids = {unicodedata.normalize("NFC", text): number for number, text in numbered if text}
        if self.phonemes:
            return ids | ({self.delimiter: ids[" "]} if " " in ids else {})
        # A text has one form of each mark, which stands for whichever form the vocabulary has.
        forms = ((spelling.unified(text, self.language), number) for text, number in ids.items())
        # Of several forms, the okina is the last to stand for an apostrophe.
        ranked = sorted(forms, key=lambda each: self.pieces[each[1]] != spelling.OKINA)
        return {form: number for form, number in ranked if form.strip()} | ids

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {piece: self.pieces[number] for piece, number in self._ids.items()}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longer = sorted((piece for piece in self._ids if len(piece) > 1), key=len, reverse=True)
        return re.compile("|".join([*map(re.escape, longer), "."]))

    @cached_property
    def _case(self) -> str:
        upper = sum(text.isupper() for text in self.pieces)
        lower = sum(text.islower() for text in self.pieces)
        # A stray letter of the other case does not make a vocabulary case-sensitive.
        return "upper" if upper > 4 * lower else "lower" if lower >= 4 * upper else "mixed"

    @cached_property
    def _can_cut(self) -> bool:
        """Whether a text's ids are its words', with the delimiter between them."""
        return [piece for piece in self._ids if " " in piece] == [" "] and not self.phonemes

    def _folded_words(self, parts: words.Words) -> list[str]:
        return parts.once(("folded", repr(self)), lambda: words.each(self._fold, parts.distinct))

    def _lacking(self, parts: words.Words) -> list[list[str]]:
        """Return the pieces of each distinct part that have no token."""

        def lacking(pieces: list[str]) -> list[str]:
            return [piece for piece in pieces if piece not in self._ids and not self._parts(piece)]

        if self.phonemes:
            split = map(self._pieces_of, parts.distinct)
        else:
            split = map(self._pattern.findall, self._folded_words(parts))
        return parts.once(("lacking", repr(self)), lambda: list(map(lacking, split)))

    def _encode_all(self, texts: Sequence[str], folded_texts: Sequence[str]) -> list[list[int]]:
        ids, found, unspelled = self._ids, [], {}
        for text, folded in zip(texts, folded_texts, strict=True):
            pieces = self._pattern.findall(folded)
            found.append(own := list(map(ids.get, pieces)))
            if folded != text or None in own:  # Most words are as the vocabulary spells them.
                unspelled[len(found) - 1] = "".join(filter(ids.__contains__, self._kept(pieces)))
        # Without the characters that have no token, their neighbours may join.
        for place, folded in zip(
            unspelled, words.each(self._fold, [*unspelled.values()]), strict=True
        ):
            kept = self._kept(self._pattern.findall(folded))
            found[place] = [ids[piece] for piece in kept if piece in ids]
        return cast(list[list[int]], found)

    def _words(self, texts: Iterable[str]) -> words.Words:
        return words.of(texts, can_cut=self._can_cut)

    def _fold(self, text: str) -> str:
        return _folded(text, self.language, self._case, self._ids)

    def _pieces_of(self, text: str) -> list[str]:
        if self.phonemes:
            return unicodedata.normalize("NFC", text).split()
        return self._pattern.findall(self._fold(text))

    def _parts(self, piece: str) -> str:
        """Return the decomposed form of `piece` if the vocabulary has all of its parts."""
        parts = unicodedata.normalize("NFD", piece)
        return parts if not self.phonemes and all(part in self._ids for part in parts) else ""

    def _kept(self, found: list[str]) -> list[str]:
        """Return the pieces that are scored, with one space for any punctuation between words."""
        pieces: list[str] = []
        for piece in found:
            if piece not in self._ids and piece != " ":
                category = unicodedata.category(piece)
                if (category[0] not in "PC" and piece != "|") or piece in spelling.SPOKEN_MARKS:
                    pieces += self._parts(piece) or piece
                    continue
                if category[0] == "C" or spelling.lies_in_word(piece, "".join(pieces[-1:])):
                    continue  # Such as a joiner or an apostrophe.
                piece = " "
            if piece != " " or (pieces and pieces[-1] != " "):
                pieces.append(piece)
        return pieces[:-1] if pieces[-1:] == [" "] else pieces


def build(texts: Iterable[str], language: str = languages.UNDETERMINED) -> Vocabulary:
    """Return a lower-case vocabulary of the letters, digits and in-word marks of `texts`."""
    language = languages.code_of(language)
    parts = words.each(lambda text: _folded(text, language, "lower"), words.of(texts).distinct)
    seen = set(folded := " ".join(parts))
    kept = {char for char in seen if _is_letter(char) or char.isdigit() or char in "'\u200c\u200d"}
    kept |= {mark[-1] for mark in spelling.SPELLED_MARKS if mark in folded}
    # NFC splits these letters, where the Bengali normaliser and the published models join them.
    kept |= {joined for joined in "\u09dc\u09dd\u09df" if "\u09bc" in seen}
    return Vocabulary(("<pad>", "<unk>", "|", *sorted(kept)), 0, language=language)


def _folded(text: str, language: str, case: str, tokens: Container[str] = ()) -> str:
    """Return `text` in one letter case, unless that is `mixed`, and with one form of each mark."""
    text = spelling.unified(text, language, keeps_okina=spelling.OKINA in tokens)
    if case != "mixed":
        text = (spelling.upper if case == "upper" else spelling.lower)(text, language)
    return " ".join(unicodedata.normalize("NFC", text).split())


def _count(texts: Iterable[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    return counts


def _is_letter(character: str) -> bool:
    return unicodedata.category(character[0])[0] in "LM"


def read_tokens(path: Path, parameter: str, adapter: str = "") -> dict[int, str]:
    """Return the tokens of a `vocab.json` by id: if it is nested, those of `adapter`."""
    stored = json_files.read_object(path, parameter)
    stored = stored[adapter] if adapter else stored
    if not stored or not all(isinstance(number, int) for number in stored.values()):
        raise InputError(f"{path} does not map each token to one id. Check {parameter}.")
    return {number: token for token, number in stored.items()}


def as_text(token: str) -> str:
    """Return what a stored token stands for in a transcript."""
    if SPECIAL.fullmatch(token):
        return LOST if token[1:-1].lower() == "unk" else ""
    return " " if token == "|" else token
