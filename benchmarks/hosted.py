"""Run every notebook with the package versions of Kaggle's and Colab's images.

    python -m benchmarks.hosted [kaggle] [kit] [colab] [scoring]

Each environment starts without this package, which the notebooks' own set-up cell installs.
Kaggle's has the versions of its image's date, and runs in a namespace with read-only input and no
network: that needs Linux's `unshare`. It gets only what `tpu-notebooks kaggle` wrote, or as `kit`,
only what notebook 08 wrote. Colab's gets the repository's ZIP, starts without TensorFlow, and may
use pip. Each gets its host's libtpu only if this environment has a libtpu too.

`scoring` is Kaggle's CPU and GPU image, where a competition runs a notebook. Models are trained on
the TPU image's versions, and must predict the same there, offline and from a kit.
"""

import filecmp
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import environments, odd_text, support
from common import paths
from common.cli import catalogue, kaggle_bundle, wheels
from common.runtime import tpu_compiler

DATES = {"kaggle": "2026-06-29", "scoring": "2026-10-31"}
_BOTH = ["papermill", "ipykernel", "matplotlib", "scikit-learn"]
_BOTH += ["pyarrow", "opencv-python-headless"]
IMAGES = {
    "kaggle": (
        "3.12",
        [*_BOTH, "jax==0.10.2", "tensorflow-cpu==2.20.*", "keras", "transformers", "pandas"],
    ),
    "colab": (
        "3.13",
        [
            *(*_BOTH, "jax==0.7.2", "jaxlib==0.7.2", "keras==3.13.2", "transformers==5.15.*"),
            *("numpy==2.1.3", "pandas==2.2.3", "librosa==0.11.*"),
        ],
    ),
    "scoring": (
        "3.13",
        [
            *(*_BOTH, "jax==0.11.1", "tensorflow==2.20.*", "keras==3.13.2", "transformers==5.16.*"),
            *("numpy==2.1.3", "pandas==2.2.3", "librosa==0.11.*"),
        ],
    ),
}
LIBTPU = {"kaggle": "libtpu==0.0.17", "colab": "libtpu==0.0.21.1"}
_KEPT = {"jax", "jaxlib", "libtpu", "numpy", "tensorflow", "tensorflow_cpu", "keras", "pandas"}
_KIT = "notebooks/someone/kit/outputs/kit"
_SMALL = {"MODEL": "tiny", "STEPS": 2, "CPU_DEVICES": 8, "EVALUATE_EVERY": 2}
_ROBERTA = "distilbert/distilroberta-base"
_RASTERS = {"RASTER_SIZE": 32, "PIXEL_SIZE": 2, "STRIDE": 40}
# What each submitted notebook is given, and the table of its numbers.
_PREDICTIONS: dict[str, tuple[dict[str, Any], str]] = {
    "03": (
        {"MODEL": "training/speech/model", "TABLE": ["samples/speech/dev.tsv"], "NUM_BUCKETS": 1}
        | {"LM_TEXT": ["samples/speech/train.tsv"], "BEAM_WIDTH": 4, "TUNE_FRACTION": 0},
        "clip_errors.csv",
    ),
    "05": (
        {"MODEL": "training/text/model", "TEST_DATA": ["odd/test.csv"], "NUM_BUCKETS": 1}
        | {"SAMPLE_SUBMISSION": "odd/sample_submission.csv"},
        "test_predictions.csv",
    ),
}
_TOLERANCE = 1.5e-4  # A clip's confidence is rounded to four places.
# Makes the folder in $0 read-only, and leaves no network but the loopback that a kernel needs.
_SANDBOX = (
    'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && ip link set lo up && exec "$@"'
)


def runs(samples: str) -> list[tuple[str, dict[str, Any], str]]:
    """Return each notebook, its parameters, and a file that it must write."""
    return [
        ("00", {"SELF_TEST": True, "CPU_DEVICES": 2}, "self_test.json"),
        ("01", {"TRAIN_TABLE": f"{samples}/speech/train.tsv"}, "manifest.json"),
        ("02", _SMALL | {"NUM_BUCKETS": 1, "AUGMENT_SPEED": 0.1}, "metrics.json"),
        ("03", {"MODEL": "tiny", "NUM_BUCKETS": 1, "BEAM_WIDTH": 4}, "submission.csv"),
        ("04", _SMALL | {"NUM_BUCKETS": 1, "TASK": "pairs"}, "metrics.json"),
        (
            "05",
            _SMALL | {"NUM_BUCKETS": 1, "MODEL": _ROBERTA, "CPU_DEVICES": 1},
            "metrics.json",
        ),
        ("06", _RASTERS | {"SCENES": f"{samples}/motion/scenes/validate.zarr"}, "manifest.json"),
        ("07", _SMALL | _RASTERS, "submission.csv"),
        ("10", _SMALL, "metrics.json"),
    ]


