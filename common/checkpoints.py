"""Store a run's whole state, so that it can go on exactly where it stopped.

A checkpoint is one safetensors file, which holds only numbers and takes its name only once
it is whole. Its tensor `state` is JSON; the others are the variables.
"""

import contextlib
import json
import math
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from common import hub, outputs, parameters, paths, progress, runtime
from common.errors import InputError
from common.files import claims, detour, divergence, fold_runs, json_files
from common.files.fingerprints import Fingerprint
from common.runtime import compilation_cache, processes, rules

__all__ = ["Store", "check_places"]

FORMAT_VERSION = 1
MAX_KEPT = 3
_PATTERN = hub.CHECKPOINT_PATTERN
_UNREADABLE = safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError
# These are about where and how long a run goes, so changing them deserves no remark.
_UNREMARKED = ("OUTPUT_DIR", "RESUME_FROM", "MAX_HOURS", "STEPS", "EPOCHS", "MODEL")

State = dict[str, Any]  # All of a checkpoint but its variables.


class Checkpoint(NamedTuple):
    """The variables by name, and whatever else the run has to remember, as JSON values."""

    step: int
    arrays: dict[str, np.ndarray]
    progress: dict[str, Any]


class Store:
    """The checkpoints of one run, in `folder/checkpoints`.

    Args:
        must_match: By parameter, what a run cannot change and still be the same run.
        settings: Every parameter. A resumed run says which of the others have changed.
        every: The steps between checkpoints. 0 leaves that to the tracker.
        gigabytes: The budget for the folder. The last good checkpoint stays regardless.
        resume_from: An earlier output, its `checkpoints` folder, or one checkpoint. It is
            only read.
    """

    def __init__(
        self,
        folder: Path,
        must_match: Mapping[str, Any],
        settings: Mapping[str, Any] | None = None,
        *,
        every: int = 0,
        gigabytes: float = 12,
        resume_from: paths.PathLike = "",
    ) -> None:
        self.folder, self.every = folder / outputs.CHECKPOINTS, every
        self._budget, self._resume_from = gigabytes * 1e9, resume_from
        self._identity = {
            name: {"shown": str(value), "compared": _comparable(value)}
            for name, value in must_match.items()
        }
        self._settings = {
            name: value
            for name, value in (settings or {}).items()
            if isinstance(value, bool | int | float | str) and name not in _UNREMARKED
        }
        self._good: Path | None = None  # The latest in this folder that is known to be whole.
        self._export_bytes, self._is_tight = 0, False

    def load(self) -> Checkpoint | None:
        """Return the latest whole checkpoint, if there are any and they are of this run."""
        with progress.waiting("Reading the checkpoint"):
            return processes.from_leader(self._load)

    def peek(self) -> tuple[State | None, State | None]:
        """Return the state of the latest checkpoint in the folder, and of that in `resume_from`.

        No variable is read. The second must be of this run, and `differences` judges the first.
        """

        def read() -> tuple[State | None, State | None]:
            self._finish_detour()
            files = _earlier(self._resume_from)
            if (earlier := _latest_state(files)) and self.differences(earlier):
                self._compare(files[-1], earlier)
            return _latest_state(_sound(sorted(self.folder.glob(_PATTERN)))), earlier

        return processes.from_leader(read)

    def spare_latest(self) -> None:
        """For a run that goes on without `load`: keep the latest until a later one is whole."""
        self._good = max(self.folder.glob(_PATTERN), default=None)

    def differences(self, state: State) -> list[str]:
        """Say what of `must_match` a checkpoint with this state does not match."""
        then, now = state["identity"], self._identity
        return [
            f"{name} was {then[name]['shown']} and is now {now[name]['shown']}"
            for name in now
            if name in then and not _is_same(name, then[name], now[name])
        ]

    def save(self, checkpoint: Checkpoint, *, again: bool = False) -> None:
        """Add a checkpoint, and drop the oldest ones that exceed the budget.

        Args:
            again: Write it even if its step has one.
        """
        processes.from_leader(lambda: self.write(checkpoint, again=again))

    def check_room(self, size: int, export_bytes: int = 0) -> None:
        """Refuse to start a run that the disk cannot hold.

        Args:
            size: A checkpoint's bytes. There are two while one replaces the other. With room
                for only one, the new one waits in a temporary folder.
            export_bytes: Those of `model/`.
        """
        self._export_bytes, folder = export_bytes, self.folder.parent

        def check() -> bool:
            replaced = [*self._droppable(), *filter(None, [self._good])]
            replaced += folder.glob("model/model.safetensors")
            reused = sum(path.stat().st_size for path in replaced)
            free, least = detour.free_bytes(folder) + reused, size + export_bytes
            if least + size <= free:
                return False
            limit = " of Kaggle's 20 GB of output" * detour.is_kaggle_output(folder)
            problem = (
                f"This run needs {(least + size) / 1e9:.2g} GB, for two checkpoints of "
                f"{size / 1e9:.2g} GB and the exported model, and {folder} has room for "
                f"{free / 1e9:.2g} GB{limit}."
            )
            if least > free or size > detour.spare_bytes(folder, least - reused):
                raise InputError(
                    f"{problem} Make room, as by deleting {claims.PREVIOUS}/ there, or set "
                    "OUTPUT_DIR to a larger disk. With LORA_RANK, checkpoints are far smaller."
                )
            print(
                f"{problem} So it keeps only the latest checkpoint there: each new one waits in "
                f"{detour.place(self.folder)} while the old one is deleted. Write nothing else "
                "large beside OUTPUT_DIR, and let the run stop itself, by MAX_HOURS or the stop "
                "button. A session that is ended in the middle of a save can lose both."
            )
            return True

        self._is_tight = processes.from_leader(check)

    def make_room_for_export(self) -> None:
        """Delete the exported weights that are about to be replaced, if only then the new fit."""
        old = self.folder.parent / "model/model.safetensors"
        free = detour.free_bytes(self.folder.parent)
        if old.is_file() and free < self._export_bytes <= free + old.stat().st_size:
            outputs.remove(old)

    def _finish_detour(self) -> None:
        if waiting := detour.stranded(self.folder):
            self._fetch(waiting)

    def _fetch(self, waiting: Path) -> None:
        self._good = None
        self._prune(0)
        with outputs.replacing(self.folder / waiting.name) as partial:
            shutil.copyfile(waiting, partial)
        shutil.rmtree(waiting.parent)

    def _load(self) -> Checkpoint | None:
        self._finish_detour()
        earlier = _earlier(self._resume_from)
        machine = runtime.active
        if machine and (machine.backend, machine.accelerator) == ("jax", "tpu"):
            source = claims.run_of(earlier[0].parent.parent) / outputs.COMPILED if earlier else None
            target = claims.run_of(self.folder.parent) / outputs.COMPILED
            compilation_cache.use_output_folder(target, source)
        own = self._without_wrecked(sorted(self.folder.glob(_PATTERN)))
        self._good, latest = self._latest(own)
        later = [path for path in earlier if self._good is None or path.name > self._good.name]
        path, other = self._latest(later)
        if other or latest:
            print(f"Resuming after step {(other or latest).step}, from {path or self._good}.")
        elif own or earlier:
            raise InputError(
                f"Every checkpoint in {(own or earlier)[0].parent} is damaged. Copy them again, or "
                "to start afresh, set another OUTPUT_DIR and no RESUME_FROM."
            )
        return other or latest

    def _without_wrecked(self, own: list[Path]) -> list[Path]:
        """Move aside the checkpoints that the loss had run away from before it overflowed."""
        if (sound := _sound(own)) == own:
            return own
        if sound:
            print(f"The last run diverged. {sound[-1].name} is from before its loss began to rise.")
            names = [f"{outputs.CHECKPOINTS}/{path.name}" for path in own if path not in sound]
        else:
            print("The last run diverged, and had done so by its checkpoints, so none is used.")
            names = [name for name in outputs.TRAINING_OUTPUTS if name != outputs.COMPILED]
        outputs.move_aside(self.folder.parent, names)
        return sound

    def _latest(self, files: list[Path]) -> tuple[Path | None, Any]:
        for path in reversed(files):
            try:
                arrays, state = _read(path)
            except InputError:
                raise
            except _UNREADABLE as error:
                print(f"{path} is damaged ({str(error)[:80]}), so it is passed over.")
                continue
            self._compare(path, state)
            return path, Checkpoint(state["step"], arrays, state["progress"])
        return None, None

    def _compare(self, path: Path, state: dict[str, Any]) -> None:
        changes = [
            f"{name} from {state['settings'][name]!r} to {value!r}"
            for name, value in self._settings.items()
            if name not in self._identity and state["settings"].get(name, value) != value
        ]
        note = f"Changed since the checkpoint: {', '.join(changes)}." if changes else ""
        if differences := self.differences(state):
            raise InputError(
                f"{path} is of a different run: {'; '.join(differences)}. Change that back, or to "
                f"start afresh, set another OUTPUT_DIR and no RESUME_FROM. {note}".strip()
            )
        if note:
            print(note)
        if state.get("rules", 1) != rules.version:
            print(
                f"WARNING: {path} began under other rules for labels, token ids and the order of "
                "text rows. Call checkpoints.check_places before the data is read, to keep them."
            )

    def write(self, checkpoint: Checkpoint, *, again: bool = False) -> None:
        """Write a checkpoint from this process alone, which `save` has the first one do."""
        path = self.folder / f"step-{checkpoint.step:09d}.safetensors"
        if path == self._good and not again:
            return
        state = {"step": checkpoint.step, "progress": checkpoint.progress}
        state |= {"identity": self._identity, "settings": self._settings, "rules": rules.version}
        tensors = {
            **checkpoint.arrays,
            "state": np.frombuffer(json.dumps(state).encode(), np.uint8),
        }
        if self._is_tight:
            outputs.remove(elsewhere := detour.place(self.folder))
            elsewhere.mkdir(mode=0o700)
            self.folder.mkdir(exist_ok=True)
            _write(elsewhere / path.name, tensors)
            self._fetch(elsewhere / path.name)
            self._good = path
            return
        size = sum(tensor.nbytes for tensor in tensors.values())
        kept = min(MAX_KEPT, int(self._budget // size))
        # Making room comes first, so that the folder is within its budget at every moment.
        for room in (kept - 1, 1):
            self._prune(room)
            try:
                _write(path, tensors)
                break
            except (safetensors.SafetensorError, OSError, InputError) as error:
                failure = str(error).removeprefix(f"{path} cannot be written: ").partition(". ")[0]
        else:
            last = f"{self._good} is intact" if self._good else "None of this run's is lost"
            raise InputError(
                f"{path} ({size / 1e9:.1f} GB) cannot be written: {failure}. {last}. Make room, or "
                "set OUTPUT_DIR to a larger disk and RESUME_FROM to this one, and run again."
            )
        self._good = path
        self._prune(kept)
        if shutil.disk_usage(self.folder).free < self._export_bytes:
            self._prune(1)

    def _droppable(self) -> list[Path]:
        """Return all but the good one, with what a kill left half written."""
        found = [
            *self.folder.glob(".step-*"),
            *self.folder.glob(".tmp*"),
            *sorted(self.folder.glob(_PATTERN)),
        ]
        return [path for path in found if path != self._good]

    def _prune(self, count: int) -> None:
        """Keep the good one and those just before it, `count` in all. Later ones are damaged."""
        droppable = self._droppable()
        older = [path for path in droppable if self._good and "step" < path.name < self._good.name]
        spared = older[::-1][: max(count - 1, 0)]
        for path in droppable:
            if path not in spared:
                outputs.remove(path)


def check_places(
    output_dir: paths.PathLike,
    resume_from: paths.PathLike,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Refuse a mistaken or busy `OUTPUT_DIR`, or a mistaken `RESUME_FROM`.

    Call it before reading any data, which then follows the rules of the checkpoint to go on from.

    Args:
        settings: The notebook's parameters, which may show that `runs.Run` will start afresh.
    """
    folder = outputs.place(output_dir)

    def find_rules() -> int:
        if (folder / claims.LOCK).exists():
            claims.lock(folder)
        if settings and settings.get("FOLDS", 1) > 1:  # No release with older rules had folds.
            earlier_folds(resume_from)
            return rules.LATEST
        own = _sound(sorted(folder.glob(f"{outputs.CHECKPOINTS}/{_PATTERN}")))
        if settings and (state := _latest_state(own)) and _gives_way(state, settings):
            own = []
        state = _latest_state(sorted([*own, *_earlier(resume_from)], key=lambda path: path.name))
        return state.get("rules", 1) if state else rules.LATEST

    rules.use(processes.from_leader(find_rules))
    if rules.are_first():
        print(
            "This run goes on from a checkpoint of release 0.1, so it keeps that release's labels "
            "and token ids. For today's corrections, start afresh in another OUTPUT_DIR."
        )


def earlier_folds(resume_from: paths.PathLike) -> Path | None:
    """Return the `folds` folder of the cross-validation that `RESUME_FROM` names, if it is set."""
    if not str(resume_from):
        return None
    first, *more = paths.matches(resume_from, "RESUME_FROM")
    if more or not (found := fold_runs.find(first, "RESUME_FROM", _PATTERN)):
        raise InputError(
            f"RESUME_FROM={str(resume_from)!r} is not one run that had FOLDS. Set it to such a "
            "run's OUTPUT_DIR, or clear it."
        )
    return found


def read_model(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any], dict[str, Any]]:
    """Return a checkpoint's model variables by path, and its run's identity and parameters.

    The identity's `MODEL` is as it is shown, since that has both its name and its checksum.
    """
    try:
        arrays, state = _read(path)
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(
            f"{path} is damaged ({str(error)[:80]}). Copy it again, or choose another MODEL."
        ) from None
    own = {name[6:]: array for name, array in arrays.items() if name.startswith("model/")}
    identity = {
        name: each["shown" if name == "MODEL" else "compared"]
        for name, each in state["identity"].items()
    }
    return own, identity, state["settings"]


def _gives_way(state: State, settings: Mapping[str, Any]) -> bool:
    """Return whether the parameters alone show that a checkpoint of older rules is not wanted."""
    if state.get("rules", 1) == rules.LATEST:
        return False
    then = state["settings"]
    changed = {name for name in then if settings.get(name, then[name]) != then[name]}
    steps = math.inf if settings["EPOCHS"] else settings["STEPS"]
    if changed & {"BATCH_SIZE", "SEED"} or 0 < steps < state["step"]:
        return True
    if isinstance(settings["MODEL"], list) or hub.members(settings["MODEL"])[1:]:
        return True  # Several models only predict.
    if steps == state["step"] and changed.intersection(parameters.SHAPING):
        return True
    model = _comparable(hub.fingerprint(settings["MODEL"], pretrained=settings["PRETRAINED"]))
    return state["identity"].get("MODEL", {}).get("compared", model) != model


def _earlier(resume_from: paths.PathLike) -> list[Path]:
    """Return the checkpoints that `RESUME_FROM` names. If it is set, there must be some."""
    if not str(resume_from):
        return []
    found: list[Path] = []
    for match in (named := paths.matches(resume_from, "RESUME_FROM")):
        # An attached notebook's output holds its OUTPUT_DIR a few folders down.
        found += [match] if match.is_file() else paths.nearest(match, _PATTERN)
    if len(folders := sorted({path.parent for path in found})) > 1:
        raise InputError(
            f"RESUME_FROM={str(resume_from)!r} holds several runs, such as {folders[0]} and "
            f"{folders[1]}. Set it to one."
        )
    if not found:
        raise InputError(
            f"RESUME_FROM={str(resume_from)!r} holds no checkpoint. Set it to the OUTPUT_DIR of "
            "an earlier run. To start a new run from an exported model, set MODEL."
        )
    if not (sound := found if len(found) == 1 and found[0] in named else _sound(found)):
        raise InputError(
            f"The run in RESUME_FROM={str(resume_from)!r} had diverged by its checkpoints. Clear "
            "RESUME_FROM to start afresh, or set it to one checkpoint's file to use that anyway."
        )
    return sound


def _sound(files: list[Path]) -> list[Path]:
    """Return those of one run's checkpoints that are fit to go on from."""
    losses = divergence.losses_if_diverged(files[0].parent.parent) if files else None
    if losses is None:
        return files
    last = max((p for p in files if divergence.was_sound(losses, int(p.stem[5:]))), default=None)
    return [path for path in files if last and path <= last]


def _latest_state(files: list[Path]) -> State | None:
    """Return the state of the last of these checkpoints whose state can be read."""
    for path in reversed(files):
        with contextlib.suppress(*_UNREADABLE), safetensors.safe_open(path, "numpy") as file:
            if int(file.metadata()[hub.FORMAT_KEY]) > FORMAT_VERSION:
                return None  # Loading it says why.
            return dict(json_files.parse(file.get_tensor("state").tobytes()))
    return None


def _is_same(name: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    if rules.samples_are_remade and name in ("TRAIN_DATA", "VALID_DATA"):
        return then["shown"].partition(" (")[0] == now["shown"].partition(" (")[0]
    return then["compared"] == now["compared"]


def _comparable(value: Any) -> Any:
    """Return `value` as it will come back from a checkpoint, where a tuple is a list."""
    return value.checksum if isinstance(value, Fingerprint) else json.loads(json.dumps(value))


def _checksum(tensors: Mapping[str, np.ndarray]) -> str:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), checksum)
        checksum = zlib.crc32(tensor.ravel().view(np.uint8).data, checksum)
    return str(checksum)


def _write(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    # safetensors stores an array's memory as it lies, whatever its strides.
    tensors = {name: np.require(tensor, requirements="C") for name, tensor in tensors.items()}
    metadata = {hub.FORMAT_KEY: str(FORMAT_VERSION), "crc32": _checksum(tensors)}
    path.parent.mkdir(exist_ok=True)
    with outputs.replacing(path) as partial:
        safetensors.numpy.save_file(tensors, partial, metadata)


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        json_files.check_version(int(metadata[hub.FORMAT_KEY]), FORMAT_VERSION, path)
        tensors = {name: file.get_tensor(name) for name in list(file.keys())}
    if _checksum(tensors) != metadata["crc32"]:
        raise ValueError("its checksum is wrong")
    state = json_files.parse(tensors.pop("state").tobytes())
    return tensors, state
