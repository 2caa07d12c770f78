"""Log the statements that a kernel has run, and find the cell that has fallen behind."""

import ast
import contextlib
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from common.notebook.statements import Statement, is_parameter, root


@dataclass(eq=False)
class Execution:
    """One run of a cell.

    Attributes:
        number: The one that the notebook shows beside it.
        has_results: It passed the check with which training, predicting and writing begin.
    """

    cell: Hashable
    number: int
    source: str
    statements: Sequence[Statement]
    is_finished: bool = True
    has_results: bool = False

    def __str__(self) -> str:
        lines = (line.strip() for line in self.source.splitlines())
        first = next((line for line in lines if line and not line.startswith(("#", "%%"))), "")
        return f"the cell that begins `{first[:70]}` (last run as [{self.number}])"


class Entry(NamedTuple):
    """One run of a statement.

    Attributes:
        inputs: For each variable that it read, the run that had made it.
        parameters: The value of each parameter or condition that it read.
        start: Where to run from to repeat it. For `rows = rows[…]`, that is what made `rows`.
    """

    execution: Execution
    statement: Statement
    inputs: dict[str, Execution]
    parameters: dict[str, Any]
    start: Execution


class History:
    """What a kernel has run. It holds the values of parameters, and of no other variable."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._log: list[Entry] = []
        self._makers: dict[str, Entry] = {}
        self.executions: dict[Hashable, list[Execution]] = {}  # By cell, in the order first run.

    def cell_like(self, statements: Sequence[Statement]) -> Hashable | None:
        """Return the cell that has the same code, or else the most assignments in common."""
        codes = [statement.code for statement in statements]
        assignments = {
            each.code
            for each in statements
            if isinstance(each.node, ast.Assign) and not all(map(is_parameter, each.writes))
        }
        shared = {}
        for cell, executions in self.executions.items():
            if (known := [statement.code for statement in executions[-1].statements]) == codes:
                return cell
            shared[cell] = len(assignments.intersection(known))
        return max(filter(shared.get, shared), key=shared.__getitem__, default=None)

    def reads(self, statement: Statement) -> set[str]:
        """Return the names that a statement reads, by itself or through the cells' functions."""
        names, waiting = set[str](), statement.reads
        while waiting := waiting - names:
            names |= waiting
            makers = (self._makers[name] for name in waiting & self._makers.keys())
            waiting = {name for maker in makers for name in maker.statement.call_reads}
        return names

    def record(self, execution: Execution, statement: Statement, implied: set[str]) -> None:
        """Log a statement of a cell that has ended. It used the `implied` parameters unseen."""
        reads, writes = self.reads(statement), statement.writes
        old = {name: self._makers[name] for name in writes & self._makers.keys()}
        if not any(run.is_finished for run in self.executions[execution.cell]) and (
            statement.changes or any(m.execution.cell != execution.cell for m in old.values())
        ):
            return  # A mistyped scratch cell spoils nothing that other cells made.
        asked = {*filter(is_parameter, reads), *statement.conditions, *implied}
        makers = {name: self._makers[name] for name in reads & self._makers.keys()}
        starts = [execution, *(old[name].start for name in reads & old.keys())]
        start = min(starts, key=lambda each: each.number)
        if start is not execution:
            # A filter may use a run's results, and must not go stale with the next run.
            makers = {n: m for n, m in makers.items() if n in old or m.execution is execution}
        makers |= {n: m for n, m in old.items() if m.execution is execution}  # An `if` may keep it.
        inputs = {name: maker.execution for name, maker in makers.items()}
        entry = Entry(execution, statement, inputs, {n: self._value(n) for n in asked}, start)
        self._log.append(entry)
        for name in writes:
            self._makers.pop(name, None)
            if not (is_parameter(name) or isinstance(statement.node, ast.Import | ast.ImportFrom)):
                self._makers[name] = entry

    def fault(self, present: Execution, *, can_repeat: bool = True) -> str | None:
        """Say which cell must run again before `present` can use its inputs, if any must.

        Args:
            can_repeat: Somebody is there to run it. Otherwise the notebook has to be edited.
        """
        order = list(self.executions)
        # If a cell has run again since, running it once more would not help.
        faults = [
            f for f in self._faults(present, can_repeat) if f[0] is self.executions[f[0].cell][-1]
        ]
        if not faults:
            return None
        start, culprit, reason = min(reversed(faults), key=lambda f: order.index(f[0].cell))
        cell = "that cell" if start is culprit else start
        if can_repeat:
            return f"{reason}. Run from {cell} down."
        return (
            f"{reason}. A saved version or a papermill run cannot go back, and would use the old "
            f"result. Make the change above {cell}, such as in the parameters' own cell."
        )

    def _faults(
        self, present: Execution, can_repeat: bool
    ) -> Iterator[tuple[Execution, Execution, str]]:
        """Walk the log backwards, through the statements that went into a cell's inputs."""
        needed: set[str] = set()
        redone: set[str] = set()  # Changes that a later statement makes again.
        remade: dict[str, list[Entry]] = {}  # What later set a variable's items, or replaced it.
        for statement in reversed(present.statements):
            needed = (needed - statement.writes) | (self.reads(statement) & self._makers.keys())
            redone |= statement.changes
        for entry in reversed(self._log):
            execution, statement = entry.execution, entry.statement
            if needed & {*statement.writes, *map(root, statement.changes - redone)}:
                needed = (needed - statement.writes) | entry.inputs.keys()
                if not execution.is_finished:
                    yield execution, execution, f"This needs {execution}, which did not finish"
                for name, how in self._changed(entry, remade, present):
                    if can_repeat or not self._is_for_later(name, entry, present):
                        reason = f"{name} {how} since it was used in {execution}"
                        yield entry.start, execution, reason
            redone = {c for c in redone | statement.changes if root(c) not in statement.writes}
            for name in {root(change) for change in statement.changes if "[" in change}:
                remade.setdefault(name, []).append(entry)
            remade |= {name: [entry] for name in statement.writes}

    def _is_for_later(self, parameter: str, entry: Entry, present: Execution) -> bool:
        """Return whether a run only stored a parameter, as it stores all, and a later cell uses it.

        From top to bottom, a change between the two is meant for that later cell.
        """
        if not entry.execution.has_results or parameter in self.reads(entry.statement):
            return False
        later = [
            each.statement for each in self._log if each.execution.number > entry.execution.number
        ]
        return any(parameter in self.reads(each) for each in [*later, *present.statements])

    def _changed(
        self, entry: Entry, remade: dict[str, list[Entry]], present: Execution
    ) -> Iterator[tuple[str, str]]:
        for asked, value in sorted(entry.parameters.items()):
            if not _is_same(value, self._value(asked)):
                names = dict.fromkeys(filter(is_parameter, re.findall(r"\b(?<!')\w+", asked)))
                yield " or ".join(names), "has changed"
        runs = [run.number for run in self.executions[present.cell]]
        for name, maker in sorted(entry.inputs.items()):
            if maker is entry.execution or name in entry.statement.writes:
                continue
            # A notebook may reuse a name on its way down. So it takes a cell that has run twice:
            # the one that made the variable, or the present one.
            if any(
                (later.execution.cell == maker.cell and later.start is later.execution)
                or any(entry.execution.number < run < later.execution.number for run in runs)
                for later in remade.get(name, [])
            ):
                yield f"`{name}`", "has been made again"

    def _value(self, asked: str) -> Any:
        with contextlib.suppress(Exception):  # A name may be absent, and a table has no truth.
            return _snapshot(eval(asked, self._namespace))
        return None


def _snapshot(value: Any) -> Any:
    """Copy containers, which may be changed in place, and not the datasets that they may hold."""
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    return list(map(_snapshot, value)) if isinstance(value, list | tuple) else value


def _is_same(then: Any, now: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # Two different arrays have no one answer.
        return then is now or bool(then == now)
    return False
