"""Helpers that the tests of every model share."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import nbformat
import numpy as np
import pandas as pd
import papermill

from common import progress
from common.cli import catalogue
from common.runtime import layouts

ROOT = Path(__file__).absolute().parent.parent


@contextlib.contextmanager
def devices(count, *, sharded=False):
    """Build and run models over `count` simulated devices."""
    layout = None
    if count > 1:
        kind = layouts.ShardedDataParallel if sharded else keras.distribution.DataParallel
        layout = kind(devices=keras.distribution.list_devices()[:count])
    keras.distribution.set_distribution(layout)
    try:
        yield
    finally:
        keras.distribution.set_distribution(None)


@contextlib.contextmanager
def bfloat16():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def loss_and_gradients(model, links, inputs, targets, weights):
    """Return them by PyTorch's names, read off one real training step of plain SGD."""
    rate = 1024.0  # Large, so that the step is not lost in the weights' own rounding.
    before = [link.variable.numpy() for link in links]
    model.compile(optimizer=keras.optimizers.SGD(rate), jit_compile=True)
    loss = model.train_on_batch(inputs, targets, weights, return_dict=True)["batch_loss"]
    return loss, {
        link.name: link.to_torch((old - link.variable.numpy()) / rate)
        for link, old in zip(links, before, strict=True)
    }


def assert_gradients_match(ours, reference):
    """Compare with the `.grad` of every parameter of a PyTorch model."""
    expected = dict(reference.named_parameters())
    assert expected.keys() <= ours.keys()
    for name, parameter in expected.items():
        wanted = np.zeros(parameter.shape) if parameter.grad is None else parameter.grad.numpy()
        tolerance = 1e-5 + 1e-3 * np.abs(wanted).max()
        np.testing.assert_allclose(ours[name], wanted, rtol=0, atol=tolerance, err_msg=name)


def random_model(model_class, config, scale=0.1):
    """Return a seeded PyTorch model with biases and norms off 0 and 1, where mix-ups hide."""
    import torch

    torch.manual_seed(0)
    reference = model_class(config)
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return reference.eval()


def load_strictly(model_class, folder):
    """Load an export with transformers, offline, and insist that every key matched."""
    model, info = model_class.from_pretrained(
        folder, output_loading_info=True, local_files_only=True
    )
    assert not any(info.values()), info
    return model.eval()


def python(code, **environment):
    """Run `code` in a new process. Progress lines, which depend on the clock, are dropped."""
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )
    lines = done.stdout.splitlines(keepends=True)
    done.stdout = "".join(line for line in lines if not line.startswith(progress.MARK))
    return done


class NotebookRun:
    """Executes a notebook under papermill, given its number or path, from another folder."""

    def __init__(self, notebook, folder, **parameters):
        path = notebook if isinstance(notebook, Path) else catalogue.Notebook(notebook).path
        folder.mkdir(parents=True, exist_ok=True)
        self.output = folder / "outputs" / path.stem
        self.notebook = papermill.execute_notebook(
            path, None, parameters, cwd=folder, progress_bar=False
        )
        if path.parent == ROOT / "notebooks":
            assert len(nbformat.writes(self.notebook).encode()) < 10**6, "Kaggle would refuse it."
        shown = [output for cell in self.notebook.cells for output in cell.get("outputs", [])]
        self.printed = "".join(output.get("text", "") for output in shown)
        self.pictures = sum("image/png" in output.get("data", {}) for output in shown)

    def json(self, name):
        return json.loads((self.output / name).read_text())

    def csv(self, name, **options):
        return pd.read_csv(self.output / name, **options)
