"""Run the notebooks on real data, and compare their scores with the targets.

    python -m benchmarks.quality [RUN ...]

Results go to `outputs/quality/<run>`. The data is read from `$TPU_NOTEBOOKS_REAL_DATA`.
`SEED` in the environment seeds the runs that are compared with `benchmarks.references`.
"""

import functools
import json
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from benchmarks import support
from benchmarks.support import DATA

RESULTS = support.OUTPUTS / "quality"
execute = functools.partial(support.execute_afresh, RESULTS)


class Run(NamedTuple):
    """A notebook, its parameters, and the range that each metric must fall in."""

    notebook: str
    parameters: Callable[[], dict[str, Any]]
    targets: dict[str, tuple[float, float]]


def speech(corpus: str, language: str, **parameters: Any) -> dict[str, Any]:
    """Make a corpus's records, and return `parameters` with those as the data."""
    records = execute(
        "01_speech_records",
        f"{corpus}_records",
        TRAIN_TABLE=str(DATA / corpus / "train.csv"),
        VALID_TABLE=str(DATA / corpus / "validation.csv"),
        LANGUAGE=language,
    )
    return {"TRAIN_DATA": str(records), **parameters}


def classifier(
    corpus: str,
    labels: str | list[str],
    monitor: str,
    files: tuple[str, str] = ("train.csv", "validation.csv"),
    **parameters: Any,
) -> dict[str, Any]:
    """Return `parameters` with a corpus's files, its targets and its usual score."""
    train, valid = (str(DATA / corpus / name) for name in files)
    given = {"TRAIN_DATA": train, "VALID_DATA": valid, "LABEL_COLUMN": labels, "MONITOR": monitor}
    return given | {"SEED": int(os.environ.get("SEED", 0)), "NUM_BUCKETS": 3, **parameters}


