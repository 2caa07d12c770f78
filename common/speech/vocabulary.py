"""The tokens that a CTC head scores, and the way between them and text."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from common.errors import InputError
from common.files import json_files

__all__ = ["Vocabulary"]

_LOST = "\ufffd"  # Stands for a character that an older record stored as its unknown token.
_SPECIAL = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


@dataclass(frozen=True)
class Vocabulary:
    """A CTC vocabulary.

    Attributes:
        tokens: In the order of the head's outputs.
        delimiter: The token that stands for a space.
        do_lower_case: The transformers tokenizer's flag, kept for the export.
    """

    tokens: tuple[str, ...]
    blank_id: int
    delimiter: str = "|"
    do_lower_case: bool = False

    def __len__(self) -> int:
        return len(self.tokens)

    def clean(self, text: str) -> str:
        """Return `text` as this vocabulary would write it, which is what gets scored.

        It takes the vocabulary's letter case and spelling, and loses the punctuation that
        the vocabulary lacks. Other characters that it lacks stay, and count as errors.
        """
        pieces = (self._spellings.get(piece, piece) for piece in self._split(text))
        return "".join(pieces)

    def encode(self, text: str) -> list[int]:
        """Return the label ids of `text`, without the characters that `outside` counts."""
        known = "".join(piece for piece in self._split(text) if piece in self._ids)
        return [self._ids[piece] for piece in self._split(known) if piece in self._ids]

    def decode(self, label_ids: Iterable[int]) -> str:
        """Return the text of labels. Repeats stay: collapse a model's frames first."""
        return self.clean("".join(self.pieces[label] for label in label_ids))

    def outside(self, texts: Iterable[str]) -> Counter[str]:
        """Count the characters of `texts` that have no token, punctuation included."""
        return Counter(
            piece
            for text in texts
            for piece in self._pattern.findall(self._fold(text))
            if piece not in self._ids and not self._parts(piece)
        )

    def coverage(self, texts: Sequence[str]) -> float:
        """Return the share of the letters and their marks in `texts` that have a token."""
        letters = sum(n for char, n in _count(map(self._fold, texts)).items() if _is_letter(char))
        lacking = sum(n for char, n in self.outside(texts).items() if _is_letter(char))
        return 1 - lacking / max(letters, 1)

    @cached_property
    def pieces(self) -> list[str]:
        """What each token writes: a space for the delimiter, and nothing for special ones."""
        texts = ["" if _SPECIAL.fullmatch(token) else token for token in self.tokens]
        texts[self.blank_id] = ""
        return [" " if text == self.delimiter else text for text in texts]

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Ids by canonical spelling, so that equivalent spellings find the same token."""
        numbered = reversed(list(enumerate(self.pieces)))
        return {unicodedata.normalize("NFC", text): number for number, text in numbered if text}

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

    def _fold(self, text: str) -> str:
        if self._case != "mixed":
            text = text.upper() if self._case == "upper" else text.lower()
        text = " ".join(unicodedata.normalize("NFC", text).split())
        return text if "’" in self._ids else text.replace("’", "'")

    def _parts(self, piece: str) -> str:
        """Return the decomposed form of `piece` if the vocabulary has all of its parts."""
        parts = unicodedata.normalize("NFD", piece)
        return parts if all(part in self._ids for part in parts) else ""

    def _split(self, text: str) -> list[str]:
        pieces: list[str] = []
        for piece in self._pattern.findall(self._fold(text)):
            if piece not in self._ids and piece != " ":
                category = unicodedata.category(piece)
                if category[0] not in "PC" and piece != "|":
                    pieces += self._parts(piece) or piece
                    continue
                if piece == "'" or category[0] == "C":
                    continue  # An apostrophe or a joiner lies within a word.
                piece = " "
            if piece != " " or (pieces and pieces[-1] != " "):
                pieces.append(piece)
        return pieces[:-1] if pieces[-1:] == [" "] else pieces


def build(texts: Iterable[str]) -> Vocabulary:
    """Return a lower-case vocabulary of the letters, marks and digits in `texts`."""
    seen = _count(unicodedata.normalize("NFC", text.lower()).replace("’", "'") for text in texts)
    kept = {char for char in seen if _is_letter(char) or char.isdigit() or char in "'\u200c\u200d"}
    # NFC splits these letters, where the Bengali normaliser and the published models join them.
    kept |= {joined for joined in "\u09dc\u09dd\u09df" if "\u09bc" in seen}
    return Vocabulary(("<pad>", "<unk>", "|", *sorted(kept)), blank_id=0)


def load(folder: Path, config: Any) -> Vocabulary | None:
    """Return a checkpoint's vocabulary, sized to its head, or None if it has none."""
    path = folder / "vocab.json"
    if not path.is_file():
        return None
    import transformers

    own = read_tokens(path, "MODEL")
    tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(folder)
    tokens = {number: token for token, number in tokenizer.get_vocab().items()} | own
    size = config.vocab_size
    # Tokenizers often add start and end tokens that the head never scored. Those can go.
    if any(number not in tokens for number in range(size)) or any(
        number >= size and (number == config.pad_token_id or not _SPECIAL.fullmatch(token))
        for number, token in own.items()
    ):
        raise InputError(
            f"{path} has {len(own)} tokens ({len(tokens)} with the added ones), but the model has "
            f"{size} outputs. Set MODEL to a folder whose tokenizer and weights belong together."
        )
    if config.pad_token_id not in range(size):
        raise InputError(
            f"{folder / 'config.json'} has pad_token_id {config.pad_token_id}, but the CTC blank "
            f"must be one of the model's {size} outputs. Check MODEL."
        )
    ordered = tuple(tokens[number] for number in range(size))
    delimiters = [str(tokenizer.word_delimiter_token), "|", " "]
    delimiter = next((token for token in delimiters if token in ordered), "|")
    return Vocabulary(ordered, config.pad_token_id, delimiter, bool(tokenizer.do_lower_case))


def tokenizer(vocabulary: Vocabulary, folder: Path) -> Any:
    """Write `vocab.json` into `folder`, and return the transformers tokenizer for it."""
    import transformers

    tokens, path = vocabulary.tokens, folder / "vocab.json"
    path.write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    blank = tokens[vocabulary.blank_id]
    return transformers.Wav2Vec2CTCTokenizer(
        str(path),
        pad_token=blank,
        unk_token=next((token for token in tokens if as_text(token) == _LOST), blank),
        bos_token="<s>" if "<s>" in tokens else None,
        eos_token="</s>" if "</s>" in tokens else None,
        word_delimiter_token=vocabulary.delimiter,
        do_lower_case=vocabulary.do_lower_case,
    )


def read_tokens(path: Path, parameter: str) -> dict[int, str]:
    """Return the tokens of a `vocab.json`, by id."""
    stored = json_files.read_object(path, parameter)
    if not stored or not all(isinstance(number, int) for number in stored.values()):
        raise InputError(f"{path} does not map each token to one id. Check {parameter}.")
    return {number: token for token, number in stored.items()}


def as_text(token: str) -> str:
    """Return what a stored token stands for in a transcript."""
    if _SPECIAL.fullmatch(token):
        return _LOST if token[1:-1].lower() == "unk" else ""
    return " " if token == "|" else token


def _count(texts: Iterable[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    return counts


def _is_letter(character: str) -> bool:
    return unicodedata.category(character[0])[0] in "LM"
