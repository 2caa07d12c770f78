"""Build tokenizers that return any text exactly, code and Bengali included.

T5's own folds all whitespace into one space and has no `{`, `<` or backslash. These have
no normaliser, and spell any character that they lack as its UTF-8 bytes.
"""

import itertools
import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from common import checkpoints, hub, parameters, progress
from common.data import parallel
from common.errors import InputError
from common.text.tokens import tokenizer_files
from common.text.tokens.tokenizer import MOST_UNKNOWN, Tokenizer
from common.training.description import Description

__all__ = ["choose"]

Piece = tuple[str, float]  # Its text, and its log-probability.

ROW_MULTIPLE = 128  # Embeddings grow to a multiple of a TPU's tile.
_NEW_SCORE = -12.0  # About that of a rare piece, so that the old pieces keep their uses.
_WHITESPACE = ["\r\n", "\n\n", "\t\t", "\t\t\t", *(" " * width for width in (2, 3, 4, 7, 8, 11))]
_WHITESPACE_SCORE = -3.0  # Beats two of T5's single spaces, which a model would miscount.
_WHOLE_SCORE = 0.0  # That of a token which is never split, as SentencePiece has it.
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# Odd spaces in up to this share of the targets are slips, and not something to learn.
_MOST_RESPACED = 0.2
_MAX_NEW_CHARACTERS, _MIN_USES = 1000, 5
_CHUNK_TEXTS = 1024
# An input is unread if over this share of its tokens are unknown. `auto` bears so many of those.
_MANY_UNKNOWN, _MOST_UNREAD = 0.1, 0.01
_READ_CHARACTERS, _MOST_TRIED = 4096, 10_000
_ALL, _FOREIGN = "", 0.1  # The key under which all characters are counted, and a share of those.


