"""Check a notebook's parameters before any slow work.

papermill accepts any name and passes `false` or YAML's `5e-5` as strings. The type
annotations of the parameter cell say which names exist and what they mean.
"""

import ast
import difflib
import math
import os
import re
import types
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from common.errors import InputError

__all__ = ["check", "one_of"]

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
_DECLARATION = re.compile(r"^([A-Z][A-Z0-9_]*) *:", re.MULTILINE)
# A name means the same in every notebook, and so has the same range.
_NOT_NEGATIVE = (
    *("STEPS", "LEARNING_RATE", "NEW_HEAD_FACTOR", "CLIP_NORM", "EVALUATE_EVERY", "PATIENCE"),
    *("CHECKPOINT_EVERY", "CHECKPOINT_GB", "MAX_HOURS", "MAX_SECONDS", "MAX_CER"),
    *("WORKERS", "SHARD_MEGABYTES", "SEED", "CPU_DEVICES", "NUM_BUCKETS", "LM_WEIGHT"),
    *("EPOCHS", "MAX_DEVICE_ROWS", "FOLDS", "MIN_PAST", "MIN_FUTURE", "VALID_CHOP_FRAMES"),
    "LORA_RANK",
)
_POSITIVE = ("BATCH_SIZE", "ACCUMULATION_STEPS", "PART", "NUM_PARTS", "BEAM_WIDTH", "NUM_SAMPLES")
_FRACTIONS = (
    *("WARMUP_FRACTION", "VALID_FRACTION", "TUNE_FRACTION"),
    *("DROPOUT", "WEIGHT_DECAY", "AVERAGE_DECAY"),
)
_CHANCES = ("JOIN_CLIPS", "MIN_CONFIDENCE", "CUTOUT", "MAX_REJECTED")
# These are the arguments of `runtime.setup`.
MACHINE = (
    *("BACKEND", "ACCELERATOR", "CPU_DEVICES", "PRECISION", "SEED"),
    *("PREFLIGHT", "UPGRADE_LIBTPU", "SHARD_WEIGHTS"),
)


def check(namespace: dict[str, Any]) -> dict[str, Any]:
    """Refuse unknown or out-of-range parameters, and give the others their annotated types.

    Args:
        namespace: The notebook's `globals()`, which is changed in place.

    Returns:
        The value of every parameter.
    """
    forget_deleted(namespace)
    declared = declared_in(namespace)
    names = [*_injected_names(namespace.get("In", [])), *declared]
    values = checked({name: namespace.get(name) for name in names}, declared)
    namespace.update(values)
    return values


def declared_in(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the type of each parameter of a notebook."""
    annotations = namespace.get("__annotations__", {})
    return {
        name: kind for name, kind in annotations.items() if name.isupper() and name in namespace
    }


def forget_deleted(namespace: dict[str, Any]) -> None:
    """Drop the parameters whose lines are gone from their cell. Python keeps their annotations."""
    cells: list[set[str]] = []
    deleted: set[str] = set()
    for source in namespace.get("In", []):
        if names := set(_DECLARATION.findall(source)):
            # A cell that declares half of an earlier one's parameters is that cell, edited.
            versions = [cell for cell in cells if 2 * len(cell & names) >= len(cell)]
            cells = [cell for cell in cells if cell not in versions] + [names]
            deleted = deleted.union(*versions) - names
    for name in deleted:
        namespace.get("__annotations__", {}).pop(name, None)


def checked(values: Mapping[str, Any], declared: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` in their `declared` types, if their names are known and they are in range."""
    for name in values:
        if name not in declared:
            raise InputError(
                f"This notebook has no parameter {name}.{suggest(name, declared)} "
                f"Its parameters are {', '.join(declared)}."
            )
    typed = {name: convert(name, value, declared[name]) for name, value in values.items()}
    for name, value in typed.items():
        if not isinstance(value, int | float):
            continue
        if name in _NOT_NEGATIVE + _POSITIVE:
            at_least(int(name in _POSITIVE), **{name: value})
        elif name in _FRACTIONS:
            fraction(**{name: value})
        elif name in _CHANCES:
            chance(**{name: value})
    return typed


def convert(name: str, value: Any, kind: Any) -> Any:
    """Return `value` as `kind`: `bool`, `int`, `float`, `str`, or a list or `Optional` of one.

    `object` means one text or a list of several. A value of any other kind is left as it is.

    Example:
        >>> convert("LEARNING_RATE", "5e-5", float), convert("PRETRAINED", "false", bool)
        (5e-05, False)
    """
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType) and len(inner) == 2 and type(None) in inner:
        (value_kind,) = (each for each in inner if each is not type(None))
        is_unset = value is None or (isinstance(value, str) and value == "None")
        return None if is_unset else convert(name, value, value_kind)
    if kind is object and isinstance(value, str | os.PathLike | int | list | tuple | None):
        texts = convert(name, value, list[str])
        return texts if len(texts) > 1 else "".join(texts)
    if origin is list and inner == (object,):
        return _as_list(value)
    if origin is list and inner and inner[0] in list(_KINDS):
        return [convert(name, item, inner[0]) for item in _as_list(value)]
    if kind not in list(_KINDS):  # An annotation need not be hashable.
        return value
    try:
        return _convert_one(value, kind)
    except (KeyError, OverflowError, TypeError, ValueError):
        raise InputError(f"{name} must be {_KINDS[kind]}, but it is {value!r}.") from None


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    """Return `value` in lower case if it is among `choices`."""
    if (choice := value.strip().lower()) not in choices:
        raise InputError(
            f"{name}={value!r} is not one of {', '.join(choices)}.{suggest(value, choices)}"
        )
    return choice


def at_least(minimum: float, **values: float) -> None:
    """Refuse any of the named values that is below `minimum`."""
    for name, value in values.items():
        if value < minimum:
            raise InputError(f"{name}={value} is too small. Set it to {minimum} or more.")


def fraction(**values: float) -> None:
    """Refuse any of the named values that is outside [0, 1)."""
    for name, value in values.items():
        if not 0 <= value < 1:
            raise InputError(f"{name}={value} must be at least 0 and below 1.")


def chance(**values: float) -> None:
    """Refuse any of the named values that is outside [0, 1]."""
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name}={value} must be from 0 to 1.")


def suggest(name: str, known: Iterable[str]) -> str:
    """Return ` Did you mean …?` for the nearest of `known`, or nothing."""
    spellings = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""


def _injected_names(cells: Sequence[str]) -> list[str]:
    """Return what papermill's own cell assigned, from IPython's record of the cells run."""
    return [
        node.id
        for cell in cells
        if cell.startswith("# Parameters\n")
        for statement in ast.parse(cell).body
        if isinstance(statement, ast.Assign)
        for node in statement.targets
        if isinstance(node, ast.Name)
    ]


def _as_list(value: Any) -> list[Any]:
    if value is None or (isinstance(value, str) and not value):
        return []
    if isinstance(value, str) and value.startswith("["):
        try:
            return list(ast.literal_eval(value))
        except (SyntaxError, ValueError):
            return [value]  # A glob may start with a bracket too.
    return list(value) if isinstance(value, list | tuple) else [value]


def _convert_one(value: Any, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if isinstance(value, bool):
        raise TypeError
    if kind is str:
        if not isinstance(value, str | os.PathLike | int | float | None):
            raise TypeError
        return "" if value is None else str(value)
    number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)
