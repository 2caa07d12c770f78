"""The notebooks and parameter files that ship with the package, and what each notebook takes."""

import ast
import contextlib
import importlib.util
import os
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import yaml

from common import parameters, paths
from common.errors import InputError
from common.notebook import credentials


def notebooks() -> dict[str, Path]:
    """Return the notebooks by name."""
    return {path.stem: path for path in sorted(paths.shipped("notebooks").glob("*.ipynb"))}


def parameter_files() -> dict[str, Path]:
    """Return the settings for full runs, by name."""
    return {path.stem: path for path in sorted(paths.shipped("full_runs").glob("*.yaml"))}


def check_model(model: str, *, pretrained: bool = True) -> None:
    """Refuse a model that no notebook takes, by its small files. Their classes need JAX to say."""
    if not importlib.util.find_spec("jax"):
        return
    os.environ.setdefault("KERAS_BACKEND", "jax")
    from common.models import loader
    from common.motion.model import MotionModel
    from common.speech.model import Wav2Vec2ForCTC, Whisper
    from common.text.model import CLASSIFIERS, T5

    kinds = [*CLASSIFIERS, T5, Wav2Vec2ForCTC, Whisper, MotionModel]
    loader.open_model(model, kinds, pretrained=pretrained)


class Notebook:
    """One notebook: a shipped one by its name or its number, or an edited copy by its path."""

    def __init__(self, name: str) -> None:
        self.path = _find(name)
        self.name = self.path.stem
        try:
            content = nbformat.read(self.path, 4)
            self._cell = _parameter_cell(content, self.path).source
            # A line of IPython's own, such as `%env`, sets no parameter.
            body = ast.parse(re.sub(r"(?m)^([ \t]*)[%!]", r"\1pass  #", self._cell)).body
        except InputError:
            raise
        except Exception as error:  # nbformat has a family of errors.
            said = credentials.redact(str(error))[:200]
            raise InputError(f"{self.path} is not a notebook that can run ({said}).") from None
        self.title = content.cells[0].source.partition("\n")[0].lstrip("# ")
        self.code = "\n".join(cell.source for cell in content.cells if cell.cell_type == "code")
        self._nodes: dict[str, ast.expr] = {}
        self._kinds: dict[str, Any] = {}
        for node in body:
            match node:
                case ast.AnnAssign(ast.Name(key), annotation, ast.expr() as value):
                    self._nodes[key], self._kinds[key] = value, _evaluate(annotation)
                case ast.Assign([ast.Name(key)], value):
                    self._nodes[key] = value
                    self._kinds.setdefault(key, type(_evaluate(value)))
        self.defaults = {key: _evaluate(node) for key, node in self._nodes.items()}

    def describe(self) -> str:
        """Return the parameters, with their defaults and comments."""
        return self._cell

    def checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` in their parameters' types, or refuse them."""
        return parameters.checked(values, self._kinds)

    def with_values(self, values: Mapping[str, Any]) -> Any:
        """Return the notebook with `values` in place of its defaults, and without outputs."""
        lines, typed = self._cell.encode().split(b"\n"), self.checked(values)
        places = {name: (node.lineno, node.col_offset) for name, node in self._nodes.items()}
        for name in sorted(typed, key=places.__getitem__, reverse=True):
            node = self._nodes[name]
            old = lines[span := slice(node.lineno - 1, node.end_lineno)]
            before, after = old[0][: node.col_offset], old[-1][node.end_col_offset :]
            lines[span] = [before + repr(typed[name]).encode() + after]
        content = nbformat.read(self.path, 4)
        _parameter_cell(content, self.path).source = b"\n".join(lines).decode()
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


def _find(name: str) -> Path:
    if name.endswith(".ipynb") and (path := Path(name).expanduser()).is_file():
        return path
    known, stem = notebooks(), name.removesuffix(".ipynb")
    for key, path in known.items():
        if stem in (key, key[:2], key[1], key[3:]):
            return path
    raise InputError(
        f"There is no notebook {name!r}.{parameters.suggest(stem, known)} Give the path of an "
        f".ipynb file, or one of {', '.join(known)}."
    )


def _evaluate(node: ast.expr) -> Any:
    """Return a default or an annotation, or None if only running the cell would tell."""
    if not any(isinstance(each, ast.Call) for each in ast.walk(node)):
        with contextlib.suppress(Exception):
            return eval(ast.unparse(node), {"Optional": typing.Optional})
    return None


def _parameter_cell(content: Any, path: Path) -> Any:
    tagged = {tag: cell for cell in content.cells[::-1] for tag in cell.metadata.get("tags", [])}
    if "parameters" not in tagged:
        raise InputError(f"{path} has no cell with the tag `parameters`. Give its first one that.")
    if "injected-parameters" in tagged:
        raise InputError(
            f"{path} has been run, and keeps that run's values in a cell with the tag "
            "`injected-parameters`. Delete that cell, since it overrules the parameters."
        )
    return tagged["parameters"]
