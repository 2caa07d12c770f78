"""Keep a cross-validation's folder: which run it holds, and which of its folds are finished."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

from common import hub, outputs, paths
from common.files import json_files
from common.hub import fold_runs
from common.training import checkpoint_format, disk, migration, resume
from common.training.description import Description
from common.training.resume import Action


def read(folds: Path, parameter: str = "OUTPUT_DIR") -> Description:
    """Return the run in a `folds` folder."""
    content = fold_runs.read(folds, parameter)
    if content["format_version"] == 1:
        content = migration.folds(content, _rows_trained_on(folds))
    shapes = {path: tuple(shape) for path, shape in content["shapes"].items()}
    return checkpoint_format.from_json(content, shapes, folds)


class FoldState:
    """The folds of the run that is `asked` for, under `folder`.

    Args:
        earlier: An earlier run's `folds`, from which the finished ones are copied. It is only read.
    """

    def __init__(self, folder: Path, count: int, asked: Description, earlier: Path | None) -> None:
        self._folder, self._folds = folder, folder / paths.FOLDS
        self._count, self._asked, self._earlier = count, asked, earlier
        self.finished: list[int] = []

    def begin(self, names: Sequence[str], *, restart: bool) -> None:
        """Go on with the run in the folder, or else move its outputs, called `names`, aside."""
        if self._earlier:
            earlier = self._as_finished(read(self._earlier, "RESUME_FROM"))
            if resume.decide_on_earlier(earlier, self._asked).is_corrected:
                print(resume.correction(earlier))
            self._asked = self._asked.going_on_from(earlier)
        has_own = (self._folds / fold_runs.NAME).exists()
        own = self._as_finished(read(self._folds)) if has_own else None
        decision = resume.decide(own, self._asked, restart=restart)
        if own and decision.action is not Action.NEW_RUN:
            self.finished = fold_runs.read(self._folds)["finished"]
            self._asked = self._asked.going_on_from(own)
            if decision.is_corrected:
                print(resume.correction(own))
        else:
            disk.discard(self._folder, names, decision.reasons)
        self._folds.mkdir(exist_ok=True)
        self._write()
        if self._earlier and self._earlier.resolve() != self._folds.resolve():
            for number in sorted({*fold_runs.read(self._earlier)["finished"]} - {*self.finished}):
                self._copy(self._earlier / str(number))
                self.finish(number)

    def resume_from(self, number: int) -> str:
        """Return the earlier run's folder for a fold, if that has a checkpoint to go on from."""
        folder = self._earlier / str(number) if self._earlier else None
        return str(folder) if folder and any(folder.glob(f"{outputs.CHECKPOINTS}/step-*")) else ""

    def finish(self, number: int) -> None:
        """Note a fold as finished, and free the disk of its checkpoints."""
        self.finished = sorted([*self.finished, number])
        self._write()

    def _as_finished(self, stored: Description) -> Description:
        """The folds must all be trained alike, so whatever would end a finished run ends theirs."""
        steps, shapes = self._asked.stages[0].steps, stored.shapes or self._asked.shapes
        return dataclasses.replace(stored, step=steps, shapes=shapes)

    def _write(self) -> None:
        checksums = {number: fold_runs.checksum(self._folds, number) for number in self.finished}
        content = checkpoint_format.as_json(self._asked, {"stale": []})
        content |= {"format_version": fold_runs.FORMAT_VERSION, "folds": self._count}
        content |= {"finished": self.finished, "checksums": checksums, "shapes": self._asked.shapes}
        outputs.write_json(self._folds / fold_runs.NAME, content)
        for number in self.finished:
            outputs.remove(self._folds / str(number) / outputs.CHECKPOINTS)

    def _copy(self, source: Path) -> None:
        print(f"Copying the finished fold {source.name} from {source}.")
        with outputs.replacing(self._folds / source.name) as partial:
            # `copytree` would make the copy as read-only as Kaggle's inputs are.
            for path in filter(Path.is_file, [*source.glob("*"), *source.glob("model/*")]):
                (target := partial / path.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)


def _rows_trained_on(folds: Path) -> int:
    """Return how many rows a run of format version 1 had, which only its results can tell."""
    if (scores := folds.with_name("metrics.json")).is_file():
        return json_files.read_object(scores).get("examples", 0)
    for path in folds.glob(f"*/{outputs.CHECKPOINTS}/{hub.CHECKPOINT_PATTERN}"):
        stored = checkpoint_format.describe(path, verify=False)
        return stored.identity["TRAIN_DATA"]["origin"]["rows_used"]
    return 0
