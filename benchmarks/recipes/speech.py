"""The speech steps. Most fine-tune wav2vec2-base-960h on spoken digits, which takes minutes."""

import re
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
import soundfile

from benchmarks import quality, support
from benchmarks.recipes import RESULTS, run, scores
from benchmarks.support import DATA
from common.speech import corpus, language_model, metrics, transcripts, vocabulary

DIGITS, BOOKS = DATA / "en_fsdd", DATA / "en_librispeech"
BENGALI = quality.RESULTS / "openslr53/model"  # From `make quality ONLY=openslr53`.
TRAINING = {"STEPS": 100, "EVALUATE_EVERY": 100, "LEARNING_RATE": 5e-5, "NUM_BUCKETS": 2}


def records(name: str = "digits", *tables: Path, source: Path = DIGITS) -> Path:
    """Make records of a corpus, or of other training tables with its validation clips."""
    given = {"VALID_TABLE": source / "validation.csv", "AUDIO_DIR": source / "clips"}
    tables = tables or (source / "train.csv",)
    return run("01", f"{name}_records", TRAIN_TABLE=tables, LANGUAGE="en", **given)


def trained(name: str = "digits", **values: Any) -> Path:
    """Fine-tune, by default on the digits."""
    return run("02", name, **{"TRAIN_DATA": records(), **TRAINING, **values})


def heard(name: str, **values: Any) -> Path:
    """Transcribe."""
    return run("03", name, **{"NUM_BUCKETS": 3, "WORKERS": 1, **values})


def saved(name: str, table: pd.DataFrame) -> Path:
    """Write a table among the results."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    table.to_csv(path := RESULTS / f"{name}.csv", index=False)
    return path


def punctuation() -> Any:
    """Score a model that writes each transcript as well as its vocabulary allows."""
    found = {}
    for language, given in {
        "hi": corpus.read(DATA / "common_voice/hi/validated.tsv")["sentence"].tolist(),
        "bn": (DATA / "bn_text/tatoeba_sentences.txt").read_text().splitlines(),
    }.items():
        texts = transcripts.normalise(given, language, 1).sentences
        for keep in ("", "।,?!-.:'\""):
            tokens = vocabulary.build(texts, language).with_characters(keep)
            said = transcripts.normalise(
                [tokens.decode(tokens.encode(t)) for t in texts], language, 1
            )
            found[language, keep] = round(metrics.raw(given, said.sentences)["raw_wer"], 4)
    return found


def mixing() -> Any:
    """Add read speech to the digits, by its size and as a quarter of the rows."""
    both = {"TRAIN_DATA": [records(), records("books", source=BOOKS)], "MAX_SECONDS": 4}
    both["VALID_DATA"] = records()
    runs = trained(), trained("by_size", **both), trained("weighted", TRAIN_WEIGHTS=[3, 1], **both)
    books = {"TABLE": BOOKS / "validation.csv", "BATCH_SIZE": 2}
    return {
        own.name: (
            scores(own, "wer"),
            scores(heard(f"{own.name}_books", MODEL=own, **books), "wer"),
        )
        for own in runs
    }


def joining() -> Any:
    """Score on single digits, and on each speaker's validation clips joined ten at a time."""
    table, rows = pd.read_csv(DIGITS / "validation.csv").sample(frac=1, random_state=0), []
    (folder := RESULTS / "strings").mkdir(parents=True, exist_ok=True)
    for (speaker, half), own in table.groupby(["speaker", table.groupby("speaker").cumcount() % 2]):
        clips = [soundfile.read(DIGITS / "clips" / name)[0] for name in own["path"]]
        soundfile.write(path := folder / f"{speaker}{half}.wav", np.concatenate(clips), 8000)
        rows.append({"path": path, "sentence": " ".join(own["sentence"])})
    strings = saved("strings", pd.DataFrame(rows))
    return {
        own.name: (
            scores(own, "wer"),
            scores(heard(f"{own.name}_long", MODEL=own, TABLE=strings), "wer"),
        )
        for own in (trained(), trained("joined", JOIN_CLIPS=0.5))
    }


def cleaning() -> Any:
    """Give a quarter of the digits another's label, and let the model of those find them."""
    table = pd.read_csv(DIGITS / "train.csv")
    rows, spoiled = table.sample(frac=0.25, random_state=0).index, table.copy()
    spoiled.loc[rows, "sentence"] = np.roll(table["sentence"][rows], 1)
    noisy = records("noisy", saved("noisy", spoiled))
    before = trained("noisy", TRAIN_DATA=noisy)
    errors = heard("noisy_errors", MODEL=before, AUDIO_DIR=noisy / "train") / "clip_errors.csv"
    after = trained("cleaned", TRAIN_DATA=noisy, EXCLUDE=errors)
    wrong = set(table["path"][table["sentence"] != spoiled["sentence"]].str.removesuffix(".wav"))
    listed = set(pd.read_csv(errors).query("cer > 0.5")["id"])
    counts = {"wrong": len(wrong), "left out": len(listed), "both": len(wrong & listed)}
    return counts, scores(before, "wer"), scores(after, "wer", "examples")


