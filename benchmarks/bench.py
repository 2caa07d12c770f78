"""Measure us beside each peer, and write `outputs/bench.json`. A ratio above 1 puts us ahead.

    python -m benchmarks.bench [COMPARISON ...]

Each side has a process of its own, and they take turns at the same round of work. The first
round, which compiles, is reported apart. A comparison that is not named keeps its old figures,
if they are from this processor. KERAS_BACKEND=tensorflow puts our side on TensorFlow.

Where there is a GPU, the comparisons are those of `contenders.gpu`. Their sides run one after
another, since each needs the GPU's whole memory.
"""

import contextlib
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import environments, rounds, support
from common import outputs
from common.runtime import hardware

REPORT = support.OUTPUTS / ("rehearsal.json" if os.environ.get("REHEARSE") else "bench.json")
ROUNDS = int(os.environ.get("ROUNDS", 5))
# Every side gets the allocator's settings that a notebook's kernel has on a CPU. With no stored
# programs, the first round shows what compiling costs.
ENVIRONMENT = hardware.kernel_variables() | {
    **{"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)},
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
}
PEERS = {
    "l5kit": (
        "3.8",
        [  # Without its dependencies, which take in a PyTorch that drawing does not need.
            *("--no-deps", "l5kit==1.1.0", "numpy==1.19.5", "zarr==2.5.0", "numcodecs==0.7.3"),
            *("opencv-python-headless==4.4.0.46", "protobuf==3.14.0", "pymap3d==2.4.3"),
            *("transforms3d==0.3.1", "prettytable==0.7.2", "asciitree", "fasteners", "six", "tqdm"),
            "pyyaml",
            "scipy==1.5.4",
        ],
    ),
    "pyctcdecode": ("3.11", ["pyctcdecode==0.5.0", "kenlm", "jiwer"]),
}


class Target(NamedTuple):
    """The least ratio of one of our sides to a peer."""

    peer: str
    least: float
    side: str = "ours"


class Comparison(NamedTuple):
    """The functions in `contenders` that prepare it and that take part, and the least ratios.

    Attributes:
        argument: What `prepare` gets after the two folders.
    """

    prepare: str
    sides: dict[str, str]
    targets: dict[str, Target]
    clock: str = "seconds"
    argument: tuple[str, ...] = ()


def _against_transformers(key: str, prepare: str, least: float) -> Comparison:
    sides = {"ours": f"text.{key}", "transformers": f"text.{key}_transformers"}
    return Comparison(prepare, sides, {f"{key}_vs_transformers": Target("transformers", least)})


def _against_bare_jax(key: str, prepare: str, least: float) -> Comparison:
    return Comparison(
        prepare, {"ours": "loop.fit", "bare": "loop.bare"}, {key: Target("bare", least)}
    )


def _bare_products(model: str) -> Comparison:
    sides = {"ours": f"products.{model}", "torch": f"products.{model}_torch"}
    return Comparison("", sides, {f"{model}_products_vs_torch": Target("torch", 0)})


def _on_a_gpu(run: str) -> Comparison:
    least = {"eager": 1.3, "compiled": 0, "bare": 0.95}
    targets = {f"gpu_{run}_vs_{peer}": Target(peer, ratio) for peer, ratio in least.items()}
    sides = {side: f"gpu.{side}" for side in ("ours", *least)}
    return Comparison("gpu.prepare", sides, targets, argument=(run,))


COMPARISONS = {
    "fit": _against_bare_jax("fit_vs_bare_jax", "loop.prepare_few", 0.95),
    "fit_many_variables": _against_bare_jax("fit_many_vs_bare_jax", "loop.prepare_many", 0.95),
    "speech_train": Comparison(
        "speech.prepare",
        {
            "ours": "speech.ours",
            "transformers": "speech.transformers_",
            "fixed_padding": "speech.fixed_padding",
        },
        {
            "speech_train_vs_fixed_padding": Target("fixed_padding", 3),
            "speech_train_vs_transformers": Target("transformers", 1.2),
        },
    ),
    "t5_train": _against_transformers("t5_train", "text.prepare_t5_train", 1.2),
    "t5_generate": _against_transformers("t5_generate", "text.prepare_t5_generate", 1.5),
    "roberta_train": _against_transformers("roberta_train", "text.prepare_roberta", 1.2),
    "t5_products": _bare_products("t5"),
    "roberta_products": _bare_products("roberta"),
    "whisper_train": Comparison(
        "whisper.prepare_train",
        {
            "ours": "whisper.train",
            "transformers": "whisper.train_transformers",
            "unjoined": "whisper.train_unjoined",
        },
        {
            "whisper_train_vs_transformers": Target("transformers", 3),
            "whisper_unjoined_vs_transformers": Target("transformers", 0, "unjoined"),
        },
    ),
    "whisper_generate": Comparison(
        "whisper.prepare_generate",
        {"ours": "whisper.generate", "transformers": "whisper.generate_transformers"},
        {"whisper_generate_vs_transformers": Target("transformers", 1.5)},
    ),
    "bengali_normalise": Comparison(
        "",
        {"ours": "speech.normalise", "plain": "speech.normalise_each_word"},
        {"bengali_normalise_vs_plain": Target("plain", 2.5)},
    ),
    "lyft_raster": Comparison(
        "motion.prepare",
        {"ours": "motion.ours", "l5kit": "motion.l5kit_"},
        {"lyft_raster_vs_l5kit": Target("l5kit", 10)},
        "cpu_seconds",
    ),
    "beam_search": Comparison(
        "decoding.prepare",
        {"ours": "decoding.ours", "pyctcdecode": "decoding.pyctcdecode_"},
        {"beam_search_vs_pyctcdecode": Target("pyctcdecode", 3)},
        "cpu_seconds",
    ),
}
FAMILIES = "xls-r-300m whisper-turbo-lora t5-base roberta-base qwen-1.5b-lora resnet-50"
ON_A_GPU = {f"gpu_{run}": _on_a_gpu(run) for run in FAMILIES.split()}
USES_GPU = hardware.has_nvidia_gpu() or bool(os.environ.get("REHEARSE"))
# These have no peer. Each is a module that prints its figures as a last line of JSON.
ALONE = ["input_speed", "start_up", "tracing", "compile_time"]
ALL = COMPARISONS | ON_A_GPU
TARGETS = {key: goal.least for c in ALL.values() for key, goal in c.targets.items()}
TARGETS |= {"speech_serial_vs_demand": 2, "text_serial_vs_demand": 2, "motion_serial_vs_demand": 1}
TARGETS |= {"speech_start_vs_target": 1, "text_start_vs_target": 1}


def compare(comparison: Comparison, scratch: Path) -> dict[str, Any]:
    """Return every round of every side."""
    folders = [str(support.DATA), str(scratch)]
    if comparison.prepare:
        code = f"from benchmarks.contenders import {comparison.prepare.partition('.')[0]}\n"
        code += "import pathlib, sys; folders = map(pathlib.Path, sys.argv[1:])\n"
        code += f"{comparison.prepare}(*folders, *{comparison.argument})"
        subprocess.run(
            [sys.executable, "-c", code, *folders],
            check=True,
            stdout=subprocess.DEVNULL,
            env=ENVIRONMENT,
        )
    sides = comparison.sides
    groups = [{side: sides[side]} for side in sides] if USES_GPU else [sides]
    found = {side: own for group in groups for side, own in _in_turns(group, folders).items()}
    return {side: _summary(own, comparison.clock) for side, own in found.items()}


def _in_turns(sides: dict[str, str], folders: list[str]) -> dict[str, list[dict[str, Any]]]:
    found: dict[str, Any] = {side: [] for side in sides}
    with contextlib.ExitStack() as stack:
        workers = {}
        for side, contender in sides.items():
            python = environments.build(side, *PEERS[side]) if side in PEERS else sys.executable
            command = [str(python), "-m", rounds.__name__, contender, *folders]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            worker = subprocess.Popen(command, env=ENVIRONMENT, text=True, **pipes)
            workers[side] = stack.enter_context(worker)
        for _ in range(1 + ROUNDS):
            for side, worker in workers.items():
                found[side].append(_ask(worker))
    return found


def _ask(worker: Any) -> dict[str, Any]:
    print(file=worker.stdin, flush=True)
    for line in worker.stdout:
        if line.startswith(rounds.MARK):
            return json.loads(line.removeprefix(rounds.MARK))
    raise SystemExit(f"{worker.args} failed.")


def _summary(own: list[dict[str, Any]], clock: str) -> dict[str, Any]:
    first, *times = (each[clock] for each in own)
    return {
        "rate": own[0]["amount"] / statistics.median(times),
        "amount": own[0]["amount"],
        clock: times,
        "compile_seconds": max(first - statistics.median(times), 0),
        "result": own[-1]["result"],
    }


def measure(name: str, scratch: Path) -> dict[str, Any]:
    """Return a benchmark's figures, with its `ratios` and for a comparison their `spreads`."""
    if name in ALONE:
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        printed = subprocess.check_output(command, env=ENVIRONMENT, text=True)
        return json.loads(printed.splitlines()[-1])

    comparison = ALL[name]
    found = compare(comparison, scratch)
    is_generated = name.endswith("_generate")
    if is_generated and found["ours"].pop("result") != found["transformers"].pop("result"):
        raise SystemExit("The generated answers differ, so their speeds cannot be compared.")
    rates = {side: own["amount"] / np.array(own[comparison.clock]) for side, own in found.items()}
    # A ratio is taken within each turn, since a shared machine's speed drifts.
    turns = {key: rates[side] / rates[peer] for key, (peer, _, side) in comparison.targets.items()}
    if (
        name == "beam_search"
        and found["ours"]["result"]["wer"] > found["pyctcdecode"]["result"]["wer"]
    ):
        turns = {key: 0 * own for key, own in turns.items()}  # Faster and worse is not ahead.
    ratios = {key: np.median(own) for key, own in turns.items()}
    return found | {"ratios": ratios, "spreads": {k: [min(t), max(t)] for k, t in turns.items()}}


def processor() -> str:
    """Return the processor's name, family, model and widest vectors, and any GPU's name."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.is_file() else platform.processor()
    named = re.findall(r"^(?:model name|cpu family|model)\s*: (.*)", text, re.MULTILINE)[:3]
    vectors = [name for name in ("avx512f", "avx2") if name in text][:1]
    query = "nvidia-smi --query-gpu=name --format=csv,noheader"
    gpus = subprocess.getoutput(query).splitlines()[:1] if hardware.has_nvidia_gpu() else []
    return " ".join([*named, *vectors, *gpus]) or text


def main() -> int:
    """Return 1 if a ratio misses its target."""
    report = json.loads(REPORT.read_text()) if REPORT.is_file() else {}
    if report.get("processor") != processor():
        report = {"processor": processor(), "ratios": {}, "spreads": {}, "raw": {}}
    if not hardware.has_nvidia_gpu():
        print("There is no GPU, so these are a CPU's figures.")
    for name in support.chosen(__doc__, list(ON_A_GPU) if USES_GPU else [*COMPARISONS, *ALONE]):
        with tempfile.TemporaryDirectory() as scratch:
            report["raw"][name] = found = measure(name, Path(scratch))
        print(name, json.dumps(found), flush=True)
        for part in ("ratios", "spreads"):
            report[part] |= found.pop(part, {})
        REPORT.parent.mkdir(exist_ok=True)
        outputs.write_json(REPORT, report)
    print(report["processor"])
    report["ratios"] = {key: ratio for key, ratio in report["ratios"].items() if key in TARGETS}
    for key, ratio in report["ratios"].items():
        spread = " to ".join(f"{each:.2f}" for each in report["spreads"].get(key, []))
        verdict = f"{'met' if ratio >= TARGETS[key] else 'MISSED'} {TARGETS[key]}"
        print(f"{key:<36}{ratio:>7.2f}  {spread:<16}{verdict if TARGETS[key] else ''}")
    return int(any(ratio < TARGETS[key] for key, ratio in report["ratios"].items()))


if __name__ == "__main__":
    sys.exit(main())
