"""Turn examples into the ids that each model reads, noting what truncation took."""

from collections.abc import Callable, Sequence
from typing import Any

from common import parameters
from common.errors import InputError
from common.text.pipeline.padding import Encoded
from common.text.pipeline.tokenizer import Tokenizer
from common.text.tasks import Example

__all__ = ["for_roberta", "for_t5"]

MIN_INPUT_TOKENS = 8


Encoder = Callable[[Sequence[Example]], list[Encoded]]


def for_t5(tokenizer: Tokenizer, config: Any, max_input: int, max_target: int) -> Encoder:
    """Return an encoder whose limits count the end token."""
    parameters.at_least(MIN_INPUT_TOKENS, MAX_INPUT_TOKENS=max_input)
    parameters.at_least(1, MAX_TARGET_TOKENS=max_target)
    end, room = [config.eos_token_id], max_input - 1

    def encode(examples: Sequence[Example]) -> list[Encoded]:
        inputs = tokenizer.encode([example.text for example in examples])
        targets = tokenizer.encode(["".join(example.targets[:1]) for example in examples])
        return [
            Encoded(
                tokens[:room] + end,
                # A cut target loses its end token: it must not teach the model to stop there.
                (target + end)[:max_target],
                input_cut=len(tokens) > room,
                target_cut=len(target) >= max_target,
                answer_lost=len(tokens) > room
                and example.needed > 0
                and example.needed > tokenizer.characters_kept(example.text, room),
            )
            for example, tokens, target in zip(examples, inputs, targets, strict=True)
        ]

    return encode


def for_roberta(
    tokenizer: Tokenizer, config: Any, labels: Sequence[str], max_input: int, *, paired: bool
) -> Encoder:
    """Return an encoder whose limit counts the start and end tokens."""
    parameters.at_least(MIN_INPUT_TOKENS, MAX_INPUT_TOKENS=max_input)
    # Positions are numbered from just past the padding id, so 514 embeddings hold 512 tokens.
    if max_input > (most := config.max_position_embeddings - config.pad_token_id - 1):
        raise InputError(
            f"MAX_INPUT_TOKENS={max_input}, but this model has positions for {most} tokens. Set "
            f"it to {most} or less."
        )
    start, end = [tokenizer.original.bos_token_id], [tokenizer.original.eos_token_id]
    classes = {label: index for index, label in enumerate(labels)}
    room = max_input - (4 if paired else 2)

    def encode(examples: Sequence[Example]) -> list[Encoded]:
        firsts = tokenizer.encode([example.text for example in examples])
        seconds = tokenizer.encode([example.pair for example in examples]) if paired else None
        encoded = []
        for index, (example, first) in enumerate(zip(examples, firsts, strict=True)):
            second = seconds[index] if seconds else []
            kept_first, kept_second = share(len(first), len(second), room)
            tokens = start + first[:kept_first] + end
            tokens += end + second[:kept_second] + end if paired else []
            targets = [classes[label] for label in example.targets[:1]]
            encoded.append(Encoded(tokens, targets, input_cut=len(first) + len(second) > room))
        return encoded

    return encode


def share(first: int, second: int, room: int) -> tuple[int, int]:
    """Return how many tokens of two texts fit in `room`, cutting the longer one first.

    Example:
        >>> share(3, 50, room=10), share(40, 50, room=11)
        ((3, 7), (5, 6))
    """
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
