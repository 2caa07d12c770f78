"""The Lyft steps, with a ResNet-18 that trains on one real scene and is scored on another."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.recipes import run, scores
from benchmarks.support import DATA
from common.motion import submission
from common.motion.lyft import metrics, scenes, tracks

TWO = DATA / "lyft/scenes/two_scenes.zarr"
SCORED = {"MIN_PAST": 0, "MIN_FUTURE": 10}
SMALL, LARGE = ({"RASTER_SIZE": size, "PIXEL_SIZE": 64 / size} for size in (64, 96))
TRAINING = {
    "TRAIN_DATA": DATA / "lyft/scenes/single_scene.zarr",
    "STEPS": 150,
    "EVALUATE_EVERY": 150,
}


def second_scene(raster: dict[str, Any] = SMALL) -> Path:
    """Make records of the second scene's agents, of the kind that the competition scores."""
    name = f"scene_{raster['RASTER_SIZE']}"
    return run("06", name, SCENES=TWO, PART=2, NUM_PARTS=2, **SCORED, **raster)


def trained(name: str = "scored", **values: Any) -> Path:
    """Train on the first scene."""
    return run("07", name, **{"VALID_DATA": second_scene(), **TRAINING, **SCORED, **values})


def selection() -> Any:
    """Train with the default rule, and with the competition's."""
    zarr = scenes.Zarr(TWO, "SCENES")
    past, future = np.concatenate(
        [tracks.run_lengths(zarr[number]) for number in range(len(zarr))]
    ).T
    counts = {
        "scored": int((future >= 10).sum()),
        "young": int(((future >= 10) & (past < 10)).sum()),
    }
    runs = trained("default_rule", MIN_PAST=10, MIN_FUTURE=1), trained()
    return counts, [scores(own, "examples", "nll", "constant_velocity_nll") for own in runs]


def chopping() -> Any:
    """Score one model on both scenes, whole and chopped."""
    given = {"MODEL": trained(), "VALID_DATA": TWO, "STEPS": 0}
    runs = (run("07", f"chopped_{n}", VALID_CHOP_FRAMES=n, **given) for n in (0, 100))
    return [scores(own, "examples", "nll") for own in runs]


def cutout() -> Any:
    """Train without it, also with another seed, and with it."""
    runs = trained(), trained("seed_1", SEED=1), trained("cutout", CUTOUT=0.5)
    return [scores(own, "nll") for own in runs]


def ensemble() -> Any:
    """Pool the three models of `cutout`."""
    members = [trained(), trained("seed_1", SEED=1), trained("cutout", CUTOUT=0.5)]
    return scores(run("07", "ensemble", MODEL=members, VALID_DATA=second_scene()), "nll")


def reduction() -> Any:
    """Score the submission of a model with eight modes, reduced in both ways."""
    eight = trained("eight", NUM_MODES=8, REDUCE_MODES="likeliest")
    given = {"MODEL": eight, "VALID_DATA": second_scene(), "STEPS": 0}
    fitted = run("07", "eight_fitted", REDUCE_MODES="mixture", **given)
    return {own.name: _nll(own) for own in (eight, fitted)}


def resizing() -> Any:
    """Go on for 50 steps at the same size, and at a finer one."""
    given = {"MODEL": trained(), "STEPS": 50, "EVALUATE_EVERY": 50, "LEARNING_RATE": 3e-4}
    runs = trained("same", **given), trained("finer", VALID_DATA=second_scene(LARGE), **given)
    return [scores(own, "nll") for own in runs]


def _nll(folder: Path) -> float:
    said, scene = submission.read(folder / submission.NAME), scenes.Zarr(TWO, "SCENES")[1]
    rows = np.flatnonzero(tracks.run_lengths(scene)[:, 1] >= SCORED["MIN_FUTURE"]).tolist()
    positions, _, seen = map(
        np.array, zip(*(tracks.future(scene, row) for row in rows), strict=True)
    )
    poses = np.array([tracks.world_from_agent(scene, row) for row in rows])
    truth = tracks.to_world_axes(positions, poses)
    return round(metrics.score(said.offsets, said.weights, truth, seen)["nll"].mean(), 2)


STEPS = [selection, chopping, cutout, ensemble, reduction, resizing]
