"""Find a classifier's labels, and check that validation has no others."""

from collections.abc import Sequence

from common import parameters
from common.errors import InputError
from common.text.corpus import Corpus

__all__ = ["choose"]

MAX_LABELS = 100_000


def _found_in(data: Corpus) -> set[str]:
    found = set()
    for example in data:
        found.add(example.targets[0])
        if len(found) > MAX_LABELS:
            raise InputError(f"{data} has over {MAX_LABELS:,} labels. Check LABEL_COLUMN.")
    return found


def choose(train: Corpus, valid: Corpus, known: Sequence[str] = ()) -> list[str]:
    """Return the labels in the order of their classes: numbers by value, names by spelling.

    Args:
        known: The checkpoint's own labels, which are kept if they cover the training data's.
    """
    found = _found_in(train)
    if valid.sources == train.sources:  # Holding out may have taken all of a rare label.
        held = _found_in(valid)
        if only_held := sorted(held - found):
            print(f"These labels have no training row left: {', '.join(only_held)}")
        found |= held
    if known and found <= set(known):
        labels = list(known)
    elif not train:
        raise InputError(
            "This MODEL has no labels of its own. Set TRAIN_DATA, which supplies them."
        )
    else:
        try:
            labels = sorted(sorted(found), key=float)
        except ValueError:
            labels = sorted(found)
    if len(labels) < 2:
        raise InputError(f"{train} has the labels {labels}, and needs two. Check LABEL_COLUMN.")

    allowed = set(labels)
    for example in valid:
        if (label := example.targets[0]) not in allowed:
            unseen = sorted(_found_in(valid) - allowed)
            raise InputError(
                f"{valid}, row {example.id}, has the label {label!r}, which training never "
                f"shows.{parameters.suggest(label, labels)} The unseen labels are {unseen[:20]}. "
                "Add such rows to TRAIN_DATA, or take them out of VALID_DATA."
            )
    return labels
