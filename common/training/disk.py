"""Keep a run within its disk, and never delete its only whole checkpoint to make room."""

import itertools
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import keras
import safetensors

from common import hub, outputs, paths, runtime
from common.errors import InputError
from common.files import kaggle_mounts
from common.runtime import compilation_cache, hardware
from common.training import checkpoint_format, divergence, model_state

MAX_KEPT = 3


class Sizes(NamedTuple):
    """The most bytes that a run's files take."""

    checkpoint: int
    compact: int
    export: int

    @classmethod
    def of(cls, model: keras.Model) -> Self:
        """Return those of a compiled model. A checkpoint may hold the best weights too."""
        named = model_state.variables(model)
        best = model_state.size(list(model_state.changing_weights(model).values()))
        factored = [
            variable
            for name, variable in named.items()
            if name.startswith(model_state.OPTIMIZER) and variable.ndim > 1
        ]
        whole = model_state.size(list(named.values())) + best
        vectors = sum(4 * (math.prod(v.shape[:-1]) + v.shape[-1]) for v in factored)
        compact = whole - model_state.size(factored) + vectors
        return cls(whole, compact, model_state.size(model.weights))

    def needed(self, checkpoint: int) -> int:
        """Return the room for a checkpoint and the export, while either is being replaced."""
        return checkpoint + self.export + max(checkpoint, self.export)


