"""A released checkpoint keeps the labels and ids that today's rules would change, and says so."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from benchmarks import cells
from tests import support

STORED = support.ROOT / "tests/stored/first_rules"
RUNS = json.loads((STORED / "runs.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_it_goes_on_as_the_release_did_and_a_new_run_is_corrected(tmp_path, monkeypatch, name):
    monkeypatch.chdir(work := shutil.copytree(STORED, tmp_path / "work"))
    notebook, parameters = name[:2], RUNS[name]["parameters"] | {"STEPS": 4}
    resumed = cells.Run(notebook, work / "resumed", parameters | {"RESUME_FROM": name}).finish()
    assert "Resuming after step 2" in resumed and "keeps that release's labels" in resumed
    losses = pd.read_csv(work / "resumed/history.csv")["loss"][1:]
    np.testing.assert_allclose(losses, RUNS[name]["resumed_losses"], rtol=1e-3)

    then, now = RUNS[name]["printed"]
    assert then in resumed
    if now:  # Too few steps to go on from that checkpoint, so a new run takes its folder.
        fresh = cells.Run(notebook, work / "resumed", parameters | {"STEPS": 1}).finish()
        assert now in fresh and "This is a new run" in fresh and "release 0.1" not in fresh
