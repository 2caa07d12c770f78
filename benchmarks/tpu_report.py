"""Lower each full run for its TPU. Where libtpu is installed, compile it and check that it fits.

    python -m benchmarks.tpu_report [RUN ...]

Each notebook runs with its file from `full_runs/`, `PREFLIGHT` and shapes for weights. The data is
synthetic: clips of 15.4 s, and texts as long as the limits. The longest bucket decides the peak.
"""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import soundfile
import transformers

from benchmarks import support
from common import model_folders, paths
from common.cli import catalogue
from common.speech import audio, corpus, writer

ROWS = 128
_BENGALI, _CYRILLIC = list(map(chr, range(0x0995, 0x09A9))), list(map(chr, range(0x0410, 0x0430)))
# The self-test has the other sizes.
XLS_R_1B: dict[str, Any] = {"hidden_size": 1280, "num_hidden_layers": 48, "intermediate_size": 5120}
T5_LARGE = {"d_model": 1024, "d_ff": 4096, "num_layers": 24, "num_heads": 16}
ONE_CHIP = ("xls-r-1b-lora", "whisper-turbo-lora")


def config(name: str, **changes: Any) -> Any:
    """Return the config of one of the self-test's models."""
    from common.self_test import families

    case = families.CASES[name]
    return dataclasses.replace(case, sizes={**case.sizes, **changes}).config()


def speech(folder: Path, letters: list[str] = _BENGALI + _CYRILLIC, **sizes: Any) -> dict[str, Any]:
    """Write clips of 15.4 s with 200 letters each, and XLS-R's config."""
    chance = np.random.default_rng(0)
    for number in range(ROWS):
        noise = chance.uniform(0.1, 0.5, round(15.4 * audio.SAMPLE_RATE))
        soundfile.write(folder / f"{number}.wav", noise, audio.SAMPLE_RATE)
    texts = ["".join(chance.choice(letters, 200)) for _ in range(ROWS)]
    pd.DataFrame({"id": range(ROWS), "sentence": texts}).to_csv(folder / "clips.csv", index=False)
    clips = corpus.read(folder / "clips.csv").assign(text=texts)
    (folder / "records").mkdir()
    writer.write(clips, folder / "records", language="bn", audio_format="wav", workers=1)
    config("xls-r-300m", **sizes).save_pretrained(folder / "model")
    return {"TRAIN_DATA": str(folder / "records"), "MODEL": str(folder / "model")}


def whisper(folder: Path) -> dict[str, Any]:
    """Write the same clips, in Bengali letters alone. The run reads its model's own config."""
    return {"TRAIN_DATA": speech(folder, letters=_BENGALI)["TRAIN_DATA"]}


def text(folder: Path) -> dict[str, Any]:
    """Write rows that are as long as any default limit, in both text notebooks' columns."""
    long = [f"row {number}" + " word" * 1019 for number in range(ROWS)]
    table = {"input": long, "target": long, "text": long, "label": np.arange(ROWS) % 4}
    pd.DataFrame(table).to_csv(folder / "rows.csv", index=False)
    return {"TRAIN_DATA": str(folder / "rows.csv")}


def large_t5(folder: Path) -> dict[str, Any]:
    """Write t5-large's config, with t5-small's tokenizer, which is the same."""
    model_folders.copy_files("google-t5/t5-small", folder / "model", with_weights=False)
    transformers.T5Config(**T5_LARGE, decoder_start_token_id=0).save_pretrained(folder / "model")
    return {**text(folder), "TASK": "pairs", "MODEL": str(folder / "model")}


def qwen(folder: Path) -> dict[str, Any]:
    """Write Qwen2.5-1.5B's config. With no tokenizer, each character is a token."""
    config("qwen-1.5b-lora", pad_token_id=None).save_pretrained(folder / "model")
    return {**text(folder), "MODEL": str(folder / "model")}


RUNS: dict[str, tuple[str, Callable[[Path], dict[str, Any]]]] = {
    "xls-r-300m": ("02", speech),
    **dict.fromkeys(["xls-r-1b", "xls-r-1b-lora", "mms-1b"], ("02", partial(speech, **XLS_R_1B))),
    **dict.fromkeys(["whisper-medium", "whisper-turbo-lora"], ("10", whisper)),
    "t5-large": ("04", large_t5),
    "t5-base": ("04", lambda folder: {**text(folder), "TASK": "pairs"}),
    "roberta-base": ("05", text),
    "qwen-1.5b-lora": ("05", qwen),
    "resnet-50": ("07", lambda _: {"TRAIN_DATA": str(paths.samples("motion/scenes/train.zarr"))}),
}


def main() -> int:
    """Print the tables that the docs hold. Return 1 if any run does not fit."""
    states = ["| Run | Target | Weights a chip | State a chip |", "|---|---|---|---|"]
    steps = ["| Run | Step | Batch | GiB a chip | GFLOP a chip | Compile, s |", "|---" * 6 + "|"]
    fits = True
    for name in support.chosen(__doc__, list(RUNS)):
        (notebook, make_data), target = RUNS[name], "v5e-1" if name in ONE_CHIP else "v5e-8"
        with tempfile.TemporaryDirectory() as scratch:
            values = catalogue.read_values(name) | make_data(Path(scratch))
            values |= {"PREFLIGHT": target, "PRETRAINED": False}
            folder = support.execute(notebook, support.OUTPUTS / "tpu_report" / name, **values)
        report = json.loads((folder / "preflight.json").read_text())
        fits &= report["fits"] is not False
        sizes = report["weights_bytes"], report["state_bytes_per_device"]
        states.append(f"| `{name}` | {target} | {sizes[0]:,} | {sizes[1]:,} |")
        steps += [
            f"| `{name}` | {row['step']} | {row['shape']} | {row['memory_gib']:.2f} | "
            f"{(row['flops'] or np.nan) / 1e9:,.0f} | {row['compile_seconds']:.0f} |"
            for row in report["shapes"]
            if row["memory_gib"] is not None
        ]
    print(*states, "", *(steps if steps[2:] else ["Lowered, and not compiled."]), sep="\n")
    return int(not fits)


if __name__ == "__main__":
    sys.exit(main())
