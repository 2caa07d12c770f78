"""Turn examples into the ids that each model reads, noting what truncation took."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from common import parameters
from common.errors import InputError
from common.models import loader
from common.text import model
from common.text.model import classifier
from common.text.targets import Targets
from common.text.tasks import Example
from common.text.tokens.padding import Encoded
from common.text.tokens.token_cache import Encoder
from common.text.tokens.tokenizer import MAX_CHARACTERS, Tokenizer

__all__ = ["for_roberta", "for_t5"]

MIN_INPUT_TOKENS = 8
# Where a model's positions set no lower limit, memory sets this one. Batches are padded only as
# far as their data needs.
MOST_TOKENS = 1024


@dataclass(frozen=True, eq=False)
class _Identified:
    """An encoder, with all that its ids depend on, by which the cache knows it."""

    encode: Encoder
    identity: str | None
    targets: Targets | None = None
    paired: bool = False
    max_input: int | None = None

    def __call__(self, examples: Sequence[Example]) -> list[Encoded]:
        return self.encode(examples)


def _identified(encode: Encoder, tokenizer: Tokenizer, *settings: object) -> _Identified:
    own = tokenizer.identity()
    return _Identified(encode, own and repr((own, tokenizer.cuts_left, *settings)))


def targets_of(encode: Encoder) -> Targets | None:
    """Return those of an encoder from `for_roberta`."""
    return getattr(encode, "targets", None)


def for_t5(tokenizer: Tokenizer, config: Any, max_input: int, max_target: int) -> Encoder:
    """Return an encoder whose limits count the special tokens. A limit of 0 is `MOST_TOKENS`."""
    max_input, max_target = max_input or MOST_TOKENS, max_target or MOST_TOKENS
    parameters.at_least(MIN_INPUT_TOKENS, MAX_INPUT_TOKENS=max_input)
    parameters.at_least(1, MAX_TARGET_TOKENS=max_target)
    start, _, end = tokenizer.frame()
    room, unknown = max_input - len(start) - len(end), tokenizer.original.unk_token_id
    stop = end or [config.eos_token_id]  # Without one, the model would never learn to stop.

    def loses_answer(example: Example) -> bool:
        if not example.needed:
            return False
        # A cut from the left takes the question.
        return tokenizer.cuts_left or example.needed > tokenizer.characters_kept(example.text, room)

    def encode(examples: Sequence[Example]) -> list[Encoded]:
        inputs = tokenizer.encode_inputs([example.text for example in examples], room)
        wanted = ["".join(example.targets[:1]) for example in examples]
        targets = [start + ids + stop for ids in tokenizer.encode_inputs(wanted, max_target)]
        return [
            Encoded(
                start + tokenizer.cut(tokens, room) + end,
                target[:max_target],
                input_cut=len(tokens) > room or len(example.text) > MAX_CHARACTERS,
                target_cut=len(target) > max_target,
                answer_lost=len(tokens) > room and loses_answer(example),
                unknown=tokenizer.cut(tokens, room).count(unknown),
                uncut=(len(tokens) + max_input - room, len(target)),
            )
            for example, tokens, target in zip(examples, inputs, targets, strict=True)
        ]

    return _identified(encode, tokenizer, "t5", start, end, stop, room, unknown, max_target)


def longest_input(config: Any, tokenizer: Tokenizer) -> int:
    """Return the most tokens that a classifier takes by default: where transformers would cut."""
    kind = loader.kind_of(config.model_type, model.CLASSIFIERS)
    positions = kind.max_tokens(config) or config.max_position_embeddings
    return int(min(positions, tokenizer.original.model_max_length, MOST_TOKENS))


def for_roberta(
    tokenizer: Tokenizer,
    config: Any,
    targets: Targets,
    max_input: int,
    *,
    paired: bool,
) -> Encoder:
    """Return an encoder for any of the classifiers.

    Args:
        max_input: It counts the special tokens. 0 is the model's `longest_input`.
        paired: Whether rows have several texts. What stands between them is never cut.
    """
    max_input = max_input or longest_input(config, tokenizer)
    parameters.at_least(MIN_INPUT_TOKENS, MAX_INPUT_TOKENS=max_input)
    kind = loader.kind_of(config.model_type, model.CLASSIFIERS)
    if (most := kind.max_tokens(config)) and max_input > most:
        raise InputError(
            f"MAX_INPUT_TOKENS={max_input}, but this model has positions for {most} tokens. Set "
            f"it to {most} or less."
        )
    frame = tokenizer.frame(paired=paired)
    classes = {label: index for index, label in enumerate(targets.names)}
    has_segments = paired and kind.has_segments(config) and tokenizer.marks_second_text()
    before, between, after = frame
    room, unknown = max_input - sum(map(len, frame)), tokenizer.original.unk_token_id
    end, pad = tokenizer.original.eos_token_id, config.pad_token_id or 0

    def encode(examples: Sequence[Example]) -> list[Encoded]:
        rows = [example.texts if paired else (example.text,) for example in examples]
        ids = iter(tokenizer.encode_inputs([text for texts in rows for text in texts], room))
        return [
            join(example, texts, [next(ids) for _ in texts])
            for example, texts in zip(examples, rows, strict=True)
        ]

    def join(example: Example, texts: Sequence[str], fields: list[list[int]]) -> Encoded:
        # A decoder that was trained elsewhere may have no separator, and a pair then has none.
        separator = [end] if fields[2:] and not between and end is not None else between
        special = len(before) + len(separator) * (len(fields) - 1) + len(after)
        length = special + sum(map(len, fields))
        if is_cut := length > max_input:
            if max_input < special + len(fields):
                raise InputError(
                    f"MAX_INPUT_TOKENS={max_input} cannot hold a token of each of {len(fields)} "
                    "texts. Raise it, or give TEXT_COLUMN fewer."
                )
            kept = share(list(map(len, fields)), max_input - special)
            fields = list(map(tokenizer.cut, fields, kept))
        is_cut |= max(map(len, texts)) > MAX_CHARACTERS
        tokens = [*before, *fields[0]]
        second = len(tokens) + len(separator)
        for field in fields[1:]:
            tokens += [*separator, *field]
        tokens += after
        if has_segments:
            tokens[second:] = [token + classifier.SECOND_TEXT for token in tokens[second:]]
        unread = sum(field.count(unknown) for field in fields)
        target, values = label(example.targets[0]) if example.targets else ([], [])
        # A decoder adds no special tokens to an empty text, and needs one to read.
        return Encoded(tokens or [pad], target, is_cut, False, False, unread, (length, 0), values)

    def label(typed: str) -> tuple[list[int], list[int]]:
        if not targets.values:
            return [classes[typed]], []
        return [0], np.array(targets.numbers(typed), np.float32).view(np.int32).tolist()

    settings = "roberta", frame, paired, has_segments, targets, room, unknown, end, pad
    identified = _identified(encode, tokenizer, *settings)
    return replace(identified, targets=targets, paired=paired, max_input=max_input)


def share(lengths: Sequence[int], room: int) -> list[int]:
    """Return how many tokens of each text fit in `room`, cutting the longest first.

    Example:
        >>> share([3, 50], room=10), share([40, 50], room=11), share([90, 2, 30], room=20)
        ([3, 7], [5, 6], [9, 2, 9])
    """
    kept = list(lengths)
    for done, place in enumerate(sorted(range(len(kept)), key=kept.__getitem__)):
        kept[place] = min(kept[place], room // (len(kept) - done))
        room -= kept[place]
    return kept
