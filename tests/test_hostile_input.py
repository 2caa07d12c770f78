"""Limits are enforced before allocating, and a file never acts as code, a path or markup."""

import json
import shutil
import struct

import matplotlib.pyplot as plt
import pandas as pd
import pytest

from common import outputs, paths, plots
from common.errors import InputError
from common.files import delimited, json_files, tables, text_files
from common.hub import tensor_files
from common.motion.lyft import storage
from common.speech import audio
from common.text import corpus, tasks
from common.text import plots as text_plots
from common.text.targets import Targets

TEXTS = ["=1+1", "@SUM(A1)", "-x", "a\rb", "<b>$x^$</b>", " NA "]


def test_a_clip_of_days_is_refused_from_its_header(tmp_path):
    size = 2**31
    header = struct.pack(
        "<4sI8sIHHIIHH4sI",
        b"RIFF",
        size + 36,
        b"WAVEfmt ",
        16,
        1,
        1,
        8000,
        16000,
        2,
        16,
        b"data",
        size,
    )
    with (tmp_path / "long.wav").open("wb") as file:
        file.write(header)
        file.truncate(size + len(header))
    with pytest.raises(audio.UnusableClipError, match="too long"):
        audio.load(tmp_path / "long.wav")


@pytest.mark.parametrize("size", [delimited.MAX_CELL_CHARACTERS, text_files.MAX_LINE_CHARACTERS])
def test_a_huge_row_is_named(tmp_path, size):
    (tmp_path / "t.csv").write_text(f"id,text\n1,a\n2,{'a' * size}a\n")
    with pytest.raises(InputError, match=rf"t\.csv, line 3, has .*over {size:,} characters.*DATA"):
        list(tables.rows(tmp_path / "t.csv", {"text": ["text"]}, parameter="DATA"))


def test_deep_json_is_named(tmp_path):
    (path := tmp_path / "t.json").write_text('{"text": ' + "[" * 10**6 + "]" * 10**6 + "}")
    with pytest.raises(InputError, match=r"t\.json.*levels deep"):
        json_files.read_object(path)
    with pytest.raises(InputError, match=r"t\.json.*levels deep"):
        corpus.read(path, tasks.classification("text", None), "DATA")


@pytest.mark.parametrize("change", [{"chunks": [10**12]}, {"compressor": {"id": "pickle"}}])
def test_a_huge_or_pickled_zarr_chunk_is_refused(tmp_path, change):
    folder = shutil.copytree(paths.samples("motion/scenes/test.zarr/agents"), tmp_path / "agents")
    (folder / ".zarray").write_text(
        json.dumps(json.loads((folder / ".zarray").read_text()) | change)
    )
    with pytest.raises(InputError, match=r"\.zarray is not a plain or Blosc array"):
        storage.Array(folder, "SCENES")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_checkpoints_code_is_never_run(tmp_path):
    import torch

    torch.save({"weight": Trap(str(tmp_path / "ran"))}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin cannot be read as weights"):
        tensor_files.read_folder(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["../a.safetensors", "/a.safetensors", "..\\a", "C:a", ".."])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, name):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(InputError, match="outside its folder"):
        tensor_files.read_folder(tmp_path)


def test_predictions_are_exact_and_reports_hold_no_formula(tmp_path):
    table = pd.DataFrame({"text": TEXTS})
    outputs.write_csv(tmp_path / "exact.csv", table)
    outputs.write_for_spreadsheet(tmp_path / "inert.csv", table)
    exact, inert = (
        pd.read_csv(tmp_path / f"{n}.csv", na_filter=False)["text"] for n in ("exact", "inert")
    )
    assert exact.tolist() == TEXTS
    assert inert.tolist() == ["'=1+1", "'@SUM(A1)", "'-x", *TEXTS[3:]]


def test_text_stays_text_in_tables_and_plots(monkeypatch):
    plots.plain_tables()
    table = pd.DataFrame({"reference": TEXTS[4], "prediction": ["a", TEXTS[4]]})
    assert "&lt;b&gt;$x^$" in table._repr_html_() and "mathjax_ignore" in table._repr_html_()
    drawn = []
    monkeypatch.setattr(plt, "show", lambda: drawn.append(plt.gcf().canvas.draw() or plt.gca()))
    text_plots.mistakes(table, Targets.of(["a", TEXTS[4]]))  # As a formula, `x^` would be an error.
    assert drawn[0].get_yticklabels()[0].get_text() == TEXTS[4]
