"""The check of a notebook's cells, on small ones in a live kernel."""

import random

import pytest

from common import kernel as kernel_module
from common.cli import catalogue
from common.notebook import history, statements
from tests import live

PARAMETERS = "SEED: int = {}\nSTEPS: int = {}\nPATIENCE: int = {}\nLEARNING_RATE: float = 1"
WATCH = "from common import kernel\nsettings = kernel.watch(globals())"
MACHINE, DATA, SURVEY, MODEL, OPTIMIZER, EVALUATOR, FIT = CELLS = [
    "machine = [settings['SEED']]",
    "# The data.\ntrain = [machine[0] + n for n in range(3)] if STEPS else []",
    "total = sum(train)",
    "model = Model()",
    "steps = STEPS\noptimizer = steps, LEARNING_RATE\nmodel.compile(optimizer)",
    "evaluator = [model]",
    "kernel.check()\nassert evaluator[0] is model\n"
    "best = total, *model.optimizer, settings['PATIENCE']\nprint(best)",
]
CLASS = "class Model:\n    def compile(self, optimizer):\n        self.optimizer = optimizer"
TOP = [PARAMETERS.format(0, 1, 1), WATCH, CLASS]
with_and_without_ids = pytest.mark.parametrize("notebook", [True, False], indirect=True)
FILTER = "train = train[:2]"
FORGET = """
if recorder := getattr(__import__("sys").modules.get("common.kernel"), "_recorder", None):
    recorder.history = type(recorder.history)(globals())
"""


class Notebook:
    """Runs cells with or without the ids that JupyterLab sends."""

    def __init__(self, kernel, sends_ids):
        self.kernel, self._sends_ids = kernel, sends_ids

    def run(self, *cells, was=None, **options):
        """Run cells until one fails. A cell's id is its text, or the text that it `was`."""
        for cell in cells:
            cell_id = (was or {}).get(cell, cell) if self._sends_ids else None
            shown = self.kernel.execute(cell, cell_id=cell_id, **options)
            if shown.error:
                break
        return shown

    def result(self, *cells, **options):
        shown = self.run(*cells, **options)
        assert not shown.error
        return shown.text.splitlines()[0]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with live.Kernel(tmp_path_factory.mktemp("kernel")) as started:
        yield started


@pytest.fixture
def notebook(kernel, request):
    assert not kernel.execute(FORGET, store_history=False).error
    notebook = Notebook(kernel, sends_ids=getattr(request, "param", False))
    assert notebook.result(*TOP, *CELLS) == "(3, 1, 1.0, 1)"
    return notebook


def named(error):
    """Return the number of the cell that an error says to run from."""
    begins = error.rpartition("begins `")[2].partition("`")[0]
    (number,) = (at for at, cell in enumerate(CELLS) if begins in cell.splitlines())
    return number


def test_from_any_cell_down_the_result_is_fresh_or_the_cell_to_run_is_named(notebook):
    chance, refusals = random.Random(0), 0
    for _ in range(30):
        seed, steps, patience = values = [chance.randrange(3) for _ in range(3)]
        notebook.run(PARAMETERS.format(*values), *chance.sample(CELLS[:-1], chance.randrange(2)))
        shown = notebook.run(*CELLS[chance.randrange(len(CELLS)) :])
        if shown.error:
            shown, refusals = notebook.run(*CELLS[named(shown.error) :]), refusals + 1
        assert shown.text == f"{(3 * seed + 3) * bool(steps), steps, 1.0, patience}\n", shown.error
    assert 10 < refusals < 30


def test_ordinary_python_is_never_stopped(notebook):
    table, counts = "table = [SEED]", "counts = len(table)"
    notebook.run(table, counts, table, "SEED = 5")
    assert notebook.run("counts") == ("1", "", [])
    assert notebook.run("print(best)") == ("(3, 1, 1.0, 1)\n", "", [])
    assert notebook.result("SEED = 0", FIT) == "(3, 1, 1.0, 1)"


@pytest.mark.parametrize("magic", ["%%time", "%%capture out"])
@with_and_without_ids
def test_a_cell_magic_may_be_added_and_hides_nothing(notebook, magic):
    fit, optimizer, show = f"{magic}\n{FIT}", f"{magic}\n{OPTIMIZER}", "kernel.check()\nprint(best)"
    was = {fit: FIT, optimizer: OPTIMIZER}
    cells = [*CELLS[:4], optimizer, EVALUATOR, fit, show]
    for _ in range(2):
        assert notebook.result(*TOP, *cells, was=was) == "(3, 1, 1.0, 1)"
    shown = notebook.run("LEARNING_RATE = 2", fit, was=was)
    said = shown.text + ("" if shown.error else notebook.kernel.value("out.stdout"))
    assert "LEARNING_RATE has changed since it was used in the cell that begins `steps =" in said
    assert "InputError" in notebook.run(show).error
    assert notebook.result(*cells[4:], was=was) == "(3, 1, 2.0, 1)"


