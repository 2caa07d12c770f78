"""Load a checkpoint's tokenizer in a form that many threads can share."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tokenizers
import transformers

from common import outputs
from common.errors import InputError
from common.files import json_files
from common.text.tokens import tokenizer_files

_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "spm.model"),
    *("sentencepiece.bpe.model", "merges.txt"),
)
_BYTE_CLASS = "ByT5Tokenizer"  # It needs no file.
# A tokenizer takes over a hundred bytes for each character that it is given.
FIRST_CHARACTERS, MAX_CHARACTERS = 2**16, 2**20
MOST_UNKNOWN = 0.02  # Of a corpus's tokens. In English Wikipedia, T5 has a tenth of that.
_SPARE_TOKENS = 64  # A cut can change the tokens just before it.
Items = TypeVar("Items", str, list[int])


class Frame(NamedTuple):
    """The special tokens that go before a text, between the two of a pair, and after."""

    before: list[int]
    between: list[int]
    after: list[int]


class Tokenizer:
    """Turns text into ids and back, with no special tokens, padding or truncation.

    A transformers tokenizer changes its own settings on each call, which fails under a
    parallel map. This one works on a copy that never changes.

    Args:
        original: The transformers tokenizer, which is what gets exported.

    Attributes:
        cleans_up: Whether decoding drops the space before punctuation, as in transformers.
    """

    def __init__(self, original: Any) -> None:
        self.original = original
        self._core = tokenizers.Tokenizer.from_str(original.backend_tokenizer.to_str())
        self._core.no_padding()
        self._core.no_truncation()
        self._core.encode_special_tokens = bool(original.split_special_tokens)
        is_bpe = isinstance(self._core.model, tokenizers.models.BPE)  # transformers exempts those.
        self.cleans_up = bool(original.clean_up_tokenization_spaces) and not is_bpe

    def __len__(self) -> int:
        return self._core.get_vocab_size()

    def identity(self) -> str | None:
        """Return a digest of all that decides the ids, if that can be known."""
        described = f"{tokenizers.__version__} {self._core.encode_special_tokens} "
        return hashlib.sha256((described + self._core.to_str()).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text."""
        encodings = self._core.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    @property
    def cuts_left(self) -> bool:
        """Whether an input that is too long loses its start, and not its end."""
        return bool(self.original.truncation_side == "left")

    def cut(self, items: Items, length: int) -> Items:
        """Return the `length` ids or characters that an input keeps."""
        return items[max(len(items) - length, 0) :] if self.cuts_left else items[:length]

    def encode_inputs(self, texts: Sequence[str], num_tokens: int) -> list[list[int]]:
        """Return the ids of each text. A long one may lack some that a `cut` would take."""
        rows = self.encode([self.cut(text, FIRST_CHARACTERS) for text in texts])
        for place, text in enumerate(texts):
            # White space and unknown characters can make few tokens of much text.
            if len(text) > FIRST_CHARACTERS and len(rows[place]) < num_tokens + _SPARE_TOKENS:
                rows[place] = self.encode([self.cut(text, MAX_CHARACTERS)])[0]
        return rows

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Return the text of each row of ids, without its special tokens."""
        texts = self._decode(rows)
        return list(map(self.original.clean_up_tokenization, texts)) if self.cleans_up else texts

    def for_writing(self, targets: Sequence[str]) -> "Tokenizer":
        """Return it, or if its clean-up would change any of `targets`, a copy without that."""
        if not self.cleans_up or all(self.original.clean_up_tokenization(t) == t for t in targets):
            return self
        plain = copy.copy(self)
        plain.cleans_up = False
        return plain

    def frame(self, *, paired: bool = False) -> Frame:
        """Return the special tokens that transformers puts around a text, or a pair."""
        ids, is_special = self._framed("a", "a" if paired else None)
        first, last = is_special.index(0), len(ids) - is_special[::-1].index(0)
        inside = [ids[place] for place in range(first, last) if is_special[place]]
        return Frame(ids[:first], inside, ids[last:])

    def spare_token(self, taken: Sequence[int | None]) -> int:
        """Return a special token that ends no text: the pad, unless it has another use."""
        original = self.original
        framing = itertools.chain(*self.frame(paired=True))
        used = {*taken, *framing, original.eos_token_id, original.bos_token_id}
        added = original.added_tokens_decoder
        special = sorted((number for number in added if added[number].special), reverse=True)
        choices = [number for number in (original.pad_token_id, *special) if number is not None]
        if not choices:
            raise InputError("MODEL's tokenizer has no special token to pad with. Choose another.")
        return next((number for number in choices if number not in used), choices[0])

    def with_pad(self, number: int) -> "Tokenizer":
        """Return it, with this token as what transformers pads with."""
        if self.original.pad_token_id != number:
            self.original.pad_token = self.original.convert_ids_to_tokens(number)
        return self

    def with_separator(self) -> "Tokenizer":
        """Return it, or if it would run a pair's texts together, one that puts its end between."""
        original, (before, between, after) = self.original, self.frame(paired=True)
        if between or original.eos_token_id is None or not hasattr(original, "backend_tokenizer"):
            return self
        first, separator, last = map(
            original.convert_ids_to_tokens, (before, [original.eos_token_id], after)
        )
        special = {*first, *separator, *last}
        original.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*first, "$A", *last],
            pair=[*first, "$A", *separator, "$B", *last],
            special_tokens=[(token, original.convert_tokens_to_ids(token)) for token in special],
        )
        return Tokenizer(original)

    def marks_second_text(self) -> bool:
        """Return whether transformers gives a pair's second text a segment of its own."""
        return any(self.original("a", "a").get("token_type_ids", ()))

    def characters_kept(self, text: str, num_tokens: int) -> int:
        """Return how much of `text` its first `num_tokens` tokens cover."""
        encoding = self._core.encode(text[:MAX_CHARACTERS], add_special_tokens=False)
        return max((end for _, end in encoding.offsets[:num_tokens]), default=0)

    def damaged(self, texts: Sequence[str]) -> list[tuple[str, str]]:
        """Return each text that does not survive encoding and decoding, and what it becomes."""
        texts = [text[:FIRST_CHARACTERS] for text in texts]
        returned = self._decode(self.encode(texts))
        return [pair for pair in zip(texts, returned, strict=True) if pair[0] != pair[1]]

    def save(self, folder: Path, max_tokens: int | None = None) -> None:
        """Write the files with which `transformers.AutoTokenizer` cuts and decodes as we do."""
        self.original.save_pretrained(folder)
        settings = json_files.read_object(path := folder / "tokenizer_config.json")
        settings["clean_up_tokenization_spaces"] = self.cleans_up
        settings["truncation_side"] = self.original.truncation_side
        settings["padding_side"] = "right"  # Positions are counted from the first token.
        settings |= {"model_max_length": max_tokens} if max_tokens else {}
        outputs.write_json(path, settings)

    def _decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        return self._core.decode_batch([list(row) for row in rows])

    def _framed(self, text: str, pair: str | None) -> tuple[list[int], list[int]]:
        encoding = self._core.encode(text, pair)
        return encoding.ids, encoding.special_tokens_mask


