"""Checks on the notebooks as they are committed."""

import ast
import base64
import collections
import inspect
import io
import re
import shutil
import subprocess
import sys

import nbformat
import papermill
import pytest
from PIL import Image

from common.notebook import statements
from tests import support

NOTEBOOKS = sorted((support.ROOT / "notebooks").glob("*.ipynb"))
DEBRIS = "\r", "Warning", "Error", "Traceback", "/tmp/", "site-packages", "/data_samples/"
pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def test_papermill_reads_every_parameter_and_its_comment(path):
    cells = nbformat.read(path, 4).cells
    (cell,) = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    nodes = [node for node in ast.parse(cell.source).body if not isinstance(node, ast.ImportFrom)]
    declared = {node.target.id: ast.literal_eval(node.value) for node in nodes}
    found = papermill.inspect_notebook(path)
    assert {name: ast.literal_eval(each["default"]) for name, each in found.items()} == declared
    assert all(each["help"] for each in found.values())


def test_outputs_are_present_and_clean(path):
    code = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    for output in (output for cell in code for output in cell.outputs):
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        assert not any(mark in text for mark in DEBRIS)


def test_deterministic_cells_give_their_committed_outputs(path, tmp_path):
    assert "nbval-check-output" in path.read_text()
    shutil.copy(path, tmp_path)
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", path.name]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_only_public_names_are_used(path):
    cells = nbformat.read(path, 4).cells
    nodes = list(ast.walk(ast.parse("\n".join(c.source for c in cells if c.cell_type == "code"))))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("common"):
            exec(ast.unparse(node), imported)
    for node in nodes:
        owner = isinstance(node, ast.Attribute) and imported.get(ast.unparse(node.value))
        if inspect.ismodule(owner):
            assert node.attr in owner.__all__, ast.unparse(node)


def test_no_cell_overwrites_a_parameter_or_what_another_cell_needs(path):
    code = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    writers, shared = collections.defaultdict(set), set()
    for number, source in enumerate(code):
        for statement in statements.parse(source):
            reads = statement.reads | statement.call_reads
            shared |= {name for name in reads if number not in writers[name]}
            is_import = isinstance(statement.node, ast.Import | ast.ImportFrom)
            for name in () if is_import else statement.writes:
                writers[name].add(number)
    names = {name for name in writers if name in shared or name.isupper()}
    assert [name for name in names if len(writers[name]) > 1] == []


def test_it_opens_with_its_result_and_ends_with_sources(path):
    first, *_, last = cells = nbformat.read(path, 4).cells
    (drawing,) = (cell for cell in cells if "cover" in cell.metadata.get("tags", []))
    assert any("image/png" in output.get("data", {}) for output in drawing.outputs)
    (encoded,) = re.findall(r"!\[.+\]\(data:image/png;base64,(.+)\)", first.source)
    assert Image.open(io.BytesIO(base64.b64decode(encoded))).width >= 300
    assert not any(cell.get("attachments") for cell in cells)  # Colab does not draw those.
    to_set = cells[1].source.partition("# Set these first")[2].partition("\n\n")[0]
    assert 1 <= to_set.count("\n") <= 6
    assert "## Things to try" in last.source and "](https://" in last.source
    for page in re.findall(r"\]\((\.\./[^)#]+)", "".join(cell.source for cell in cells)):
        assert (path.parent / page).is_file()
