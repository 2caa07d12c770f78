"""Run a text model over every row of a corpus, in order, and score what it says."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from keras import ops

from common import callbacks, compiled, kernel, scoring, submissions
from common.models import generation
from common.models.decoding import Decoding
from common.models.losses import cross_entropy
from common.models.programs import Pending
from common.text import batches, encoding, metrics, roberta_pretrained
from common.text.encoding import Encoder
from common.text.model import classifier, t5
from common.text.targets import REGRESSION
from common.text.tasks import Example, Task
from common.text.tokens import padding
from common.text.tokens.tokenizer import Tokenizer

__all__ = ["TEST_PREDICTIONS", "ClassificationEvaluator", "GenerationEvaluator"]

Scorer = Callable[[metrics.References, Sequence[str]], dict[str, float]]
TEST_PREDICTIONS = "test_predictions.csv"
TEST_OUTPUTS = TEST_PREDICTIONS, submissions.NAME


class CutText(str):
    """A generated text that reached the limit before its end."""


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
        decoding: Decoding,
        task: Task | None = None,
    ) -> None:
        self._tokenizer, self._encode, self._task = tokenizer, encode, task
        self._shapes, self._batch_size = shapes, batch_size
        self._samples, self._calls = decoding.samples, Counter[str]()
        self._end = model.config.eos_token_id
        self._generate = generation.Generator(model, max_tokens, decoding)

        def teacher_forced(batch: dict[str, Any]) -> Any:
            logits = model(batch)
            losses = cross_entropy(logits, batch["targets"])
            right = ops.cast(ops.argmax(logits, axis=-1) == batch["targets"], "float32")
            real = ops.cast(batch["weights"] > 0, "float32")
            return ops.stack([ops.sum(part * real, axis=1) for part in (losses, right, real)], 1)

        self._teacher_forced = compiled.function(model, teacher_forced)

    def __call__(self, text: str) -> str:
        """Return the model's output for one input, of any length. Each call samples anew."""
        example = Example("", text)
        own = padding.Shape(len(self._encode([example])[0].tokens), 1)
        shapes = [shape for shape in self._shapes if shape.tokens >= own.tokens] or [own]
        write = partial(self._write, attempt=self._calls[text])
        self._calls[text] += 1
        return next(batches.in_order([example], self._encode, shapes, self._batch_size, write))[1]

    def attempts(self, examples: Iterable[Example], shapes: padding.Shapes) -> list[list[str]]:
        """Return the decoding's number of `samples` for every row."""
        kernel.check()

        def step(arrays: batches.Arrays) -> Pending:
            return _by_row([self._write(arrays, attempt) for attempt in range(self._samples)])

        found = batches.in_order(examples, self._encode, shapes, self._batch_size, step)
        return [list(texts) for _, texts in found]

    def answer(self, question: str, context: str = "") -> str:
        """Return the output for a question, put as the task puts it. Only squad has a context."""
        return self(self._task.prompt(question, context) if self._task else question)

    def evaluate(self, examples: Iterable[Example], score: Scorer) -> callbacks.Evaluation:
        """Score the generated text, and each target token given the true ones before it."""

        def step(arrays: batches.Arrays) -> Pending:
            given = {name: array for name, array in arrays.items() if name != "positions"}
            return _by_row([self._write(arrays), self._teacher_forced.start(given)])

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
        scores |= scoring.higher(token_accuracy=accuracy) | scoring.lower(validation_loss=loss)
        scores["cut_outputs"] = sum(isinstance(text, CutText) for text in texts)
        table = {"id": ids, "reference": [row[0] for row in references]}
        return callbacks.Evaluation(
            scores, pd.DataFrame(table | {"prediction": [*map(str, texts)]})
        )

    def programs(self, test_shapes: Sequence[padding.Shape] = ()) -> list[compiled.Program]:
        """Return what scoring compiles, and what the `attempts` at rows of other shapes do."""
        dummies = batches.dummy_arrays(self._shapes, self._batch_size)
        forced = [self._teacher_forced.program("evaluate", arrays) for arrays in dummies]
        dummies += batches.dummy_arrays(list(test_shapes), self._batch_size)
        inputs = {arrays["tokens"].shape: arrays for arrays in dummies}
        return forced + [self._generate.program(arrays) for arrays in inputs.values()]

    def _write(self, arrays: batches.Arrays, attempt: int = 0) -> Pending:
        wait = self._generate.start(arrays, arrays["positions"], attempt)

        def texts() -> list[str]:
            pairs = zip(self._tokenizer.decode(rows := wait()), rows, strict=True)
            return [text if row[-1:] == [self._end] else CutText(text) for text, row in pairs]

        return texts


