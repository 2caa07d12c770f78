"""Say what a run achieved: in `metrics.json`, `parameters.json`, a model card, and plain words."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
import pandas as pd

from common import outputs
from common.training import description
from common.training.trainer_state import TrainerState

Scores = Mapping[str, float]
BASELINE, LAST = "baseline_", "last_"  # What those scores' names start with in metrics.json.
_STILL_GAINING = 0.01  # Of the score, in the run's last quarter.
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass
class Report:
    """What is known of a run beside its state.

    Attributes:
        parameters: The notebook's, with what was worked out for those that were left open.
        card: The front matter of the model card.
        notes: Sentences on how the scores came about.
        baseline: The name and the scores of the best cheap baseline, once the run has ended.
    """

    parameters: dict[str, Any]
    card: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    monitor: str = ""
    baseline: tuple[str, Scores] | None = None

    def choose_baseline(self, baselines: Mapping[str, Scores], state: TrainerState) -> None:
        """Keep the hardest of the `baselines` to beat."""

        def loss(pair: tuple[str, Scores]) -> float:
            name = self._shared_score(pair[1], state)
            return state.sign(name) * pair[1][name]

        usable = [pair for pair in baselines.items() if self._shared_score(pair[1], state)]
        self.baseline = min(usable, key=loss, default=None)

    def table(self, state: TrainerState) -> pd.DataFrame:
        """Return the scores before training, at the best step, at the last, and of the baseline."""
        assert state.baseline and state.best
        rows: dict[str, Scores] = {"before": state.baseline.metrics, "best": state.best.metrics}
        rows["last"] = _last_scores(state)
        rows |= dict([self.baseline] if self.baseline else [])
        return pd.DataFrame(list(rows.values()), list(rows), list(state.best.scores))

    def write(self, state: TrainerState, folder: Path) -> None:
        """Write the three files. `folder` has a `model` folder already."""
        assert state.best
        metrics = {**state.best.metrics, "step": state.best_step}
        last = {**_last_scores(state), "step": state.step}
        metrics |= {LAST + name: value for name, value in last.items()}
        if self.baseline:
            metrics |= {BASELINE + name: float(value) for name, value in self.baseline[1].items()}
        outputs.write_json(folder / "metrics.json", metrics)
        write_parameters(self.parameters, folder)
        outputs.write_markdown(folder / "model" / "README.md", self._card(state))

    def verdict(self, state: TrainerState, *, is_finished: bool) -> list[str]:
        """Return what the user has to know of the model that was kept."""
        assert state.baseline and state.best
        monitor, score = self.monitor, state.best.metrics[self.monitor]
        lines = [f"Kept the model of step {state.best_step}."]
        if state.sign(monitor) * (score - (first := state.baseline.metrics[monitor])) > 0:
            lines.append(
                f"Its {monitor} is worse than it was before training ({first:.4f}). Lower "
                "LEARNING_RATE, or keep MODEL as it was."
            )
        if state.step:
            lines.append(
                f"Its {monitor} is {score:.4f}, on the rows that chose that step. At the last "
                f"step, {state.step}, it was {_last_scores(state)[monitor]:.4f}."
            )
        if self.baseline:
            lines.append(self._beside_baseline(*self.baseline, state))
        if is_finished and _was_still_improving(state, monitor):
            lines.append(
                "The model was still improving at the end. Raise STEPS or EPOCHS, and run again: "
                "it goes on from here."
            )
        if state.seen_rows:
            lines.append(
                f"Its scores are too good: under an earlier release it trained on "
                f"{state.seen_rows:,} of the rows that now validate it. For true scores, set "
                "RESTART=True and no RESUME_FROM."
            )
        if cut := state.best.metrics.get("cut_outputs"):
            lines.append(
                f"{cut:,} of its validation outputs reached the limit, and end unfinished. If they "
                "repeat themselves, train for longer. If not, raise MAX_TARGET_TOKENS."
            )
        return [*lines, *self.notes]

    def _shared_score(self, scores: Scores, state: TrainerState) -> str:
        """Return the monitored score, or if a baseline lacks it, the first that it has too."""
        known = [name for name in (self.monitor, *scores) if name in state.directions]
        return next((name for name in known if name in scores), "")

    def _beside_baseline(self, baseline: str, scores: Scores, state: TrainerState) -> str:
        assert state.best
        name = self._shared_score(scores, state)
        ours, theirs = state.best.metrics[name], scores[name]
        both = f"its {name} is {ours:.4f}, against {theirs:.4f}"
        if state.sign(name) * ours < state.sign(name) * theirs:
            return f"The model beats the baseline ({baseline}): {both}."
        outcome = "only ties with" if ours == theirs else "loses to"
        return (
            f"The model {outcome} the baseline ({baseline}): {both}. Raise STEPS or EPOCHS, try "
            "another LEARNING_RATE, or choose a MODEL that was pretrained on data like yours."
        )

    def _card(self, state: TrainerState) -> str:
        """A card is for publishing, so it holds no path and none of the user's text."""
        assert state.best
        base = str(self.parameters["MODEL"])
        is_published = _HUB_NAME.fullmatch(base) and not Path(base).exists()
        about = {"library_name": "transformers", "metrics": [self.monitor]}
        about |= {"base_model": base} if is_published and self.parameters["PRETRAINED"] else {}
        front = huggingface_hub.ModelCardData(**(about | dict(self.card)))
        scores = self.table(state).T
        rows = [["Score", *scores.columns], ["---"] * (len(scores.columns) + 1)]
        for name, values in scores.iterrows():
            rows.append([name, *("" if math.isnan(value) else f"{value:.4f}" for value in values)])
        settings = [
            f"- `{name}`: {value}"
            for name, value in description.bearing_on_results(self.parameters).items()
            if isinstance(value, int | float)
        ]
        paragraphs = [
            f"---\n{front.to_yaml()}\n---",
            f"# A fine-tuned {front.base_model or 'model'}",
            f"Trained with tpu-notebooks. These are the weights of step {state.best_step}, which "
            f"had the best `{self.monitor}` in {state.step} steps.",
            "## Scores",
            f"They are of the {state.best.metrics.get('examples', 0):,} validation rows. Those "
            "rows also chose the step, so new data may score a little worse.",
            "\n".join(f"| {' | '.join(row)} |" for row in rows),
            *self.notes,
            "## Training",
            "\n".join(settings),
        ]
        return "\n\n".join(paragraphs) + "\n"


def write_parameters(parameters: Mapping[str, Any], folder: Path) -> None:
    """Write `parameters.json`, which papermill takes as a file of parameters."""
    outputs.write_json(folder / outputs.PARAMETERS, description.stored_settings(parameters))


def _last_scores(state: TrainerState) -> dict[str, float]:
    assert state.best
    last = state.rows[-1] | state.last_scores
    return {name: last[name] for name in state.best.scores if name in last}


def _was_still_improving(state: TrainerState, monitor: str) -> bool:
    """Return whether the last validation is the best, and well ahead of those a quarter back."""
    sign, cutoff = state.sign(monitor), 0.75 * state.step
    earlier = [sign * r[monitor] for r in state.rows if monitor in r and r["step"] <= cutoff]
    if not (state.step and earlier and state.best_step == state.step):
        return False
    last = sign * state.rows[-1][monitor]
    return min(earlier) - last > _STILL_GAINING * abs(last)
