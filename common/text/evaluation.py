"""Run a text model over every row of a corpus, in order, and score what it says."""

import csv
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from keras import ops

from common import callbacks, compiled, outputs
from common.models.losses import cross_entropy
from common.text import batches, generation, metrics
from common.text.encoding import Encoder
from common.text.model import roberta, t5
from common.text.pipeline import padding
from common.text.pipeline.tokenizer import Tokenizer
from common.text.tasks import Example, Task

__all__ = [
    "TEST_PREDICTIONS",
    "ClassificationEvaluator",
    "GenerationEvaluator",
    "Labeller",
    "Writer",
]

Scorer = Callable[[metrics.References, Sequence[str]], dict[str, float]]
TEST_PREDICTIONS = "test_predictions.csv"


class GenerationEvaluator:
    """Generates text with T5 as it stands.

    Args:
        shapes: The lengths to pad to, from the survey of the rows to come.
        max_tokens: The most to generate for a row, the end token included.
        task: Tells `answer` how the model's inputs are written.
    """

    def __init__(
        self,
        model: t5.T5,
        tokenizer: Tokenizer,
        encode: Encoder,
        shapes: padding.Shapes,
        batch_size: int,
        *,
        max_tokens: int,
        decoding: generation.Decoding,
        task: Task | None = None,
    ) -> None:
        self._tokenizer, self._encode, self._task = tokenizer, encode, task
        self._shapes, self._batch_size = shapes, batch_size
        self._generate = generation.Generator(model, max_tokens, decoding)

        def teacher_forced(batch: dict[str, Any]) -> Any:
            logits = model(batch)
            losses = cross_entropy(logits, batch["targets"])
            right = ops.cast(ops.argmax(logits, axis=-1) == batch["targets"], "float32")
            real = ops.cast(batch["weights"] > 0, "float32")
            return ops.stack([ops.sum(part * real, axis=1) for part in (losses, right, real)], 1)

        self._teacher_forced = compiled.function(model, teacher_forced)

    def __call__(self, text: str) -> str:
        """Return the model's output for one input, of any length."""
        example = Example("", text)
        own = padding.Shape(len(self._encode([example])[0].tokens), 1)
        shapes = self._shapes if own.tokens <= self._shapes[-1].tokens else [own]
        found = batches.in_order([example], self._encode, shapes, self._batch_size, self._write)
        return next(found)[1]

    def answer(self, question: str, context: str = "") -> str:
        """Return the output for a question, put as the task puts it. Only squad has a context."""
        return self(self._task.prompt(question, context) if self._task else question)

    def evaluate(self, examples: Iterable[Example], score: Scorer) -> callbacks.Evaluation:
        """Score the generated text, and each target token given the true ones before it."""

        def step(arrays: batches.Arrays) -> list[Any]:
            given = {name: array for name, array in arrays.items() if name != "positions"}
            return list(zip(self._write(arrays), self._teacher_forced(given), strict=True))

        ids, references, texts, totals = [], [], [], np.zeros(3)
        for example, (text, sums) in batches.in_order(
            examples, self._encode, self._shapes, self._batch_size, step
        ):
            ids.append(example.id)
            references.append(example.references)
            texts.append(text)
            totals += sums
        loss, accuracy = (totals[:2] / totals[2]).tolist()
        scores = {"examples": len(ids), **score(references, texts)}
        scores |= {"token_accuracy": accuracy, "validation_loss": loss}
        table = {"id": ids, "reference": [row[0] for row in references], "prediction": texts}
        return callbacks.Evaluation(scores, pd.DataFrame(table))

    def programs(self) -> list[compiled.Program]:
        """Return what scoring compiles."""
        dummies = batches.dummy_arrays(self._shapes, self._batch_size)
        forced = [self._teacher_forced.program("evaluate", arrays) for arrays in dummies]
        return forced + [self._generate.program(a["tokens"], a["num_tokens"]) for a in dummies]

    def _write(self, arrays: batches.Arrays) -> list[str]:
        rows = self._generate(arrays["tokens"], arrays["num_tokens"], arrays["positions"])
        return self._tokenizer.decode(rows)


class ClassificationEvaluator:
    """Predicts labels with RoBERTa as it stands."""

    def __init__(self, model: roberta.RobertaClassifier, encode: Encoder, batch_size: int) -> None:
        self._labels, self._encode, self._batch_size = model.config.id2label, encode, batch_size
        self._forward = compiled.function(model, lambda batch: ops.log_softmax(model(batch)))
        self._shapes: padding.Shapes = []

    def evaluate(self, examples: Iterable[Example], shapes: padding.Shapes) -> callbacks.Evaluation:
        """Score every row. `confidence` is the probability of the predicted label."""
        classes = {label: index for index, label in self._labels.items()}
        rows, loss, self._shapes = [], 0.0, shapes
        for example, logs in self._log_probabilities(examples, shapes):
            rows.append((example.id, example.targets[0], *self._verdict(logs)))
            loss -= float(logs[classes[example.targets[0]]])
        table = pd.DataFrame(rows, columns=["id", "reference", "prediction", "confidence"])
        scores = metrics.classes(table["reference"].tolist(), table["prediction"].tolist())
        return callbacks.Evaluation(
            {"examples": len(rows), **scores, "validation_loss": loss / len(rows)}, table
        )

    def classify(self, text: str, pair: str = "", count: int = 5) -> pd.Series:
        """Return the probabilities of the `count` likeliest labels of a text, or of a pair."""
        example = Example("", text, pair)
        length = len(self._encode([example])[0].tokens)
        # A shape that validation has compiled saves compiling another.
        shapes = [shape for shape in self._shapes if shape.tokens >= length]
        shapes = shapes or [padding.Shape(padding.rounded(length), 1)]
        ((_, logs),) = self._log_probabilities([example], shapes)
        labels = [self._labels[number] for number in range(len(logs))]
        return pd.Series(np.exp(logs.astype(float)), labels, name="probability").nlargest(count)

    def write(self, examples: Iterable[Example], shapes: padding.Shapes, path: Path) -> None:
        """Stream `id`, `prediction` and `confidence` for unlabelled rows into a CSV file."""
        with (
            outputs.replacing(path) as partial,
            partial.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(["id", "prediction", "confidence"])
            for example, logs in self._log_probabilities(examples, shapes):
                writer.writerow([example.id, *self._verdict(logs)])

    def programs(self, *shapes: padding.Shapes) -> list[compiled.Program]:
        """Return what predicting rows of these shapes compiles."""
        dummies = batches.dummy_batches(sorted(set().union(*shapes)), self._batch_size)
        return [self._forward.program("evaluate", inputs) for inputs, _, _ in dummies]

    def _verdict(self, logs: np.ndarray) -> tuple[str, float]:
        return self._labels[int(logs.argmax())], round(math.exp(logs.max()), 6)

    def _log_probabilities(
        self, examples: Iterable[Example], shapes: padding.Shapes
    ) -> Iterator[tuple[Example, np.ndarray]]:
        def step(arrays: batches.Arrays) -> Any:
            return self._forward({name: arrays[name] for name in ("tokens", "num_tokens")})

        return batches.in_order(examples, self._encode, shapes, self._batch_size, step)


Writer, Labeller = GenerationEvaluator, ClassificationEvaluator  # The released names.
