"""Store with a model how its inputs were made, and make new ones the same way."""

from collections.abc import Iterable, Mapping
from typing import Any

from common import hub, warm_start
from common.errors import InputError
from common.files import json_files
from common.text.tasks import AnyOf

__all__ = ["inputs"]

KEY, FORMAT_VERSION = "text", 1  # In config.json.


def inputs(
    models: Iterable[str],
    *,
    is_training: bool = False,
    resumed: Mapping[str, Any] | None = None,
    fallbacks: Mapping[str, Any] | None = None,
    **given: Any,
) -> dict[str, Any]:
    """Return the `given` parameters, with a stored value or a fallback in place of each None.

    A column that is taken from a model comes as `AnyOf` two names: the model's, or the fallback.

    Args:
        models: Hub names or folders.
        is_training: A model may then learn pairs, although it was trained on single texts.
        resumed: The stored parameters of the run that is being resumed, which come first.
        fallbacks: For the parameters that nothing has stored.
    """
    remembered = [stored(name) for name in models if name != "tiny"]
    found = {}
    for name, value in given.items():
        trained = [each[name] for each in remembered if each.get(name) not in (None, 0)]
        fallback = (fallbacks or {}).get(name)
        if value is not None:
            _compare(name, value, trained, is_training)
        elif (value := (resumed or {}).get(name)) not in (None, 0):
            print(f"{name} is {value!r}, as in the run that is being resumed.")
        else:
            value = _choose(name, trained, fallback) if trained else fallback
        found[name] = value
    return found


def stored(model: str) -> dict[str, Any]:
    """Return what a model remembers: nothing, unless notebook 04 or 05 exported it."""
    if (saved := warm_start.find(model)) and not saved.export:
        return dict(saved.settings)
    path = hub.locate(model, with_weights=False) / "config.json"
    found = json_files.read_object(path).get(KEY)
    if not isinstance(found, dict):
        return {}
    json_files.check_version(found.get("format_version", 0), FORMAT_VERSION, path)
    return found


def to_store(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entry of config.json for what `inputs` returned."""
    plain = {name: own[0] if isinstance(own, AnyOf) else own for name, own in given.items()}
    return {"format_version": FORMAT_VERSION, **plain}


def _compare(name: str, value: Any, trained: list[Any], is_training: bool) -> None:
    """Say where the user's value differs from the models' own."""
    if all(known == value for known in trained):
        return
    if name == "TEXT_COLUMN" and not is_training and {_count(value)} != set(map(_count, trained)):
        raise InputError(
            f"MODEL was trained with TEXT_COLUMN={trained[0]!r}, and {value!r} names another "
            "number of columns. Set it to as many, in that order, or to None."
        )
    if name == "PAIR_COLUMN" and value and not (all(trained) or is_training):
        raise InputError("MODEL was trained on single texts, and not pairs. Clear PAIR_COLUMN.")
    if not ("COLUMN" in name and value and trained[0]):  # Another file may have other names.
        print(f"WARNING: MODEL was trained with {name}={trained[0]!r}, and not {value!r}.")


def _choose(name: str, trained: list[Any], fallback: Any) -> Any:
    if "COLUMN" in name and len(different := sorted(set(map(repr, trained)))) > 1:
        raise InputError(
            f"The models in MODEL were trained with {name} as [{', '.join(different)}]. "
            f"Set {name} to the column that all should read, or take one out of MODEL."
        )
    if trained[0] == fallback:
        return fallback
    print(f"{name} is {trained[0]!r}, as when MODEL was trained.")
    is_one_column = "COLUMN" in name and isinstance(trained[0], str)
    return AnyOf((trained[0], fallback)) if is_one_column and fallback else trained[0]


def _count(columns: Any) -> int:
    return len(columns) if isinstance(columns, list) else 1
