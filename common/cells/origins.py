"""Remember what each variable was made from, and find the cell that has fallen behind."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from common.cells import statements


class Cell(NamedTuple):
    """One run of a cell.

    Attributes:
        place: Cells are numbered as they are first run, which is their order in the notebook.
        number: The one that the notebook shows beside it.
    """

    place: int
    number: int
    source: str

    def __str__(self) -> str:
        lines = (line.strip() for line in self.source.splitlines())
        first = next((line for line in lines if line and not line.startswith("#")), "")
        return f"the cell that begins `{first[:70]}` (last run as [{self.number}])"


@dataclass(eq=False)
class Origin:
    """One run of a statement.

    Attributes:
        answers: The value that each of the statement's `asks` had.
        inputs: The origin that each variable it read had.
        others: More that it rests on, and that may be made again without harm to it.
    """

    cell: Cell
    code: str
    answers: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, "Origin"] = field(default_factory=dict)
    others: list["Origin"] = field(default_factory=list)
    is_unfinished: bool = False


class Fault(NamedTuple):
    """A cell that must run again, and why."""

    cell: Cell
    reason: str
    is_unfinished: bool = False


class Origins:
    """The origins of a kernel's variables, and of the changes made inside them.

    Args:
        ask: Returns the present value of an expression of parameters.
    """

    def __init__(self, ask: Callable[[str], Any]) -> None:
        self._ask = ask
        self.of: dict[str, Origin] = {}

    def note(self, statement: statements.Statement, cell: Cell, base: Origin | None) -> None:
        """Record a statement that is about to run.

        Args:
            base: What all that later cells make from parameters rests on.
        """
        inputs = {name: self.of[name] for name in statement.reads if name in self.of}
        answers = {asked: self._ask(asked) for asked in statement.asks}
        others = [inputs.pop(name) for name in statement.writes & inputs.keys()]
        if statement.is_conditional:
            earlier = (self.of.get(name) for name in statement.writes)
            others += [origin for origin in earlier if origin and origin.cell is cell]
        if base and answers and base.cell.place < cell.place:
            others.append(base)
        self.forget(statement.writes | statement.imports)
        origin = Origin(cell, statement.code, answers, inputs, others)
        self.of |= dict.fromkeys(statement.writes | statement.changes, origin)

    def place_of(self, cell: Iterable[statements.Statement]) -> int | None:
        """Return the place of the cell that these statements are an edited form of, if any."""
        pairs = ((self.of.get(key), own) for own in cell for key in own.writes | own.changes)
        return min(
            (old.cell.place for old, own in pairs if old and old.code == own.code), default=None
        )

    def forget(self, names: Collection[str]) -> None:
        """Drop the origins of these variables, and of the changes inside them."""
        self.of = {key: own for key, own in self.of.items() if statements.root(key) not in names}

    def faults(self, names: Iterable[str], rewritten: Iterable[str]) -> Iterator[Fault]:
        """Yield what is wrong with these variables.

        Args:
            rewritten: Changes inside them that are about to be made again.
        """
        names, rewritten = set(names), set(rewritten)
        keys = [key for key in self.of if statements.root(key) in names and key not in rewritten]
        waiting, seen = [self.of[key] for key in sorted(keys)], set()
        while waiting:
            if (origin := waiting.pop()) in seen:
                continue
            seen.add(origin)
            yield from self._own_faults(origin)
            waiting += origin.others
            for name, old in origin.inputs.items():
                waiting.append(self.of[name] if self._remade(name, old) else old)

    def _own_faults(self, origin: Origin) -> Iterator[Fault]:
        cell = origin.cell
        if origin.is_unfinished:
            yield Fault(cell, f"{cell} did not finish", is_unfinished=True)
        for asked, then in sorted(origin.answers.items()):
            if not _is_same(then, self._ask(asked)):
                name = asked.removeprefix("bool(").replace("not ", "").strip("()")
                yield Fault(cell, f"{name} has changed since it was used in {cell}")
        for name, old in origin.inputs.items():
            if self._remade(name, old):
                yield Fault(cell, f"`{name}` has been made again since it was used in {cell}")

    def _remade(self, name: str, old: Origin) -> bool:
        now = self.of.get(name, old)
        return now is not old and now.code == old.code and not now.is_unfinished


def _is_same(then: Any, now: Any) -> bool:
    with contextlib.suppress(ValueError):  # Two different DataFrames have no one answer.
        return bool(then == now)
    return False
