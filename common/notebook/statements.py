"""Read from a cell's code which names each statement needs, and which it sets or changes."""

import ast
import dis
import inspect
import re
import warnings
from collections.abc import Callable
from types import CodeType

# The magics whose argument is Python that runs as if they were not there.
_MAGICS = re.compile(r"^%%(?:time|capture|prun)\b.*|(^\s*|= *)%(?:time|prun) +", re.MULTILINE)
_LOGIC = (ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not, ast.Compare, ast.cmpop, ast.Constant)


class Statement:
    """One statement at the top level of a cell.

    Attributes:
        reads: The names that it takes from earlier statements.
        call_reads: The names that a function which it defines will read when called.
        conditions: Tests of parameters, as in `if STEPS:` or `STEPS != 0`. Only their truth
            counts, so their names are not among `reads`.
        changes: What it changes inside a variable, such as `model.compile` or `table['a']`.
    """

    def __init__(self, node: ast.stmt) -> None:
        self.node, self.code = node, ast.unparse(node)
        self.reads: set[str] = set()
        self.call_reads: set[str] = set()
        self.writes: set[str] = set()
        self._scan(compile(self.code, "cell", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), self.reads)

        parts = list(ast.walk(node))
        tests: list[ast.expr] = []
        tested: set[ast.AST] = set()
        for part in parts:  # Outer ones come first, and the truth of their parts does not count.
            if (test := _test_of_parameters(part)) and test not in tested:
                tests.append(test)
                tested.update(ast.walk(test))
        self.reads &= {p.id for p in parts if isinstance(p, ast.Name) and p not in tested}
        self.conditions = {f"bool({ast.unparse(test)})" for test in tests}
        changes = (ast.unparse(part) for part in parts if _is_change(part))
        self.changes = {change for change in changes if root(change) in self.reads}

    def _scan(self, code: CodeType, reads: set[str]) -> None:
        """Collect names from bytecode, in which the compiler has settled their scope and order."""
        for instruction in dis.get_instructions(code):
            operation, argument = instruction.opname, instruction.argval
            if operation in ("LOAD_NAME", "LOAD_GLOBAL") and argument not in self.writes:
                reads.add(argument)
            elif operation in ("STORE_NAME", "STORE_GLOBAL") and code.co_name == "<module>":
                self.writes.add(argument)
            elif isinstance(argument, CodeType):
                is_def = argument.co_flags & inspect.CO_OPTIMIZED and argument.co_name[0] != "<"
                self._scan(argument, self.call_reads if is_def else reads)


def parse(source: str, to_python: Callable[[str], str] = str) -> list[Statement]:
    """Return a cell's statements. `to_python` turns IPython's own syntax into calls.

    Example:
        >>> (statement,) = parse("%time x = [n for n in y] if STEPS else SEED")
        >>> sorted(statement.reads), statement.conditions, statement.writes
        (['SEED', 'y'], {'bool(STEPS)'}, {'x'})
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # IPython gives them as it runs the cell.
            return list(map(Statement, ast.parse(to_python(_MAGICS.sub(r"\1", source))).body))
    except (SyntaxError, ValueError, RecursionError):
        return []


def is_parameter(name: str) -> bool:
    """Return whether a name is in capitals. A lone `X` is a variable."""
    return name.isupper() and len(name) > 1


def root(change: str) -> str:
    """Return the variable that one of a statement's `changes` lies in."""
    return change.partition(".")[0].partition("[")[0]


def _test_of_parameters(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.If(test) | ast.IfExp(test) | ast.Call(ast.Name("bool"), [test]):
            pass
        case ast.expr() as test if _is_truth(test):
            pass
        case _:
            return None
    operands = [part for part in ast.walk(test) if not isinstance(part, (*_LOGIC, ast.Load))]
    names = [part.id if isinstance(part, ast.Name) else "" for part in operands]
    return test if names and all(map(is_parameter, names)) else None


def _is_truth(node: ast.expr) -> bool:
    """Return whether it can only be True or False, unlike `STEPS or 5`."""
    match node:
        case ast.BoolOp(_, values):
            return all(map(_is_truth, values))
        case ast.Compare() | ast.UnaryOp(ast.Not()):
            return True
    return False


def _is_change(node: ast.AST) -> bool:
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return False
    return isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") == "compile"