@pytest.mark.parametrize("line", ["%time total = sum(train)", "total = %time sum(train)"])
def test_line_magics_hide_nothing(notebook, line):
    assert notebook.result(*TOP, *CELLS[:2], f"%pwd\n{line}", *CELLS[3:]) == "(3, 1, 1.0, 1)"
    assert "`train` has been made again" in notebook.run(DATA, FIT).error


@pytest.mark.parametrize(("edit", "total"), [(FILTER, 1), ("train[0] = 4", 7), ("train = [9]", 9)])
def test_data_that_is_changed_after_a_run_names_the_cell_that_used_it(notebook, edit, total):
    for _ in range(2):
        error = notebook.run(edit, FIT).error
        assert "`train` has been made again" in error and CELLS[named(error)] == SURVEY
    assert notebook.result(*CELLS[2:]) == notebook.result(FIT) == f"({total}, 1, 1.0, 1)"


@pytest.mark.parametrize("place", [2, 3])
@with_and_without_ids
def test_run_all_is_never_refused_with_a_filter_or_a_reused_name(notebook, place):
    reuse = ["part = 1", "first = part", "part = 2", "total += first - 1"]
    cells = [*CELLS[:place], FILTER, *CELLS[place:-1], *reuse, FIT]
    for _ in range(2):
        assert notebook.result(*TOP, *cells) == f"({1 if place == 2 else 3}, 1, 1.0, 1)"
    assert not notebook.run(FIT).error


def test_a_filters_own_parameter_names_the_cell_that_has_all_the_rows(notebook):
    cells = [DATA, "train = train[:KEPT]", *CELLS[2:]]
    assert notebook.result("KEPT = 1", *cells) == "(0, 1, 1.0, 1)"
    error = notebook.run("KEPT = 2", *cells[1:]).error
    assert "KEPT has changed" in error and CELLS[named(error)] == DATA
    assert notebook.result(*cells) == "(1, 1, 1.0, 1)"


def test_rows_may_be_filtered_by_the_last_runs_results(notebook):
    notebook.run("bad = best[1] * len(evaluator)", "train = [n for n in train if n != bad]")
    assert notebook.result(*CELLS[2:]) == notebook.result(FIT) == "(2, 1, 1.0, 1)"


def test_a_model_that_is_built_again_needs_its_optimizer_and_evaluator(notebook):
    assert CELLS[named(notebook.run(MODEL, FIT).error)] == OPTIMIZER
    assert CELLS[named(notebook.run(OPTIMIZER, FIT).error)] == EVALUATOR
    assert notebook.result(EVALUATOR, FIT) == "(3, 1, 1.0, 1)"


@with_and_without_ids
def test_a_second_stage_has_its_own_steps(notebook):
    stage = "model.compile((0, 0.5))\nSTEPS = '200'"
    for _ in range(2):
        assert notebook.result(stage, FIT) == "(3, 0, 0.5, 1)"
        assert notebook.kernel.value("STEPS") == 200
        assert notebook.result(*TOP, *CELLS) == "(3, 1, 1.0, 1)"
    assert "STEPS=-1 is too small" in notebook.run("STEPS = -1", FIT).error


def test_a_comparison_of_parameters_is_stale_only_if_its_answer_changes(notebook):
    data = "will_train = STEPS != 0 or PATIENCE > 1\ntrain = [3] * will_train"
    assert notebook.result(data, *CELLS[2:]) == "(3, 1, 1.0, 1)"
    assert notebook.result("STEPS, PATIENCE = 0, 2", OPTIMIZER, FIT) == "(3, 0, 1.0, 2)"
    error = notebook.run("PATIENCE = 1", FIT).error
    assert "STEPS or PATIENCE has changed since it was used in the cell that begins `will" in error


def test_a_parameter_of_the_users_own_is_followed_through_a_function(notebook):
    own = f"{TOP[0]}\nCLASS_WEIGHTS: dict[str, float] = {{'a': 2}}"
    loss, optimizer = "def loss():\n    return CLASS_WEIGHTS['a']", "model.compile([loss()])"
    assert notebook.result(own, WATCH, loss, *CELLS[:-1], optimizer, FIT) == "(3, 2, 1)"
    error = notebook.run("CLASS_WEIGHTS['a'] = 3", FIT).error
    assert "CLASS_WEIGHTS has changed since it was used in the cell that begins `model.c" in error
    assert notebook.result(optimizer, FIT) == "(3, 3, 1)"


