"""Describe a run by what was built for it, in JSON values that a checkpoint can store."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common import hub, install, parameters
from common.errors import InputError
from common.files import fingerprints
from common.models import keras_internals
from common.models.steps import WAYS_TO_CLIP, Model
from common.notebook import credentials
from common.training import model_state, rates, user_code

PEAK, SCHEDULE, CLIPPING = "the peak learning rate", "the schedule", "the clipping"
# Where a run goes, for how long and on which machine. These change neither its data nor its scores.
_LOGISTICS = (
    *("OUTPUT_DIR", "RESUME_FROM", "RESTART", "MODEL", "STEPS", "EPOCHS", "PATIENCE", "MAX_HOURS"),
    *("EVALUATE_EVERY", "CHECKPOINT_EVERY", "CHECKPOINT_GB", "TENSORBOARD", "PROFILE"),
    *("INSTALL_FROM", "MAX_REJECTED", *parameters.MACHINE),
)
_CONFIG_METADATA = ("_name_or_path", "architectures", "dtype", "transformers_version")


@dataclass(frozen=True)
class Stage:
    """A stretch of training with one optimizer and one set of trainable weights.

    Attributes:
        structure: A checksum of which weights train, and of the optimizer's variables.
        compiled: What `model.compile` was given: the optimizer, its schedule, and the loss.
        recipe: What else shapes the result, such as the model's config and the augmentation.
        start: The steps of the stages before it.
        ended_by_callback: The `PATIENCE` at the time, if one of the user's callbacks stopped it.
        parameters: In place of a recipe, the parameters that an earlier release described it by.
    """

    steps: int
    structure: int | None
    compiled: dict[str, Any]
    recipe: dict[str, Any]
    start: int = 0
    ended_by_callback: int | None = None
    parameters: dict[str, Any] = field(default_factory=dict)

    def fits(self, other: "Stage") -> bool:
        """Return whether the variables that this one saved would load into `other`'s."""
        return self.structure in (None, other.structure)

    def is_like(self, other: "Stage") -> bool:
        """Return whether both train the same weights, and were compiled alike."""
        return self.fits(other) and not self._changes(self.compiled, other.compiled, other.steps)

    def changes(self, other: "Stage", settings: Mapping[str, Any]) -> list[str]:
        """Say how `other`, which has these parameters, would train differently."""
        built = self._changes(
            self.compiled | self.recipe, other.compiled | other.recipe, other.steps
        )
        given = {name: value for name, value in settings.items() if value is not None}
        return changes(self.parameters, given) + built

    def _changes(self, then: dict[str, Any], now: dict[str, Any], steps: int) -> list[str]:
        if steps != self.steps:  # A schedule stretches with its run, but its peak stays.
            then = {name: value for name, value in then.items() if not name.endswith("schedule")}
        return changes(then, now)


@dataclass(frozen=True)
class Description:
    """A run: the one that a checkpoint holds, or the one that a notebook asks for.

    Attributes:
        identity: What it cannot change and stay the same run, by name.
        shapes: Of the model's variables that checkpoints hold, by path.
        stages: A run that is asked for has only one.
        settings: The notebook's parameters, without credentials.
        scoring: A checksum of the function that scores it.
        release: The version of this package.
        stale: How many validations in a row had brought no improvement by its `step`.
        path: The checkpoint.
    """

    identity: dict[str, dict[str, Any]]
    shapes: dict[str, tuple[int, ...]]
    stages: list[Stage]
    settings: dict[str, Any]
    scoring: str | None = None
    release: str = field(default_factory=install.version)
    step: int = 0
    stale: int = 0
    path: Path = Path()

    def going_on_from(self, stored: "Description") -> "Description":
        """Return this run with the `stored` value for each parameter that it leaves as None."""
        given = {name: value for name, value in self.settings.items() if value is not None}
        return replace(self, settings=self.settings | stored.settings | given)

    def changed_parameters(self, settings: Mapping[str, Any]) -> list[str]:
        """Say which parameters differ, of those that may bear on its data, training or scores."""
        movable = [name for name, entry in self.identity.items() if entry.get("origin")]
        then, now = (
            {name: value for name, value in each.items() if value is not None}
            for each in (self.settings, stored_settings(settings))
        )
        return changes(then, {n: v for n, v in now.items() if n not in (*_LOGISTICS, *movable)})


def of_run(
    model: Model,
    settings: Mapping[str, Any],
    must_match: Mapping[str, Any],
    *,
    steps: int,
    recipe: Mapping[str, Any],
    fixed: Mapping[str, Any],
    evaluate: Any = None,
) -> Description:
    """Return the run that a compiled model is about to train.

    Args:
        must_match: The notebook's account of its data. See `runs.Run`.
        fixed: What else the run cannot change, beside its model and its seed.
    """
    start = hub.fingerprint(settings["MODEL"], pretrained=settings["PRETRAINED"])
    fixed = {"MODEL": start, **model.identity, "SEED": settings.get("SEED"), **fixed}
    entries = _entries(must_match, is_data=True) | _entries(fixed, is_data=False)

    variables = model_state.variables(model)
    names = [type(model.optimizer).__name__, *sorted(variables)]
    names += [variable.path for variable in model.trainable_variables]
    config = model.config.to_dict() if hasattr(model, "config") else {}
    shaping = {f"the model's {n}": v for n, v in config.items() if n not in _CONFIG_METADATA}
    # As it is typed: "auto" on another device is the same run.
    shaping |= {"PRECISION": settings.get("PRECISION")}
    pool = getattr(model, "pool", None)
    shaping |= {
        "the pooling": _checksum(getattr(pool, "__func__", pool))
        if user_code.is_users(pool)
        else None
    }
    shaping |= {name: _plain(value) for name, value in recipe.items()}
    structure = fingerprints.of_values("", names).checksum
    stage = Stage(steps, structure, _as_json(_compiled(model, steps)), _as_json(shaping))

    shapes = {path: tuple(v.shape) for path, v in model_state.changing(model).items()}
    scoring = user_code.checksum(evaluate)
    return Description(entries, shapes, [stage], stored_settings(settings), scoring)


