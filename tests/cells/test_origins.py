"""The check of a notebook's cells, on small ones in a live kernel."""

import random

import pytest

from tests import live

PARAMETERS = "SEED: int = {}\nSTEPS: int = {}\nPATIENCE: int = {}\nQUESTION: str = ''"
WATCH = "first = [SEED]\nlen(first)\nfrom common import kernel\nsettings = kernel.watch(globals())"
CELLS = [
    "machine = [SEED]",
    "# The data.\nrows = [machine[0] + n for n in range(3)] if STEPS else []",
    "model = {'rows': rows}",
    "model['steps'] = STEPS",
    "result = sum(model['rows']), model['steps'], settings['PATIENCE']",
    "print(result)",
]


@pytest.fixture
def kernel(tmp_path):
    with live.Kernel(tmp_path) as started:
        for cell in [PARAMETERS.format(0, 1, 1), WATCH, *CELLS]:
            assert not started.execute(cell).error
        yield started


def test_from_any_cell_down_the_result_is_fresh_or_the_cell_to_run_is_named(kernel):
    def run_from(start):
        shown = [kernel.execute(CELLS[start])]
        return shown[0] if shown[0].error or start == len(CELLS) - 1 else run_from(start + 1)

    chance, refusals = random.Random(0), 0
    for _ in range(40):
        seed, steps, patience = values = [chance.randrange(3) for _ in range(3)]
        kernel.execute(PARAMETERS.format(*values))
        if error := (shown := run_from(chance.randrange(len(CELLS)))).error:
            (named,) = (at for at, c in enumerate(CELLS) if f"`{c.splitlines()[-1]}`" in error)
            shown, refusals = run_from(named), refusals + 1
        assert shown.text == f"{(3 * seed + 3) * bool(steps), steps, patience}\n", shown.error
    assert 10 < refusals < 40


def test_run_all_is_never_refused(kernel):
    for cell in [PARAMETERS.format(5, 2, 0), WATCH, *CELLS]:
        shown = kernel.execute(cell)
        assert not shown.error
    assert shown.text == "(18, 2, 0)\n"


def test_an_import_may_take_the_name_of_an_old_result(kernel):
    kernel.execute("PATIENCE = 7")
    assert kernel.execute("import math as result\nresult.floor(PATIENCE / 2)").text == "3"


def test_only_what_a_change_reaches_must_run_again(kernel):
    kernel.execute("QUESTION = 'Why?'")
    assert kernel.execute(CELLS[-1]).text == "(3, 1, 1)\n"
    kernel.execute("STEPS = '2'")  # The rows need only that it is not 0.
    error = kernel.execute(CELLS[4]).error
    assert "STEPS has changed since it was used in the cell that begins `model['steps']" in error
    assert "(last run as [6])" in error
    assert [kernel.execute(cell).text for cell in CELLS[3:]] == ["", "", "(3, 2, 1)\n"]
    kernel.execute("STEPS = -1")
    assert "STEPS=-1 is too small" in kernel.execute(CELLS[3]).error


def test_a_new_cell_may_look_at_old_results_and_a_typing_mistake_spoils_nothing(kernel):
    assert "NameError" in kernel.execute("model = mistake").error
    assert kernel.execute(CELLS[4]) == ("", "", [])
    kernel.execute("PATIENCE = 7")
    for _ in range(2):
        shown = kernel.execute("kept = result\nkept")
        assert shown.text.startswith("WARNING: This uses old") and shown.text.endswith("(3, 1, 1)")


@pytest.mark.parametrize(
    "cell", ["%%time\nprint(result)", "%%capture out\nprint(result)", "%time x = 1\nprint(result)"]
)
def test_magics_work(kernel, cell):
    shown = kernel.execute(f"{cell}\ny = 2\nprint(y)")
    assert not shown.error
    assert "(3, 1, 1)\n2" in (kernel.value("out.stdout") if "capture" in cell else shown.text)
