"""Training t5-small on SQuAD and distilroberta-base on BANKING77, and generating with t5-small."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import shared
from benchmarks.contenders.shared import Round
from common import batching

T5, ROBERTA = "google-t5/t5-small", "distilbert/distilroberta-base"
MAX_INPUT, MAX_TARGET, LABELS = 512, 32, 77


def prepare(data: Path, scratch: Path, file: str, batch_size: int, count: int) -> None:
    """Choose the batches, and the shapes that the notebooks would choose for the whole file."""
    shared.start()
    from common.text import (
        corpus,
        encoding,
        problems,
        roberta_pretrained,
        survey,
        t5_pretrained,
        tasks,
    )

    if file.endswith(".json"):
        rows, t5 = (
            corpus.read(data / file, tasks.squad(), "DATA"),
            t5_pretrained.open_checkpoint(T5),
        )
        encode = encoding.for_t5(t5.tokenizer, t5.config, MAX_INPUT, MAX_TARGET)
    else:
        rows = corpus.read(data / file, tasks.classification("text", "label"), "DATA")
        model = roberta_pretrained.open_checkpoint(ROBERTA)
        targets = problems.choose(rows, rows, "label", "single_label")
        encode = encoding.for_roberta(model.tokenizer, model.config, targets, 256, paired=False)
    encoded = encode(list(rows))
    batches = [
        ([encoded[row].tokens for row in own], [encoded[row].targets for row in own])
        for own in shared.grouped([len(row.tokens) for row in encoded], batch_size, count)
    ]
    shapes = survey.of(rows, encode, training="train" in file).shapes(0)
    shared.save(scratch, (batches, list(map(tuple, shapes))))


prepare_t5_train = functools.partial(prepare, file="squad/train-v1.1.json", batch_size=8, count=4)
prepare_t5_generate = functools.partial(prepare, file="squad/dev-v1.1.json", batch_size=16, count=4)
prepare_roberta = functools.partial(prepare, file="banking77/train.csv", batch_size=32, count=6)


def t5_train(data: Path, scratch: Path) -> Round:
    """Train our T5."""
    batches = [
        ({**inputs, "targets": y}, y, sample_weight)
        for inputs, y, sample_weight in _our_batches(scratch)
    ]
    return shared.our_training(_our_t5(), batches, _rows(scratch), scratch)


def t5_train_transformers(data: Path, scratch: Path) -> Round:
    """Train theirs."""
    import transformers

    model = transformers.T5ForConditionalGeneration.from_pretrained(T5)
    return shared.their_training(model, _their_batches(scratch, 0), _rows(scratch))


def t5_generate(data: Path, scratch: Path) -> Round:
    """Answer greedily."""
    model, batches, rows = _our_t5(), _our_batches(scratch), _rows(scratch)
    from common.models import decoding, generation

    generate = generation.Generator(model, MAX_TARGET, decoding.Decoding())
    return lambda: (rows, [row for inputs, _, _ in batches for row in generate(inputs)])


def t5_generate_transformers(data: Path, scratch: Path) -> Round:
    """Answer greedily, with their cache."""
    import torch
    import transformers

    model = transformers.T5ForConditionalGeneration.from_pretrained(T5).eval()
    batches, rows = _their_batches(scratch, 0), _rows(scratch)

    @torch.inference_mode()
    def answers(batch: dict[str, np.ndarray]) -> list[list[int]]:
        inputs = {name: torch.from_numpy(batch[name]) for name in ("input_ids", "attention_mask")}
        written = model.generate(**inputs, max_new_tokens=MAX_TARGET, num_beams=1, do_sample=False)
        return [row[: row.index(1) + 1] if 1 in row else row for row in written[:, 1:].tolist()]

    return lambda: (rows, [row for batch in batches for row in answers(batch)])


def roberta_train(data: Path, scratch: Path) -> Round:
    """Train our classifier."""
    shared.start()
    from common.text import roberta_pretrained

    names = list(map(str, range(LABELS)))
    model = roberta_pretrained.build_model(roberta_pretrained.open_checkpoint(ROBERTA), names)
    return shared.our_training(model, _our_batches(scratch), _rows(scratch), scratch)


def roberta_train_transformers(data: Path, scratch: Path) -> Round:
    """Train theirs."""
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        ROBERTA, num_labels=LABELS
    )
    return shared.their_training(model, _their_batches(scratch, 1), _rows(scratch))


def _our_t5() -> Any:
    shared.start()
    from common.text import t5_pretrained

    checkpoint = t5_pretrained.open_checkpoint(T5)
    return t5_pretrained.build_model(checkpoint, checkpoint.tokenizer)


def _rows(scratch: Path) -> int:
    return sum(len(tokens) for tokens, _ in shared.load(scratch)[0])


def _our_batches(scratch: Path) -> list[Any]:
    (batches, shapes), made = shared.load(scratch), []
    for tokens, targets in batches:
        sizes, longest = np.array(list(map(len, tokens)), "int32"), max(map(len, targets))
        length, width = next(s for s in shapes if s[0] >= sizes.max() and s[1] >= longest)
        inputs = {
            "tokens": batching.pad(tokens, (len(tokens), length), "int32"),
            "num_tokens": sizes,
        }
        padded = batching.pad(targets, (len(tokens), width), "int32", -1)
        sample_weight = ((padded >= 0) / (padded >= 0).sum()).astype("float32")
        made.append((inputs, np.maximum(padded, 0), sample_weight))
    return made


def _their_batches(scratch: Path, pad_id: int) -> list[dict[str, np.ndarray]]:
    def pad(rows: Any, fill: int) -> np.ndarray:
        return batching.pad(rows, (len(rows), max(map(len, rows))), "int64", fill)

    return [
        {
            "input_ids": pad(tokens, pad_id),
            "attention_mask": (pad(tokens, -1) >= 0).astype("int64"),
            "labels": pad(targets, -100),
        }
        for tokens, targets in shared.load(scratch)[0]
    ]
