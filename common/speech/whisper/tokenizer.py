"""Whisper's tokenizer, with its prompt and the tokens that it may not write.

Every id is looked up by its name: 50359 means "transcribe" to one model and "translate" to another.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from common import hub
from common.data import parallel
from common.errors import InputError
from common.files import fingerprints
from common.speech import languages

END, START, NO_TIMES = "<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"
TASKS = ("translate", "transcribe")
FILES = ("tokenizer.json", "vocab.json")
_CONTROL = re.compile(r"<\|[^|]+\|>")
_ENGLISH_ONLY_SIZE = 51_864
_ALSO_CALLED = {"nb": "no", "fil": "tl", "jv": "jw"}
_TINY_TEXT_TOKENS = 1000


@dataclass(frozen=True)
class Tokenizer:
    """Turns transcripts into labels, and written tokens into text.

    Attributes:
        inner: The `transformers.WhisperTokenizer`.
        config: The model's.
        is_multilingual: False for a model such as `whisper-tiny.en`, whose prompt has no language.
        language: The code of the language that the prompt names.
        suppressed: The ids that are never written.
        suppressed_first: Those that never begin a transcript.
        new_tokens: The ids of a vocabulary that the checkpoint has yet to learn.
    """

    inner: Any = dataclasses.field(repr=False)
    config: Any = dataclasses.field(repr=False)
    is_multilingual: bool = True
    language: str = languages.UNDETERMINED
    suppressed: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    suppressed_first: tuple[int, ...] = ()
    new_tokens: range = range(0)

    @cached_property
    def controls(self) -> dict[str, int]:
        """The ids of the tokens that are not text, such as the languages and the times."""
        added = self.inner.get_added_vocab().items()
        special = set(self.inner.all_special_tokens)
        return {name: n for name, n in added if name in special or _CONTROL.fullmatch(name)}

    @property
    def end(self) -> int:
        """The id that ends a transcript. It pads one too, so only a length tells which it is."""
        return self.controls[END]

    @property
    def no_speech(self) -> int | None:
        """The id with which the model says that it hears no speech. It has had two names."""
        return self.controls.get("<|nospeech|>", self.controls.get("<|nocaptions|>"))

    @cached_property
    def language_ids(self) -> dict[str, int]:
        """The id of each language that the model knows, by Whisper's code for it."""
        known = [code for code in LANGUAGES if self.is_multilingual]
        return {
            code: self.controls[f"<|{code}|>"] for code in known if f"<|{code}|>" in self.controls
        }

    @property
    def prompt(self) -> list[int]:
        """The start token, the language, the task, and the request for no timestamps."""
        if not self.language_ids:
            return [self.controls[START], self.controls[NO_TIMES]]
        if self.language == languages.UNDETERMINED:
            raise InputError("Whisper has to be told the language. Set LANGUAGE, as to 'en'.")
        names = START, f"<|{self._code}|>", "<|transcribe|>", NO_TIMES
        return [self.controls[name] for name in names]

    @property
    def max_tokens(self) -> int:
        """The most tokens of a transcript, with its end. A config's `max_length` may say 20."""
        return self.config.max_target_positions - len(self.prompt)

    @property
    def times(self) -> range:
        """The timestamps' ids, one for each 20 ms from 0. A replaced tokenizer may have none."""
        first = self.controls[NO_TIMES] + 1
        ids = range(first, first + self.config.max_source_positions + 1)
        # Older tokenizers do not list them.
        are_free = self.controls.get("<|0.00|>") == first or len(self.inner) == first
        return ids if are_free and ids.stop <= self.config.vocab_size else range(0)

    def for_language(self, language: str) -> "Tokenizer":
        """Return this tokenizer with a prompt for `language`, if the model has one."""
        chosen = dataclasses.replace(self, language=languages.code_of(language))
        if not self.language_ids and self.language == "en" != chosen.language:
            raise InputError(
                f"MODEL knows only English, and the language is {chosen.language}. Choose a "
                "multilingual MODEL, whose name does not end in .en."
            )
        if self.language_ids and chosen._code not in self.language_ids:
            raise InputError(
                f"This Whisper has no prompt for the language {chosen.language!r}. It has "
                f"{', '.join(sorted(self.language_ids))}. Use 02_wav2vec2_ctc, which learns any "
                "language. Or set LANGUAGE to a related one and your own script, as in 'hi-Orya'."
            )
        return chosen

    def for_training(self) -> "Tokenizer":
        """Return this tokenizer with nothing suppressed that a label could hold.

        The published lists forbid quotation marks, hyphens, and how Bengali labels begin.
        """
        commands = (n for name, n in self.controls.items() if not name[2].isdigit())
        suppressed = sorted(n for n in commands if self.end != n < self.config.vocab_size)
        return dataclasses.replace(self, suppressed=tuple(suppressed), suppressed_first=())

    def encode(self, texts: Iterable[str]) -> list[np.ndarray]:
        """Return each text's ids, with no end. Each starts with a space, as in pretraining."""
        encode = self.inner.backend_tokenizer.encode_batch
        return [
            np.array(encoding.ids, np.int32)
            for chunk in parallel.chunked(texts, 10_000)
            for encoding in encode([f" {text}" for text in chunk], add_special_tokens=False)
        ]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Return the text of `ids`, without any that are not text."""
        return self.inner.backend_tokenizer.decode(self.text_ids(ids)).strip()

    def text_ids(self, ids: Sequence[int] | np.ndarray) -> list[int]:
        """Return the `ids` that are text, and that the model has."""
        ids = np.asarray(ids, int)
        ids = ids[ids < self.config.vocab_size]
        return ids[self._is_text[ids]].tolist()

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Return what each token writes by itself. A part of a character shows as U+FFFD."""
        decode = self.inner.backend_tokenizer.decode
        return [decode([int(number)], skip_special_tokens=False) for number in ids]

    def fingerprint(self) -> fingerprints.Fingerprint:
        """Return what identifies the meaning of every id."""
        numbered = sorted((number, token) for token, number in self.inner.get_vocab().items())
        shown = f"{len(self.new_tokens):,} new tokens" if self.new_tokens else "the checkpoint's"
        return fingerprints.of_values(shown, [f"{number} {token}" for number, token in numbered])

    def generation_settings(self) -> dict[str, Any]:
        """Return the settings with which transformers' `generate` takes our prompt and limits."""
        settings: dict[str, Any] = {
            "decoder_start_token_id": self.controls[START],
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), self.end),
            "no_timestamps_token_id": self.controls[NO_TIMES],
            "prev_sot_token_id": self.controls.get("<|startofprev|>"),
            "is_multilingual": bool(self.language_ids),
            "max_length": self.config.max_target_positions,
            "suppress_tokens": list(self.suppressed),
            "begin_suppress_tokens": list(self.suppressed_first),
            "return_timestamps": False,
        }
        if self.language_ids:
            tasks = [task for task in TASKS if f"<|{task}|>" in self.controls]
            settings["task_to_id"] = {task: self.controls[f"<|{task}|>"] for task in tasks}
            settings["lang_to_id"] = {f"<|{code}|>": n for code, n in self.language_ids.items()}
            settings |= {"language": self._code, "task": "transcribe"}
        return settings

    @property
    def _code(self) -> str:
        return _ALSO_CALLED.get(self.language, self.language)

    @cached_property
    def _is_text(self) -> np.ndarray:
        return ~np.isin(np.arange(self.config.vocab_size), list(self.controls.values()))