class CheckpointFolder:
    """Writes one run's checkpoints, and drops the older ones.

    Args:
        gigabytes: The budget. The latest whole checkpoint stays regardless.

    Attributes:
        latest: The latest one that is known to be whole.
    """

    def __init__(self, folder: Path, gigabytes: float, sizes: Sizes) -> None:
        self._folder, self._budget, self._sizes = (
            folder / outputs.CHECKPOINTS,
            gigabytes * 1e9,
            sizes,
        )
        self.latest: Path | None = None

    def write(self, arrays: model_state.Arrays, state: Mapping[str, Any]) -> None:
        """Add a checkpoint. It is compact unless an exact one fits, and leaves room for another."""
        path = self._folder / checkpoint_format.name(state["step"])
        size = sum(array.nbytes for array in arrays.values())
        kept = min(MAX_KEPT, int(self._budget // self._sizes.checkpoint))
        reserve = max(self._sizes.compact, self._sizes.export)
        if not (self._folder.parent / "model").exists():
            reserve += self._sizes.export
        # Making room comes first, so that the folder is within its budget at every moment.
        self._prune(kept - 1 if free_bytes(self._folder.parent) >= size + reserve else 1)
        free, replaced = free_bytes(self._folder.parent), _bytes_in(self.latest)
        fits = size <= free and size + reserve <= free + replaced
        for is_exact in (True, True, False) if fits else (False,):
            try:
                content = arrays if is_exact else checkpoint_format.compact(arrays)
                checkpoint_format.write(path, content, state)
                break
            except (safetensors.SafetensorError, OSError, InputError) as error:
                failure = str(error).removeprefix(f"{path} cannot be written: ").partition(". ")[0]
                self._prune(1)
        else:
            last = f"{self.latest} is intact" if self.latest else "None of this run's is lost"
            raise InputError(
                f"{path} ({size / 1e9:.1f} GB) cannot be written: {failure}. {last}. Make room, or "
                "set OUTPUT_DIR to a larger disk and RESUME_FROM to this one, and run again."
            )
        self.latest = path
        self._prune(kept if free_bytes(self._folder.parent) >= reserve else 1)

    def _prune(self, count: int) -> None:
        """Keep the latest and those just before it, `count` in all. Later ones are damaged."""
        stored = checkpoints_in(self._folder.parent)[::-1]
        whole = [path for path in stored if self.latest and path <= self.latest]
        half_written = [*self._folder.glob(".step-*"), *self._folder.glob(".tmp*")]
        for path in {*stored, *half_written}.difference(whole[: max(count, 1)]):
            outputs.remove(path)


def checkpoints_in(folder: Path) -> list[Path]:
    """Return the checkpoints of the run in `folder`, in order."""
    return sorted(folder.glob(f"{outputs.CHECKPOINTS}/{hub.CHECKPOINT_PATTERN}"))


def plan(folder: Path, sizes: Sizes, *, is_new: bool, exports: int = 1) -> bool:
    """Refuse a run that its disk cannot hold, and return whether a compilation cache fits too.

    Args:
        is_new: The run that is in the folder will keep its model and its last checkpoint.
        exports: How many models it will write.
    """
    stored = checkpoints_in(folder)
    reusable = [*(stored[:-1] if is_new else stored), paths.run_of(folder) / outputs.COMPILED]
    room = free_bytes(folder) + sum(map(_bytes_in, reusable))
    if not is_new:
        room += min(_bytes_in(folder / "model"), sizes.export)
    exact, least = (sizes.needed(each) + (exports - 1) * sizes.export for each in sizes[:2])
    if stored and not is_new:  # The next one has to fit beside the one that is there.
        least += max(_bytes_in(stored[-1]) - sizes.compact, 0)
    if room >= exact:
        return room >= exact + compilation_cache.MAX_BYTES

    limit = " of Kaggle's 20 GB of output" if _is_kaggle_output(folder) else ""
    problem = (
        f"Two checkpoints of {sizes.checkpoint / 1e9:.2g} GB and the exported model need "
        f"{exact / 1e9:.3g} GB, and {folder} has room for {room / 1e9:.3g} GB{limit}."
    )
    earlier = sorted(paths.run_of(folder).glob(f"{paths.PREVIOUS}/*"))
    if is_new and stored:
        earlier += [folder / outputs.CHECKPOINTS]
    listed = ", ".join(f"{path} ({_bytes_in(path) / 1e9:.2g} GB)" for path in earlier)
    advice = (
        f"To make room, delete what you no longer need of earlier runs: {listed}. "
        if listed
        else ""
    )
    if room < least:
        raise InputError(
            f"{problem} Even compact ones need {least / 1e9:.3g} GB. {advice}Set OUTPUT_DIR to a "
            "larger disk, or LORA_RANK, with which checkpoints are far smaller."
        )
    print(
        f"{problem} So those that do not fit are compact: they have the weights and the history, "
        f"and an estimate of the optimizer's state. {advice}".strip()
    )
    return False


def place_cache(folder: Path, earlier: Path | None, has_room: bool) -> None:
    """Keep a TPU's programs in a run's folder, or give them up for the sake of its checkpoints.

    Args:
        earlier: The folder of the run that this one goes on from.
    """
    cache, machine = paths.run_of(folder) / outputs.COMPILED, runtime.active
    is_tpu = machine and (machine.backend, machine.accelerator) == ("jax", "tpu")
    if not has_room:
        outputs.remove(cache)
    if is_tpu and has_room:
        source = paths.run_of(earlier) / outputs.COMPILED if earlier else None
        compilation_cache.use_output_folder(cache, source)
    elif is_tpu:
        compilation_cache.use_local()


def discard(folder: Path, names: Sequence[str], reasons: Sequence[str] = ()) -> None:
    """Move a run to `previous/`, and say why. Of its checkpoints, the last whole one is kept."""
    if reasons:
        print(f"This is a new run, and not the one in {folder}: {'; '.join(reasons)}.")
    if not (moved := outputs.move_aside(folder, [n for n in names if n != outputs.COMPILED])):
        return
    for checkpoints in moved.rglob(outputs.CHECKPOINTS):
        stored = checkpoints_in(checkpoints.parent)[::-1]
        from_whole = itertools.dropwhile(_is_damaged, stored if stored[1:] else [])
        for path in [*itertools.islice(from_whole, 1, None), *checkpoints.glob(".step-*")]:
            outputs.remove(path)


def discard_diverged(folder: Path) -> None:
    """Move aside the checkpoints that the loss had run away from before it overflowed."""
    stored = checkpoints_in(folder)
    if wrecked := stored[len(divergence.sound(stored)) :]:
        print(f"The last run diverged. Its checkpoints from {wrecked[0].name} on are not used.")
        discard(folder, [str(path.relative_to(folder)) for path in wrecked])


def free_bytes(folder: Path) -> int:
    """Return what may still be written to `folder`."""
    free = shutil.disk_usage(folder).free
    if _is_kaggle_output(folder):
        return min(free, kaggle_mounts.OUTPUT_BYTES - _bytes_in(kaggle_mounts.WORKING))
    return free


def _is_kaggle_output(folder: Path) -> bool:
    return hardware.host() == "kaggle" and folder.resolve().is_relative_to(kaggle_mounts.WORKING)


def _bytes_in(path: Path | None) -> int:
    paths = [path, *path.rglob("*")] if path else []
    return sum(each.stat().st_size for each in paths if each.is_file())


def _is_damaged(path: Path) -> bool:
    try:
        checkpoint_format.describe(path)
    except InputError:
        return True
    return False