class ClassificationEvaluator:
    """Predicts labels or values with a classifier as it stands."""

    def __init__(self, model: classifier.Classifier, encode: Encoder, batch_size: int) -> None:
        self.model, self.encode, self.batch_size = model, encode, batch_size
        self.targets = encoding.targets_of(encode) or roberta_pretrained.head_of(model.config)
        self._forward = compiled.function(model, model)
        self._shapes: padding.Shapes = []

    def predict(self, examples: Iterable[Example], shapes: padding.Shapes) -> np.ndarray:
        """Return `(rows, outputs)`: probabilities, or a regression's values."""
        return self.targets.activate(np.array([own for _, own in self._logits(examples, shapes)]))

    def evaluate(self, examples: Iterable[Example], shapes: padding.Shapes) -> callbacks.Evaluation:
        """Score every row. `confidence` is the probability of the predicted class."""
        self._shapes = shapes
        # Text is left behind, and `examples` may be good for only one pass.
        found = [(row.with_texts(()), own) for row, own in self._logits(examples, shapes)]
        rows, logits = zip(*found, strict=True)
        return self.judge(rows, self.targets.activate(np.array(logits)))

    def judge(
        self, examples: Iterable[Example], found: np.ndarray, *, probabilities: bool = False
    ) -> callbacks.Evaluation:
        """Score what `predict` gave, or a mean of such.

        Args:
            probabilities: Put that of every class among the predictions.
        """
        ids, labels = zip(*((row.id, row.targets[0]) for row in examples), strict=True)
        return callbacks.Evaluation(
            {"examples": len(ids), **self.targets.score(labels, found)},
            self.targets.table(ids, found, labels, probabilities=probabilities),
        )

    def classify(self, text: str | Sequence[str], pair: str = "", count: int = 5) -> pd.Series:
        """Return the probabilities of the `count` likeliest labels of a text, or all its values.

        Args:
            text: For several text columns, a list with one for each.
        """
        example = Example("", "").with_texts([text, pair] if isinstance(text, str) else text)
        length = len(self.encode([example])[0].tokens)
        # A shape that validation has compiled saves compiling another.
        shapes = [shape for shape in self._shapes if shape.tokens >= length]
        shapes = shapes or [padding.Shape(padding.rounded(length), 1)]
        found = pd.Series(self.predict([example], shapes)[0], list(self.targets.names))
        if self.targets.problem == REGRESSION:
            return found.rename("value")
        return found.rename("probability").nlargest(count)

    def programs(self, *shapes: padding.Shapes) -> list[compiled.Program]:
        """Return what predicting rows of these shapes compiles."""
        dummies = batches.dummy_batches(sorted(set().union(*shapes)), self.batch_size)
        return [self._forward.program("evaluate", inputs) for inputs, _, _ in dummies]

    def _logits(
        self, examples: Iterable[Example], shapes: padding.Shapes
    ) -> Iterator[tuple[Example, np.ndarray]]:
        def step(arrays: batches.Arrays) -> Pending:
            return self._forward.start({name: arrays[name] for name in ("tokens", "num_tokens")})

        return batches.in_order(examples, self.encode, shapes, self.batch_size, step)


def _by_row(started: Sequence[Pending]) -> Pending:
    """Join several results for one batch into a tuple for each row."""
    return lambda: list(zip(*(wait() for wait in started), strict=True))