class Image:
    """A fresh environment like a host's, with its input and working folders."""

    def __init__(self, host: str) -> None:
        self.host, self.root = host, support.OUTPUTS / "hosted" / host
        self.image = image = "kaggle" if host == "kit" else host
        version, packages = IMAGES[image]
        if image in LIBTPU and tpu_compiler.is_installed():
            packages = [*packages, LIBTPU[image]]
        as_of = DATES.get(image, "")
        self.python = environments.build(image, version, packages, reuse=False, as_of=as_of)
        shutil.rmtree(self.root, ignore_errors=True)
        self.inputs, self.working = self.root / "input", self.root / "working"
        self.working.mkdir(parents=True)
        shutil.copytree(paths.samples(), self.inputs / "samples")
        if host == "kit":
            support.execute("08", self.inputs / _KIT, MODEL=[_ROBERTA])
        elif host == "colab":
            archive = [
                "git",
                "archive",
                "--prefix=code/",
                f"--output={self.working}/code.zip",
                "HEAD",
            ]
            subprocess.run(archive, check=True, cwd=paths.samples().parent)

    def versions(self) -> set[str]:
        """Return the packages that must be left as they are."""
        found = self.python.parent.parent.glob("lib/*/site-packages/*.dist-info")
        kept = _KEPT | (set() if self.image == "kaggle" else {"transformers"})  # That is too old.
        return {path.stem for path in found if path.stem.partition("-")[0] in kept}

    def execute(
        self, name: str, values: dict[str, Any], *, as_bundle: bool = False
    ) -> subprocess.CompletedProcess[str]:
        """Run a notebook as that host's user would."""
        notebook, variables = catalogue.Notebook(name), environments.isolated()
        variables["PATH"] = f"{self.python.parent}:{variables['PATH']}"
        variables["XDG_CACHE_HOME"] = str(self.root / "cache")
        variables["HF_HOME"] = str(self.root / "cache/hub")
        command: list[Any] = [self.python, "-m", "papermill", "--no-progress-bar", "--log-output"]
        if self.host != "colab":
            variables |= {"KAGGLE_KERNEL_RUN_TYPE": "Batch"}
            variables |= {"KAGGLE_CACHE_MOUNT_FOLDER": str(self.inputs)}
            command = ["unshare", "-rmn", "sh", "-c", _SANDBOX, self.inputs, *command]
        else:
            variables["COLAB_RELEASE_TAG"] = "test"
        if as_bundle or self.host == "kaggle":
            command += [self._push(notebook, values)]
        else:
            command += [notebook.path, "-y", json.dumps(values)]
        options: dict[str, Any] = {"cwd": self.working, "env": variables, "text": True}
        return subprocess.run([*command, notebook.path.name], capture_output=True, **options)

    def _push(self, notebook: catalogue.Notebook, values: dict[str, Any]) -> Path:
        """Write a bundle, mount its datasets as Kaggle would, and return its notebook."""
        shutil.rmtree(bundle := self.root / "bundle", ignore_errors=True)
        sources = {"dataset": ["someone/samples"]}
        kaggle_bundle.write(
            notebook,
            notebook.checked(values),
            bundle,
            user="someone",
            sources=sources,
            accelerator="cpu",
        )
        for metadata in sorted(bundle.glob("*/dataset-metadata.json")):
            mount = self.inputs / "datasets" / json.loads(metadata.read_text())["id"]
            shutil.rmtree(mount, ignore_errors=True)
            shutil.move(metadata.parent, mount)
        return bundle / "kernel" / notebook.path.name


class Verdicts(list[bool]):
    """Prints a line for each check of a host, and remembers how it went."""

    def __init__(self, host: str) -> None:
        self._host, self._since = host, time.monotonic()

    def report(self, what: str, is_good: bool, detail: str) -> None:
        """Add one, with the time since the last."""
        outcome = "ok" if is_good else f"FAILED {detail[-2500:]}"
        seconds, self._since = time.monotonic() - self._since, time.monotonic()
        print(f"== {self._host} {what}, {seconds:.0f} s: {outcome}", flush=True)
        self.append(is_good)


def check(host: str) -> bool:
    """Print a line for each run, and return whether all of them worked."""
    image, verdicts = Image(host), Verdicts(host)
    before, report = image.versions(), verdicts.report
    every = runs(str(image.inputs / "samples") if host == "colab" else "samples")
    for name, values, product in (run for run in every if host != "kit" or run[0] in ("01", "05")):
        result = image.execute(name, values)
        is_good = not result.returncode and any(image.working.glob(f"outputs/{name}_*/{product}"))
        report(name, is_good and "self-test FAILED" not in result.stderr, result.stderr)

    # An image's libtpu may not be able to compile without chips. That must end in advice.
    result = image.execute("05", {"MODEL": "tiny", "NUM_BUCKETS": 1, "PREFLIGHT": "v5e-1"})
    compiled, advised = "It fits" in result.stderr, "TPU_LIBRARY_PATH" in result.stderr
    lowered = "Peak memory is unchecked" in result.stderr
    outcome = "compiled" if compiled else "lowered" if lowered else "advised"
    is_good = (compiled or advised) if tpu_compiler.is_installed() else lowered
    report(f"preflight ({outcome})", is_good, result.stderr)
    report(f"kept {', '.join(sorted(before))}", before <= image.versions(), str(image.versions()))
    return all(verdicts)


