"""Load a checkpoint's tokenizer in a form that many threads can share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from common.errors import InputError

_FILES = ("tokenizer.json", "spiece.model", "sentencepiece.bpe.model", "merges.txt")


class Tokenizer:
    """Turns text into ids and back, with no special tokens, padding or truncation.

    A transformers tokenizer changes its own settings on each call, which fails under a
    parallel map. This one works on a copy that never changes.

    Args:
        original: The transformers tokenizer, which is what gets exported.
    """

    def __init__(self, original: Any) -> None:
        self.original = original
        self._core = tokenizers.Tokenizer.from_str(original.backend_tokenizer.to_str())
        self._core.no_padding()
        self._core.no_truncation()
        self._core.encode_special_tokens = bool(original.split_special_tokens)

    def __len__(self) -> int:
        return self._core.get_vocab_size()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text."""
        encodings = self._core.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Return the text of each row of ids, without its special tokens."""
        return self._core.decode_batch([list(row) for row in rows])

    def characters_kept(self, text: str, num_tokens: int) -> int:
        """Return how much of `text` its first `num_tokens` tokens cover."""
        offsets = self._core.encode(text, add_special_tokens=False).offsets[:num_tokens]
        return max((end for _, end in offsets), default=0)

    def damaged(self, texts: Sequence[str]) -> list[tuple[str, str]]:
        """Return each text that does not survive encoding and decoding, and what it becomes."""
        returned = self.decode(self.encode(texts))
        return [pair for pair in zip(texts, returned, strict=True) if pair[0] != pair[1]]

    def save(self, folder: Path) -> None:
        """Write the files that `transformers.AutoTokenizer` loads."""
        self.original.save_pretrained(folder)


def load(folder: Path, config: Any, fallback: Callable[[], Tokenizer] | None = None) -> Tokenizer:
    """Return the tokenizer in `folder`, or if there is none, that of `fallback`."""
    # Given none of these files, transformers would invent an empty tokenizer.
    if not any((folder / name).is_file() for name in _FILES):
        if fallback:
            print(f"{folder} holds no tokenizer, so text is split into characters.")
            return fallback()
        raise InputError(
            f"{folder} holds no tokenizer: none of {', '.join(_FILES)}. Add the model's own, or "
            "choose another MODEL."
        )
    try:
        original = transformers.AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        loaded = Tokenizer(original)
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