RUNS: dict[str, Run] = {
    "speech_default": Run("02_wav2vec2_ctc", dict, {"cer": (0, 0.30)}),
    "librispeech": Run(
        "02_wav2vec2_ctc",
        lambda: speech("en_librispeech", "en", STEPS=0, CPU_DEVICES=8),
        {"wer": (0.0648, 0.0708)},
    ),
    "fsdd": Run(
        "02_wav2vec2_ctc",
        lambda: speech("en_fsdd", "en", STEPS=150, BATCH_SIZE=8, LEARNING_RATE=5e-5),
        {"wer": (0, 0.25)},
    ),
    "openslr53": Run(
        "02_wav2vec2_ctc",
        lambda: speech("bn_openslr53", "bn", STEPS=150, BATCH_SIZE=4),
        {"cer": (0, 0.46)},
    ),
    "openslr53_lm": Run(  # With the model of the run before.
        "03_speech_inference",
        lambda: {
            "MODEL": str(RESULTS / "openslr53/model"),
            "TABLE": str(DATA / "bn_openslr53/validation.csv"),
            "LM_TEXT": str(DATA / "bn_text/openslr53_sentences.txt"),
        },
        {"wer_gain": (1e-9, math.inf)},
    ),
    "t5_default": Run("04_t5_text_to_text", dict, {"exact_match": (0.8, 1)}),
    "squad": Run(
        "04_t5_text_to_text",
        lambda: (
            {"VALID_DATA": str(DATA / "squad/dev-v1.1.json"), "NUM_BUCKETS": 4}
            | {"MAX_INPUT_TOKENS": 512, "MAX_TARGET_TOKENS": 32}
        ),  # The reference's limits.
        {"exact_match": (0.7495, 0.7595), "f1": (0.8319, 0.8419)},
    ),
    "roberta_default": Run("05_roberta_classifier", dict, {"accuracy": (0.6, 1)}),
    # These two set only the data and its columns.
    "banking77_default": Run(
        "05_roberta_classifier",
        lambda: {
            "TRAIN_DATA": str(DATA / "banking77/train.csv"),
            "VALID_DATA": str(DATA / "banking77/validation.csv"),
        },
        {"accuracy": (0.86, 1)},
    ),
    "emobank_default": Run(
        "05_roberta_classifier",
        lambda: {
            "TRAIN_DATA": str(DATA / "emobank/train.csv"),
            "VALID_DATA": str(DATA / "emobank/validation.csv"),
            "LABEL_COLUMN": "V",
        },
        {"pearson": (0.72, 1)},
    ),
    "banking77": Run(
        "05_roberta_classifier",
        lambda: (
            RUNS["banking77_default"].parameters()
            | {"STEPS": 300, "BATCH_SIZE": 32, "LEARNING_RATE": 1e-4}
        ),
        {"accuracy": (0.84, 1)},
    ),
    "banking77_lora": Run(
        "05_roberta_classifier",
        lambda: RUNS["banking77"].parameters() | {"LORA_RANK": 16, "LEARNING_RATE": 1e-3},
        {"accuracy": (0.896 - 0.03, 1)},
    ),
    # These five may fall 0.02 short of what `benchmarks.references` gets.
    "banking77_modernbert": Run(
        "05_roberta_classifier",
        lambda: classifier(
            "banking77",
            "label",
            "accuracy",
            MODEL="answerdotai/ModernBERT-base",
            STEPS=300,
            EVALUATE_EVERY=75,
            LEARNING_RATE=1e-4,
        ),
        {"accuracy": (0.8962 - 0.02, 1)},
    ),
    "banking77_smollm2": Run(
        "05_roberta_classifier",
        lambda: (
            RUNS["banking77_modernbert"].parameters()
            | {"MODEL": "HuggingFaceTB/SmolLM2-135M-Instruct"}
            | {"LORA_RANK": 16, "LEARNING_RATE": 5e-4}
        ),
        {"accuracy": (0.885 - 0.02, 1)},
    ),
    "emobank": Run(
        "05_roberta_classifier",
        lambda: classifier("emobank", "V", "pearson", STEPS=248, LEARNING_RATE=5e-5),
        {"pearson": (0.7462 - 0.02, 1)},
    ),
    "goemotions": Run(
        "05_roberta_classifier",
        lambda: classifier(
            "goemotions",
            list(pd.read_csv(DATA / "goemotions/train.csv", nrows=0))[2:],
            "micro_f1",
            STEPS=312,
            LEARNING_RATE=1e-4,
        ),
        {"micro_f1": (0.5357 - 0.02, 1)},
    ),
    "sib200_bn": Run(
        "05_roberta_classifier",
        lambda: classifier(
            "sib200_bn",
            "category",
            "accuracy",
            files=("train.tsv", "test.tsv"),
            MODEL="google-bert/bert-base-multilingual-cased",
            STEPS=132,
            BATCH_SIZE=16,
            LEARNING_RATE=5e-5,
        ),
        {"accuracy": (0.6471 - 0.02, 1)},
    ),
    "lyft_default": Run("07_lyft_resnet", dict, {"nll": (0, 770)}),  # Constant velocity's.
    "lyft_real_scene": Run(
        "07_lyft_resnet",
        lambda: {
            "TRAIN_DATA": str(DATA / "lyft/scenes/single_scene.zarr"),
            "STEPS": 40,
            "BATCH_SIZE": 8,
        },
        {"nll": (0, math.inf)},  # One scene can show that it runs, and nothing of quality.
    ),
}


def run(name: str) -> bool:
    """Print the scores of one run, and return whether they meet its targets."""
    notebook, make_parameters, targets = RUNS[name]
    parameters, started = make_parameters(), time.monotonic()
    scores = json.loads((execute(notebook, name, **parameters) / "metrics.json").read_text())
    if "beam_wer" in scores:
        scores["wer_gain"] = scores["greedy_wer"] - scores["beam_wer"]
    met = all(low <= scores[metric] <= high for metric, (low, high) in targets.items())
    verdict = "met" if met else "MISSED"
    print(f"== {name}: {verdict} {targets} in {time.monotonic() - started:.0f} s: {scores}")
    return met


if __name__ == "__main__":
    sys.exit(int(sum(not run(name) for name in support.chosen(__doc__, list(RUNS))) > 0))
