"""Predict with the mean of several classifiers: a run's folds, or any that share their labels."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from common import callbacks, hub, kernel, outputs, paths, submissions
from common.errors import InputError
from common.files import rejections
from common.hub import fold_runs
from common.models import keras_internals
from common.runtime import processes
from common.text import encoding, evaluation, recall, roberta_pretrained, survey
from common.text.corpus import Corpus
from common.text.evaluation import ClassificationEvaluator

__all__ = ["Ensemble", "members"]

_SCORED = ("metrics.json", "predictions.csv", rejections.NAME)


def members(model: str | Sequence[str], *, is_training: bool = False) -> dict[str, float]:
    """Return the models in `MODEL`, each with its share of the mean.

    The entries of a list count equally, and a run's folds divide their entry's share.
    """
    entries = paths.as_list(model) or [""]
    shares: dict[str, float] = {}
    for entry in entries:
        for name in (own := fold_runs.members(entry)):
            shares[name] = shares.get(name, 0) + 1 / len(own) / len(entries)
    if is_training and len(shares) > 1:
        raise InputError(
            f"MODEL names {len(shares)} models, which can predict together and cannot train. To "
            f"predict, set TEST_DATA and clear TRAIN_DATA. To train, set MODEL to one of them, "
            f"such as {next(iter(shares))}."
        )
    return shares


class Ensemble:
    """Averages probabilities, or a regression's values. One model is on the devices at a time.

    Args:
        shares: From `members`. With one model or none, the evaluator's is used as it stands.
        evaluator: Built as the first model is. Others of its form share its compiled programs.
        settings: The notebook's parameters.
    """

    def __init__(
        self,
        shares: Mapping[str, float],
        evaluator: ClassificationEvaluator,
        settings: Mapping[str, Any],
    ) -> None:
        self._shares, self._first, self._settings = shares, evaluator, settings
        self._orders = {name: self._order(name) for name in shares if len(shares) > 1}

    def each(self) -> Iterator[tuple[str, ClassificationEvaluator]]:
        """Yield each model's name, with an evaluator that has its weights until the next."""
        present, form = self._first, None
        try:
            for name in self._shares:
                own = processes.from_leader(partial(_form, name))
                if form not in (None, own):
                    keras_internals.move_to_host(present.model)
                    present = self._build(name)
                else:
                    roberta_pretrained.load_weights(present.model, name)
                form = own
                yield name, present
        finally:
            keras_internals.move_to_devices(self._first.model)

    def predict(self, data: Corpus) -> np.ndarray:
        """Return the mean for every row of `data`, as `(rows, outputs)`."""

        def predict(evaluator: ClassificationEvaluator) -> np.ndarray:
            found = survey.of(data, evaluator.encode, training=False, quiet=True)
            return evaluator.predict(data, found.shapes(self._settings["NUM_BUCKETS"]))

        if not self._orders:
            return predict(self._first)
        total: Any = 0
        for name, evaluator in self.each():
            total += self._shares[name] * predict(evaluator)[:, self._orders[name]]
        return total

    def evaluate(self, data: Corpus) -> callbacks.Evaluation:
        """Score the mean on labelled rows."""
        return self._first.judge(data, self.predict(data), probabilities=True)

    def write(self, test: Corpus, submission: submissions.Submission, folder: Path) -> pd.DataFrame:
        """Write and return `test_predictions.csv`, and write the submission if there is one."""
        kernel.check()
        found, ids = self.predict(test), [example.id for example in test]
        if not np.isfinite(found).all():
            raise InputError(
                "MODEL gives numbers that are not finite. Its training may have diverged: choose "
                "another MODEL, or train again with a lower LEARNING_RATE."
            )
        table = self._first.targets.table(ids, found, probabilities=True)
        outputs.write_csv(folder / evaluation.TEST_PREDICTIONS, table)
        submission.write(found, folder)
        return table

    def finish(
        self,
        valid: Corpus,
        test: Corpus,
        submission: submissions.Submission,
        valid_survey: survey.Survey | None = None,
    ) -> None:
        """Score any `valid`, predict any `test`, and end a notebook that trains nothing."""
        names = [*(evaluation.TEST_OUTPUTS if test else ()), *(_SCORED if valid else ())]
        read = [*self._shares, self._settings["SAMPLE_SUBMISSION"]]
        folder = outputs.prepare(self._settings["OUTPUT_DIR"], names, read)
        if valid:
            scored = self.evaluate(valid)
            outputs.write_json(folder / _SCORED[0], scored.metrics)
            outputs.write_csv(folder / _SCORED[1], scored.predictions)
            print(*(f"{name} {value:.6g}" for name, value in scored.metrics.items()), sep="  ")
            if valid_survey:
                survey.write_rejected(folder, valid_survey)
        if test:
            self.write(test, submission, folder)
        outputs.end_notebook(f"The predictions are in {folder}. Nothing was trained.")

    def _order(self, name: str) -> list[int]:
        """Return where a model has each of the first one's outputs."""
        own = processes.from_leader(partial(roberta_pretrained.targets_of, name))
        wanted = self._first.targets
        if own and own.problem == wanted.problem:
            if len(own.names) == len(wanted.names) == 1:
                return [0]
            if set(own.names) == set(wanted.names):
                return [own.names.index(label) for label in wanted.names]
        has = f"is for {own.problem} with {list(own.names[:20])}" if own else "has no head"
        raise InputError(
            f"{name} {has}, and the first model is for {wanted.problem} with "
            f"{list(wanted.names[:20])}. They cannot be averaged, so take one out of MODEL."
        )

    def _build(self, name: str) -> ClassificationEvaluator:
        checkpoint = roberta_pretrained.open_checkpoint(name)
        assert checkpoint.targets is not None
        inputs = recall.inputs(
            [name],
            fallbacks={"MAX_INPUT_TOKENS": 0},
            MAX_INPUT_TOKENS=self._settings["MAX_INPUT_TOKENS"],
        )
        encode = encoding.for_roberta(
            checkpoint.tokenizer,
            checkpoint.config,
            self._first.targets,  # It reads the rows' labels, which the mean's order is for.
            inputs["MAX_INPUT_TOKENS"],
            paired=getattr(self._first.encode, "paired", False),
        )
        model = roberta_pretrained.build_model(checkpoint, checkpoint.targets, only_predicts=True)
        return ClassificationEvaluator(model, encode, self._first.batch_size)


def _form(name: str) -> list[bytes]:
    """Return all of a model but its weights: the config, and the tokenizer."""
    files = sorted(hub.locate(name).iterdir())
    return [path.read_bytes() for path in files if path.suffix in (".json", ".txt", ".model")]