def pseudo_labels() -> Any:
    """Label one take of each speaker's digits, and let that model label the other seven."""
    table = pd.read_csv(DIGITS / "train.csv")
    is_labelled = table["path"].str.endswith("_5.wav")
    few = saved("few", table[is_labelled])
    teacher = trained("few", TRAIN_DATA=records("few", few))
    rest = {"TABLE": saved("rest", table[~is_labelled][["path"]]), "AUDIO_DIR": DIGITS / "clips"}
    pseudo = heard("pseudo", MODEL=teacher, **rest) / "pseudo_labels.csv"
    student = trained("student", TRAIN_DATA=records("student", few, pseudo))
    said = pd.read_csv(pseudo).merge(table.assign(id=table["path"].str[:-4]), on="id")
    right = (said["sentence_x"].str.lower() == said["sentence_y"]).mean()
    return {"kept": len(said), "right": right}, scores(teacher, "wer"), scores(student, "wer")


def confidence() -> Any:
    """Rank clips by confidence, and give the mean CER of each third, surest first."""
    found = {}
    sets: dict[str, dict[str, Any]] = {
        "books": {"TABLE": [BOOKS / "train.csv", BOOKS / "validation.csv"], "BATCH_SIZE": 2},
        "common_voice": {"TABLE": DATA / "common_voice/en/validated.tsv"},
        "digits": {"TABLE": DIGITS / "validation.csv"},
        "bengali": {"TABLE": DATA / "bn_openslr53/validation.csv", "MODEL": BENGALI},
    }
    for name, values in sets.items():
        table = pd.read_csv(heard(f"confidence_{name}", **values) / "clip_errors.csv")
        rates = table.sort_values("confidence", ascending=False)["cer"].to_numpy()
        found[name] = {
            "spearman": round(scipy.stats.spearmanr(table["confidence"], table["cer"])[0], 2),
            "thirds": [round(part.mean(), 3) for part in np.array_split(rates, 3)],
            "above 0.9": table.query("confidence > 0.9")["cer"].agg(["size", "mean"]).tolist(),
        }
    return found


def several_models() -> Any:
    """Average two models' frames, and their weights by the manual's recipe."""
    runs = {"first": trained(), "second": trained("joined", JOIN_CLIPS=0.5)}
    for name, own in runs.items():
        shutil.copytree(own / "model", RESULTS / name / "model", dirs_exist_ok=True)
    shutil.rmtree(RESULTS / "averaged", ignore_errors=True)
    (recipe,) = re.findall(
        r"```python\n(.*?)```", (support.ROOT / "docs/bengali-ai.md").read_text(), re.S
    )
    subprocess.run([sys.executable, "-c", recipe], cwd=RESULTS, check=True)
    models = {**runs, "frames": list(runs.values()), "weights": RESULTS / "averaged"}
    valid = records() / "valid"
    return {
        n: scores(heard(f"of_{n}", MODEL=own, AUDIO_DIR=valid), "wer") for n, own in models.items()
    }


def travelling() -> Any:
    """Tune a language model, and decode all the clips with the export, and with untuned weights."""
    clips = {"TABLE": DATA / "bn_openslr53/validation.csv"}
    tuned = heard("tuned", MODEL=BENGALI, LM_TEXT=DATA / "bn_text/openslr53_sentences.txt", **clips)
    again = {"TUNE_FRACTION": 0, **clips}
    runs = (
        tuned,
        heard("exported", MODEL=tuned / "model", **again),
        heard("bare", MODEL=BENGALI, LM=tuned / "lm.arpa", LM_WEIGHT=0.5, WORD_BONUS=1.5, **again),
    )
    return [
        scores(own, "examples", "greedy_wer", "greedy_cer", "wer", "cer", "lm_weight", "word_bonus")
        for own in runs
    ]


def builder() -> Any:
    """Count 5-grams of synthetic text at the cap: real words by Zipf's law, ten to a sentence."""
    words = pd.Series((DATA / "bn_text/openslr53_sentences.txt").read_text().split())
    known, chance = words.value_counts().index.to_numpy(object), np.random.default_rng(0)
    shares = 1 / np.arange(1, len(known) + 1)
    with tempfile.TemporaryDirectory() as scratch:
        with (path := Path(scratch, "text.txt")).open("w") as file:
            for _ in range(language_model.MAX_WORDS // 100_000):
                drawn = chance.choice(known, (10_000, 10), p=shares / shares.sum())
                file.writelines(" ".join(row) + "\n" for row in drawn)
        text = language_model.read_text(path, vocabulary.build(known, "bn"), "bn")
        language_model.build(text, 5, [], Path(scratch))
    return {"peak GiB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)}


STEPS = [
    *(builder, punctuation, mixing, joining, cleaning),  # The first reads the process's peak.
    *(pseudo_labels, confidence, several_models, travelling),
]