def _add_kenlm(image: Image) -> None:
    """Attach a KenLM binary, and build its wheel into the kit as notebook 08 would there."""
    shutil.copytree(support.ROOT / "tests/stored/kenlm", image.inputs / "lm")
    code = "import sys, pathlib; from common.speech.ngram import kenlm_package as k; "
    code += "k.build_wheel(*map(pathlib.Path, sys.argv[1:]))"
    places = image.inputs / _KIT / wheels.FOLDER, image.inputs / "lm/built.bin"
    subprocess.run([image.python, "-c", code, *places], check=True, cwd=support.ROOT)


def check_scoring() -> bool:
    """Train on the TPU image's versions, and return whether the scoring image's predict alike."""
    verdicts = Verdicts("scoring")
    tpu, scoring = Image("kit"), Image("scoring")
    before = {image: image.versions() for image in (tpu, scoring)}
    for image, versions in before.items():
        found = image.python.parent.parent.glob("lib/*/site-packages/transformers-*.dist-info")
        print(f"{image.image} has", *sorted(versions | {path.stem for path in found}))
    verdicts.report("environments and kit", True, "")

    def run(image: Image, name: str, values: dict[str, Any], **options: bool) -> None:
        result = image.execute(name, values, **options)
        what = f"{name} on {image.image}" + " from a bundle" * bool(options)
        verdicts.report(what, not result.returncode, result.stderr)

    def predict(image: Image, name: str) -> pd.DataFrame:
        """Return what a submitted notebook predicts, and check where its submission lies."""
        given, table = _PREDICTIONS[name]
        run(image, name, given | {"OUTPUT_DIR": f"deep/{name}"})
        folder, submitted = image.working / "deep" / name, image.working / "submission.csv"
        is_there = submitted.is_file() and filecmp.cmp(submitted, folder / submitted.name, False)
        verdicts.report("submission.csv in the working folder", is_there, "")
        found = pd.read_csv(folder / table) if (folder / table).is_file() else pd.DataFrame()
        return found.drop(columns="path", errors="ignore")

    odd_text.write(tpu.inputs / "odd")
    speech = {"MODEL": "tiny", "STEPS": 2, "NUM_BUCKETS": 1, "EVALUATE_EVERY": 2}
    text = speech | {"MODEL": "odd/deberta", "PRETRAINED": False, "TRAIN_DATA": ["odd/train.csv"]}
    run(tpu, "02", speech | {"OUTPUT_DIR": "speech"})
    run(tpu, "05", text | {"OUTPUT_DIR": "text"})
    if not all(verdicts):
        return False
    shutil.copytree(tpu.working, tpu.inputs / "notebooks/someone/training")
    shutil.copytree(tpu.inputs, scoring.inputs, dirs_exist_ok=True)
    for name in _PREDICTIONS:
        expected, found = predict(tpu, name), predict(scoring, name)
        try:
            pd.testing.assert_frame_equal(found, expected, rtol=0, atol=_TOLERANCE)
            gap = (found.select_dtypes("number") - expected.select_dtypes("number")).abs()
            what = f"{name} has the same {gap.size} numbers, within {gap.max(axis=None):.1g}"
            verdicts.report(what, gap.size > 0, "There are none.")
        except AssertionError as error:
            verdicts.report(f"{name} has the same numbers", False, str(error))
    _add_kenlm(scoring)
    binary = {"LM": "lm/built.bin", "LM_TEXT": [], "OUTPUT_DIR": "binary"}
    result = scoring.execute("03", _PREDICTIONS["03"][0] | binary)
    verdicts.report("03 with a KenLM binary", not result.returncode, result.stderr)
    for image, versions in before.items():
        is_kept = versions <= image.versions()
        verdicts.report(f"{image.image} kept its versions", is_kept, str(image.versions()))

    fresh = Image("scoring")  # With no kit, and nothing that the kit installed.
    run(fresh, "00", {}, as_bundle=True)
    verdicts.report("kept its versions", before[scoring] <= fresh.versions(), str(fresh.versions()))
    return all(verdicts)


if __name__ == "__main__":
    hosts = support.chosen(__doc__, ["kaggle", "kit", "colab", "scoring"])
    passed = [check_scoring() if host == "scoring" else check(host) for host in hosts]
    sys.exit(not all(passed))
