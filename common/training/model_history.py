"""Remember what the runs in this process have done to each model, for the next run on it."""

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from common import progress
from common.errors import InputError
from common.models import keras_internals
from common.runtime import processes
from common.training import checkpoint_format, model_state
from common.training.description import Description, Stage
from common.training.model_state import BEST, MODEL, OPTIMIZER
from common.training.trainer_state import TrainerState


@dataclass
class ModelHistory:
    """One model's past. It holds only arrays on the host, so it keeps no model alive.

    Attributes:
        first_weights: As they were before any run. It is the host's one copy of frozen weights.
        first_cells: Where it was compiled for its first stage. Compiling it elsewhere adds one.
        stages: Those that it has been through, as far as a checkpoint has them.
        folder: That of its latest run. None while it still has its first weights.
        latest: The stage that it was last made ready for, and so what its step was compiled for.
        compile_calls: How often it had been compiled by then.
    """

    first_weights: model_state.Arrays
    first_cells: set[Hashable]
    identity: Mapping[str, Any] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)
    latest: Stage | None = None
    compile_calls: int = 0
    state: TrainerState = field(default_factory=TrainerState)
    folder: Path | None = None

    @property
    def best_weights(self) -> model_state.Arrays:
        """Every weight of the best model: those that have trained, and the others."""
        return self.first_weights | self.state.best_weights

    def stages_before(self, model: keras.Model, asked: Description) -> list[Stage]:
        """Return its stages if the user has since compiled it in a new cell, or unfrozen it."""
        if not self.stages or self.identity != asked.identity:
            return []
        is_new_cell = model.compiled_in[-1] not in self.first_cells
        is_recompiled = len(model.compiled_in) > self.compile_calls
        is_unfrozen = not is_recompiled and not self.stages[-1].fits(asked.stages[0])
        return self.stages if is_new_cell or is_unfrozen else []

    def note(self, model: keras.Model, asked: Description, folder: Path) -> None:
        """Remember that a run begins, and drop a step that was compiled for other settings."""
        if self.latest != asked.stages[0]:
            model.compiled_step = None
        self.latest, self.compile_calls = asked.stages[0], len(model.compiled_in)
        self.identity, self.folder = asked.identity, folder.resolve()

    def start_again(self, model: keras.Model) -> None:
        """Put the model back as it was built."""
        if self.folder:
            print("The model starts again from the weights that it was built with.")
            model_state.put(model, self.first_weights)
        self.first_cells.add(model.compiled_in[-1])
        self.stages, self.state = [], TrainerState()

    def load(self, model: keras.Model, stored: Description, *, with_optimizer: bool) -> None:
        """Put the model where a checkpoint has it."""
        with progress.waiting("Reading the checkpoint"):
            arrays, stored_state = processes.from_leader(
                lambda: checkpoint_format.read(stored.path)
            )
        present, best = (model_state.group(arrays, each) for each in (MODEL, BEST))
        model.fixed = model.fixed.difference(present)  # A later stage may have trained them.
        # Since its last run, it may have been given other values for the frozen weights too.
        model_state.put(model, self.first_weights | present if self.folder else present)
        if with_optimizer:
            moments = {name: array for name, array in arrays.items() if name.startswith(OPTIMIZER)}
            named = model_state.variables(model)
            if moments.keys() != {name for name in named if name.startswith(OPTIMIZER)}:
                raise InputError(
                    f"The run in {stored.path} has another kind of optimizer, or trains other "
                    "weights. Change that back, or set RESTART=True and no RESUME_FROM."
                )
            model_state.restore(named, moments)
        if stored_state["best"] and not best:  # The best weights are the present ones.
            best = {path: present[path] for path in model_state.changing_weights(model)}
        self.stages = stored.stages
        self.state = TrainerState.from_json(stored.step, stored_state, best)

    def recover(self, model: keras.Model) -> None:
        """If a step failed after it had used up the model's arrays, put the best weights back."""
        if lost := keras_internals.lost_variables(model):
            for variable in lost:
                variable.assign(np.zeros(variable.shape, variable.dtype))
            model_state.put(model, self.best_weights)


_histories: weakref.WeakKeyDictionary[keras.Model, ModelHistory] = weakref.WeakKeyDictionary()


def of(model: keras.Model) -> ModelHistory:
    """Return a model's past. If it has none, its present weights are the first ones."""
    if model not in _histories:
        weights = model_state.copy(model_state.by_path(model.variables))
        _histories[model] = ModelHistory(weights, set(model.compiled_in))
    return _histories[model]