class PythonTokenizer(Tokenizer):
    """One that transformers has only in Python, such as ByT5's. Calls do not change it."""

    def __init__(self, original: Any) -> None:
        self.original, self._size = original, len(original)
        self._special = set(original.all_special_ids)
        self.cleans_up = bool(original.clean_up_tokenization_spaces)

    def __len__(self) -> int:
        return self._size

    def identity(self) -> str | None:
        """Return None: such a class can keep its rules anywhere."""
        return None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text."""
        return [self.original.convert_tokens_to_ids(self.original.tokenize(text)) for text in texts]

    def characters_kept(self, text: str, num_tokens: int) -> int:
        """Return how much of `text` its first `num_tokens` tokens cover."""
        return len(self._decode([self.encode_inputs([text], num_tokens)[0][:num_tokens]])[0])

    def _decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        kept = ([int(n) for n in row if n < self._size and n not in self._special] for row in rows)
        return [self.original.decode(row, clean_up_tokenization_spaces=False) for row in kept]

    def _framed(self, text: str, pair: str | None) -> tuple[list[int], list[int]]:
        encoding = self.original(text, pair, return_special_tokens_mask=True)
        return encoding["input_ids"], encoding["special_tokens_mask"]


def load(folder: Path, config: Any, fallback: Callable[[], Tokenizer] | None = None) -> Tokenizer:
    """Return the tokenizer in `folder`, or if there is none, that of `fallback`."""
    # Given none of its files, transformers would invent an empty tokenizer.
    if not _holds_one(folder, config):
        if fallback:
            print(f"{folder} holds no tokenizer, so text is split into characters.")
            return fallback()
        raise InputError(
            f"{folder} holds no tokenizer: none of {', '.join(_FILES)}. Add the model's own, or "
            "choose another MODEL."
        )
    try:
        original = tokenizer_files.read(folder)
        loaded = (Tokenizer if hasattr(original, "backend_tokenizer") else PythonTokenizer)(
            original
        )
    except Exception as error:  # The Rust library raises plain Exceptions.
        raise InputError(
            f"The tokenizer in {folder} cannot be loaded ({str(error)[:200]}). Add its "
            "tokenizer.json, or choose another MODEL."
        ) from error
    if len(loaded) > config.vocab_size:
        raise InputError(
            f"The tokenizer in {folder} has {len(loaded)} tokens, but config.json has "
            f"{config.vocab_size} embeddings. Choose another MODEL."
        )
    return loaded


def _holds_one(folder: Path, config: Any) -> bool:
    if any((folder / name).is_file() for name in _FILES):
        return True
    path = folder / "tokenizer_config.json"
    named = json_files.read_object(path).get("tokenizer_class") if path.is_file() else None
    named = named or getattr(config, "tokenizer_class", None)
    # A list of words is read by BERT's rules, or by a class that the folder names, as PhoBERT's.
    usual = transformers.TOKENIZER_MAPPING.get(type(config), None)
    is_known = bool(named) or "vocab.txt" in getattr(usual, "vocab_files_names", {}).values()
    has_words = is_known and (folder / "vocab.txt").is_file()
    return named == _BYTE_CLASS or has_words
