"""Read and write a vocabulary as the files of a transformers tokenizer."""

import json
from pathlib import Path
from typing import Any

from common import hub
from common.errors import InputError
from common.files import json_files
from common.speech import languages
from common.speech.model import adapters
from common.speech.vocabulary import LOST, SPECIAL, Vocabulary, as_text, read_tokens

_PHONEME_CLASS = "Wav2Vec2PhonemeCTCTokenizer"


def load(folder: Path, config: Any, adapter: str = "") -> Vocabulary | None:
    """Return a checkpoint's vocabulary, sized to its head, or None if it has none.

    Args:
        adapter: The language to take from a nested `vocab.json`.
    """
    path, nested = folder / "vocab.json", adapters.vocabularies(folder)
    if not path.is_file() or (nested and not adapter):
        return None
    import transformers

    listed = read_tokens(path, "MODEL", adapter)
    own_settings = folder / "tokenizer_config.json"
    named = (
        json_files.read_object(own_settings).get("tokenizer_class")
        if own_settings.is_file()
        else None
    )
    named = named or getattr(config, "tokenizer_class", None)
    phonemes = named == _PHONEME_CLASS
    if phonemes:
        kind = transformers.Wav2Vec2PhonemeCTCTokenizer
        tokenizer = hub.read_tokenizer(folder, kind, do_phonemize=False)
    else:
        options = {"target_lang": adapter} if nested else {}
        tokenizer = hub.read_tokenizer(folder, transformers.Wav2Vec2CTCTokenizer, **options)
    tokens = {number: token for token, number in tokenizer.get_vocab().items()} | listed
    size = config.vocab_size
    # Tokenizers often add start and end tokens that the head never scored. Those can go.
    if any(number not in tokens for number in range(size)) or any(
        number >= size and (number == config.pad_token_id or not SPECIAL.fullmatch(token))
        for number, token in listed.items()
    ):
        raise InputError(
            f"{path} has {len(listed)} tokens ({len(tokens)} with the added ones), but the model "
            f"has {size} outputs. Set MODEL to a folder whose tokenizer and weights belong "
            "together."
        )
    if config.pad_token_id not in range(size):
        raise InputError(
            f"{folder / 'config.json'} has pad_token_id {config.pad_token_id}, but the CTC blank "
            f"must be one of the model's {size} outputs. Check MODEL."
        )
    ordered = tuple(tokens[number] for number in range(size))
    delimiters = [str(tokenizer.word_delimiter_token), "|", " "]
    delimiter = next((token for token in delimiters if token in ordered), "|")
    stored = getattr(config, "speech", None) or {}
    return Vocabulary(
        ordered,
        config.pad_token_id,
        delimiter,
        not phonemes and bool(tokenizer.do_lower_case),
        language=str(stored.get("language", languages.UNDETERMINED)),
        phonemes=phonemes,
        ends_with_delimiter=stored.get("ends_with_delimiter"),
    )


def settings(vocabulary: Vocabulary) -> dict[str, Any]:
    """Return what a tokenizer has no place for, which an export keeps in its config as `speech`."""
    return {"language": vocabulary.language, "ends_with_delimiter": vocabulary.ends_with_delimiter}


def tokenizer(vocabulary: Vocabulary, folder: Path, adapter: str = "") -> Any:
    """Write `vocab.json` into `folder`, nested under any `adapter`, and return its tokenizer."""
    import transformers

    tokens, path = vocabulary.tokens, folder / "vocab.json"
    ids = {token: number for number, token in enumerate(tokens)}
    path.write_text(json.dumps({adapter: ids} if adapter else ids))
    blank = tokens[vocabulary.blank_id]
    roles = {
        "pad_token": blank,
        "unk_token": next((token for token in tokens if as_text(token) == LOST), blank),
        "bos_token": "<s>" if "<s>" in tokens else None,
        "eos_token": "</s>" if "</s>" in tokens else None,
        "word_delimiter_token": vocabulary.delimiter,
    }
    if not vocabulary.phonemes:
        options = {"do_lower_case": vocabulary.do_lower_case, "target_lang": adapter or None}
        return transformers.Wav2Vec2CTCTokenizer(str(path), **options, **roles)
    roles |= {} if vocabulary.delimiter in tokens else {"word_delimiter_token": None}
    return transformers.Wav2Vec2PhonemeCTCTokenizer(str(path), do_phonemize=False, **roles)