def load(folder: Path, config: Any, settings: Mapping[str, Any]) -> Tokenizer:
    """Return the tokenizer in a model's folder.

    Args:
        settings: Its generation config. The ids that it forces are not read: they often say
            English, whatever the model was tuned for.
    """
    advice = "Choose another MODEL, or copy in the tokenizer's files that it was trained with."
    if not any((folder / name).is_file() for name in FILES):
        raise InputError(f"{folder} has neither {' nor '.join(FILES)}. {advice}")
    inner = hub.read_tokenizer(folder, transformers.WhisperTokenizer)
    is_multilingual = settings.get("is_multilingual", config.vocab_size != _ENGLISH_ONLY_SIZE)
    stored = settings.get("language") or inner.language
    stored = stored.strip("<|>").lower() if isinstance(stored, str) else ""
    language = languages.code_of(TO_LANGUAGE_CODE.get(stored, stored))
    is_english = not is_multilingual and language == languages.UNDETERMINED
    suppressed, first = (
        tuple(number for number in settings.get(name) or () if 0 <= number < config.vocab_size)
        for name in ("suppress_tokens", "begin_suppress_tokens")
    )
    loaded = Tokenizer(
        inner, config, is_multilingual, "en" if is_english else language, suppressed, first
    )
    for name in (END, START, NO_TIMES, *(["<|transcribe|>"] if loaded.language_ids else [])):
        if loaded.controls.get(name, config.vocab_size) >= config.vocab_size:
            raise InputError(
                f"The tokenizer in {folder} has no {name} among the model's {config.vocab_size:,} "
                f"tokens, so there is no prompt. {advice}"
            )
    return loaded


def for_tiny(config: Any) -> Tokenizer:
    """Return a tokenizer that spells in bytes, for a model with random weights."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spare = [f"Ġ{number}" for number in range(len(alphabet), _TINY_TEXT_TOKENS)]
    names = [*LANGUAGES, *TASKS, "startoflm", "startofprev", "nospeech"]
    commands = [START, *(f"<|{name}|>" for name in names), NO_TIMES]
    ids = {token: number for number, token in enumerate([*alphabet, *spare, END, *commands])}
    inner = transformers.WhisperTokenizer(ids, [], additional_special_tokens=commands)
    return Tokenizer(inner, config).for_training()
