"""Let a notebook's cells be run again, in any order, without mixing two experiments.

As cells run, what each variable was made from is recorded. Nothing is refused until `check`.
"""

import ast
import contextlib
import os
import sys
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from common import parameters
from common.errors import InputError
from common.notebook import credentials, history, statements

__all__ = ["check", "present_cell", "watch"]


class _Settings(Mapping[str, Any]):
    """The notebook's parameters, as they are at the moment of asking."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace, self._names = namespace, list(parameters.declared_in(namespace))
        self.asked: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        self.asked.add(name)
        return self.convert(name)

    def __contains__(self, name: object) -> bool:
        is_present = name in self._namespace and name in self._namespace["__annotations__"]
        return name in self._names and is_present

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self._names)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(credentials.redact_all(self))

    def convert(self, name: str) -> Any:
        """Give a parameter its type in the notebook too, and refuse it if it is out of range."""
        declared = parameters.declared_in(self._namespace)
        self._namespace.update(parameters.checked({name: self._namespace[name]}, declared))
        return self._namespace[name]


class _Recorder:
    """Follows IPython's events before and after each cell."""

    def __init__(self, shell: Any, settings: _Settings) -> None:
        self._shell, self.settings = shell, settings
        self.history = history.History(shell.user_ns)
        self.present: history.Execution | None = None
        shell.events.register("pre_run_cell", self._begin)
        shell.events.register("post_run_cell", self._end)

    def _begin(self, info: Any) -> None:
        if not info.store_history:  # One cell is running another, as %%capture does.
            return
        number = len(self._shell.history_manager.input_hist_raw)
        parsed = statements.parse(info.raw_cell, self._shell.transform_cell)
        cell = None if _is_batch_run() else _front_end_id() or self.history.cell_like(parsed)
        self.present = history.Execution(cell or number, number, info.raw_cell, parsed)
        self.history.executions.setdefault(self.present.cell, []).append(self.present)
        self._convert_parameters()
        self._error_before, self.settings.asked = _last_error_id(), set()

        read: set[str] = set()
        for statement in parsed:
            read |= self.history.reads(statement)
            if isinstance(statement.node, ast.Assign):
                for name in statement.writes - read:
                    _free_devices(self._shell.user_ns.get(name))

    def _end(self, result: Any) -> None:
        if not self.present or (result and not result.info.store_history):
            return
        execution, self.present = self.present, None
        # %%capture shows an error and then reports success, and so does an older %%time.
        has_shown_error = _last_error_id() != self._error_before
        execution.is_finished = bool(result and result.success and not has_shown_error)
        self._convert_parameters()
        aliases = {name for name, value in self._shell.user_ns.items() if value is self.settings}
        for statement in execution.statements:
            # A model is built with the precision, seed and devices that are in force.
            implied = set(parameters.MACHINE if statement.reads & set(self.settings) else ())
            implied |= self.settings.asked if statement.reads & aliases else set()
            if not statement.writes & aliases:
                self.history.record(execution, statement, implied)

    def _convert_parameters(self) -> None:
        parameters.forget_deleted(self._shell.user_ns)
        for name in self.settings:
            with contextlib.suppress(InputError):  # `check` raises it.
                self.settings.convert(name)


_recorder: _Recorder | None = None


def watch(namespace: dict[str, Any]) -> Mapping[str, Any]:
    """Check the parameters now, and from now on record what each cell makes from them.

    Args:
        namespace: The notebook's `globals()`.

    Returns:
        The parameters by name. Their values follow the notebook's.
    """
    global _recorder
    parameters.check(namespace)
    settings = _Settings(namespace)
    if (shell := _shell()) and shell.user_ns is namespace:
        _recorder = _recorder or _Recorder(shell, settings)
        _recorder.settings = settings
    return settings


def check() -> None:
    """Stop the present cell if what it uses is out of date, and name the cell to run from.

    Training, predicting and writing results begin with this. It does nothing outside IPython.
    """
    if not (_recorder and _recorder.present):
        return
    for name in _recorder.settings:
        _recorder.settings.convert(name)
    if fault := _recorder.history.fault(_recorder.present, can_repeat=not _is_batch_run()):
        raise InputError(credentials.redact(fault))
    _recorder.present.has_results = True


def peek(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters' values, without making what the cell sets depend on them all."""
    if isinstance(settings, _Settings):
        return {name: settings.convert(name) for name in settings}
    return dict(settings)


def present_cell() -> Hashable | None:
    """Return what is equal for all runs of the present cell, even edited. None outside IPython."""
    return _recorder.present.cell if _recorder and _recorder.present else None


def _shell() -> Any:
    return "IPython" in sys.modules and sys.modules["IPython"].get_ipython()


def _request() -> dict[str, Any]:
    """Return the message with which the front end asked for the present cell to be run."""
    return getattr(_shell(), "parent_header", {})


def _is_batch_run() -> bool:
    """papermill and nbconvert say that nobody can answer `input()`."""
    can_ask = _request().get("content", {}).get("allow_stdin", True)
    return not can_ask or os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"


def _front_end_id() -> str | None:
    metadata = _request().get("metadata") or {}
    return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")


def _last_error_id() -> int:
    return id(getattr(sys, "last_value", None))


def _free_devices(old: Any) -> None:
    """Take a model that is about to be replaced off the devices, which may not hold two."""
    internals = sys.modules.get("common.models.keras_internals")
    if internals and isinstance(old, internals.BuiltModel):
        internals.move_to_host(old)