@progress.waiting("Trying the tokenizer on the data")
def choose(
    own: Tokenizer,
    targets: Iterable[str],
    choice: str = "auto",
    tolerance: float = 0.0,
    inputs: Iterable[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """Return T5's `own` tokenizer if it suits the texts, or else extend it, and say which.

    It must write `targets` exactly, but for stray spaces in a few. `inputs` may lose their
    spacing, and a rare character.

    Args:
        choice: `checkpoint` and `extended` overrule `auto`.
        tolerance: The share of targets that `auto` lets be damaged.
        settings: The notebook's parameters. A run that they resume keeps its extended tokenizer.
    """
    choice = parameters.one_of("TOKENIZER", choice, ["auto", "checkpoint", "extended"])
    characters: Counter[str] = Counter()
    own, total, damaged, respaced = _try_targets(own, targets, characters)
    can_read = _can_read(own, inputs, characters)
    _recommend(own, characters, characters.pop(_ALL, 0))
    if choice == "checkpoint" or (choice == "auto" and can_read and damaged <= tolerance * total):
        return own
    slips = respaced if respaced <= max(1, _MOST_RESPACED * total) else 0
    suits = choice == "auto" and can_read and damaged - slips <= tolerance * total
    frequent = characters.most_common(_MAX_NEW_CHARACTERS)
    new = [character for character, uses in frequent if uses >= _MIN_USES]
    run = checkpoints.to_resume(settings) if settings else None
    if run and _core_model(own)["type"] == "Unigram" and (kept := _of_run(run, extend(own, new))):
        print(
            f"The run that is being resumed keeps its extended tokenizer, of {len(kept):,} tokens."
        )
        return kept
    if suits:
        print(f"{slips:,} of those that changed only lost stray spaces, so it is kept.")
        return own
    extended = extend(own, new)
    print(f"Extended it from {len(own):,} to {len(extended):,} tokens, so that any text survives.")
    return extended


def extend(own: Tokenizer, characters: Iterable[str] = ()) -> Tokenizer:
    """Return a lossless form of a T5 tokenizer, in which every old token keeps its id.

    Tokens that were added to it, such as `<hl>`, stay whole, and are written like any text.

    Args:
        characters: These get tokens of their own, in place of several bytes.
    """
    original, model = own.original, _core_model(own)
    if model["type"] != "Unigram":
        raise InputError(
            f"A {model['type']} tokenizer cannot be extended. Set TOKENIZER=checkpoint."
        )
    pieces = [(text.replace("▁", " "), score) for text, score in model["vocab"]]
    later = original.convert_ids_to_tokens(list(range(len(pieces), len(own))))
    pieces += [(text, _NEW_SCORE) for text in later]
    for number, token in original.added_tokens_decoder.items():
        if token.content.strip(" "):  # Spaces stay with the words after them.
            # As it was typed: T5's normaliser lists an added line break as a space.
            pieces[number] = token.content, _WHOLE_SCORE
    roles = {f"{r}_token": str(getattr(original, f"{r}_token")) for r in ("pad", "eos", "unk")}
    return _build(
        pieces, characters, roles, f"$A {roles['eos_token']}", "$B", original.truncation_side
    )


def for_tiny_t5() -> Tokenizer:
    """Return a tokenizer of single characters, with T5's special ids."""
    roles = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return _build([(token, 0.0) for token in roles.values()], (), roles, "$A </s>", "$B")


def for_tiny_roberta() -> Tokenizer:
    """Return a tokenizer of single characters, with RoBERTa's special ids."""
    roles = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return _build([(token, 0.0) for token in roles.values()], (), roles, "<s> $A </s>", "</s> $B")


def _core_model(own: Tokenizer) -> dict[str, Any]:
    if not hasattr(own.original, "backend_tokenizer"):
        return {"type": "Python"}
    return json.loads(own.original.backend_tokenizer.to_str())["model"]


def _of_run(run: Description, extended: Tokenizer) -> Tokenizer | None:
    """Return the tokenizer of a stored run, if it has the tokens of `extended`."""
    if export := hub.export_beside(run.path):
        stored = tokenizer_files.read(export)
        return Tokenizer(stored) if stored.get_vocab() == extended.original.get_vocab() else None
    spare_rows = run.shapes.get("embedding/table", (0,))[0] - len(extended)
    was_extended = "embedding/new_rows" in run.shapes or 0 <= spare_rows < ROW_MULTIPLE
    return extended if was_extended else None


def _try_targets(
    own: Tokenizer, targets: Iterable[str], characters: Counter[str]
) -> tuple[Tokenizer, int, int, int]:
    """Count the `targets`, those that come back changed, and those of which only spaces change.

    It also counts the changed ones' `characters`, and returns `own` less any harmful clean-up.
    """
    total, lost, respaced, example = 0, 0, 0, ""
    for texts in parallel.chunked(targets, _CHUNK_TEXTS):
        own = own.for_writing(texts)
        damaged = own.damaged(texts)
        total, lost = total + len(texts), lost + len(damaged)
        respaced += sum(_tidy(text) == _tidy(returned) for text, returned in damaged)
        characters.update("".join(text for text, _ in damaged))
        characters[_ALL] += sum(map(len, texts))
        example = example or "".join(_for_one(*pair) for pair in damaged[:1])
    if total:
        print(f"The tokenizer returns {total - lost:,} of {total:,} targets intact.{example}")
    return own, total, lost, respaced


def _tidy(text: str) -> str:
    """Return `text` with single spaces, and none around it. Line breaks and tabs inside it stay."""
    return re.sub(r"[^\S\t\r\n]+", " ", text.strip())


def _can_read(own: Tokenizer, inputs: Iterable[str], characters: Counter[str]) -> bool:
    """Return whether `inputs` have few unknown tokens, and count those inputs' `characters`."""
    counts, example = [], ""
    for texts in parallel.chunked(_spread(inputs), _CHUNK_TEXTS):
        rows, unknown_id = own.encode(texts), own.original.unk_token_id
        unknown, tokens = np.array([(ids.count(unknown_id), len(ids)) for ids in rows]).T
        is_unread = unknown > _MANY_UNKNOWN * tokens
        counts.append([len(texts), is_unread.sum(), tokens.sum(), unknown.sum()])
        characters.update("".join(itertools.compress(texts, unknown)))
        characters[_ALL] += sum(map(len, texts))
        if is_unread.any() and not example:
            first = is_unread.argmax()
            example = _for_one(texts[first], own.decode([rows[first]])[0])
    if not counts:
        return True
    total, unread, tokens, unknown = np.sum(counts, axis=0)
    print(
        f"It reads {total - unread:,} of {total:,} inputs well, and {unknown / max(tokens, 1):.1%} "
        f"of their tokens are unknown.{example}"
    )
    return bool(unread <= _MOST_UNREAD * total and unknown <= MOST_UNKNOWN * tokens)


def _recommend(own: Tokenizer, characters: Counter[str], total: int) -> None:
    """Say so if much of the text is in letters that the model has never read."""
    letters = [each for each in characters if unicodedata.category(each)[0] in "LM"]
    rows = zip(letters, own.encode(letters), strict=True)
    unread = sum(characters[letter] for letter, ids in rows if own.original.unk_token_id in ids)
    if unread > _FOREIGN * total:
        print(
            f"WARNING: {unread / total:.0%} of the text is in letters that this model has never "
            "read. It would have to learn the language from your rows alone, at a token for each "
            "letter. Set MODEL to a multilingual one, such as google/mt5-small."
        )


def _spread(texts: Iterable[str]) -> list[str]:
    """Return the starts of all `texts`, or of `_MOST_TRIED` at most, evenly spaced among them."""
    kept, stride = [], 1
    for number, text in enumerate(texts):
        if number % stride == 0:
            kept.append(text[:_READ_CHARACTERS])
        if len(kept) > _MOST_TRIED:
            kept, stride = kept[::2], 2 * stride
    return kept


def _for_one(text: str, returned: str) -> str:
    return f" For one, {text[:60]!r} comes back as {returned[:60]!r}."


def _build(
    pieces: Sequence[Piece],
    characters: Iterable[str],
    roles: dict[str, str],
    first_template: str,
    second_template: str,
    truncation_side: str = "right",
) -> Tokenizer:
    known = {text for text, _ in pieces}
    whole = {text for text, score in pieces if score == _WHOLE_SCORE} - {*roles.values(), *_BYTES}
    new = dict.fromkeys([*_BYTES, *string.printable, *characters], _NEW_SCORE)
    new |= dict.fromkeys(_WHITESPACE, _WHITESPACE_SCORE)
    pieces = [*pieces, *(piece for piece in new.items() if piece[0] not in known)]
    ids = {text: index for index, (text, _) in enumerate(pieces)}

    core = tokenizers.Tokenizer(models.Unigram(pieces, ids[roles["unk_token"]], byte_fallback=True))
    # T5 knows a word by the space before it, so the first word gets one too.
    core.normalizer = normalizers.Prepend(" ")
    # With each `<` alone, text that reads `</s>` or `<0x41>` cannot match those tokens.
    isolated = [*sorted(whole, key=lambda text: (-len(text), text)), "<"]
    pattern = tokenizers.Regex("|".join(map(re.escape, isolated))) if whole else "<"
    core.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    core.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    core.post_processor = processors.TemplateProcessing(
        single=first_template,
        pair=f"{first_template} {second_template} {roles['eos_token']}",
        special_tokens=[(token, ids[token]) for token in roles.values()],
    )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        split_special_tokens=True,
        truncation_side=truncation_side,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **roles,
    )
    return Tokenizer(wrapped)
