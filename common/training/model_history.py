"""Remember what the runs in this process have done to each model, for the next run on it."""

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from common import progress
from common.errors import InputError
from common.models import keras_internals
from common.runtime import processes
from common.training import checkpoint_format, model_state, resume
from common.training.description import Description, Stage
from common.training.model_state import BEST, MODEL, OPTIMIZER
from common.training.resume import Action, Decision
from common.training.trainer_state import TrainerState


@dataclass
class ModelHistory:
    """One model's past. It holds only arrays on the host, so it keeps no model alive.

    Attributes:
        first_weights: As they were before any run. It is the host's one copy of frozen weights.
        first_cells: Where it was compiled for its first stage. Compiling it elsewhere adds one.
        stages: Those that it has been through, as far as a checkpoint has them.
        folder: That of its latest run.
        is_used: Whether it may have other weights than its first.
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
    is_used: bool = False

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

    def must_discard(
        self, folder: Path, decision: Decision, own: Description | None, earlier: Description | None
    ) -> bool:
        """Return whether what lies in `folder` has to make way, given the decision about `own`."""
        is_ours = self.folder == folder.resolve()
        if decision.action is Action.NEW_RUN:
            # Passing over a finished stage of `earlier` exports a model, and saves no checkpoint.
            return bool(own or not (earlier and is_ours))
        return decision.action is Action.NEXT_STAGE and not is_ours

    def begin(
        self, model: keras.Model, decision: Decision, stored: Description | None, asked: Description
    ) -> Description:
        """Put the model where a decision starts it, and return the run with all its stages."""
        (stage,) = asked.stages
        if decision.action is Action.NEXT_STAGE:
            print(f"Stage {decision.stage + 1} goes on from the present weights.")
            self.state = replace(self.state.snapshot(), stale=[])
            stages = [*self.stages, replace(stage, start=self.state.step)]
        elif decision.action is Action.NEW_RUN or stored is None:
            if self.is_used:
                print("The model starts again from the weights that it was built with.")
                model_state.put(model, self.first_weights)
            self.first_cells.add(model.compiled_in[-1])
            self.stages, self.state, stages = [], TrainerState(), [stage]
        else:
            print(resume.announcement(decision, stored, asked))
            self._load(model, stored, with_optimizer=decision.stage == len(stored.stages) - 1)
            self.stages = stages = resume.updated_stages(decision, stored, stage)
            asked = asked.going_on_from(stored)
        if self.state.step == stages[decision.stage].start:
            model_state.rewind_optimizer(model)
        if self.latest != stage:  # The step has the values that the loss read when it was traced.
            model.compiled_step = None
        self.latest, self.compile_calls = stage, len(model.compiled_in)
        self.identity, self.is_used = asked.identity, True
        return replace(asked, stages=stages)

    def put_best(self, model: keras.Model) -> None:
        """Give the model the best weights. Those that are fixed it has already."""
        best = self.best_weights
        model_state.put(model, {path: best[path] for path in model_state.changing_weights(model)})

    def recover(self, model: keras.Model) -> None:
        """If a step failed after it had used up the model's arrays, put the best weights back."""
        if lost := keras_internals.lost_variables(model):
            for variable in lost:
                variable.assign(np.zeros(variable.shape, variable.dtype))
            model_state.put(model, self.best_weights)

    def _load(self, model: keras.Model, stored: Description, *, with_optimizer: bool) -> None:
        """Put the model where a checkpoint has it."""
        with progress.waiting("Reading the checkpoint"):
            arrays, stored_state = processes.from_leader(
                lambda: checkpoint_format.read(stored.path)
            )
        present, best = (model_state.group(arrays, each) for each in (MODEL, BEST))
        model.fixed = model.fixed.difference(present)  # A later stage may have trained them.
        # Since its last run, it may have been given other values for the frozen weights too.
        model_state.put(model, self.first_weights | present if self.is_used else present)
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
        self.state = TrainerState.from_json(stored.step, stored_state, best)


_histories: weakref.WeakKeyDictionary[keras.Model, ModelHistory] = weakref.WeakKeyDictionary()


def of(model: keras.Model) -> ModelHistory:
    """Return a model's past. If it has none, its present weights are the first ones."""
    if model not in _histories:
        weights = model_state.copy(model_state.by_path(model.variables))
        _histories[model] = ModelHistory(weights, set(model.compiled_in))
    return _histories[model]
