"""The layout shows what is public, and keeps Keras's private members in one file."""

import ast
import re
from collections import Counter

import keras
import pytest

from tests import support

PACKAGE = support.ROOT / "common"
TASKS = ("speech", "text", "motion")
MODULES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def test_a_module_is_public_if_it_lies_at_the_top_of_common_or_of_a_task():
    tops = [PACKAGE, *(PACKAGE / task for task in TASKS)]
    public = {path for path in MODULES if "\n__all__ = " in path.read_text()}
    folders = {path for path in public if path.name == "__init__.py"}
    assert public - folders == {p for p in MODULES if p.parent in tops and p.stem != "__init__"}
    assert all(path.parent.parent in tops for path in folders)


def test_the_tests_mirror_the_package():
    def folders(root, pattern):
        return {path.parent.relative_to(root).as_posix() for path in root.rglob(pattern)}

    tested = folders(support.ROOT / "tests", "test_*.py")
    assert tested - {"notebooks", "releases"} == folders(PACKAGE, "*.py")


def test_no_two_classes_of_a_task_or_of_the_shared_layer_have_one_name():
    def classes(*parts):
        return Counter(
            node.name
            for path, tree in MODULES.items()
            if (top := path.relative_to(PACKAGE).parts[0]) in parts or top not in TASKS
            for node in tree.body
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
        )

    assert classes(*TASKS)["Description"] == 1
    for task in TASKS:
        assert [name for name, count in classes(task).items() if count > 1] == []


def test_one_file_touches_the_private_members_of_keras():
    (model := keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])).compile("adamw", "mse")
    members = {*dir(model), *dir(model.optimizer), *dir(model.layers[0]), *dir(model.weights[0])}
    private = {name for name in members if name.startswith("_") and not name.startswith("__")}
    private |= {"jax_state_sync", "state_sync", "compute_loss_and_updates", "backend_mesh"}

    def touched(tree):
        for top in tree.body:
            bases = " ".join(map(ast.unparse, getattr(top, "bases", ())))
            inherits = re.search("Model|Layer|Block|Dense|Adam|Optimizer", bases)
            for node in ast.walk(top):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    yield from re.findall(r"keras\.src|tensorflow\.python", ast.unparse(node))
                elif isinstance(node, ast.FunctionDef) and inherits:
                    yield from {node.name} & private
                elif isinstance(node, ast.Attribute):
                    is_own = ast.unparse(node.value) == "self" and not inherits
                    yield from () if is_own else {node.attr} & private

    found = {path.name: names for path, tree in MODULES.items() if (names := set(touched(tree)))}
    assert list(found) == ["keras_internals.py"], found


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("common.runtime, common.cli, common.speech.writer, common.motion.writer", set()),
        ("common.install", {"numpy", "pandas", "yaml"}),  # It runs before they are installed.
    ],
)
def test_importing_loads_no_framework(modules, absent):
    loaded = set(support.python(f"import sys, {modules}; print(*sys.modules)").stdout.split())
    assert set(modules.split(", ")) <= loaded
    assert not {"jax", "keras", "tensorflow", "torch", "transformers", *absent} & loaded
