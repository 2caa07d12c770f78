"""Run every notebook with the package versions of Kaggle's and Colab's TPU images.

    python -m benchmarks.hosted [kaggle] [kit] [colab]

Each environment starts without this package, which the notebooks' own set-up cell installs.
Kaggle's has the versions of its image's date, and runs in a namespace with read-only input and no
network: that needs Linux's `unshare`. It gets only what `tpu-notebooks kaggle` wrote, or as `kit`,
only what notebook 08 wrote. Colab's gets the repository's ZIP, starts without TensorFlow, and may
use pip. Each gets its host's libtpu only if this environment has a libtpu too.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import environments, support
from common import paths
from common.cli import catalogue, kaggle_bundle
from common.runtime import tpu_compiler

KAGGLE_IMAGE_DATE = "2026-06-29"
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
}
LIBTPU = {"kaggle": "libtpu==0.0.17", "colab": "libtpu==0.0.21.1"}
_KEPT = {"jax", "jaxlib", "libtpu", "numpy", "tensorflow_cpu", "keras", "pandas"}
_SMALL = {"MODEL": "tiny", "STEPS": 2, "CPU_DEVICES": 8, "EVALUATE_EVERY": 2}
_ROBERTA = "distilbert/distilroberta-base"
_RASTERS = {"RASTER_SIZE": 32, "PIXEL_SIZE": 2, "STRIDE": 40}
# Makes the folder in $0 read-only, and leaves no network but the loopback that a kernel needs.
_SANDBOX = (
    'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && ip link set lo up && exec "$@"'
)


def runs(samples: str) -> list[tuple[str, dict[str, Any], str]]:
    """Return each notebook, its parameters, and a file that it must write."""
    return [
        ("00", {}, "runtime.json"),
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
    ]


class Image:
    """A fresh environment like a host's, with its input and working folders."""

    def __init__(self, host: str) -> None:
        self.host, self.root = host, support.OUTPUTS / "hosted" / host
        image, as_of = ("colab", "") if host == "colab" else ("kaggle", KAGGLE_IMAGE_DATE)
        version, packages = IMAGES[image]
        packages = [*packages, *[LIBTPU[image]] * tpu_compiler.is_installed()]
        self.python = environments.build(image, version, packages, reuse=False, as_of=as_of)
        shutil.rmtree(self.root, ignore_errors=True)
        self.inputs, self.working = self.root / "input", self.root / "working"
        self.working.mkdir(parents=True)
        shutil.copytree(paths.samples(), self.inputs / "samples")
        if host == "kit":
            support.execute(
                "08", self.inputs / "notebooks/someone/kit/outputs/kit", MODEL=[_ROBERTA]
            )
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
        kept = _KEPT | ({"transformers"} if self.host == "colab" else set())  # Kaggle's is too old.
        return {path.stem for path in found if path.stem.partition("-")[0] in kept}

    def execute(self, name: str, values: dict[str, Any]) -> subprocess.CompletedProcess[str]:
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
        if self.host == "kaggle":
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


def check(host: str) -> bool:
    """Print a line for each run, and return whether all of them worked."""
    image, verdicts = Image(host), []
    before = image.versions()

    def report(what: str, is_good: bool, detail: str) -> None:
        print(f"== {host} {what}: {'ok' if is_good else f'FAILED {detail[-2500:]}'}", flush=True)
        verdicts.append(is_good)

    every = runs(str(image.inputs / "samples") if host == "colab" else "samples")
    for name, values, product in (run for run in every if host != "kit" or run[0] in ("01", "05")):
        started, result = time.monotonic(), image.execute(name, values)
        is_good = not result.returncode and any(image.working.glob(f"outputs/{name}_*/{product}"))
        report(f"{name} in {time.monotonic() - started:.0f} s", is_good, result.stderr)

    # An image's libtpu may not be able to compile without chips. That must end in advice.
    result = image.execute("05", {"MODEL": "tiny", "NUM_BUCKETS": 1, "PREFLIGHT": "v5e-1"})
    compiled, advised = "It fits" in result.stderr, "TPU_LIBRARY_PATH" in result.stderr
    lowered = "Peak memory is unchecked" in result.stderr
    outcome = "compiled" if compiled else "lowered" if lowered else "advised"
    is_good = (compiled or advised) if tpu_compiler.is_installed() else lowered
    report(f"preflight ({outcome})", is_good, result.stderr)
    report(f"kept {', '.join(sorted(before))}", before <= image.versions(), str(image.versions()))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(
        int(
            sum(not check(host) for host in support.chosen(__doc__, ["kaggle", "kit", "colab"])) > 0
        )
    )
