"""Train a classifier of `benchmarks.quality` with transformers and PyTorch, by the same recipe.

    python -m benchmarks.references [RUN ...]

It takes only the parameters from our side. `SEED` in the environment seeds both.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
import peft
import scipy.stats
import sklearn.metrics
import torch
import transformers

from benchmarks import quality, support
from common.cli import catalogue

RUNS = ["emobank", "goemotions", "sib200_bn", "banking77_modernbert", "banking77_smollm2"]
_PASS_ROWS = 11  # A batch is taken in passes of like lengths, which pad less and add up the same.


def targets(train: pd.DataFrame, valid: pd.DataFrame, given: dict[str, Any]) -> tuple[Any, ...]:
    """Return the problem, both tables' targets, and the first bias of the head."""
    tables = [table[given["LABEL_COLUMN"]] for table in (train, valid)]
    if given["MONITOR"] == "accuracy":
        classes = sorted(set(tables[0]))
        numbers = [torch.tensor([classes.index(label) for label in own]) for own in tables]
        return "single_label_classification", *numbers, torch.zeros(len(classes))
    values = [torch.tensor(np.float32(own)).reshape(len(own), -1) for own in tables]
    if given["MONITOR"] == "pearson":
        return "regression", *values, values[0].mean(0)
    return "multi_label_classification", *values, values[0].mean(0).logit()


def score(name: str, wanted: Any, logits: Any) -> float:
    """Return the score that the run monitors."""
    if name == "pearson":
        return float(scipy.stats.pearsonr(wanted, logits).statistic.mean())
    if name == "micro_f1":
        return float(sklearn.metrics.f1_score(wanted, logits > 0, average="micro"))
    return float(np.mean(wanted == logits.argmax(1)))


def build(given: dict[str, Any], problem: str, bias: Any) -> tuple[Any, list[Any]]:
    """Return the model, under PEFT if it has a `LORA_RANK`, and the weights of its last layer."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        given["MODEL"], num_labels=len(bias), problem_type=problem, dtype="float32"
    )
    if rank := given["LORA_RANK"]:
        recipe = peft.LoraConfig(
            task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, recipe)
    if hasattr(model, "score"):  # A decoder's head has no bias.
        return model, list(model.score.parameters())
    head = getattr(model.classifier, "out_proj", model.classifier)
    head.bias.data.copy_(bias)
    return model, list(head.parameters())


def run(given: dict[str, Any]) -> float:
    """Return the best of four validations, as notebook 05 keeps it."""
    train, valid = (
        pd.read_csv(path, sep="\t" if path.endswith(".tsv") else ",", na_filter=False)
        for path in (given["TRAIN_DATA"], given["VALID_DATA"])
    )
    problem, train_targets, valid_targets, bias = targets(train, valid, given)
    torch.manual_seed(given["SEED"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(given["MODEL"])
    model, head = build(given, problem, bias)
    groups = [
        {
            "params": [weight],
            "lr": given["LEARNING_RATE"] * (given["NEW_HEAD_FACTOR"] if is_head else 1),
            "weight_decay": given["WEIGHT_DECAY"] * (weight.ndim > 1),
        }
        for weight in model.parameters()
        if weight.requires_grad
        for is_head in [any(weight is other for other in head)]
    ]
    steps, rows = given["STEPS"], given["BATCH_SIZE"]
    optimizer = torch.optim.AdamW(groups, fused=True)
    warmup = round(given["WARMUP_FRACTION"] * steps)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, warmup, steps)

    def inputs(texts: pd.Series) -> Any:
        limit = {"truncation": True, "max_length": given["MAX_INPUT_TOKENS"] or 512}
        return tokenizer(texts.tolist(), padding=True, return_tensors="pt", **limit)

    passes = range(math.ceil(steps * rows / len(train)))
    batches = [part for _ in passes for part in torch.randperm(len(train)).split(rows)]
    lengths, scores = torch.tensor(train["text"].str.len().to_numpy()), []
    for step, batch in enumerate(batches[:steps], 1):
        for part in batch[lengths[batch].argsort()].split(_PASS_ROWS):
            texts = train["text"].iloc[part.numpy()]
            loss = model.train()(**inputs(texts), labels=train_targets[part]).loss
            (loss * len(part) / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), given["CLIP_NORM"])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % (steps // 4) == 0:
            parts = (valid["text"][at : at + rows] for at in range(0, len(valid), rows))
            with torch.no_grad():
                logits = torch.cat([model.eval()(**inputs(part)).logits for part in parts])
            scores.append(score(given["MONITOR"], valid_targets.numpy(), logits.numpy()))
            print(f"step {step}: {scores[-1]:.4f}", flush=True)
    return max(scores)


if __name__ == "__main__":
    for name in support.chosen(__doc__, RUNS):
        given = catalogue.Notebook("05").defaults | quality.RUNS[name].parameters()
        print(f"== {name} in transformers: {given['MONITOR']} {run(given):.4f}", flush=True)