def test_deleting_a_mistaken_parameter_leaves_no_error(notebook):
    assert "OWN must be a whole number" in notebook.run(f"{TOP[0]}\nOWN: int = 'a'", WATCH).error
    assert notebook.result(*TOP, *CELLS) == "(3, 1, 1.0, 1)"
    assert "OWN" not in notebook.kernel.value("list(settings)")


@with_and_without_ids
def test_a_cell_that_did_not_finish_is_named_and_a_scratch_cell_spoils_nothing(notebook):
    for scratch in ("model = mistake", "model.compile(mistake)"):
        assert "NameError" in notebook.run(scratch).error
    assert notebook.result(FIT) == "(3, 1, 1.0, 1)"
    broken = OPTIMIZER.replace("LEARNING_RATE", "1 / 0")
    assert "ZeroDivisionError" in notebook.run(broken, was={broken: OPTIMIZER}).error
    error = notebook.run(FIT).error
    assert "did not finish" in error and CELLS[named(error)] == OPTIMIZER
    assert notebook.result(OPTIMIZER, FIT) == "(3, 1, 1.0, 1)"


def test_a_batch_run_stops_at_a_late_change_and_each_of_its_cells_is_another(notebook):
    edit = "LEARNING_RATE = 2\nSTEPS = 5\nPATIENCE = 7"
    in_time = [*TOP, *CELLS[:4], edit, *CELLS[4:]]
    assert notebook.result(*in_time, allow_stdin=False) == "(3, 5, 2.0, 7)"
    shown = notebook.run(*TOP, *CELLS[:-1], edit, FIT, allow_stdin=False)
    assert "has changed" in shown.error and "Make the change above that cell" in shown.error
    assert CELLS[named(shown.error)] == OPTIMIZER and "(3, " not in shown.text
    # The training cell takes PATIENCE only through `settings`, as a run takes every parameter.
    after, show = [*TOP, *CELLS, "PATIENCE = 7"], "kernel.check()\nprint(best[0], {})"
    assert notebook.result(*after, show.format("PATIENCE"), allow_stdin=False) == "3 7"
    assert "PATIENCE has changed" in notebook.run(*after, show.format(1), allow_stdin=False).error
    cell = "print(kernel.present_cell())"
    assert notebook.result(cell, allow_stdin=False) != notebook.result(cell, allow_stdin=False)


@with_and_without_ids
def test_the_present_cell_outlasts_an_edit(notebook):
    own, show = OPTIMIZER, "\nprint(repr(kernel.present_cell()))"
    edited, stage = own.replace("LEARNING_RATE", "2"), "optimizer = 1, 2\nmodel.compile(optimizer)"
    was = {own + show: own, edited + show: own}
    tokens = [notebook.result(cell + show, was=was) for cell in (own, edited, stage)]
    assert tokens[0] == tokens[1] != tokens[2]


@pytest.mark.parametrize("number", ["02", "04", "05", "07"])
def test_without_ids_a_notebooks_cells_are_told_apart_from_each_other_and_from_a_stage(number):
    log, cells = history.History({}), catalogue.Notebook(number).with_values({}).cells
    sources = [cell.source for cell in cells if cell.cell_type == "code"]
    for at, source in enumerate(sources):
        parsed = statements.parse(source)
        assert log.cell_like(parsed) is None, source
        log.executions[at] = [history.Execution(at, at, source, parsed)]
    (at,) = (at for at, source in enumerate(sources) if "training.AdamW(" in source)
    edited = sources[at].replace("training.AdamW(", "keras.optimizers.SGD(")
    assert log.cell_like(statements.parse(edited)) == at
    stage = "optimizer = training.AdamW(1e-5)\nmodel.compile(optimizer, jit_compile=True)"
    assert log.cell_like(statements.parse(stage)) is None


def test_outside_ipython_there_is_no_cell_and_no_credential_is_shown():
    namespace = {"__annotations__": {"INSTALL_FROM": str}, "INSTALL_FROM": "https://a:b@host/c"}
    settings = kernel_module.watch(namespace)
    kernel_module.check()
    assert kernel_module.present_cell() is None
    assert settings["INSTALL_FROM"] == "https://a:b@host/c"
    assert repr(settings) == "{'INSTALL_FROM': 'https://***@host/c'}"