def stored_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that are plain values or lists of those, without credentials."""

    def is_plain(value: Any) -> bool:
        items = value if isinstance(value, list) else [value]
        return all(isinstance(item, bool | int | float | str | None) for item in items)

    plain = {name: value for name, value in settings.items() if is_plain(value)}
    plain.pop("INSTALL_FROM", None)
    return credentials.redact_all(plain)


def bearing_on_results(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters without those that say where a run goes, and on which machine."""
    kept = ("STEPS", "SEED")
    return {name: v for name, v in settings.items() if name in kept or name not in _LOGISTICS}


def inherit_clipping(
    model: Model, asked: Description, stored: Sequence[Description | None], trained: Sequence[Stage]
) -> bool:
    """Have a later stage whose optimizer states no clipping keep the run's. Return if it did.

    Args:
        stored: If the stage is one of these runs' later ones, it clips as it did there.
        trained: The stages that it follows.
    """
    optimizer, (stage,) = model.optimizer, asked.stages
    is_stated = any(getattr(optimizer, way) is not None for way in WAYS_TO_CLIP)
    if is_stated or getattr(optimizer, "states_clipping", False):
        return False
    unclipped = replace(stage, compiled={n: v for n, v in stage.compiled.items() if n != CLIPPING})
    later = [other for run in stored if run for other in run.stages[1:] if other.is_like(unclipped)]
    sources = [*later, *trained[-1:]]
    limits = sources[0].compiled.get(CLIPPING, {}) if sources else {}
    for way, limit in limits.items():
        print(f"This stage keeps the clipping of the one before it: {way}={limit}.")
        setattr(optimizer, way, limit)
        model.check_optimizer()
    return bool(limits)


def check_fit_for_new_run(must_match: Mapping[str, Any], reasons: Sequence[str]) -> None:
    """Refuse to start afresh on data that was read to suit an earlier release's run."""
    if any(getattr(value, "is_inherited", False) for value in must_match.values()):
        raise InputError(
            f"This is a new run ({'; '.join(reasons) or 'there is no checkpoint'}), but its labels "
            "were made as release 0.1 made them for the stored one. Set RESTART=True, and run all "
            "cells."
        )


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Say which of the values that both have differ."""
    said = []
    for name in (name for name in now if name in then and not _is_same(name, then, now)):
        old, new = repr(then[name]), repr(now[name])
        is_readable = max(len(old), len(new)) <= 60 and "checksum" not in old + new
        said.append(f"{name} was {old} and is now {new}" if is_readable else f"{name} differs")
    return said


def _is_same(name: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    old, new = then[name], now[name]
    if name == PEAK:  # It is sampled, at steps that depend on the run's length.
        return math.isclose(old, new, rel_tol=0.02)
    if name == SCHEDULE:  # Each kind of device rounds it in its own way.
        pairs = zip(old, new, strict=True)
        return all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-5 * max(old)) for a, b in pairs)
    return bool(old == new)


def _compiled(model: Model, steps: int) -> dict[str, Any]:
    optimizer, schedule = model.optimizer, rates.of(model.optimizer, steps)
    config = keras_internals.optimizer_config(optimizer)
    described = {f"the optimizer's {n}": v for n, v in config.items() if n not in WAYS_TO_CLIP}
    decayed = [variable.path for variable in keras_internals.decayed_variables(optimizer)]
    loss = model.custom_loss or model.unweighted_losses
    is_own_loss = model.custom_loss is None and not user_code.is_users(loss)
    return described | {
        "the optimizer's code": _plain(optimizer) if user_code.is_users(optimizer) else None,
        "the set of decayed weights": _checksum(decayed),
        "the rate of some weights": _checksum(getattr(optimizer, "rate_factors", {})),
        CLIPPING: {way: limit for way in WAYS_TO_CLIP if (limit := getattr(optimizer, way))},
        PEAK: float(f"{schedule.peak:.6g}"),
        "whether the rate is constant": schedule.is_constant,
        SCHEDULE: schedule.samples,
        "the loss": None if is_own_loss else _plain(loss),
    }


def _entries(values: Mapping[str, Any], *, is_data: bool) -> dict[str, dict[str, Any]]:
    """Return each part of an identity as it is `shown` and as it is `compared`."""
    entries = {}
    for name, value in values.items():
        entry = {"shown": credentials.redact(str(value)), "is_data": is_data}
        if isinstance(value, fingerprints.Fingerprint):
            origin = value.origin and value.origin._asdict()
            entries[name] = entry | {"compared": value.checksum, "origin": origin}
            entries |= _entries(value.details, is_data=is_data)
        else:
            entries[name] = entry | {"compared": _as_json(value)}
    return entries


def _plain(value: Any) -> Any:
    return value if isinstance(value, bool | int | float | str | None) else _checksum(value)


def _checksum(value: Any) -> str:
    return f"checksum {user_code.checksum(value)}"


def _as_json(value: Any) -> Any:
    """Return `value` as it will come back from a checkpoint, where a tuple is a list."""
    return json.loads(json.dumps(value, default=_checksum))
