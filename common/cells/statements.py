"""Read from a statement's syntax which names it needs, and which it sets or changes."""

import ast
from collections.abc import Collection, Iterator
from typing import NamedTuple

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOGIC = (ast.Name, ast.BoolOp, ast.UnaryOp, ast.And, ast.Or, ast.Not, ast.Load)


class Statement(NamedTuple):
    """One statement at the top level of a cell.

    Attributes:
        code: The same for the same statement, whatever its layout and comments.
        reads: The names that it takes from earlier statements, parameters included.
        asks: What it needs of the parameters: their names, or an expression where only its
            truth counts, as in `if STEPS:`.
        imports: The names that it gives to modules, which are made from nothing.
        changes: What it changes inside a variable, such as `model.compile`.
        is_conditional: It may leave what it `writes` as it was.
    """

    code: str
    reads: set[str]
    asks: set[str]
    writes: set[str]
    imports: set[str]
    changes: set[str]
    is_conditional: bool


def read(node: ast.stmt, parameters: Collection[str], modules: Collection[str] = ()) -> Statement:
    """Return what `node` does.

    Args:
        modules: An assignment from a call into one of these is the same whatever its arguments.

    Example:
        >>> (node,) = ast.parse("x = [n for n in y] if STEPS else SEED").body
        >>> found = read(node, ["STEPS", "SEED"])
        >>> sorted(found.reads), sorted(found.asks), found.writes
        (['SEED', 'STEPS', 'y'], ['SEED', 'bool(STEPS)'], {'x'})
    """
    parts = list(ast.walk(node))
    names = [part for part in parts if isinstance(part, ast.Name)]
    writes, is_plain = set(_assigned(node)), isinstance(node, ast.Assign | ast.AnnAssign)
    own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    own |= {part.arg for part in parts if isinstance(part, ast.arg)}
    reads = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    reads -= own - writes if is_plain else own
    reads |= writes if isinstance(node, ast.AugAssign) else set()

    tests = [test for part in parts if (test := _test(part)) and _is_logic(test, parameters)]
    tested = {part for test in tests for part in ast.walk(test)}
    asks = {name.id for name in names if name not in tested} & reads & set(parameters)
    asks |= {f"bool({ast.unparse(test)})" for test in tests}
    changes = {ast.unparse(part) for part in parts if _is_change(part)}
    changes = {change for change in changes if root(change) in reads}
    code = ast.dump(node)
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
        called = ast.unparse(node.value.func)
        code = f"{sorted(writes)} = {called}" if root(called) in modules else code
    imports = {root(part.asname or part.name) for part in parts if isinstance(part, ast.alias)}
    return Statement(code, reads, asks, writes, imports, changes, not is_plain)


def root(change: str) -> str:
    """Return the variable that one of a statement's `changes` lies in."""
    return change.partition(".")[0].partition("[")[0]


def _assigned(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)


def _test(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "bool" and node.args:
        return node.args[0]
    return node.test if isinstance(node, ast.If | ast.IfExp) else None


def _is_logic(test: ast.expr, parameters: Collection[str]) -> bool:
    return all(
        part.id in parameters if isinstance(part, ast.Name) else isinstance(part, _LOGIC)
        for part in ast.walk(test)
    )


def _is_change(node: ast.AST) -> bool:
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return False
    return isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") == "compile"
