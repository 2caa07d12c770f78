"""The notebooks and parameter files that ship with the package, and what each notebook takes."""

import ast
import contextlib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import yaml

from common import parameters, paths
from common.errors import InputError


def notebooks() -> dict[str, Path]:
    """Return the notebooks by name."""
    return {path.stem: path for path in sorted(paths.shipped("notebooks").glob("*.ipynb"))}


def parameter_files() -> dict[str, Path]:
    """Return the settings for full runs, by name."""
    return {path.stem: path for path in sorted(paths.shipped("full_runs").glob("*.yaml"))}


class Notebook:
    """One notebook, found by its name or its number."""

    def __init__(self, name: str) -> None:
        known, name = notebooks(), name.removesuffix(".ipynb")
        found = [key for key in known if name in (key, key[:2], key[1], key[3:])]
        if not found:
            raise InputError(
                f"There is no notebook {name!r}.{parameters.suggest(name, known)} The notebooks "
                f"are {', '.join(known)}."
            )
        self.name, self.path = found[0], known[found[0]]
        self._cell = _parameter_cell(content := nbformat.read(self.path, 4)).source
        self.title = content.cells[0].source.partition("\n")[0].lstrip("# ")
        body = [node for node in ast.parse(self._cell).body if isinstance(node, ast.AnnAssign)]
        self._nodes = {ast.unparse(node.target): node for node in body}
        self.defaults = {name: _evaluate(node.value) for name, node in self._nodes.items()}

    def describe(self) -> str:
        """Return the parameters, with their defaults and comments."""
        return self._cell

    def checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` in their parameters' types, or refuse them."""
        declared = {name: _evaluate(node.annotation) for name, node in self._nodes.items()}
        return parameters.checked(values, declared)

    def with_values(self, values: Mapping[str, Any]) -> Any:
        """Return the notebook with `values` in place of its defaults, and without outputs."""
        lines = self._cell.split("\n")
        for name, value in self.checked(values).items():
            node = self._nodes[name]
            comment = lines[node.lineno - 1].encode()[node.end_col_offset :].decode()
            lines[node.lineno - 1] = f"{name}: {ast.unparse(node.annotation)} = {value!r}{comment}"
        content = nbformat.read(self.path, 4)
        _parameter_cell(content).source = "\n".join(lines)
        for cell in content.cells:
            if cell.cell_type == "code":
                cell.outputs, cell.execution_count = [], None
        return content


def read_values(name: str) -> dict[str, Any]:
    """Return the parameters in a YAML file, or in the shipped one of that name."""
    shipped = parameter_files()
    path = Path(name) if Path(name).is_file() else shipped.get(name.removesuffix(".yaml"))
    if path is None:
        raise InputError(
            f"-f {name} is not a file.{parameters.suggest(name, shipped)} The shipped ones are "
            f"{', '.join(shipped)}."
        )
    try:
        # Every value stays text until its parameter's type is known, or `no` would be False
        # and `010` eight.
        with path.open("rb") as file:  # An error in a file quotes no line, and so no token.
            values = yaml.load(file, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold lines of the form NAME: value.")
    return {str(name): value for name, value in (values or {}).items()}


class _TextLoader(yaml.SafeLoader):
    """Reads null as None and any other plain value as text, and refuses a repeated name."""

    yaml_implicit_resolvers: Any = {  # noqa: RUF012
        start: [pair for pair in pairs if pair[0].endswith(":null")]
        for start, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [str(key.value) for key, _ in node.value]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise yaml.YAMLError(f"it sets {repeated[0]} twice")
        return super().construct_mapping(node, deep)


def _evaluate(node: ast.expr | None) -> Any:
    """Return a default or an annotation, or None if it needs one of the user's own imports."""
    with contextlib.suppress(NameError):
        return node and eval(ast.unparse(node), {"Optional": typing.Optional})
    return None


def _parameter_cell(content: Any) -> Any:
    return next(cell for cell in content.cells if "parameters" in cell.metadata.get("tags", []))
