"""Bring what releases 0.1 and 0.2 stored about a run into today's form, as it is read."""

import re
from collections.abc import Mapping
from typing import Any

from common.models.steps import WAYS_TO_CLIP
from common.training import description

# They described a run by these parameters, and not by what was built from them.
_TRAINING_PARAMETERS = (
    *("LEARNING_RATE", "NEW_HEAD_FACTOR", "SCHEDULE", "WARMUP_FRACTION", "WEIGHT_DECAY"),
    *("CLIP_NORM", "DROPOUT", "SPEC_AUGMENT", "AUGMENT_SPEED", "AUGMENT_GAIN_DB", "AUGMENT_NOISE"),
    *("PRECISION", "CUTOUT", "LANGUAGE", "AUGMENT_REVERB", "NOISE_DATA"),
)


def checkpoint(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `state` of a checkpoint of format version 1 as version 2 has it."""
    # Release 0.2 wrote `"rules": 1` when it went on with a run of 0.1.
    release = "0.1" if state.get("rules", 1) == 1 else "0.2"
    settings = description.stored_settings(state["settings"])
    identity = {name: _entry(entry) for name, entry in state["identity"].items()}
    if adapter := identity.pop("ADAPTER", {}).get("compared"):  # Empty meant a model's only one.
        identity["ADAPTER"] = {"shown": adapter, "compared": adapter.strip().lower()}
    if release == "0.1" and "VOCABULARY" in identity:
        # It took the blank that the model's files name, and put no delimiter after the last word.
        identity["the blank"] = {"shown": "as in the config", "compared": "as in the config"}
        identity["the closing delimiter"] = {"shown": "False", "compared": False}
    stages = state["progress"].get("stages") or [{"settings": dict(settings)}]
    settings.pop("MONITOR", None)  # It was stored as it was worked out, and not as it was typed.
    progress = {**state["progress"], "stages": [_stage(stage, settings) for stage in stages]}
    progress |= {"higher_is_better": {}, "seen_rows": 0}  # Scoring it again finds these.
    migrated = {"release": release, "identity": identity, "settings": settings, "scoring": None}
    return migrated | {"step": state["step"], "progress": progress}


def folds(content: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Return the run in a `folds.json` of format version 1 as version 2 has it.

    Args:
        rows: How many it trained on, or 0 if that is unknown.
    """
    stored = content["identity"]
    identity = {name: {"shown": str(value), "compared": value} for name, value in stored.items()}
    for name in ("MODEL", "TRAIN_DATA", "FOLDS"):
        identity[name] = {"shown": f"checksum {stored[name]}", "compared": int(stored[name], 16)}
    identity["TRAIN_DATA"]["origin"] = {"rows_used": rows}
    settings = {n: v for n, v in stored.items() if n in (*_TRAINING_PARAMETERS, "MONITOR")}
    stage = _stage({"settings": settings}, settings)
    stage["parameters"] = settings | {"LORA_RANK": stored.get("LORA_RANK", 0)}
    migrated = {"release": "0.2", "identity": identity, "settings": settings, "scoring": None}
    return migrated | {"step": 0, "progress": {"stages": [stage], "stale": []}, "shapes": {}}


def _entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    counted = re.match(r"([\d,]+) (rows|clips)\b.*\(checksum ", entry["shown"])
    return {**entry, "origin": counted and {"rows_used": int(counted[1].replace(",", ""))}}


def _stage(stage: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    # Neither release honoured a loss that was given to `compile`.
    compiled: dict[str, Any] = {"the loss": None}
    if config := dict(stage.get("optimizer") or {}):
        limits = {way: config.pop(way) for way in WAYS_TO_CLIP}
        compiled[description.CLIPPING] = {way: limit for way, limit in limits.items() if limit}
        compiled[description.PEAK] = config.pop("learning_rate")
        compiled |= {f"the optimizer's {name}": value for name, value in config.items()}
    values = {
        "CUTOUT": 0.0,
        "AUGMENT_REVERB": 0.0,
        "NOISE_DATA": [],
        **settings,
        **stage["settings"],
    }
    recipe = {"higher_is_better": False}  # They took a score of the user's own for an error.
    if "MONITOR" in values:
        recipe["the monitored score"] = values["MONITOR"]
    return {
        "steps": stage.get("steps", 0),
        "structure": stage.get("structure"),
        "compiled": compiled,
        "recipe": recipe,
        "start": stage.get("start", 0),
        "ended_by_callback": stage.get("ended_by_callback"),
        "parameters": {name: values[name] for name in _TRAINING_PARAMETERS if name in values},
    }
